"""Arrow columns, scalars and vectors alike, as one matrix. No Python runs per row."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Scratch
from dpca.linalg import Array, is_single
from dpca.sources.source import wide_float
from dpca.sources.tables.arrow import is_valid, to_numpy
from dpca.sources.tables.vectors import Misfit, Shape, items_of, without_blanks

_matrix = Scratch()


def to_matrix(
    batch: pa.RecordBatch,
    shapes: Mapping[str, Shape],
    dtype: np.dtype[Any],
    place: Callable[[int], str],
) -> Array:
    """The columns in `shapes` side by side, with NaN for null. `place` describes a row."""
    columns = [_values_of(batch.column(name), name, shape, place) for name, shape in shapes.items()]
    if len(columns) == 1 and columns[0][1] is None:
        return columns[0][0]
    if not is_single(dtype):
        dtype = wide_float(*(values for values, _ in columns))
    width = sum(values.shape[1] for values, _ in columns)
    room = _matrix.take(len(batch) * width * dtype.itemsize).view(dtype)
    # Scalar columns copy fastest into a matrix that is stored by column.
    out = room.reshape((len(batch), width), order="F" if width < 4 * len(columns) else "C")
    left = 0
    for values, present in columns:
        target = out[:, left : left + values.shape[1]]
        target[...] = values
        if present is not None:
            target[~present] = np.nan
        left += values.shape[1]
    return out


def _values_of(
    column: pa.Array, name: str, shape: Shape, place: Callable[[int], str]
) -> tuple[Array, Array | None]:
    """The values (n, width), and which of them are present unless all are."""
    items = column = without_blanks(column) if shape else column
    width = math.prod(shape)
    if column.null_count == len(column):
        return np.zeros((len(column), width), bool), np.zeros((len(column), width), bool)
    if shape:
        try:
            items = items_of(column.drop_null() if column.null_count else column, shape)
        except Misfit as misfit:
            row = int(np.flatnonzero(is_valid(column))[misfit.row])
            raise InputError(
                f"At {place(row)}, column {name!r} holds {misfit.reason}. Correct it or make it "
                "null. If the column is not a feature, name it in --exclude."
            ) from None
    values = to_numpy(items).reshape(-1, width)
    present = is_valid(items).reshape(-1, width) if items.null_count else None
    if len(values) == len(column):
        return values, present
    rows = is_valid(column)
    spread = np.zeros((len(column), width), values.dtype)
    spread_present = np.zeros(spread.shape, bool)
    spread[rows], spread_present[rows] = values, True if present is None else present
    return spread, spread_present
