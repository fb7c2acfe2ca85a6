"""Parquet files in the source's partitions: the carried columns, then the values."""

from __future__ import annotations

import base64
import posixpath
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpca.dest.formats.base import Output, Piece, Writer, refuse_clash
from dpca.dest.formats.columns import to_parquet
from dpca.dest.manifest import Files, put_each
from dpca.linalg import Array
from dpca.model.quantize import MISSING_INT8
from dpca.sources import Features, Source
from dpca.sources.arrow import from_numpy, from_texts, null_where
from dpca.sources.features import Column
from dpca.sources.names import is_identifier

KEY_TYPES = b"dpca.keys"


class ParquetWriter(Writer):
    FORMAT = "parquet"

    @classmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        refuse_clash(source, vector_column)

    @property
    def own_names(self) -> list[str]:
        return list(self._columns)

    @cached_property
    def _columns(self) -> dict[str, tuple[Output, Column]]:
        """For each column of the file, its output and its place in that."""
        columns = [output.features.by_column() for output in self.outputs]
        if self.vector_column:
            columns[0] = {self.vector_column: Column(0, (len(self.outputs[0].features),))}
        pairs = zip(self.outputs, columns, strict=True)
        return {name: (out, place) for out, each in pairs for name, place in each.items()}

    @property
    def keys(self) -> pa.Schema:
        return pa.schema(field for field in self.carried or () if field.name in self.partition_keys)

    @cached_property
    def _about(self) -> dict[bytes, Any]:
        """The names of folders do not tell the types of their keys."""
        keys = {KEY_TYPES: base64.b64encode(self.keys.serialize())} if self.partition_keys else {}
        return {b"dpca.model": self.model, **keys}

    def room(self, rows: int, order: Any = "F") -> dict[str, Array]:
        return super().room(rows, "C" if self.vector_column else order)

    def write(self, piece: Piece) -> Files:
        files = {name: self._file(self.table(rows)) for name, rows in self.files(piece).items()}
        return put_each(self.folder, files)

    def files(self, piece: Piece) -> dict[str, Piece]:
        return {
            posixpath.join(self.name, folder, self.file_name(rows.start)): rows
            for folder, rows in piece.by_partition()
        }

    def file_name(self, start: int) -> str:
        return f"part-{start:013}.parquet"

    def table(self, piece: Piece) -> pa.Table:
        carried = [
            to_parquet(column, piece.carried)
            for column in self.carried or ()
            if column.name not in self.partition_keys  # the folders' names hold those
        ]
        own = {
            name: self._cells(piece.values[of.name], column, of.labels)
            for name, (of, column) in self._columns.items()
        }
        values = [(pa.field(name, cells.type), cells) for name, cells in own.items()]
        fields, columns = zip(*carried, *values, strict=True)
        schema = pa.schema(fields, self.carried and self.carried.metadata)
        return pa.Table.from_arrays(columns, schema=schema)

    def _file(self, table: pa.Table) -> memoryview:
        file = pa.BufferOutputStream()
        metadata = table.schema.metadata or {}
        own = {
            name
            for name, (output, _) in self._columns.items()
            if output.dtype.kind == "f" or output is self.outputs[0]
        }
        names = [name for name in table.schema.names if name not in own]
        pq.write_table(
            table.replace_schema_metadata(metadata | self._about),
            file,
            # Ids and scores are all different, and scores do not compress.
            use_dictionary=[
                name for name in names if not is_identifier(name) and name != self.row_column
            ],
            write_statistics=names,
            compression=dict.fromkeys(names, "snappy"),
            write_page_checksum=True,
        )
        return memoryview(file.getvalue())

    def _cells(self, values: Array, column: Column, labels: Features | None) -> pa.Array:
        values = values[:, column.span]
        if labels is not None:
            distinct, which = np.unique(values.ravel(), return_inverse=True)
            texts = from_texts(labels.titles(distinct, "").tolist())
            return null_where(from_numpy(distinct < 0), texts).take(from_numpy(which))
        is_int8 = values.dtype == np.int8
        if is_int8 and self.may_lack_rows and not column.shape:
            return null_where(from_numpy(values == MISSING_INT8), from_numpy(values))
        if not (column.shape and self.may_lack_rows):
            cells = from_numpy(values)
            for size in reversed(column.shape):
                cells = pa.FixedSizeListArray.from_arrays(cells, size)
            return cells
        # Plain lists, since most releases of Arrow cannot read a null among those of fixed size.
        present = np.asarray(
            values[:, 0] != MISSING_INT8 if is_int8 else ~np.isnan(values).all(axis=1)
        )
        cells = from_numpy(values[present])
        for size in reversed(column.shape[1:]):
            cells = pa.ListArray.from_arrays(from_numpy(np.arange(0, len(cells) + 1, size)), cells)
        ends = np.r_[0, np.cumsum(present)] * column.shape[0]
        return pa.ListArray.from_arrays(from_numpy(ends), cells, mask=from_numpy(~present))
