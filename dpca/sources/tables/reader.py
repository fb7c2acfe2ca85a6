"""The rows of a block of a table, in batches of one length whatever its files and row groups."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources.arrow import from_texts, without_empty
from dpca.sources.condition import Condition
from dpca.sources.ranges import RowRanges
from dpca.sources.source import Batch, Reader, taken_columns
from dpca.sources.tables.matrix import Matrix, SparseMatrix
from dpca.sources.tables.table import TablePart
from dpca.sources.tables.vectors import Shape

Slice = tuple[TablePart, pa.RecordBatch]

_FILES_IN_FLIGHT = 16
_SLICE_VALUES = 2**18
_JOINED_BYTES = 2**19


@dataclass(frozen=True)
class TableReader(Reader):
    parts: Sequence[tuple[int, TablePart]]
    """Each part comes with the row of the source at which it begins."""
    start: int
    stop: int
    batch_rows: int
    shapes: Mapping[str, Shape]
    dtype: np.dtype[Any]
    take: list[int] | None
    carried: pa.Schema | None
    auxiliary: pa.Schema | None = None
    is_sparse: bool = False

    @property
    def batch_count(self) -> int:
        return -(-(self.stop - self.start) // self.batch_rows)

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        schemas = self.carried if carry else None, self.auxiliary
        names = [field.name for schema in schemas for field in schema or ()]
        slices = self._slices([*dict.fromkeys([*self.shapes, *names])])
        cells = None
        new_matrix = SparseMatrix if self.is_sparse else Matrix
        for start in range(self.start, self.stop, self.batch_rows):
            rows = min(self.batch_rows, self.stop - start)
            matrix: Any = new_matrix(rows, self.shapes, self.dtype)
            partitions: list[tuple[int, str]] = []
            beside: list[Slice] = []
            while matrix.filled < rows:
                if not cells:
                    part, cells = next(slices)
                taken = cells[: rows - matrix.filled]
                cells = cells[rows - matrix.filled :]
                if not partitions or partitions[-1][1] != part.partition:
                    partitions.append((start + matrix.filled, part.partition))
                matrix.add(taken, partial(self._describe_row_after, start))
                if names:
                    beside.append((part, _only(taken, names)))
            values = matrix.values if self.take is None else taken_columns(matrix.values, self.take)
            carried, auxiliary = (
                schema and pa.Table.from_batches([_carry(c, p, schema) for p, c in beside])
                for schema in schemas
            )
            yield Batch(start, values, carried, partitions, auxiliary=auxiliary)

    def matching(self, condition: Condition) -> Iterator[Array]:
        for start, stop in RowRanges.between(self.start, self.stop) - self._ruled_out(condition):
            parts = [(at, p) for at, p in self.parts if at < stop and start < at + p.edges[-1]]
            narrowed = replace(self, parts=parts, start=start, stop=stop)
            yield from Reader.matching(narrowed, condition)

    def _ruled_out(self, condition: Condition) -> RowRanges:
        """Find the row groups whose partition values or statistics show that no row can match."""
        assert self.auxiliary is not None
        groups = {
            (max(first + low, self.start), min(first + high, self.stop)): (part, number)
            for first, part in self.parts
            for number, (low, high) in enumerate(pairwise(part.edges))
            if max(first + low, self.start) < min(first + high, self.stop)
        }
        bounds = {}
        for name, kind in zip(self.auxiliary.names, self.auxiliary.types, strict=True):
            pairs = [part.bounds(name, number) for part, number in groups.values()]
            with suppress(pa.ArrowException):
                bounds[name] = [
                    _typed([pair and pair[end] for pair in pairs], kind) for end in (0, 1)
                ]
        may_hold = condition.may_hold(bounds) if bounds else np.ones(len(groups), bool)
        return RowRanges.of(rows for rows, may in zip(groups, may_hold, strict=True) if not may)

    def _slices(self, wanted: Sequence[str]) -> Iterator[Slice]:
        schemas = {id(part.schema): part.schema for _, part in self.parts}
        stored = {key: set(schema.names) for key, schema in schemas.items()}
        columns = {key: [name for name in wanted if name in stored[key]] for key in schemas}
        width = sum(map(math.prod, self.shapes.values()))
        # Vectors decode fastest within the cache. Each of many columns has its cost per slice.
        has_vectors = width >= max(4 * len(self.shapes), 1) and not self.is_sparse
        rows = -(-_SLICE_VALUES // width) if has_vectors else self.batch_rows

        def read(first: int, part: TablePart) -> Iterator[Slice]:
            span = max(self.start - first, 0), min(self.stop - first, part.edges[-1])
            if not columns[id(part.schema)]:  # its folder tells all that is wanted
                yield part, pa.record_batch({"": pa.nulls(span[1] - span[0])})
                return
            for cells in part.read(columns[id(part.schema)], *span, min(rows, self.batch_rows)):
                yield part, cells

        reads = [read(*pair) for pair in self.parts]
        if (
            len(reads) > 1
            and self.parts[0][1].is_remote
            and self.stop - self.start <= self.batch_rows
        ):
            with ThreadPoolExecutor(_FILES_IN_FLIGHT) as pool:
                return _joined(chain.from_iterable(list(pool.map(list, reads))))
        return _joined(chain.from_iterable(reads))

    def _describe_row_after(self, start: int, offset: int) -> str:
        return self.describe_row(start + offset)

    def describe_row(self, row: int) -> str:
        first, part = self.parts[bisect_right(self.parts, row, key=lambda pair: pair[0]) - 1]
        return part.describe_row(row - first)


def _only(cells: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    """Keep only `names`, so that the features are freed.

    One column stays in any case, to tell the length.
    """
    stored = [name for name in dict.fromkeys(names) if cells.schema.get_field_index(name) >= 0]
    return cells.select(stored) if stored else pa.record_batch({"": pa.nulls(len(cells))})


def _typed(values: Sequence[object], kind: pa.DataType) -> pa.Array:
    texts = from_texts(["" if value is None else str(value) for value in values])
    return without_empty(texts).cast(kind.value_type if pa.types.is_dictionary(kind) else kind)


def _joined(slices: Iterable[Slice]) -> Iterator[Slice]:
    """Join the batches of small files that are alike, since one is converted as quickly as each."""
    for _, group in groupby(slices, lambda pair: (id(pair[0].schema), pair[0].partition)):
        waiting: list[pa.RecordBatch] = []
        size = 0
        most = None
        for part, cells in group:
            if most is None:  # each file numbers its categories in its own way
                most = 0 if "dictionary<" in str(cells.schema.types) else _JOINED_BYTES
            waiting.append(cells)
            size += cells.get_total_buffer_size()
            if size >= most:
                yield part, pa.concat_batches(waiting) if len(waiting) > 1 else cells
                waiting = []
                size = 0
        if waiting:
            yield part, pa.concat_batches(waiting) if len(waiting) > 1 else cells


def _carry(cells: pa.RecordBatch, part: TablePart, schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        is_stored = cells.schema.get_field_index(name) >= 0
        if name in part.keys:
            key = part.keys[name]
            column = pa.nulls(1, pa.string()) if key is None else from_texts([key])
            column = pa.repeat(column[0], len(cells))
            if is_stored and len(cells.column(name).unique()) > 1:
                raise InputError(
                    f"Column {name!r} of {part.label} varies, although its folder gives it one "
                    "value. Rename the column or the folders."
                )
        else:
            column = cells.column(name) if is_stored else pa.nulls(len(cells), kind)
        try:
            columns.append(column if column.type == kind else column.cast(kind))
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} of {part.label} cannot be widened to the {kind} of the other "
                f"parts: {error}. Write every part with one type."
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)
