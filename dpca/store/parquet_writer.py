"""Parquet files in the source's partitions: the carried columns, then the values."""

from __future__ import annotations

import posixpath
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources import Source
from dpca.store.columns import to_parquet
from dpca.store.manifest import Files, put
from dpca.store.writer import Piece, Writer


class ParquetWriter(Writer):
    FORMAT = "parquet"

    @classmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        taken = re.escape(vector_column) if vector_column else r"pc[1-9]\d*"
        for name in source.carried_names:
            if re.fullmatch(taken, name, re.IGNORECASE):
                raise InputError(
                    f"Column {name!r} of {source.label} would clash with the scores. Name those "
                    "with --vector-column, or choose the columns to carry with --keep."
                )

    def room(self, rows: int) -> Array:
        return np.empty((rows, len(self.columns)), self.dtype, "C" if self.vector_column else "F")

    def write(self, piece: Piece) -> Files:
        carried = [
            to_parquet(column, piece.carried)
            for column in self.carried or ()
            if column.name not in self.partition_keys  # the folders' names hold those
        ]
        values = [
            (pa.field(name, cells.type), cells) for name, cells in self._columns(piece.values)
        ]
        fields, columns = zip(*carried, *values, strict=True)
        schema = pa.schema(fields, self.carried and self.carried.metadata)
        file = pa.BufferOutputStream()
        names = [field.name for field, _ in carried]
        pq.write_table(
            pa.Table.from_arrays(columns, schema=schema),
            file,
            # Scores are all different and do not compress.
            use_dictionary=names,
            write_statistics=names,
            compression=dict.fromkeys(names, "snappy"),
            write_page_checksum=True,
        )
        name = posixpath.join(self.name, piece.partition, f"part-{piece.start:013}.parquet")
        return put(self.folder, name, memoryview(file.getvalue()))

    def _columns(self, values: Array) -> list[tuple[str, pa.Array]]:
        columns = []
        for name, span in (
            {self.vector_column: slice(None)} if self.vector_column else self.columns.by_column()
        ).items():
            flat = np.ascontiguousarray(values[:, span]).reshape(-1)
            cells = pa.Array.from_buffers(
                pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)]
            )
            if isinstance(span, slice):
                cells = pa.FixedSizeListArray.from_arrays(cells, len(flat) // len(values))
            columns.append((name, cells))
        return columns
