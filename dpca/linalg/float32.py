"""Moments from float32 products, twice as fast, with the evidence to bound their error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpca.linalg.products import SUMMED_ROWS, Array, Products
from dpca.linalg.rows import Mean, Rows
from dpca.linalg.summaries import Moments

AUDITED_ROWS = 2 * SUMMED_ROWS
AUDIT_EVERY = 128
"""One row in so many is audited, `AUDITED_ROWS` at a time."""
_AUDITED_RUNS = 4
_ROUNDOFF = 2.0**-24
# A tile's product of two columns is off by up to about so many roundoffs of its own size. Its
# partial sums are no smaller than if the columns had a correlation of 1/16.
_ROUNDOFFS = 2.5
_LEAST_CORRELATION = 1 / 16
_SIGMAS = 6
_AUDIT_MARGIN = 4
# BLAS adds up some hundreds of terms in a row. At worst each addition rounds the same way.
_WORST_ROUNDOFFS = 512
_UNEVEN_ROWS = 4 * 8192
"""This is four times the longest tile."""
_SAMPLED_ROWS = 256
_SPARSE = 16
_DENSE = 64
_SMALLEST_SQUARE = 1e-24
_SAFE_EXPONENT = 30
_LAST_EXPONENT = 116
"""Further down, centring itself loses digits to underflow."""


@dataclass(frozen=True)
class Float32Moments(Moments):
    """Tiles are centred and multiplied in float32, and summed in float64.

    Independent roundings average out, which `rounding` bounds. Those of repeated values do not, so
    some rows are audited: done again in float64. Nor do those after an outlier, which an audit
    would seldom meet, so rows with outliers are summarized in float64, as are those with a column
    of very few values, with weights, or with columns of zeros and ones added.
    """

    rounding: Array | float = 0.0
    """This is the `rounding` of all their `Products`."""
    audit: Array | float = 0.0
    """The scatter of the audited rows was off by this (d, d)."""
    audited: int = 0
    agreement: Array | float = 0.0
    """This (2,) says how far the errors of each audit's halves agree, and could."""

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        origin = origin.astype(np.float32)
        count = len(rows)
        if not rows.is_plain:
            return cls._in_float64(rows, origin, tile_rows)
        sample = rows.sample_rows() - origin
        if _has_few_values(sample):
            return cls._in_float64(rows, origin, tile_rows)
        units = _units(sample)
        products = rows.gram(origin, tile_rows, units)
        origin = origin.astype(float)
        is_in_range = _is_in_range(products, origin if units is None else origin / units, count)
        if units is not None:
            products = products.times(units.astype(float))
        if not is_in_range or _has_outliers(products, rows, origin, tile_rows):
            return cls._in_float64(rows, origin, tile_rows)
        mean = Mean(origin, products.total / count)
        return cls(count, mean, products.centred(count), products.rounding)

    @classmethod
    def _in_float64(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        exact = Moments._around(rows, origin.astype(float), tile_rows)
        return cls(exact.count, exact.mean, exact.matrix)

    def audited_on(self, rows: Rows) -> Self:
        """Add the error that float32 makes on a few runs of the `rows` that it is of."""
        run = min(len(rows), AUDITED_ROWS) // _AUDITED_RUNS
        origin = self.mean.origin.astype(np.float32)
        if not (run and np.any(self.rounding)):
            return self  # rows that float32 did not round say nothing of the others
        units = _units(rows.sample_rows() - origin)
        errors = []
        half = run * _AUDITED_RUNS // 2
        for tile in rows.runs(_AUDITED_RUNS, run).centred_arrays(origin, half):
            tile /= 1 if units is None else units
            exact = Products.of([tile.astype(float)]).centred(half)
            single = Products.of([tile]).centred(half)
            errors.append(np.subtract(single, exact, out=exact).astype(np.float32))
        audit = errors[0] + errors[1]
        squares = self.squares() * (half / self.count)
        if units is not None:
            audit = audit * units.astype(float) * units[:, None]
            squares /= np.square(units, dtype=float)
        weights = np.divide(1, np.sqrt(squares), np.zeros(rows.width), where=squares > 0)
        some = slice(None, None, 1 + rows.width // 256)
        first, second = (error[some] * weights * weights[some, None] for error in errors)
        agreement = [np.vdot(first, second), (np.vdot(first, first) + np.vdot(second, second)) / 2]
        return replace(self, audit=audit, audited=2 * half, agreement=np.array(agreement, float))

    def merge(self, other: Self) -> Self:
        audits = [each.audit for each in (self, other) if each.audited] or [0.0]
        merged = super().merge(other)
        return type(self)(
            merged.count,
            merged.mean,
            merged.matrix,
            rounding=self.rounding + other.rounding,
            audit=sum(audits[1:], audits[0]),
            audited=self.audited + other.audited,
            agreement=self.agreement + other.agreement,
            weights=merged.weights,
        )

    def extrapolated(self, times: float) -> Self:
        """Expect one row in `AUDIT_EVERY` to be audited, and roundings to average out."""
        more_audits = self.count * times / AUDIT_EVERY / max(self.audited, 1)
        return replace(
            super().extrapolated(times),
            rounding=self.rounding * times,
            audit=self.audit * more_audits**0.5,
            audited=round(self.audited * more_audits),
        )

    def error_bound(self, directions: Array) -> Array:
        """Bound the error of the sum of squares along each of `directions` (k, d)."""
        if not self.audited:
            return np.full(len(directions), np.inf if np.any(self.rounding) else 0)
        weights = directions**2 * np.sqrt(self.rounding)
        squares = self.squares()
        size = np.maximum(weights.sum(axis=1), 1e-300)
        shares = weights / size[:, None]
        chance = size * self._deviation(shares)
        times = self.count / self.audited
        seen = times * np.abs(np.vecdot(directions @ np.asarray(self.audit), directions))
        # What an audit shows is mostly chance, unless it is too large for that, or repeats.
        tiles = (directions**2 @ squares / size) ** 2
        by_chance = (
            4 * chance * np.sqrt(np.minimum(tiles, self.count) * AUDITED_ROWS / 2 / self.audited)
        )
        lasting = np.maximum(seen - by_chance, seen * self._repeating(shares))
        # If tiles are alike, count * rounding / squares**2 is their length. Where it is far more, a
        # few of them hold the column's variance, and the audit does not speak for those.
        is_uneven = self.count * self.rounding > _UNEVEN_ROWS * squares**2
        worst = _WORST_ROUNDOFFS * _ROUNDOFF * directions**2 @ np.where(is_uneven, squares, 0)
        error_bound: Array = np.hypot(_SIGMAS * chance, _AUDIT_MARGIN * lasting) + worst
        return error_bound

    def _deviation(self, shares: Array) -> Array:
        """Give the deviation of the relative error, if products round independently."""
        squares = self.squares()
        scale = np.divide(1, np.sqrt(squares), np.zeros(len(squares)), where=squares > 0)
        correlations = np.multiply(self.matrix, scale)
        correlations = np.multiply(correlations, scale[:, None], np.empty(self.matrix.shape, "f4"))
        sizes = np.vecdot(shares.astype("f4") @ np.square(correlations, out=correlations), shares)
        deviation: Array = _ROUNDOFFS * _ROUNDOFF * np.sqrt(2 * (sizes + _LEAST_CORRELATION**2))
        return deviation

    def _repeating(self, shares: Array) -> Array:
        """Give the part of the errors that may be the same in every tile.

        The halves of an audit show it over all the products, which says the less of a direction
        the fewer columns it has. Summaries from before 0.3 have no halves.
        """
        agreed, most = np.broadcast_to(self.agreement, 2)
        known = abs(agreed) / most if 0 < most < np.inf else 1
        part: Array = np.sqrt(np.minimum(known + 2 * np.vecdot(shares, shares), 1))
        return part


def _has_few_values(sample: Array) -> bool:
    """Tell whether a column often repeats a few values, whose roundings add up by the hundred.

    Zeros, ones and other values of a few bits are added exactly.
    """
    ordered = np.sort(sample, axis=0)
    is_rounded = np.frexp(ordered)[0] % 2**-4 != 0
    repeats = is_rounded[1:] & (ordered[1:] == ordered[:-1])
    runs = is_rounded[6:] & (ordered[6:] == ordered[:-6])
    return bool(runs.any() or repeats.sum(axis=0).max() > len(sample) // 2)


def _units(sample: Array) -> Array | None:
    """Give powers of two that bring the columns within float32's range, or None if all are.

    Those cost no digits. Embeddings often have a few dead features, of about 1e-33.
    """
    _, exponents = np.frexp(np.abs(sample).max(axis=0))
    is_far = (np.abs(exponents) > _SAFE_EXPONENT) & (np.abs(exponents) <= _LAST_EXPONENT)
    return np.ldexp(np.float32(1), np.where(is_far, exponents, 0)) if is_far.any() else None


def _is_in_range(products: Products, origin: Array, count: int) -> bool:
    """Tell whether no product can have overflowed, or lost its digits by underflow."""
    squares = products.scatter.diagonal()
    shows_any_change = (origin == 0) | (origin**2 > _SMALLEST_SQUARE)
    is_flat = (squares == 0) & (products.total == 0) & shows_any_change
    return bool(np.all(is_flat | (np.isfinite(squares) & (squares > _SMALLEST_SQUARE * count))))


def _has_outliers(products: Products, rows: Rows, origin: Array, tile_rows: int) -> bool:
    """Tell whether a tile holds more of a column's squares than the audit's margin allows for.

    Small terms that are added to a large one are mostly rounded down, or lost whole.
    """
    sample = next(rows.spread(_SAMPLED_ROWS).centred_arrays(origin, _SAMPLED_ROWS))
    squares = np.square(sample, out=sample)
    usual = (squares.sum(axis=0) - squares.max(axis=0)) / len(sample) * min(tile_rows, len(rows))
    # The sparser a column, the less a sample says of it, and the fewer terms it has to lose.
    nonzero = np.count_nonzero(squares, axis=0)
    limit = _AUDIT_MARGIN * usual * _DENSE / np.clip(nonzero, _SPARSE, _DENSE)
    return bool(np.any((nonzero >= _SPARSE) & (products.peak > limit)))
