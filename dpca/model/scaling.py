"""What is done to a row's own numbers: scaling to a total, logarithms, scaling to unit length."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dpca.fs import Scratch
from dpca.linalg import Array, Sparse, float_dtype, row_sums

_unit = Scratch()


def to_total(values: Any, total: float, sums: Array | None) -> Any:
    """`sums` are those of the rows, if they have had more columns. A sum of zero stays so."""
    sums = row_sums(values) if sums is None else sums
    factors = total / np.where((sums == 0) | np.isinf(sums), total, sums)
    if isinstance(values, Sparse):
        return replace(values, data=values.data * values.by_value(factors))
    return values * factors[:, None]


def signed_log1p(values: Any) -> Any:
    """In float64: float32 would lose the differences between large values."""
    if isinstance(values, Sparse):
        return replace(values, data=signed_log1p(values.data))
    logs = np.abs(values, dtype=float)
    return np.copysign(np.log1p(logs, out=logs), values, out=logs)


def unit_rows(values: Any, *, float32: bool) -> Any:
    """Scale each row to unit length: in float64, unless the rows are `float32` and that will do.

    A row of zeros has no direction, and so is missing. The next call overwrites the result.
    """
    kind = float_dtype(values.dtype) if float32 else np.dtype(np.float64)
    if isinstance(values, Sparse):
        finite = np.nan_to_num(values.data, posinf=0, neginf=0)
        lengths = np.sqrt(values.row_sums(np.square(finite, dtype=float)))
        data = values.data / values.by_value(np.where(lengths > 0, lengths, 1))
        absent = values.absent_rows | (values.row_sums(np.abs(values.data) > 0) == 0)
        return replace(values, data=data.astype(kind), absent=absent)
    out: Array = _unit.array(values.shape, kind)
    if values.dtype != kind or not values.flags.c_contiguous:
        out[...], values = values, out
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.vecdot(values, values))
        odd = np.flatnonzero(~((lengths > 1e-12) & (lengths < 1e12)))
        rows = values[odd].astype(float)
        np.divide(values, lengths[:, None], out=out)
        if len(odd):  # their gaps and infinities stay as they are, to be found
            finite = np.where(np.isfinite(rows), rows, 0)
            largest = np.abs(finite).max(axis=1, keepdims=True)
            out[odd] = rows / largest / np.linalg.norm(finite / largest, axis=1, keepdims=True)
            out[odd] = np.where(np.isinf(rows), rows, out[odd])
    return out
