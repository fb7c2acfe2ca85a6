"""Rounding scores to int8 or float16, and reading them back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, float_dtype
from dpca.model.preprocess import RowLocator

if TYPE_CHECKING:
    from dpca.model.model import Model

LARGEST_INT8 = 127
MISSING_INT8 = -128
_SMALLEST_FLOAT16 = 2.0**-14
_LARGEST_FLOAT16 = 65504


def is_short(dtype: np.dtype[Any]) -> bool:
    """Tell whether scores are computed in another type, and then rounded to this one."""
    return dtype.itemsize < 4


def computed_dtype(scores: np.dtype[Any]) -> np.dtype[Any]:
    """Give the type of the rows that are reconstructed from scores of that type."""
    return float_dtype(np.dtype(np.float32) if scores == np.int8 else scores)


def score_peak(model: Model) -> float:
    """Give a size that hardly a score exceeds: five standard deviations beyond the mean of any."""
    with np.errstate(all="ignore"):
        squares = model.explained_variance / model.score_scale**2
        means = np.abs(model.components @ (model.uncentred / model.scale)) / model.score_scale
        peak = np.max(means + 5 * np.sqrt(np.maximum(squares - means**2, 0)))
        return float(min(peak / np.sqrt(squares.sum()), 1) if model.cosine else peak)


def round_into(out: Array, scores: Array, model: Model, describe_row: RowLocator) -> int:
    """Write `scores` to `out`, which is int8 or float16, and count the values that were clipped."""
    if out.dtype == np.int8:
        steps = scores / model.int8_scale
        np.rint(steps, out=steps)
        clipped = int(np.count_nonzero(np.abs(steps) > LARGEST_INT8))
        np.clip(steps, -LARGEST_INT8, LARGEST_INT8, out=steps)
        out[...] = np.fmax(steps, MISSING_INT8, out=steps)  # fmax puts that in place of NaN
        return clipped
    if (peak := score_peak(model)) < _SMALLEST_FLOAT16:
        raise InputError(
            f"The scores stay below about {peak:.0e}, where float16 has few digits. "
            "Use `dtype='int8'` or float32, or `standardize`."
        )
    with np.errstate(over="ignore"):
        out[...] = scores
    largest = np.fmax.reduce(np.abs(scores), axis=None, initial=0)
    if largest > _LARGEST_FLOAT16 and np.isinf(out).any():
        row, column = np.argwhere(np.isinf(out))[0].tolist()
        raise InputError(
            f"The score pc{column + 1} of {describe_row(row)} is {scores[row, column]:.3g}, and "
            "float16 ends at 65,504. Use `dtype='float32'`, or `standardize`."
        )
    return 0


def rounded(scores: Array, dtype: np.dtype[Any], model: Model) -> tuple[Array, int]:
    """Give `scores` as that type, and the count of the values that were clipped."""
    if not is_short(dtype):
        return scores.astype(dtype, copy=False), 0
    out = np.empty(scores.shape, dtype)
    clipped = round_into(out, scores, model, "row {}".format)
    return out, clipped


def unrounded(scores: Array, stored: np.dtype[Any], model: Model) -> Array:
    """Give scores that were `stored` as some type in the units of the projection."""
    # Nulls, lists and indexes turn int8 into other types, so the values are looked at too.
    is_int8 = stored == np.int8 or (model.dtype == "int8" and _could_be_int8(scores))
    if not is_int8:
        return scores
    floats = scores.astype(np.float32) * np.float32(model.int8_scale)
    return np.where(scores == MISSING_INT8, np.nan, floats)


def _could_be_int8(scores: Array) -> bool:
    has_fraction = np.abs(scores - np.rint(scores)) > 0
    is_too_large = np.abs(scores) > -MISSING_INT8
    return not np.any(has_fraction | is_too_large)
