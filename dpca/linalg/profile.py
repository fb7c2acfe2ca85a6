"""Distributions as counts below fixed cuts, to compare samples without assuming their shape."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpca.linalg.products import Array

_CUTS = 32
# Each cut is counted on both sides, so that rounding never moves a repeated value across it.
_MARGIN = np.float32(1e-4)


@dataclass(frozen=True)
class Marginals:
    """These are the sorted values of each column of a sample, (columns, n).

    They no longer form rows.
    """

    values: Array

    @classmethod
    def of(cls, rows: Array) -> Marginals:
        return cls(np.sort(rows.T.astype(np.float32, order="C"), axis=1))

    def merge(self, other: Marginals) -> Marginals:
        return Marginals(np.sort(np.hstack([self.values, other.values]), axis=1))

    def quantiles(self) -> Array:
        """Give evenly spaced order statistics, (columns, cuts)."""
        positions = (np.arange(_CUTS) + 0.5) * self.values.shape[1] / _CUTS
        return self.values[:, positions.astype(np.intp)]

    def counts(self, cuts: Array) -> Counts:
        """Count the values below each side of each cut. They must be on a scale of about one."""
        rows = self.values.shape[1]
        sides = np.hstack([cuts - _MARGIN, cuts + _MARGIN])
        if rows < 256 and rows * sides.size < 2**24:  # all pairs at once beat a search per column
            are_below = self.values.T.copy()[:, None] < sides.T.copy()
            return Counts(rows, are_below.view(np.uint8).sum(axis=0, dtype=np.uint8).T)
        below = np.array([np.searchsorted(*pair) for pair in zip(self.values, sides, strict=True)])
        return Counts(rows, below.astype(np.min_scalar_type(rows)))


@dataclass(frozen=True)
class Counts:
    """These count (columns, 2 * cuts) the `rows` that lie below each side of each cut."""

    rows: int
    below: Array

    def merge(self, other: Counts) -> Counts:
        rows = self.rows + other.rows
        return Counts(rows, self.below.astype(np.min_scalar_type(rows)) + other.below)

    @property
    def shares(self) -> Array:
        return self.below / self.rows


def kuiper(gap: Array) -> Array:
    """Give, from the `gap` between two `shares`, the most by which any interval's share differs."""
    distance: Array = gap.max(axis=1, initial=0) - gap.min(axis=1, initial=0)
    return distance


def chance_distance(first: int, second: int, probability: float) -> float:
    """Give the distance that two samples of one law exceed with at most `probability`."""
    size = first * second / (first + second)
    # Kuiper's tail is 2 (4 x^2 - 1) exp(-2 x^2); a few rounds of substitution solve it.
    squared = 4.0
    for _ in range(8):
        squared = np.log(2 * (4 * squared - 1) / probability) / 2
    return float(np.sqrt(squared / size))
