"""Moments from float32 products, twice as fast, with the evidence to bound their error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpca.linalg.products import Products
from dpca.linalg.rows import Array, Mean, Rows
from dpca.linalg.summaries import Moments

AUDIT_EVERY = 64
"""Of so many tiles, about one is audited."""
_ROUNDOFF = 2.0**-24
# A product over a tile is off by about four roundoffs, in either of two symmetric entries.
_SIX_SIGMA = 6 * 4 * 2**0.5
_AUDIT_MARGIN = 4
_SMALLEST_SQUARE = 1e-24
_SAFE_EXPONENT = 30


@dataclass(frozen=True)
class SingleMoments(Moments):
    """Tiles are centred and multiplied in float32, and summed in float64.

    Independent roundings average out, which `sway` bounds. Those of repeated values do not, so
    some tiles are audited: done again in float64.
    """

    sway: Array | float = 0.0
    """As in `Products`."""
    audit: Array | float = 0.0
    """(d, d) by how much the scatter of the audited rows was off."""
    audited: int = 0

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        origin, count = origin.astype(np.float32).astype(float), len(rows)
        tiles, units = rows.tiles(origin.astype(np.float32), tile_rows), _units(rows, origin)
        if is_rescaled := np.any(units != 1):
            inverse = (1 / units).astype(np.float32)
            tiles = (np.multiply(tile, inverse, out=tile) for tile in tiles)
        scatter, total, sway = products = Products.of(tiles)
        squares, level = scatter.diagonal(), (origin / units) ** 2
        is_flat = (squares == 0) & (total == 0) & ((level == 0) | (level > _SMALLEST_SQUARE))
        if not np.all(is_flat | (np.isfinite(squares) & (squares > _SMALLEST_SQUARE * count))):
            exact = Moments._around(rows, origin, tile_rows)  # out of float32's range
            return cls(exact.count, exact.mean, exact.matrix)
        scatter = products.centred(count)
        if is_rescaled:
            scatter *= units
            scatter *= units[:, None]
        return cls(count, Mean(origin, total * units / count), scatter, sway * units**4)

    def audited_on(self, rows: Rows) -> Self:
        """With the error that float32 makes on `rows`, which are one tile of those summarized."""
        if not len(rows):
            return self
        origin = self.mean.origin
        with np.errstate(all="ignore"):
            single = self if len(rows) == self.count else self._around(rows, origin, len(rows))
        error = Moments._around(rows, origin, len(rows)).matrix
        error = np.subtract(single.matrix, error, out=error)
        is_in_range = np.all(_units(rows, origin) == 1)
        return replace(self, audit=error.astype("f4") if is_in_range else error, audited=len(rows))

    def merge(self, other: Self) -> Self:
        evidence = (self.sway + other.sway, self.audit + other.audit, self.audited + other.audited)
        merged = super().merge(other)
        return type(self)(merged.count, merged.mean, merged.matrix, *evidence)

    def extrapolated(self, times: float) -> Self:
        """With one tile in `AUDIT_EVERY` audited, and roundings that average out."""
        audits = self.count * times / AUDIT_EVERY / max(self.audited, 1)
        return replace(
            super().extrapolated(times),
            sway=self.sway * times,
            audit=self.audit * audits**0.5,
            audited=round(self.audited * audits),
        )

    def doubt(self, directions: Array) -> Array:
        """How far off the sum of squares along each of `directions` (k, d) can be."""
        if not self.audited:
            return np.full(len(directions), np.inf)
        chance = _SIX_SIGMA * _ROUNDOFF * np.sum(directions**2 * np.sqrt(self.sway), axis=1)
        seen = np.abs(np.sum(directions @ np.asarray(self.audit) * directions, axis=1))
        doubt: Array = chance + _AUDIT_MARGIN * seen * self.count / self.audited
        return doubt


def _units(rows: Rows, origin: Array) -> Array:
    """Powers of two, which cost no digits, that bring the columns within float32's range.

    Embeddings often have a few dead features, of about 1e-33.
    """
    _, exponents = np.frexp(np.abs(rows.glimpse() - origin).max(axis=0))
    units: Array = np.exp2(
        np.where(np.abs(exponents) > _SAFE_EXPONENT, exponents, 0).clip(-126, 126)
    )
    return units
