"""The rows of a block of a table, in batches of one length whatever its files and row groups."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources.source import Batch, Reader, wide_float
from dpca.sources.tables.arrow import from_numpy, from_texts
from dpca.sources.tables.matrix import to_matrix
from dpca.sources.tables.table import Part
from dpca.sources.tables.vectors import Shape

_FILES_IN_FLIGHT = 16


class _Slice(NamedTuple):
    part: Part
    cells: pa.RecordBatch


@dataclass(frozen=True)
class TableReader(Reader):
    parts: Sequence[tuple[int, Part]]
    """Each with the row of the source at which it begins."""
    start: int
    stop: int
    batch_rows: int
    shapes: Mapping[str, Shape]
    dtype: np.dtype[Any]
    take: list[int] | None
    carried: pa.Schema | None

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        carried, start = self.carried if carry else None, self.start
        wanted = dict.fromkeys([*self.shapes, *([] if carried is None else carried.names)])
        for slices in _gathered(self._slices(list(wanted)), self.batch_rows):
            starts = accumulate((len(cells) for _, cells in slices), initial=start)
            folders = zip(starts, (part.partition for part, _ in slices), strict=False)
            partitions = [next(run) for _, run in groupby(folders, lambda pair: pair[1])]
            values, beside = self._joined(slices, start, carried)
            values = values if self.take is None else values.take(self.take, axis=1)
            yield Batch(start, values, beside, partitions)
            start += len(values)

    def _slices(self, wanted: Sequence[str]) -> Iterator[_Slice]:
        schemas = {id(part.schema): part.schema for _, part in self.parts}
        stored = {key: set(schema.names) for key, schema in schemas.items()}
        columns = {key: [name for name in wanted if name in stored[key]] for key in schemas}

        def read(first: int, part: Part) -> Iterator[_Slice]:
            span = max(self.start - first, 0), min(self.stop - first, part.edges[-1])
            batches = part.read(columns[id(part.schema)], *span, self.batch_rows)
            return (_Slice(part, cells) for cells in batches)

        reads = [read(*pair) for pair in self.parts]
        if self.parts[0][1].is_remote and self.stop - self.start <= self.batch_rows:
            with ThreadPoolExecutor(_FILES_IN_FLIGHT) as pool:
                return chain.from_iterable(list(pool.map(list, reads)))
        return chain.from_iterable(reads)

    def _joined(
        self, slices: Sequence[_Slice], start: int, carried: pa.Schema | None
    ) -> tuple[Array, pa.Table | None]:
        """Files with the same columns are converted together, which costs as little as one."""
        runs = [list(run) for _, run in groupby(slices, lambda each: id(each.part.schema))]
        matrices, tables = [], []
        for run in runs:
            batches = [cells for _, cells in run]
            cells = pa.concat_batches(batches) if len(run) > 1 else batches[0]
            values = to_matrix(cells, self.shapes, self.dtype, partial(self._place_after, start))
            matrices.append(values.copy() if len(runs) > 1 else values)
            tables += [] if carried is None else [_carry(run, cells, carried)]
            start += len(values)
        if len(runs) > 1:
            is_mixed = len({values.dtype for values in matrices}) > 1
            values = np.concatenate(matrices, dtype=wide_float(*matrices) if is_mixed else None)
        return values, pa.concat_tables(tables) if tables else None

    def _place_after(self, start: int, offset: int) -> str:
        return self.place(start + offset)

    def place(self, row: int) -> str:
        first, part = self.parts[bisect_right(self.parts, row, key=lambda pair: pair[0]) - 1]
        return part.place(row - first)


def _gathered(slices: Iterable[_Slice], rows: int) -> Iterator[list[_Slice]]:
    gathered, room = list[_Slice](), rows
    for part, cells in slices:
        while len(cells) >= room:
            yield [*gathered, _Slice(part, cells.slice(0, room))]
            gathered, room, cells = [], rows, cells.slice(room)
        if len(cells):
            gathered.append(_Slice(part, cells))
            room -= len(cells)
    if gathered:
        yield gathered


def _carry(run: Sequence[_Slice], cells: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    columns, part, stored = [], run[0].part, set(cells.schema.names)
    for name, kind in zip(schema.names, schema.types, strict=True):
        if name in part.keys:
            column = _key_column(run, name, name in stored)
        else:
            column = cells.column(name) if name in stored else pa.nulls(len(cells), kind)
        try:
            columns.append(column if column.type == kind else column.cast(kind))
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} of {part.label} cannot be widened to the {kind} of the other "
                f"parts: {error}. Write every part with one type."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def _key_column(run: Sequence[_Slice], name: str, is_stored: bool) -> pa.Array:
    for part, cells in run if is_stored else ():
        if len(cells.column(name).unique()) > 1:
            raise InputError(
                f"Column {name!r} of {part.label} varies, although its folder gives it one "
                "value. Rename the column or the folders."
            )
    keys = [part.keys[name] for part, _ in run]
    texts = pa.concat_arrays([from_texts([key or "" for key in keys]), pa.nulls(1, pa.string())])
    places = [len(keys) if key is None else place for place, key in enumerate(keys)]
    return texts.take(from_numpy(np.repeat(places, [len(cells) for _, cells in run])))
