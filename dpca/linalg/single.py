"""Moments from float32 products, twice as fast, with the evidence to bound their error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpca.linalg.rows import Array, Mean, Rows
from dpca.linalg.summaries import Moments

_ROUNDOFF = 2.0**-24
# A product over a tile is off by about four roundoffs, in either of two symmetric entries.
_SIX_SIGMA = 6 * 4 * 2**0.5
_AUDIT_MARGIN = 4
_SMALLEST_SQUARE = 1e-24


@dataclass(frozen=True)
class SingleMoments(Moments):
    """Tiles are centred and multiplied in float32, and summed in float64.

    Independent roundings average out, which `sway` bounds. Those of repeated values do not, so
    some tiles are audited: done again in float64.
    """

    sway: Array | float = 0.0
    """(d,) the sum over tiles of the square of each column's sum of squares."""
    audit: Array | float = 0.0
    """(d, d) by how much the scatter of the audited rows was off."""
    audited: int = 0

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        origin = origin.astype(np.float32)
        scatter, total, sway = np.zeros((rows.width, rows.width)), np.zeros(rows.width), 0.0
        product, ones = np.empty(scatter.shape, np.float32), np.ones(tile_rows, np.float32)
        for tile in rows.tiles(origin, tile_rows):
            scatter += np.matmul(tile.T, tile, out=product)
            total += np.dot(ones[: len(tile)], tile)
            sway += product.diagonal().astype(float) ** 2
        squares, origin = scatter.diagonal(), origin.astype(float)
        is_flat = (squares == 0) & (total == 0) & ((origin == 0) | (origin**2 > _SMALLEST_SQUARE))
        if not np.all(is_flat | (np.isfinite(squares) & (squares > _SMALLEST_SQUARE * len(rows)))):
            exact = Moments._around(rows, origin, tile_rows)  # out of float32's range
            return cls(exact.count, exact.mean, exact.matrix)
        root = total / len(rows) ** 0.5
        scatter -= np.outer(root, root)
        return cls(len(rows), Mean(origin, total / len(rows)), scatter, sway)

    def audited_on(self, rows: Rows) -> Self:
        """With the error that float32 makes on `rows`, which are one tile of those summarized."""
        if not len(rows):
            return self
        origin = self.mean.origin
        with np.errstate(all="ignore"):
            error = self._around(rows, origin, len(rows)).matrix
        error -= Moments._around(rows, origin, len(rows)).matrix
        return replace(self, audit=error.astype(np.float32), audited=len(rows))

    def merge(self, other: Self) -> Self:
        evidence = (self.sway + other.sway, self.audit + other.audit, self.audited + other.audited)
        merged = super().merge(other)
        return type(self)(merged.count, merged.mean, merged.matrix, *evidence)

    def doubt(self, directions: Array) -> Array:
        """How far off the sum of squares along each of `directions` (k, d) can be."""
        if not self.audited:
            return np.full(len(directions), np.inf)
        chance = _SIX_SIGMA * _ROUNDOFF * np.sum(directions**2 * np.sqrt(self.sway), axis=1)
        seen = np.abs(np.sum(directions @ np.asarray(self.audit) * directions, axis=1))
        doubt: Array = chance + _AUDIT_MARGIN * seen * self.count / self.audited
        return doubt
