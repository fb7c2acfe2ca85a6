"""Rows of any real dtype, and their products around an origin. Centring loses no digits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dpca.linalg.products import Array, Products

_SAMPLED_ROWS = 31
_CACHE_BYTES = 2**20


def cached_tile_rows(width: int) -> int:
    """Give the rows of a tile that is used several times, and so should stay in the cache."""
    return min(max(_CACHE_BYTES // (4 * width or 1), 64), 4096)


def gram_tile_rows(width: int, per_column: int = 4) -> int:
    """Give enough rows that multiplying a tile outweighs adding up its product."""
    return max(2048, min(per_column * width, 8192))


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
        """Give this mean plus `step`, with the origin as near to it as float64 allows."""
        offset = self.offset + step
        origin = self.origin + offset
        absorbed = origin - self.origin  # Knuth's two-sum
        return Mean(origin, (self.origin - (origin - absorbed)) + (offset - absorbed))


class Tile(NamedTuple):
    """A tile is a few rows minus an origin. The next tile overwrites it."""

    positions: slice | Array
    """Its rows lie here among the `values` of their `Rows`."""
    centred: Array
    weights: Array | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.centred.dtype

    def times(self, matrix: Array) -> Array:
        product: Array = self.centred @ matrix
        return product

    def transposed_times(self, left: Array) -> Array:
        """Give left' X, (m, d)."""
        product: Array = left.T @ self.centred
        return product

    def column_sums(self) -> tuple[Array, Array]:
        """Give each column's sum, and its sum of squares."""
        tile = self.centred
        if self.weights is not None:
            return self.weights @ tile, np.einsum("i,ij,ij->j", self.weights, tile, tile)
        return np.dot(np.ones(len(tile), tile.dtype), tile), np.einsum("ij,ij->j", tile, tile)

    def row_squares(self, offset: Array | None, weights: Array | None) -> Array:
        """Give each row's squared length, less `offset` and times `weights`. It spoils the tile."""
        tile = self.centred
        if offset is not None:
            tile -= offset
        if weights is not None:
            tile *= weights.astype(tile.dtype)
        is_by_row = tile.flags.c_contiguous
        squares: Array = np.vecdot(tile, tile) if is_by_row else np.einsum("ij,ij->i", tile, tile)
        return squares

    def furthest(self, left: Array, right: Array, units: Array) -> Array:
        """Give, for each row of the tile less `left @ right`, its largest column in `units`."""
        rest = left.astype(right.dtype) @ right
        rest -= self.centred
        rest /= units
        columns: Array = np.abs(rest, out=rest).argmax(axis=1)
        return columns


@dataclass(frozen=True)
class Rows:
    """These are the rows of `values` (n, d) at the indices `keep`, with `fill` (d,) in place of
    NaN.

    Columns of zeros and ones may follow the values: the `levels`, then one for each of `gapped`.
    Passes ask for products, and never how the rows are held.
    """

    values: Array
    keep: Array | None = None
    fill: Array | None = None
    weights: Array | None = None
    """Each row of `values` has one of these (n,)."""
    levels: int = 0
    ones: Array | None = None
    """These (n, any) say which of the `levels` hold a one in each row. -1 stands for none."""
    gapped: Array | None = None
    """The gaps of each of these columns are marked in a column of their own."""

    def __len__(self) -> int:
        return len(self.values if self.keep is None else self.keep)

    @property
    def width(self) -> int:
        return int(self.values.shape[1]) + self.levels + np.size(self._gapped)

    @property
    def _gapped(self) -> Any:
        return () if self.gapped is None else self.gapped

    @property
    def is_plain(self) -> bool:
        """Tell whether the rows have no weights, and no columns beyond their values."""
        return self.weights is None and self.width == self.values.shape[1]

    @property
    def weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights[self.positions].sum())

    @property
    def positions(self) -> Array:
        """Give the positions of these rows in `values`."""
        return np.arange(len(self.values)) if self.keep is None else self.keep

    def gram(self, origin: Array, tile_rows: int, units: Array | None = None) -> Products:
        """Multiply the rows minus `origin`, and over `units`, in the type of `origin`."""
        tiles = self.centred_arrays(origin, tile_rows)
        tiles = tiles if units is None else (np.divide(tile, units, out=tile) for tile in tiles)
        return Products.of(tiles, None if self.weights is None else self.roots(tile_rows))

    def roots(self, size: int) -> Iterator[Array]:
        """Yield the roots of the weights of each of the `tiles`."""
        roots = (
            np.ones(len(self)) if self.weights is None else np.sqrt(self.weights[self.positions])
        )
        return (roots[start : start + size] for start in range(0, len(self), size))

    def column_sums(self, origin: Array) -> Array:
        """Give the sums (2, d) of the rows minus `origin`, and of their squares."""
        tiles = self.tiles(origin, max(2**18 // self.width, 8))
        return sum((np.array(tile.column_sums()) for tile in tiles), np.zeros((2, self.width)))

    def tiles(self, origin: Array, size: int) -> Iterator[Tile]:
        """Yield the rows minus `origin`, dense or sparse, for multiplying by a matrix."""
        return self.dense_tiles(origin, size)

    def dense_tiles(self, origin: Array, size: int) -> Iterator[Tile]:
        """Yield the `centred_arrays`, each with its positions and weights."""
        for start, centred in zip(
            range(0, len(self), size), self.centred_arrays(origin, size), strict=True
        ):
            positions = self._positions(start, len(centred))
            yield Tile(
                positions, centred, None if self.weights is None else self.weights[positions]
            )

    def _positions(self, start: int, count: int) -> slice | Array:
        span = slice(start, start + count)
        return span if self.keep is None else self.keep[span]

    def columns(self, which: Array) -> Rows:
        """Give only the columns at the rising positions `which`."""
        numbers = which[which < self.values.shape[1]]
        is_run = len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1
        taken = slice(numbers[0], numbers[-1] + 1) if is_run else numbers
        positions = np.full(self.levels + 1, -1)
        positions[which[len(numbers) :] - self.values.shape[1]] = np.arange(
            len(which) - len(numbers)
        )
        return Rows(
            self.values[:, taken],
            self.keep,
            None if self.fill is None else self.fill[taken],
            self.weights,
            len(which) - len(numbers),
            None if self.ones is None else positions[self.ones],
        )

    def only(self, positions: Array) -> Rows:
        """Give the rows at `positions` as all that there are, and without their weights."""
        ones = None if self.ones is None else self.ones[positions]
        return type(self)(self.values[positions], None, self.fill, None, self.levels, ones)

    def runs(self, count: int, length: int) -> Rows:
        """Keep so many runs of consecutive rows, evenly spaced."""
        starts = np.linspace(0, len(self) - length, count).astype(np.intp)
        picks = np.add.outer(starts, np.arange(length)).ravel()
        return replace(self, keep=picks if self.keep is None else self.keep[picks])

    def spread(self, count: int) -> Rows:
        """Keep at most `count` of the rows, evenly spaced."""
        picks = np.linspace(0, len(self) - 1, min(len(self), count)).astype(np.intp)
        return replace(self, keep=picks if self.keep is None else self.keep[picks])

    def sample_rows(self) -> Array:
        """Give a few of the rows, evenly spaced, in float64."""
        return next(self.spread(_SAMPLED_ROWS).centred_arrays(np.zeros(self.width), _SAMPLED_ROWS))

    def typical(self) -> Array:
        """Give a value from the middle of each column. A constant one centres on it exactly."""
        ordered = np.sort(self.sample_rows(), axis=0)
        middle: Array = ordered[len(ordered) // 2].copy()
        if self.values.dtype.kind == "f":
            # Off the grid of values that were once float16, whose squares would round unevenly.
            inner = ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4]
            middle += np.where(middle == 0, 0, np.mean(inner - middle, axis=0))
        return middle

    def centred_arrays(self, origin: Array, size: int) -> Iterator[Array]:
        """Yield `size` rows at a time, minus `origin` and in its type. Each overwrites the last."""
        is_by_column = self.values.strides[0] < self.values.strides[1]
        numbers = self.values.shape[1]
        # A few rows are quickest taken whole.
        is_by_column &= 8 * len(self) > len(self.values)
        order: Any = "F" if is_by_column else "C"
        buffer = np.empty((min(size, len(self)), self.width), origin.dtype, order)
        for start in range(0, len(self), size):
            positions = self._positions(start, size)
            values = _taken(self.values, positions, is_by_column)
            tile = buffer[: len(values)]
            head, levels, marks = np.hsplit(tile, [numbers, numbers + self.levels])
            _subtract(values, origin[:numbers], head)
            if self.fill is not None:
                absent = np.isnan(values)
                np.copyto(head, self.fill - origin[:numbers], where=absent)
                if marks.size:
                    _subtract(absent[:, self._gapped], origin[numbers + self.levels :], marks)
            if self.ones is not None:
                levels[...] = -origin[numbers:][: self.levels]
                row, column = _where_ones(self.ones[positions])
                levels[row, column] = 1 - origin[numbers + column]
            yield tile


def _taken(values: Array, positions: slice | Array, is_by_column: bool) -> Array:
    if isinstance(positions, slice) or not (is_by_column and values.flags.f_contiguous):
        return values[positions]
    return values.T.take(positions, axis=1).T


def _where_ones(ones: Array) -> tuple[Array, Array]:
    is_one = ones >= 0
    return np.repeat(np.arange(len(ones)), is_one.sum(axis=1)), ones[is_one]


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
