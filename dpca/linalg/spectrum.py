"""Where every solver ends: variances, rank, selection and signs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.linalg.rows import Array
from dpca.linalg.summaries import EPS, Summary

# Measured errors of a variance stay under a quarter of this times the total variance.
ROUNDING = 16 * EPS
_THRESHOLD_SLACK = 1e-12
_EQUAL_LOADINGS = 1e-8


def tolerance(dtype: np.dtype[Any]) -> float:
    """The promised relative accuracy of every kept variance."""
    return 1e-6 if dtype.kind == "f" and dtype.itemsize <= 4 else 1e-9


@dataclass(frozen=True)
class Spectrum:
    """Every principal component of the columns that vary, largest first."""

    variances: Array
    """(m,), where m = min(n - 1, columns that vary)."""
    axes: Array
    """(m, columns that vary)."""
    constant: Array
    """(d,) mask of the columns that do not vary."""
    scale: Array
    """(d,) what each column is divided by."""
    total: float
    noise: float
    """The variance that the solver's own rounding can produce."""
    squared: bool
    """Whether the solver squared the data, and so resolves less than an SVD."""
    rank: int
    """How many components stand above rounding, the solver's and the stored values'."""

    @classmethod
    def of(
        cls, summary: Summary, dtype: np.dtype[Any], *, standardize: bool, ddof: int
    ) -> Spectrum:
        """Decompose `summary`, whose rows were stored as `dtype`."""
        divisor = summary.count - ddof
        mean = summary.mean.origin + summary.mean.offset
        deviation = np.sqrt(np.maximum(summary.squares(), 0) / divisor)
        resolution = float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
        # Standardizing would blow a wobble in the last bit up to unit variance.
        wobble = min(resolution, EPS) * np.abs(mean) if standardize else 0
        constant = deviation <= wobble
        scale = np.where(constant, 1.0, deviation) if standardize else np.ones_like(mean)

        columns = np.flatnonzero(~constant)
        squares, axes = summary.decompose(columns, scale[columns])
        variances, axes = squares[: summary.count - 1] / divisor, axes[: summary.count - 1]
        total = float(np.sum((deviation / scale)[columns] ** 2))
        noise = ROUNDING**summary.ROUNDING_POWER * total

        grain = (resolution / 2 * np.hypot(mean, deviation) / scale)[columns]
        stored_noise = np.einsum("ij,ij,j->i", axes, axes, grain**2)
        floor = noise + np.minimum(stored_noise, tolerance(dtype) * total)
        rank = int(np.flatnonzero(variances > floor).max(initial=-1)) + 1
        squared = summary.ROUNDING_POWER == 1
        return cls(variances, axes, constant, scale, total, noise, squared, rank)

    def reaching(self, threshold: float) -> int:
        """The fewest components whose cumulative contribution reaches `threshold`."""
        if threshold == 1:
            return self.rank
        cumulative = np.cumsum(self.variances) / self.total
        count = int(np.searchsorted(cumulative, threshold - _THRESHOLD_SLACK)) + 1
        return min(count, len(self.variances))

    def resolves(self, count: int, accuracy: float) -> bool:
        """Whether the first `count` variances are good to `accuracy`, or as good as an SVD's."""
        return not self.squared or bool(self.noise <= accuracy * self.variances[:count][-1])

    def leading(self, count: int, spare: Array) -> tuple[Array, Array]:
        """The first `count` variances (k,) and components (k, d).

        Once the columns that vary are used up, those in the mask `spare` follow, one each.
        """
        found = min(count, len(self.variances))
        components = np.zeros((count, len(self.constant)))
        components[:found, ~self.constant] = self.axes[:found]
        components[np.arange(found, count), np.flatnonzero(spare)[: count - found]] = 1
        return np.pad(self.variances[:found], (0, count - found)), components


def orient(components: Array, previous: Array | None = None) -> Array:
    """Fix each component's sign: like its nearest among `previous`, else largest loading positive."""
    rows = np.arange(len(components))
    size = np.abs(components)
    largest = np.argmax(size >= size.max(axis=1, keepdims=True) - _EQUAL_LOADINGS, axis=1)
    signs = np.sign(components[rows, largest])
    if previous is not None:
        cosines = components @ previous.T
        nearest = np.abs(cosines).argmax(axis=1)
        # A component that had a predecessor in its place follows that one, unless it has turned
        # so far that it is now another.
        same_place = np.minimum(rows, len(previous) - 1)
        stayed = (rows < len(previous)) & (np.abs(cosines[rows, same_place]) > 0.1)
        agreement = cosines[rows, np.where(stayed, same_place, nearest)]
        signs = np.where(np.abs(agreement) > 0.1, np.sign(agreement), signs)
    oriented: Array = components * signs[:, None] + 0.0  # no negative zeros
    return oriented
