"""Parquet files in the source's partitions: the carried columns, then the results."""

from __future__ import annotations

import base64
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpca.dest.formats.base import Output, OutputFormat, Piece, Writer, open_table, refuse_clash
from dpca.dest.formats.columns import to_parquet
from dpca.dest.manifest import Files, put_each
from dpca.fs import Entry
from dpca.linalg import Array
from dpca.model.quantize import MISSING_INT8
from dpca.sources import Features, Source
from dpca.sources.arrow import from_numpy, from_texts, null_where
from dpca.sources.features import Column
from dpca.sources.names import is_identifier

if TYPE_CHECKING:
    from dpca.dest.version import Version

_KEY_TYPES = b"dpca.keys"
"""The names of folders do not tell the types of partition keys, so this metadata does."""


class ParquetWriter(Writer):
    """This writes a piece as one file in each partition that it has rows of."""

    def write(self, piece: Piece) -> Files:
        files = {name: self._encoded(self.table(rows)) for name, rows in self.files(piece).items()}
        return put_each(self.folder, files)

    def files(self, piece: Piece) -> dict[str, Piece]:
        """Give the rows of each file of a piece, by the file's name."""
        return {
            posixpath.join(self.name, folder, self.file_name(rows.start)): rows
            for folder, rows in piece.by_partition()
        }

    def file_name(self, start: int) -> str:
        return f"part-{start:013}.parquet"

    @property
    def own_names(self) -> list[str]:
        return list(self._columns)

    @cached_property
    def _columns(self) -> dict[str, tuple[Output, Column]]:
        """Give, for each column of results, its output and where it lies in that."""
        columns: dict[str, tuple[Output, Column]] = {}
        for output in self.outputs:
            own = output.features.by_column()
            if self.vector_column and output is self.outputs[0]:
                own = {self.vector_column: Column(0, (len(output.features),))}
            columns |= {name: (output, column) for name, column in own.items()}
        return columns

    @property
    def keys(self) -> pa.Schema:
        """Give the carried columns that are partition keys."""
        return pa.schema(field for field in self.carried or () if field.name in self.partition_keys)

    @cached_property
    def _metadata(self) -> dict[bytes, Any]:
        metadata: dict[bytes, Any] = {b"dpca.model": self.model_id}
        if self.partition_keys:
            metadata[_KEY_TYPES] = base64.b64encode(self.keys.serialize())
        return metadata

    def allocate(self, rows: int, order: Any = "F") -> dict[str, Array]:
        return super().allocate(rows, "C" if self.vector_column else order)

    def table(self, piece: Piece) -> pa.Table:
        """Give the contents of the file of `piece`, which lies in one partition."""
        fields = []
        columns = []
        for carried in self.carried or ():
            if carried.name not in self.partition_keys:  # the folders' names hold those
                field, cells = to_parquet(carried, piece.carried)
                fields.append(field)
                columns.append(cells)
        for name, (output, column) in self._columns.items():
            cells = self._cells(piece.values[output.name][:, column.span], column, output.labels)
            fields.append(pa.field(name, cells.type))
            columns.append(cells)
        schema = pa.schema(fields, self.carried and self.carried.metadata)
        return pa.Table.from_arrays(columns, schema=schema)

    def _encoded(self, table: pa.Table) -> memoryview:
        # Scores are all different and do not compress. Ids are all different too.
        numbers = {
            name
            for name, (output, _) in self._columns.items()
            if output.dtype.kind == "f" or output is self.outputs[0]
        }
        others = [name for name in table.schema.names if name not in numbers]
        repeating = [name for name in others if not is_identifier(name) and name != self.row_column]
        file = pa.BufferOutputStream()
        pq.write_table(
            table.replace_schema_metadata((table.schema.metadata or {}) | self._metadata),
            file,
            use_dictionary=repeating,
            write_statistics=others,
            compression=dict.fromkeys(others, "snappy"),
            write_page_checksum=True,
        )
        return memoryview(file.getvalue())

    def _cells(self, values: Array, column: Column, labels: Features | None) -> pa.Array:
        """Turn the `values` of one column into text, numbers or lists, with nulls for gaps."""
        if labels is not None:
            distinct, which = np.unique(values.ravel(), return_inverse=True)
            texts = from_texts(labels.titles(distinct, "").tolist())
            return null_where(from_numpy(distinct < 0), texts).take(from_numpy(which))
        if self.may_have_gaps and column.shape:
            return _nullable_lists(values, column.shape)
        cells = from_numpy(values)
        if self.may_have_gaps and values.dtype == np.int8:
            return null_where(from_numpy(values == MISSING_INT8), cells)
        for size in reversed(column.shape):
            cells = pa.FixedSizeListArray.from_arrays(cells, size)
        return cells


def _nullable_lists(values: Array, shape: tuple[int, ...]) -> pa.Array:
    """Make plain lists, since most releases of Arrow cannot read a null among fixed-size ones."""
    if values.dtype == np.int8:
        is_present = np.asarray(values[:, 0] != MISSING_INT8)
    else:
        is_present = np.asarray(~np.isnan(values).all(axis=1))
    cells = from_numpy(values[is_present])
    for size in reversed(shape[1:]):
        cells = pa.ListArray.from_arrays(from_numpy(np.arange(0, len(cells) + 1, size)), cells)
    ends = np.r_[0, np.cumsum(is_present)] * shape[0]
    return pa.ListArray.from_arrays(from_numpy(ends), cells, mask=from_numpy(~is_present))


class ParquetFormat(OutputFormat):
    name = "parquet"
    title = "Parquet files"
    open_hint = "pandas.read_parquet"
    writer: ClassVar[type[Writer]] = ParquetWriter
    has_columns = True

    def check(self, source: Source, vector_column: str | None) -> None:
        refuse_clash(source, vector_column)

    def open(self, version: Version, files: Mapping[str, Entry]) -> Source:
        from dpca.sources.tables.parquet import open_parquet

        committed = self.committed_files(version, files)
        return _with_key_types(open_table(version, committed, open_parquet))

    def committed_files(self, version: Version, files: Mapping[str, Entry]) -> list[Entry]:
        """List the files in the order of their rows, without those of an append under way."""
        committed = (file for file in files.values() if _first_row(file) < version.rows)
        return sorted(committed, key=_first_row)


def _first_row(file: Entry) -> int:
    return int(file.name.rpartition("part-")[2].removesuffix(".parquet"))


def _with_key_types(table: Source) -> Source:
    """Give the partition keys the types that they had in the source."""
    stored = table.metadata.get(_KEY_TYPES)
    if table.carried is None or stored is None:
        return table
    keys = {key.name: key for key in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))}
    fields = [keys.get(field.name, field) for field in table.carried]
    return replace(table, carried=pa.schema(fields, table.carried.metadata))
