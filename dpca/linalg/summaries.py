"""The mergeable summaries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dpca.linalg.eigen import Needed, eigenpairs
from dpca.linalg.products import Array, Products, add_outer
from dpca.linalg.rows import Mean, Rows

EPS = float(np.finfo(np.float64).eps)
_SAMPLED_PER_COLUMN = 4
_WELL_CONDITIONED = 200
_EXACT_BYTE_ROWS = 2**24 // 128**2


@dataclass(frozen=True)
class Summary(ABC):
    """The count and mean of some rows, and a matrix that holds their centred second moments."""

    count: int
    mean: Mean
    matrix: Array
    weights: Sequence[float] = field(default=(), kw_only=True)
    """If the rows have weights, these are their sum and the sum of their squares."""

    @property
    def _weights(self) -> Array:
        return np.array(self.weights or (self.count, self.count), float)

    @property
    def weight(self) -> float:
        return self.weights[0] if self.weights else self.count

    @property
    def effective_count(self) -> float:
        """Count the rows of equal weight that would tell as much (Kish)."""
        return self.weights[0] ** 2 / self.weights[1] if self.weights else self.count

    def divisor(self, ddof: int) -> float:
        """Give what turns sums of squares into variances, as NumPy's `cov` with `aweights`."""
        return self.weight - ddof * (self.weights[1] / self.weight if self.weights else 1)

    @classmethod
    def empty(cls, width: int) -> Self:
        """Give the summary of no rows, which changes nothing in a `merge`."""
        return cls(0, Mean(np.zeros(width), np.zeros(width)), np.zeros((0, width)))

    @classmethod
    def of(cls, rows: Rows, tile_rows: int) -> Self:
        """Summarize `rows`. Values that are not finite give a summary that is not."""
        if not len(rows):
            return cls.empty(rows.width)
        with np.errstate(all="ignore"):
            summary = cls._around(rows, rows.typical(), tile_rows)
            mean = summary.mean
            # An origin far from the mean costs digits. The mean just found is a better one.
            if np.any(rows.weight * mean.offset**2 > 4 * summary.squares()):
                summary = cls._around(rows, mean.origin + mean.offset, tile_rows)
        if rows.weights is None:
            return summary
        squares = float(np.sum(rows.weights[rows.positions] ** 2))
        return replace(summary, weights=(rows.weight, squares))

    def merge(self, other: Self) -> Self:
        """Give the summary of both sets of rows (Chan, Golub and LeVeque)."""
        if not (self.count and other.count):
            return self if self.count else other
        weight = self.weight + other.weight
        gap = other.mean.minus(self.mean)
        between = gap * (self.weight * other.weight / weight) ** 0.5
        mean = self.mean.moved(gap * (other.weight / weight))
        weights = (self._weights + other._weights).tolist() if self.weights or other.weights else ()
        matrix = self._joined(other.matrix, between)
        return type(self)(self.count + other.count, mean, matrix, weights=weights)

    def about_zero(self) -> Self:
        """Give the second moments of the rows as they are, with a mean of zero."""
        mean = self.mean.origin + self.mean.offset
        nothing = np.zeros_like(self.mean.origin)
        matrix = self._joined(np.zeros_like(self.matrix[:1]), mean * self.weight**0.5)
        return replace(self, mean=Mean(nothing, nothing), matrix=matrix)

    def rearranged(self, positions: Array, constants: Array | float = 0.0) -> Self:
        """Give the columns at `positions`. A negative one makes a new column of a constant."""
        if not self.count:
            return self.empty(len(positions))
        if np.array_equal(positions, np.arange(len(self.mean.origin))):
            return self
        is_old = positions >= 0
        origin = np.where(is_old, self.mean.origin[positions], constants)
        mean = Mean(origin, np.where(is_old, self.mean.offset[positions], 0))
        return replace(self, mean=mean, matrix=self._rearranged(positions))

    def refilled(self, columns: Array, old: Array, new: Array) -> Self:
        """Put `new` for `old` in the gaps of `columns`, which as many last columns mark."""
        if not (self.count and len(columns)):
            return self
        origin = self.mean.origin
        offset = self.mean.offset
        marks = slice(-len(columns), None)
        shares = origin[marks] + offset[marks]
        step = new - old
        moves = np.zeros(len(origin))
        moves[columns] = shares * step
        products = self.weight * shares * ((old - origin[columns]) - offset[columns])
        matrix = self._added(columns, marks, step, products)
        return replace(self, mean=self.mean.moved(moves), matrix=matrix)

    def is_within(self, largest: float) -> bool:
        """Tell whether no value was NaN, or so far beyond `largest` that merging overflows."""
        with np.errstate(all="ignore"):
            bound = 4 * self.weight * largest**2
            is_mean_within = np.all(np.abs(self.mean.origin) <= largest)
            return bool(is_mean_within and np.all(self.squares() <= bound))

    @abstractmethod
    def squares(self) -> Array:
        """Give each column's sum of squares about its mean, (d,)."""

    @classmethod
    @abstractmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        """Summarize `rows`, which are near `origin`."""

    @abstractmethod
    def _joined(self, matrix: Array, between: Array) -> Array:
        """Give the matrix of both sets of rows. `between` is their means' weighted difference."""

    def _rearranged(self, positions: Array) -> Array:
        """Give the matrix with the columns at `positions`, and zeros for negative ones."""
        matrix = self.matrix.take(positions, axis=1)
        matrix[:, positions < 0] = 0
        return matrix

    def _added(self, columns: Array, others: slice, step: Array, products: Array) -> Array:
        """Add `step` times the `others` to `columns`. `products` are those of each such pair."""
        matrix = self.matrix.copy()
        matrix[:, columns] += matrix[:, others] * step
        return matrix


class Moments(Summary):
    """This is a summary whose `matrix` is the scatter Xc' Xc of the centred rows, (d, d)."""

    def squares(self) -> Array:
        return self.matrix.diagonal() if self.count else np.zeros(self.matrix.shape[1])

    def extrapolated(self, times: float) -> Self:
        """Give what to expect of `times` as many rows of the same kind."""
        count = round(self.count * times)
        weights = [times * each for each in self.weights]
        return replace(self, count=count, matrix=self.matrix * times, weights=weights)

    def decompose(self, columns: Array, scale: Array, needed: Needed) -> tuple[Array, Array]:
        """Give the sums of squares along the principal axes of `columns` / `scale`, and those."""
        is_all = len(columns) == len(self.matrix)
        scatter = (self.matrix if is_all else self.matrix[np.ix_(columns, columns)]) / scale
        scatter /= scale[:, None]
        return eigenpairs(scatter, needed)

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        if rows.values.dtype.itemsize == 1 and rows.is_plain:
            origin, products = byte_products(rows)
        else:
            products = rows.gram(origin, tile_rows)
        weight = rows.weight
        return cls(len(rows), Mean(origin, products.total / weight), products.centred(weight))

    def _joined(self, matrix: Array, between: Array) -> Array:
        return add_outer(self.matrix + matrix, between, between)

    def _rearranged(self, positions: Array) -> Array:
        matrix = super()._rearranged(positions).take(positions, axis=0)
        matrix[positions < 0] = 0
        return matrix

    def _added(self, columns: Array, others: slice, step: Array, products: Array) -> Array:
        matrix = super()._added(columns, others, step, products)
        matrix[columns] += step[:, None] * matrix[others]
        return matrix


def byte_products(rows: Rows) -> tuple[Array, Products]:
    """Give a whole origin near the mean of 8-bit `rows`, and their exact products around it.

    Around the middle of their range, every sum within a tile is an integer that float32 holds.
    """
    middle = np.full(rows.width, 128 if rows.values.dtype == np.uint8 else 0, np.float32)
    scatter, total, *_ = rows.gram(middle, _EXACT_BYTE_ROWS)
    step = np.rint(total / len(rows))
    rest = total - len(rows) * step
    # (X - step)' (X - step) = X' X - step total' - rest step', still in whole numbers.
    add_outer(scatter, -step, total)
    add_outer(scatter, -rest, step)
    return middle + step, Products(scatter, rest, *np.zeros((2, rows.width)))


class Triangle(Summary):
    """This is a summary whose `matrix` is the R of a QR of the centred rows.

    It is as exact as an SVD.
    """

    def squares(self) -> Array:
        squares: Array = np.einsum("ij,ij->j", self.matrix, self.matrix)
        return squares

    def decompose(self, columns: Array, scale: Array, needed: Needed) -> tuple[Array, Array]:
        """Give the sums of squares along the principal axes of `columns` / `scale`, and those."""
        _, singular, axes = np.linalg.svd(self.matrix[:, columns] / scale, full_matrices=False)
        return singular**2, axes

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        # Eliminating a leading column of ones is centring: it leaves the mean in R's first row.
        factor = _preconditioned(rows, origin, tile_rows)
        if factor is None:
            factor = _householder(rows, origin, tile_rows)
        return cls(len(rows), Mean(origin, factor[0, 1:] / factor[0, 0]), factor[1:, 1:])

    def _joined(self, matrix: Array, between: Array) -> Array:
        return _triangular(np.vstack([self.matrix, matrix, between]))


def _householder(rows: Rows, origin: Array, tile_rows: int) -> Array:
    """Give the R of [1, rows - origin], with each row times the root of its weight."""
    factor = np.zeros((0, rows.width + 1))
    for tile, roots in zip(
        rows.centred_arrays(origin, tile_rows), rows.roots(tile_rows), strict=True
    ):
        stack = np.empty((len(factor) + len(tile), rows.width + 1), order="F")
        stack[: len(factor)] = factor
        stack[len(factor) :, 0] = roots
        np.multiply(tile, roots[:, None], out=stack[len(factor) :, 1:])
        factor = _triangular(stack)
    return factor


def _preconditioned(rows: Rows, origin: Array, tile_rows: int) -> Array | None:
    """Give the same R from matrix products, twice as fast, or None if they would lose digits.

    In the principal axes of a sample, scaled to unit length, the rows are so well conditioned that
    squaring them is harmless.
    """
    sampled = _SAMPLED_PER_COLUMN * (rows.width + 1)
    if len(rows) < 4 * sampled or rows.levels:  # those add up to a constant
        return None
    sample = _householder(rows.spread(sampled), origin, sampled)
    lengths = np.linalg.norm(sample, axis=0)
    if not np.all(np.isfinite(lengths) & (lengths > 0)):
        return None
    _, singular, axes = np.linalg.svd(sample / lengths)
    forward = axes.T / singular / lengths[:, None]
    gram = np.zeros_like(axes)
    for _, tile, weights in rows.dense_tiles(origin, tile_rows):
        turned = tile @ forward[1:]
        turned += forward[0]
        if weights is not None:
            turned *= np.sqrt(weights)[:, None]
        gram += turned.T @ turned
    if not np.isfinite(gram).all():
        return None
    squares, directions = np.linalg.eigh(gram)
    if not squares[-1] < _WELL_CONDITIONED * squares[0]:
        return None
    return _triangular((directions * np.sqrt(squares)).T @ (singular[:, None] * axes * lengths))


def _triangular(stack: Array) -> Array:
    factor: Any = np.linalg.qr(stack, mode="r")
    return np.asarray(factor)


class Diagonal(Summary):
    """This is a summary whose `matrix` (1, d) is only the scatter's diagonal.

    Wide solvers begin with it.
    """

    def squares(self) -> Array:
        squares: Array = self.matrix.sum(axis=0)
        return squares

    @classmethod
    def _around(cls, rows: Rows, origin: Array, tile_rows: int) -> Self:
        total, squares = rows.column_sums(origin)
        offset = total / rows.weight
        return cls(len(rows), Mean(origin, offset), (squares - total * offset)[None])

    def _joined(self, matrix: Array, between: Array) -> Array:
        joined: Array = self.matrix + matrix + between**2
        return joined

    def _added(self, columns: Array, others: slice, step: Array, products: Array) -> Array:
        matrix = super()._added(columns, others, step**2, products)
        matrix[:, columns] += 2 * step * products
        return matrix
