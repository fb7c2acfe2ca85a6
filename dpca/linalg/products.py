"""Sums of products of rows, a tile at a time: where a fit spends its time."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

SUMMED_ROWS = 512
"""BLAS adds up a long product in such steps by itself, but not a long column."""
_STRIPE_VALUES = 2**16


class Products(NamedTuple):
    """These are sums of products of rows X, in float64 whatever the type that they were multiplied
    in.
    """

    scatter: Array
    """This (d, d) is X' X."""
    total: Array
    """This (d,) is the sum of each column."""
    rounding: Array
    """This (d,) adds up the square of each tile's sum of squares. It bounds the rounding."""
    peak: Array
    """This (d,) is each column's largest sum of squares in any tile."""

    @classmethod
    def of(cls, tiles: Iterable[Array], roots: Iterable[Array] | None = None) -> Products:
        """Multiply the `tiles`.

        `roots` are those of their rows' weights, which scale them in place.
        """
        scatter: Any = None
        product = None
        total = np.zeros(1)
        squares = []
        every: Iterable[Array | None] = roots or repeat(None)
        for tile, root in zip(tiles, every, strict=False):
            if root is not None:
                tile *= root[:, None]
            # NumPy sees the symmetry: syrk.
            product = np.matmul(tile.T, tile, out=None if product is scatter else product)
            if scatter is None:
                # Adding to fresh zeros would fault each page in twice.
                scatter = product.astype(float, copy=False)
            else:
                scatter += product
            total = total + (_column_sums(tile) if root is None else root @ tile)
            squares.append(product.diagonal().astype(float))
        return cls(scatter, total, np.square(squares).sum(axis=0), np.max(squares, axis=0))

    def times(self, units: Array) -> Products:
        """Give the products of the rows with each column multiplied by its unit."""
        scatter = self.scatter * units
        scatter *= units[:, None]
        return Products(scatter, self.total * units, self.rounding * units**4, self.peak * units**2)

    def centred(self, weight: float) -> Array:
        """Give the scatter about their mean of rows of that `weight`. It overwrites `scatter`."""
        root = self.total / weight**0.5
        return add_outer(self.scatter, -root, root)


def _column_sums(tile: Array) -> Array:
    step = SUMMED_ROWS if tile.dtype == np.float32 else len(tile)
    total = np.zeros(tile.shape[1])
    for some in (tile[start : start + step] for start in range(0, len(tile), step)):
        # `dot` lets go of the GIL, but would copy part of a tile that is stored by column.
        multiply = np.dot if some.flags.forc else np.matmul
        total += multiply(np.ones(len(some), tile.dtype), some)
    return total


def add_outer(matrix: Array, left: Array, right: Array) -> Array:
    """Add the outer product in place, in stripes: a second matrix costs more to fault in."""
    if matrix.flags.f_contiguous and not matrix.flags.c_contiguous:
        return add_outer(matrix.T, right, left).T
    rows = max(1, _STRIPE_VALUES // (len(right) or 1))
    for start in range(0, len(left), rows):
        matrix[start : start + rows] += left[start : start + rows, None] * right
    return matrix
