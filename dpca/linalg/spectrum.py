"""Where every solver ends: variances, rank, selection and signs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.linalg.eigen import Needed
from dpca.linalg.products import Array
from dpca.linalg.rows import Mean
from dpca.linalg.summaries import EPS, Moments, Summary, Triangle

# Measured errors of a variance stay well under this times the total variance.
ROUNDING = 16 * EPS
_THRESHOLD_SLACK = 1e-12
_EQUAL_LOADINGS = 1e-8
_RELATED = 0.1


def svd_rounding(rows: int) -> float:
    """Give the singular value, relative to the whole, that an SVD's rounding can leave."""
    return float(ROUNDING * np.clip(np.sqrt(rows) / 2, 4, 5000))


def is_single(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type is float32, or a shorter float."""
    return dtype.kind == "f" and dtype.itemsize <= 4


def float_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Give the type of what is computed from values of that type, such as their scores."""
    return np.dtype(np.float32 if is_single(stored) else np.float64)


def tolerance(dtype: np.dtype[Any]) -> float:
    """Give the relative accuracy of every kept variance that an exact solver promises."""
    return 1e-6 if is_single(dtype) else 1e-9


def reaching(variances: Array, total: float, threshold: float, rest: float = 0.0) -> int:
    """Count how many of `variances`, and then of size `rest`, make up `threshold` of `total`.

    With no `rest`, one more than there are means that they fall short.
    """
    cumulative = np.cumsum(variances)
    goal = (threshold - _THRESHOLD_SLACK) * total
    if (count := int(np.searchsorted(cumulative, goal)) + 1) <= len(variances) or not rest:
        return count
    return len(variances) + math.ceil((goal - float(cumulative[-1])) / rest)


@dataclass(frozen=True)
class ColumnStats:
    """This is how to centre and scale each column, and how much it varies. All arrays are (d,)."""

    dtype: np.dtype[Any]
    divisor: float
    origin: Mean
    """This is subtracted: the mean, or zero if the rows are not centred."""
    variance: Array
    constant: Array
    """This mask is of the columns that add nothing."""
    scale: Array
    """This divides the column. It is infinite for a weight of zero."""
    is_centred: bool

    @classmethod
    def of(
        cls,
        summary: Summary,
        dtype: np.dtype[Any],
        *,
        standardize: bool,
        ddof: int,
        center: bool = True,
        levels: int = 0,
        weights: Array | None = None,
    ) -> ColumnStats:
        """Describe the columns of `summary`, which were stored as `dtype` and end in `levels`."""
        nothing = np.zeros_like(summary.mean.origin)
        divisor = summary.divisor(ddof)
        origin = summary.mean.moved(nothing)
        variance = np.maximum(summary.squares(), 0) / divisor
        about_zero = variance + origin.origin**2 * (summary.weight / divisor)
        # Standardizing would blow a wobble in the last bit up to unit variance.
        wobble = EPS * np.abs(origin.origin) if standardize and dtype.kind == "f" else 0
        constant = np.sqrt(variance) <= wobble
        # A level is divided by the root of its share, as in the factor analysis of mixed data.
        squares = np.where(np.arange(len(variance), 0, -1) <= levels, about_zero, variance)
        scale = np.sqrt(np.where(constant | (not standardize), 1.0, squares))
        if not center:
            origin = Mean(nothing, nothing)
            variance = about_zero
            constant = about_zero == 0
        if weights is not None:
            scale = np.divide(scale, weights, np.full(len(scale), np.inf), where=weights > 0)
        return cls(
            dtype=dtype,
            divisor=divisor,
            origin=origin,
            variance=variance,
            constant=constant | np.isinf(scale),
            scale=scale,
            is_centred=center,
        )

    @property
    def varying(self) -> Array:
        return np.flatnonzero(~self.constant)

    @property
    def total(self) -> float:
        return float(np.sum((self.variance / self.scale**2)[~self.constant]))

    def widened(self, vectors: Array) -> Array:
        """Give `vectors` over all the columns, with zeros for those that do not vary."""
        if not self.constant.any():
            return vectors
        wide = np.zeros((len(vectors), len(self.scale)))
        wide[:, ~self.constant] = vectors
        return wide

    def narrowed(self, vectors: Array) -> Array:
        """Give `vectors` over just the columns that vary."""
        return vectors[:, self.varying] if self.constant.any() else vectors


@dataclass(frozen=True)
class Spectrum:
    """These are principal components of the columns that vary, largest first."""

    columns: ColumnStats
    variances: Array
    axes: Array
    """At least the components that may be kept have theirs, over the columns that vary."""
    noise: float
    """The solver's own rounding can produce a variance of this size."""

    @classmethod
    def of(cls, summary: Moments | Triangle, columns: ColumnStats, needed: Needed) -> Spectrum:
        """Decompose `summary`. `needed` is given the shares of the total variance."""
        varying = columns.varying
        whole = columns.total * columns.divisor
        summary = summary if columns.is_centred else summary.about_zero()
        squares, axes = summary.decompose(
            varying, columns.scale[varying], lambda s: needed(s / whole)
        )
        most = summary.count - columns.is_centred
        share = ROUNDING if isinstance(summary, Moments) else svd_rounding(summary.count) ** 2
        noise = share * columns.total
        return cls(columns, squares[:most] / columns.divisor, axes[:most], noise)

    @property
    def rank(self) -> int:
        """Count the components that stand above rounding: the solver's, and the stored values'."""
        columns = self.columns
        resolution = float(np.finfo(columns.dtype).eps) if columns.dtype.kind == "f" else 0.0
        size = np.hypot(columns.origin.origin, np.sqrt(columns.variance))
        grain = resolution / 2 * size / columns.scale
        stored = np.zeros(len(self.variances))
        stored[: len(self.axes)] = np.einsum(
            "ij,ij,j->i", self.axes, self.axes, grain[columns.varying] ** 2
        )
        floor = self.noise + np.minimum(stored, tolerance(columns.dtype) * columns.total)
        return int(np.flatnonzero(self.variances > floor).max(initial=-1)) + 1

    def reaching(self, threshold: float) -> int:
        """Count the fewest components whose cumulative contribution reaches `threshold`."""
        if threshold == 1:
            return self.rank
        return min(reaching(self.variances, self.columns.total, threshold), len(self.variances))

    def above(self, least: float) -> int:
        """Count the variances that are above `least` by more than rounding."""
        return int(np.count_nonzero(self.variances > least * (1 + _THRESHOLD_SLACK) + self.noise))

    def leading(self, count: int, spare: Array) -> tuple[Array, Array]:
        """Give the first `count` variances (k,) and components (k, d).

        Once the columns that vary are used up, those in the mask `spare` follow, one each.
        """
        found = min(count, len(self.variances))
        components = np.zeros((count, len(spare)))
        components[:found, self.columns.varying] = self.axes[:found]
        components[np.arange(found, count), np.flatnonzero(spare)[: count - found]] = 1
        return np.concatenate([self.variances[:found], np.zeros(count - found)]), components


def orient(components: Array, previous: Array | None = None) -> Array:
    """Choose each component's sign: as in `previous`, else with its largest loading positive."""
    rows = np.arange(len(components))
    size = np.abs(components)
    largest = np.argmax(size >= size.max(axis=1, keepdims=True) - _EQUAL_LOADINGS, axis=1)
    signs = np.sign(components[rows, largest])
    if previous is not None:
        cosines = components @ previous.T
        # Each follows its predecessor in the same place, unless it has become another.
        same_number = np.minimum(rows, len(previous) - 1)
        stayed = (rows < len(previous)) & (np.abs(cosines[rows, same_number]) > _RELATED)
        agreement = cosines[rows, np.where(stayed, same_number, np.abs(cosines).argmax(axis=1))]
        signs = np.where(np.abs(agreement) > _RELATED, np.sign(agreement), signs)
    oriented: Array = components * signs[:, None] + 0.0  # no negative zeros
    return oriented
