"""Moments from float32 products, twice as fast, with the evidence to bound their error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpca.linalg.products import Array, Products
from dpca.linalg.rows import Mean, Rows
from dpca.linalg.summaries import Moments

AUDIT_EVERY = 64
"""Of so many tiles, about one is audited."""
_ROUNDOFF = 2.0**-24
# A product over a tile is off by about four roundoffs, in either of two symmetric entries.
_SIX_SIGMA = 6 * 4 * 2**0.5
_AUDIT_MARGIN = 4
# BLAS adds up some hundreds of terms in a row. At worst each addition rounds the same way.
_WORST_ROUNDOFFS = 512
_UNEVEN_ROWS = 4 * 8192
"""Four times the longest tile."""
_SAMPLED_ROWS, _SPARSE, _DENSE = 256, 16, 64
_SMALLEST_SQUARE = 1e-24
_SAFE_EXPONENT = 30
_LAST_EXPONENT = 116
"""Further down, centring itself loses digits to underflow."""


@dataclass(frozen=True)
class Float32Moments(Moments):
    """Tiles are centred and multiplied in float32, and summed in float64.

    Independent roundings average out, which `rounding` bounds. Those of repeated values do not, so
    some tiles are audited: done again in float64. Nor do those after an outlier, which an audit
    would seldom meet, so rows with outliers are summarized in float64.
    """

    rounding: Array | float = 0.0
    """As in `Products`."""
    audit: Array | float = 0.0
    """(d, d) by how much the scatter of the audited rows was off."""
    audited: int = 0

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        origin = origin.astype(np.float32)
        products = rows.gram(origin, tile_rows, units := _units(rows, origin))
        origin, count = origin.astype(float), len(rows)
        is_in_range = _is_in_range(products, origin if units is None else origin / units, count)
        if units is not None:
            products = products.times(units.astype(float))
        if not is_in_range or _has_outliers(products, rows, origin, tile_rows):
            exact = Moments._around(rows, origin, tile_rows)
            return cls(exact.count, exact.mean, exact.matrix)
        mean = Mean(origin, products.total / count)
        return cls(count, mean, products.centred(count), products.rounding)

    def audited_on(self, rows: Rows) -> Self:
        """With the error that float32 makes on `rows`, which are one tile of those summarized."""
        if not len(rows):
            return self
        origin = self.mean.origin
        with np.errstate(all="ignore"):
            single = self if len(rows) == self.count else self._around(rows, origin, len(rows))
        if not np.any(single.rounding):
            return self  # a tile that float32 did not round says nothing of the others
        error = Moments._around(rows, origin, len(rows)).matrix
        np.subtract(single.matrix, error, out=error)
        fits_float32 = _units(rows, origin) is None
        return replace(self, audit=error.astype("f4") if fits_float32 else error, audited=len(rows))

    def merge(self, other: Self) -> Self:
        evidence = (
            self.rounding + other.rounding,
            self.audit + other.audit,
            self.audited + other.audited,
        )
        merged = super().merge(other)
        return type(self)(merged.count, merged.mean, merged.matrix, *evidence)

    def extrapolated(self, times: float) -> Self:
        """With one tile in `AUDIT_EVERY` audited, and roundings that average out."""
        more_audits = self.count * times / AUDIT_EVERY / max(self.audited, 1)
        return replace(
            super().extrapolated(times),
            rounding=self.rounding * times,
            audit=self.audit * more_audits**0.5,
            audited=round(self.audited * more_audits),
        )

    def doubt(self, directions: Array) -> Array:
        """How far off the sum of squares along each of `directions` (k, d) can be."""
        if not self.audited:
            return np.full(len(directions), np.inf if np.any(self.rounding) else 0)
        # If tiles are alike, count * rounding / squares**2 is their length. Where it is far more, a
        # few of them hold the column's variance, and the audit does not speak for those.
        squares = self.squares()
        is_uneven = self.count * self.rounding > _UNEVEN_ROWS * squares**2
        roundoffs = _SIX_SIGMA * np.sqrt(self.rounding) + _WORST_ROUNDOFFS * squares * is_uneven
        chance = _ROUNDOFF * np.sum(directions**2 * roundoffs, axis=1)
        seen = np.abs(np.sum(directions @ np.asarray(self.audit) * directions, axis=1))
        doubt: Array = chance + _AUDIT_MARGIN * seen * self.count / self.audited
        return doubt


def _units(rows: Rows, origin: Array) -> Array | None:
    """Powers of two, which cost no digits, that bring the columns within float32's range.

    Embeddings often have a few dead features, of about 1e-33. None if no column needs it.
    """
    _, exponents = np.frexp(np.abs(rows.glimpse() - origin).max(axis=0))
    is_far = (np.abs(exponents) > _SAFE_EXPONENT) & (np.abs(exponents) <= _LAST_EXPONENT)
    return np.ldexp(np.float32(1), exponents * is_far) if is_far.any() else None


def _is_in_range(products: Products, origin: Array, count: int) -> bool:
    """Whether no product can have overflowed, or lost its digits by underflow."""
    squares = products.scatter.diagonal()
    shows_any_change = (origin == 0) | (origin**2 > _SMALLEST_SQUARE)
    is_flat = (squares == 0) & (products.total == 0) & shows_any_change
    return bool(np.all(is_flat | (np.isfinite(squares) & (squares > _SMALLEST_SQUARE * count))))


def _has_outliers(products: Products, rows: Rows, origin: Array, tile_rows: int) -> bool:
    """Whether a tile holds more of a column's squares than the audit's margin allows for.

    Small terms that are added to a large one are mostly rounded down, or lost whole.
    """
    sample = next(rows.spread(_SAMPLED_ROWS).tiles(origin, _SAMPLED_ROWS))
    squares = np.square(sample, out=sample)
    usual = (squares.sum(axis=0) - squares.max(axis=0)) / len(sample) * min(tile_rows, len(rows))
    # The sparser a column, the less a sample says of it, and the fewer terms it has to lose.
    nonzero = np.count_nonzero(squares, axis=0)
    limit = _AUDIT_MARGIN * usual * _DENSE / np.clip(nonzero, _SPARSE, _DENSE)
    return bool(np.any((nonzero >= _SPARSE) & (products.peak > limit)))
