"""Centring without loss: rows of any real dtype become tiles of floats around an origin."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_GLIMPSED = 31


@dataclass(frozen=True)
class Mean:
    """A mean as the unevaluated sum of two float64 vectors.

    One float64 near 1e9 is only good to 1e-7, too coarse to subtract two means that are close.
    """

    origin: Array
    offset: Array

    def minus(self, other: Mean) -> Array:
        difference: Array = (self.origin - other.origin) + (self.offset - other.offset)
        return difference

    def moved(self, step: Array) -> Mean:
        """This mean plus `step`, with the origin as near to it as float64 allows."""
        offset = self.offset + step
        origin = self.origin + offset
        absorbed = origin - self.origin  # Knuth's two-sum
        return Mean(origin, (self.origin - (origin - absorbed)) + (offset - absorbed))


@dataclass(frozen=True)
class Rows:
    """The rows of `values` (n, d) at the indices `keep`, with `fill` (d,) in place of NaN."""

    values: Array
    keep: Array | None = None
    fill: Array | None = None

    def __len__(self) -> int:
        return len(self.values if self.keep is None else self.keep)

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def first(self, count: int) -> Rows:
        if self.keep is None:
            return replace(self, values=self.values[:count])
        return replace(self, keep=self.keep[:count])

    def spread(self, count: int) -> Rows:
        """At most `count` of the rows, evenly spaced."""
        picks = np.linspace(0, len(self) - 1, min(len(self), count)).astype(np.intp)
        return replace(self, keep=picks if self.keep is None else self.keep[picks])

    def glimpse(self) -> Array:
        """A few of the rows, evenly spaced, in float64."""
        return next(self.spread(_GLIMPSED).tiles(np.zeros(self.width), _GLIMPSED))

    def typical(self) -> Array:
        """A value from the middle of each column. A constant one centres on it to exact zeros."""
        ordered = np.sort(self.glimpse(), axis=0)
        middle: Array = ordered[len(ordered) // 2].copy()
        return middle

    def tiles(self, origin: Array, size: int) -> Iterator[Array]:
        """The rows minus `origin`, in its dtype, `size` at a time. Each overwrites the last."""
        buffer = np.empty((min(size, len(self)), self.width), origin.dtype)
        for start in range(0, len(self), size):
            span = slice(start, start + size)
            values = self.values[span if self.keep is None else self.keep[span]]
            tile = buffer[: len(values)]
            _subtract(values, origin, tile)
            if self.fill is not None:
                np.copyto(tile, self.fill - origin, where=np.isnan(values))
            yield tile


def _subtract(values: Array, origin: Array, out: Array) -> None:
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # float64 holds 53 of the 64 bits, so the low 11 join after the large parts have cancelled.
        low = values & 0x7FF
        np.subtract(values - low, origin, out=out)
        out += low
    elif values.itemsize >= out.itemsize:
        np.subtract(values, origin, out=out)
    else:
        np.copyto(out, values)  # two plain loops beat one that casts as it goes
        out -= origin
