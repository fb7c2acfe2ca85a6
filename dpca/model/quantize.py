"""Scores in fewer bytes, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, float_dtype
from dpca.model.fitted import Fitted
from dpca.model.preprocess import RowLocator
from dpca.sources import Batch

LARGEST_INT8 = 127
MISSING_INT8 = -128
_SMALLEST_FLOAT16 = 2.0**-14


def is_short(dtype: np.dtype[Any]) -> bool:
    """Whether scores are computed in another type, and then rounded to this."""
    return dtype.itemsize < 4


def computed_dtype(scores: np.dtype[Any]) -> np.dtype[Any]:
    """Of what is made from such scores."""
    return float_dtype(np.dtype(np.float32) if scores == np.int8 else scores)


class Storing:
    """Room for the `scores` of a batch, which `finish` brings to `out`."""

    def __init__(self, model: Fitted, batch: Batch, out: Array, place: RowLocator) -> None:
        self._model = model
        self._out = out
        self._place = lambda row: place(batch.start + row)
        kind = float_dtype(batch.values.dtype)
        self.scores = np.empty_like(out, kind) if is_short(out.dtype) else out

    def finish(self) -> int:
        """Returns how many values were clipped."""
        is_done = self.scores is self._out
        return 0 if is_done else _round_into(self._out, self.scores, self._model, self._place)


def _round_into(out: Array, scores: Array, model: Fitted, place: RowLocator) -> int:
    """It spoils `scores`."""
    if out.dtype == np.int8:
        np.rint(np.divide(scores, model.int8_scale, out=scores), out=scores)
        clipped = int(np.count_nonzero(np.abs(scores) > LARGEST_INT8))
        np.clip(scores, -LARGEST_INT8, LARGEST_INT8, out=scores)
        out[...] = np.fmax(scores, MISSING_INT8, out=scores)  # which takes that for NaN
        return clipped
    if model.score_peak < _SMALLEST_FLOAT16:
        raise InputError(
            f"The scores stay below about {model.score_peak:.0e}, where float16 has few digits. "
            "Use `dtype='int8'` or float32, or `standardize`."
        )
    with np.errstate(over="ignore"):
        out[...] = scores
    if np.fmax.reduce(np.abs(scores), axis=None, initial=0) > 65504 and np.isinf(out).any():
        row, column = np.argwhere(np.isinf(out))[0].tolist()
        raise InputError(
            f"The score pc{column + 1} of {place(row)} is {scores[row, column]:.3g}, and float16 "
            "ends at 65,504. Use `dtype='float32'`, or `standardize`."
        )
    return 0


def rounded(
    scores: Array, dtype: np.dtype[Any], model: Fitted, place: RowLocator
) -> tuple[Array, int]:
    if not is_short(dtype):
        return scores.astype(dtype, copy=False), 0
    return (out := np.empty(scores.shape, dtype)), _round_into(out, scores, model, place)


def _are_steps(scores: Array) -> bool:
    return not np.any((np.abs(scores - np.rint(scores)) > 0) | (np.abs(scores) > -MISSING_INT8))


def unrounded(scores: Array, stored: np.dtype[Any], model: Fitted) -> Array:
    """In the units of the projection. Nulls, lists and indexes turn int8 into other types."""
    if stored != np.int8 and not (model.dtype == "int8" and _are_steps(scores)):
        return scores
    floats = scores.astype(np.float32) * np.float32(model.int8_scale)
    return np.where(scores == MISSING_INT8, np.nan, floats)
