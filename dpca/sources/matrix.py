"""Arrow columns, scalars and lists alike, as one matrix. No Python runs per row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.linalg import Array, is_single
from dpca.sources.base import wide_float
from dpca.sources.roles import is_list, item_type
from dpca.storage import Scratch

_matrix = Scratch()


def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    item = item_type(kind)
    if pa.types.is_decimal(item):
        return np.dtype(np.float64)
    return np.dtype(bool if pa.types.is_null(item) else item.to_pandas_dtype())


def list_lengths(column: pa.Array) -> Array:
    """The length of each list, or -1 where there is none."""
    column = _unwrapped(column)
    if pa.types.is_fixed_size_list(column.type):
        lengths = np.full(len(column), column.type.list_size)
    else:
        lengths = np.diff(_numbers(column.offsets))
    return np.where(_valid(column), lengths, -1) if column.null_count else lengths


def to_matrix(
    batch: pa.RecordBatch,
    widths: Mapping[str, int],
    dtype: np.dtype[Any],
    place: Callable[[int], str],
) -> Array:
    """The columns in `widths` side by side, with NaN for null. `place` describes a row."""
    panels = [_panel(batch.column(name), name, width, place) for name, width in widths.items()]
    if len(panels) == 1 and panels[0][1] is None:
        return panels[0][0]
    if not is_single(dtype):
        dtype = wide_float(*(values for values, _ in panels))
    width = sum(widths.values())
    room = _matrix.take(len(batch) * width * dtype.itemsize).view(dtype)
    # Scalar columns copy fastest into a matrix that is stored by column.
    out = room.reshape((len(batch), width), order="F" if width < 4 * len(panels) else "C")
    left = 0
    for values, present in panels:
        target = out[:, left : left + values.shape[1]]
        target[...] = values
        if present is not None:
            target[~present] = np.nan
        left += values.shape[1]
    return out


def _panel(
    column: pa.Array, name: str, width: int, place: Callable[[int], str]
) -> tuple[Array, Array | None]:
    """The values (n, width), and which of them are present unless all are."""
    if column.null_count == len(column):
        return np.zeros((len(column), width), bool), np.zeros((len(column), width), bool)
    items = column
    if is_list(column.type):
        lengths = list_lengths(column)
        if len(odd := np.flatnonzero((lengths != width) & (lengths >= 0))):
            raise InputError(
                f"Column {name!r} holds a list of {lengths[odd[0]]} values at "
                f"{place(int(odd[0]))}, "
                f"where other rows have {width}. Give every row the same length, or null."
            )
        items = _unwrapped(column).flatten()
    values = _numbers(items).reshape(-1, width)
    present = _valid(items).reshape(-1, width) if items.null_count else None
    if len(values) == len(column):
        return values, present
    rows = _valid(column)
    spread = np.zeros((len(column), width), values.dtype)
    spread_present = np.zeros(spread.shape, bool)
    spread[rows], spread_present[rows] = values, True if present is None else present
    return spread, spread_present


def _unwrapped(column: pa.Array) -> pa.Array:
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _valid(column: pa.Array) -> Array:
    return _numbers(column.is_valid()).view(bool)


def _numbers(items: pa.Array) -> Array:
    """The values without a copy, and zero under nulls. (`to_numpy` would import pandas.)"""
    if pa.types.is_decimal(items.type):
        items = items.cast(pa.string()).cast(
            pa.float64()
        )  # the direct cast is not correctly rounded
    elif pa.types.is_boolean(items.type) or pa.types.is_null(items.type):
        items = items.cast(pa.uint8())
    if items.null_count and pa.types.is_integer(items.type):
        items = items.fill_null(0)
    dtype = numpy_type(items.type)
    return np.frombuffer(
        items.buffers()[1] or b"", dtype, len(items), items.offset * dtype.itemsize
    )
