"""Arrow columns, scalars and vectors alike, as one matrix. No Python runs per row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Scratch
from dpca.linalg import Array, Sparse, is_single
from dpca.sources.arrow import is_valid, to_numpy
from dpca.sources.source import wide_float
from dpca.sources.tables.vectors import Misfit, Shape, items_of, spark_rows, without_blanks

_LONG = {pa.int64(), pa.uint64()}
_PLAIN = {
    pa.float32(),
    pa.float64(),
    pa.int8(),
    pa.int16(),
    pa.int32(),
    pa.uint8(),
    pa.uint16(),
    pa.uint32(),
    *_LONG,
}

_matrix = Scratch()


class Matrix:
    """This is room for `rows` rows of the columns in `shapes`, side by side, with NaN for null."""

    def __init__(self, rows: int, shapes: Mapping[str, Shape], dtype: np.dtype[Any]) -> None:
        self._rows = rows
        self._shapes = shapes
        self._dtype = dtype
        self._has_vectors = any(shapes.values())
        self._values: Array | None = None
        self._schema = pa.schema([])
        self._types: set[pa.DataType] = set()
        self.filled = 0

    @property
    def values(self) -> Array:
        return np.zeros((self._rows, 0)) if self._values is None else self._values

    def add(self, batch: pa.RecordBatch, describe_row: Callable[[int], str]) -> None:
        """Add the rows of `batch`. Messages name a row of the matrix by `describe_row`."""
        first = self.filled
        self.filled += len(batch)
        if not self._shapes:
            return
        columns = self._at_once(batch)
        columns = columns or [
            _values_of(batch.column(name), name, shape, lambda row: describe_row(first + row))
            for name, shape in self._shapes.items()
        ]
        is_whole = len(columns) == 1 and columns[0][1] is None
        if is_whole and len(batch) == self._rows:
            self._values = columns[0][0]
            return
        if is_single(self._dtype) or (is_whole and columns[0][0].dtype == self._dtype):
            self._make_room(self._dtype, first)
        else:
            self._make_room(wide_float(*(values for values, _ in columns)), first)
        left = 0
        for values, present in columns:
            target = self.values[first : self.filled, left : left + values.shape[1]]
            target[...] = values
            if present is not None:
                target[~present] = np.nan
            left += values.shape[1]

    def _at_once(self, batch: pa.RecordBatch) -> list[tuple[Array, Array | None]]:
        """Convert many plain columns in one call to Arrow, unless that would round an integer."""
        if len(self._shapes) == 1 or self._has_vectors:
            return []
        cells = batch.select(list(self._shapes))
        if not cells.schema.equals(self._schema):
            self._schema = cells.schema
            self._types = set(cells.schema.types)
        if not self._types <= _PLAIN:
            return []
        values = cells.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        is_rounded = self._types & _LONG and np.fmax.reduce(np.abs(values), None) >= 2**53
        return [] if is_rounded else [(values, None)]

    def _make_room(self, dtype: np.dtype[Any], filled: int) -> None:
        if self._values is None:
            width = sum(map(math.prod, self._shapes.values()))
            room = _matrix.take(self._rows * width * dtype.itemsize).view(dtype)
            # Scalar columns copy fastest into a matrix that is stored by column.
            order: Any = "F" if width < 4 * len(self._shapes) else "C"
            self._values = room.reshape((self._rows, width), order=order)
        elif dtype != self._values.dtype:  # a null or a long integer has turned up
            wider = np.result_type(dtype, wide_float(self._values[:filled]), self._values)
            if wider != self._values.dtype:
                earlier = self._values
                self._values = np.empty_like(self._values, wider)
                self._values[:filled] = earlier[:filled]


class SparseMatrix:
    """This is filled as a `Matrix` is, from one column of Spark's vectors."""

    def __init__(self, rows: int, shapes: Mapping[str, Shape], dtype: np.dtype[Any]) -> None:
        ((self._name, (self._width,)),) = shapes.items()
        self._pieces: list[Sparse] = []
        self.filled = 0

    @property
    def values(self) -> Sparse:
        return Sparse.joined(self._pieces)

    def add(self, batch: pa.RecordBatch, describe_row: Callable[[int], str]) -> None:
        column = without_blanks(batch.column(self._name))
        first = self.filled
        with _locating(column, self._name, lambda row: describe_row(first + row)):
            rows = spark_rows(column.drop_null(), self._width)
        present = is_valid(column)
        ends = rows.indptr[np.append(0, np.cumsum(present))]
        self._pieces.append(Sparse(rows.data, rows.indices, ends, self._width, ~present))
        self.filled += len(batch)


@contextmanager
def _locating(column: pa.Array, name: str, describe_row: Callable[[int], str]) -> Iterator[None]:
    """Turn a `Misfit`, which counts only rows that are not null, into a message with its row."""
    try:
        yield
    except Misfit as misfit:
        row = int(np.flatnonzero(is_valid(column))[misfit.row])
        raise InputError(
            f"At {describe_row(row)}, column {name!r} holds {misfit.reason}. Correct it or make it "
            "null. If the column is not a feature, name it in `exclude`."
        ) from None


def _values_of(
    column: pa.Array, name: str, shape: Shape, describe_row: Callable[[int], str]
) -> tuple[Array, Array | None]:
    """Give the values (n, width), and which of them are present unless all are."""
    if shape:
        column = without_blanks(column)
    items = column
    width = math.prod(shape)
    if column.null_count == len(column):
        return np.zeros((len(column), width), bool), np.zeros((len(column), width), bool)
    if shape:
        with _locating(column, name, describe_row):
            items = items_of(column.drop_null() if column.null_count else column, shape)
    values = to_numpy(items).reshape(-1, width)
    present = is_valid(items).reshape(-1, width) if items.null_count else None
    if len(values) == len(column):
        return values, present
    rows = is_valid(column)
    spread = np.zeros((len(column), width), values.dtype)
    spread_present = np.zeros(spread.shape, bool)
    spread[rows] = values
    spread_present[rows] = True if present is None else present
    return spread, spread_present
