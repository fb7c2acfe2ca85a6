"""Distributions as counts below fixed cuts, to compare samples without assuming their shape."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpca.linalg.rows import Array

_CUTS = 32
# Each cut is counted on both sides, so that rounding never moves a repeated value across it.
_MARGIN = np.float32(1e-4)


@dataclass(frozen=True)
class Counts:
    """How many of `rows` rows lie below each side of each cut, (columns, 2 * cuts)."""

    rows: int
    below: Array

    @classmethod
    def of(cls, values: Array, cuts: Array) -> Counts:
        """Count `values` (n, columns), which are on a scale of about one."""
        sides = np.hstack([cuts - _MARGIN, cuts + _MARGIN])
        ordered = np.sort(values.T.astype(np.float32, order="C"), axis=1)
        below = np.array([np.searchsorted(*pair) for pair in zip(ordered, sides, strict=True)])
        return cls(len(values), below.astype(np.min_scalar_type(len(values))))

    def merge(self, other: Counts) -> Counts:
        return Counts(self.rows + other.rows, self.below.astype(np.int64) + other.below)

    def distance(self, other: Counts) -> Array:
        """Kuiper's distance per column: the most by which the share of any interval differs."""
        gap = self.below / self.rows - other.below / other.rows
        distance: Array = gap.max(axis=1, initial=0) - gap.min(axis=1, initial=0)
        return distance


def quantile_cuts(values: Array) -> Array:
    """Evenly spaced order statistics of each column of `values`, (columns, cuts)."""
    places = ((np.arange(_CUTS) + 0.5) * len(values) / _CUTS).astype(np.intp)
    return np.sort(values.T.astype(np.float32, order="C"), axis=1)[:, places]


def chance_distance(first: int, second: int, probability: float) -> float:
    """The distance that two samples of one distribution exceed with at most `probability`."""
    size = first * second / (first + second)
    # Kuiper's tail is 2 (4 x^2 - 1) exp(-2 x^2); a few rounds of substitution solve it.
    squared = 4.0
    for _ in range(8):
        squared = np.log(2 * (4 * squared - 1) / probability) / 2
    return float(np.sqrt(squared / size))
