"""Rows that are mostly zeros. They are centred implicitly, so that they stay so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from dpca.linalg.products import Array, Products, add_outer
from dpca.linalg.rows import Rows

SPARSE_COST = 200
"""A multiplication between two sparse rows takes as long as so many in a dense product."""
MANY_LEVELS = 512
"""Rows with more levels than this are multiplied as sparse ones."""
_DENSE = 0.75
"""A column that is stored less often than this has a mean of under twice its deviation."""
_COMPILED_WIDTH = 10_000
_COMPILED_WORK = 2**24
_STRIP_ROWS = 2**13
_TILE_ROWS = 2**16
_SAMPLED_ROWS = 255
_GATHERED = 2**20


def csr(*parts: Any, **options: Any) -> Any:
    """Make a SciPy CSR array. SciPy is slow to load, so it is loaded only now."""
    from scipy.sparse import csr_array

    return csr_array(*parts, **options)


@dataclass(frozen=True)
class Sparse:
    """These are compressed rows of floats. It slices by row as an array does."""

    data: Array
    indices: Array
    indptr: Array
    width: int
    absent: Array | None = None
    """This mask is of the rows that are missing as a whole."""

    @classmethod
    def of(cls, matrix: Any, absent: Array | None = None) -> Sparse:
        return cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1], absent)

    @classmethod
    def joined(cls, slabs: Sequence[Sparse]) -> Sparse:
        """Copy the rows of `slabs` into one, in which each row has each of its columns once."""
        data = np.concatenate([slab.data for slab in slabs])
        indices = np.concatenate([slab.indices for slab in slabs])
        ends = np.cumsum(np.concatenate([[0], *(np.diff(slab.indptr) for slab in slabs)]))
        absent = np.concatenate([slab.absent_rows for slab in slabs])
        matrix = cls(data, indices, ends, slabs[0].width).matrix()
        matrix.sum_duplicates()
        return cls.of(matrix, absent if absent.any() else None)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def absent_rows(self) -> Array:
        return np.zeros(len(self), bool) if self.absent is None else self.absent

    def __getitem__(self, rows: slice | Array) -> Sparse:
        absent = None if self.absent is None else self.absent[rows]
        if not isinstance(rows, slice):
            return Sparse.of(self.matrix()[rows], absent)
        start, stop, _ = rows.indices(len(self))
        ends = self.indptr[start : max(start, stop) + 1]
        stored = slice(ends[0], ends[-1])
        return Sparse(self.data[stored], self.indices[stored], ends - ends[0], self.width, absent)

    def matrix(self) -> Any:
        """Give SciPy's view of it."""
        kind = np.int32 if max(len(self.data), self.width) < 2**31 else np.int64
        matrix = csr((1, 1))  # its constructor would check the arrays again, and copy slices
        matrix.data = self.data
        matrix._shape = self.shape
        matrix.indices = self.indices.astype(kind, copy=False)
        matrix.indptr = self.indptr.astype(kind, copy=False)
        return matrix

    def times(self, given: Array, *, transposed: bool = False) -> Array:
        """Multiply it, or its transpose, by the dense matrix `given`."""
        # Numba takes a second to start, which only the many passes over wide rows repay.
        is_long = (
            self.width >= _COMPILED_WIDTH and len(self.data) * given.shape[1] >= _COMPILED_WORK
        )
        if not (is_long and find_spec("numba")):
            return np.asarray((self.matrix().T if transposed else self.matrix()) @ given)
        from dpca.linalg.compiled import add_product

        given = np.ascontiguousarray(given, np.result_type(self.data, given))
        out = np.zeros((self.width if transposed else len(self), given.shape[1]), given.dtype)
        by_row = given if transposed else out
        by_column = out if transposed else given
        for start, strip in self._strips.items():
            rows = strip.indices.view(f"u{strip.indices.itemsize}")  # spares Numba a sign check
            add_product(strip.data, rows, strip.indptr, by_row[start:], by_column, transposed)
        return out

    @cached_property
    def _strips(self) -> dict[int, Any]:
        """Give strips of rows in CSC, so that a product keeps its short side in the cache."""
        starts = range(0, len(self), _STRIP_ROWS)
        return {start: self[start : start + _STRIP_ROWS].matrix().tocsc() for start in starts}

    def take(self, columns: Array) -> Sparse:
        """Give only those `columns`."""
        return Sparse.of(self.matrix()[:, columns], self.absent)

    def by_value(self, of_rows: Array) -> Array:
        """Repeat what each row has for each of its stored values."""
        return np.repeat(of_rows, np.diff(self.indptr))

    def row_of(self, positions: Array) -> Array:
        """Give the row of each of the stored values at `positions`."""
        return np.searchsorted(self.indptr, positions, "right") - 1

    def row_sums(self, data: Array) -> Array:
        """Sum `data`, which has an item for each stored value, over each row."""
        sums = np.zeros(len(self))
        is_filled = np.diff(self.indptr) > 0
        if len(data):
            sums[is_filled] = np.add.reduceat(data, self.indptr[:-1][is_filled], dtype=float)
        return sums


class SparseTile:
    """This is a `Tile` of sparse rows.

    The *heavy* columns are mostly stored, and may be far from zero, so they are centred as dense
    ones. The *light* ones stay sparse, and their origin is taken out of each product.
    """

    def __init__(
        self, positions: slice | Array, stored: Sparse, origin: Array, weights: Array | None
    ):
        self.positions = positions
        self.weights = weights
        self.dtype = origin.dtype
        self._total = len(stored) if weights is None else weights.sum()
        counts = self._by_column(stored, None if weights is None else stored.by_value(weights))
        self._heavy = np.flatnonzero(counts > _DENSE * self._total)
        self._dense = np.zeros((len(stored), 0), origin.dtype)
        self._origin = origin.copy()
        if len(self._heavy):
            heavy, stored = _parted(stored, counts > _DENSE * self._total)
            dense = heavy.take(self._heavy).matrix().toarray() - origin[self._heavy]
            self._dense = dense.astype(origin.dtype)
            self._origin[self._heavy] = 0
        self._light = replace(stored, data=stored.data.astype(origin.dtype, copy=False))

    @staticmethod
    def _by_column(stored: Sparse, data: Array | None) -> Array:
        return np.bincount(stored.indices, data, stored.width)

    def times(self, matrix: Array) -> Array:
        product = self._light.times(matrix)
        product -= self._origin @ matrix
        if len(self._heavy):
            product += self._dense @ matrix[self._heavy]
        return product

    def transposed_times(self, left: Array) -> Array:
        product = self._light.times(left, transposed=True)
        add_outer(product, -self._origin, left.sum(axis=0, dtype=float).astype(product.dtype))
        product[self._heavy] = self._dense.T @ left
        return product.T

    def column_sums(self) -> tuple[Array, Array]:
        light = self._light
        origin = self._origin.astype(float)
        dense = self._dense
        weights = np.ones(len(light)) if self.weights is None else self.weights
        weighted = light.data.astype(float)
        if self.weights is not None:
            weighted *= light.by_value(weights)
        stored = self._by_column(light, weighted)
        squares = self._by_column(light, weighted * light.data)
        total = stored - self._total * origin
        squares = squares - origin * (stored + total)
        total[self._heavy] = weights @ dense
        squares[self._heavy] = weights @ np.square(dense)
        return total, squares

    def gram(self) -> Products:
        light = self._light
        origin = self._origin
        total, _ = self.column_sums()
        left = light
        dense = self._dense
        if self.weights is not None:
            left = replace(light, data=light.data * light.by_value(self.weights))
            dense = dense * self.weights[:, None]
        scatter = (left.matrix().T.tocsr() @ light.matrix()).toarray()
        if origin.any():
            add_outer(scatter, -origin, total + self._total * origin)
            add_outer(scatter, -total, origin)
        crossed = self.transposed_times(dense)
        scatter[self._heavy] = crossed
        scatter[:, self._heavy] = crossed.T
        return Products(scatter, total, *np.zeros((2, len(total))))

    def row_squares(self, offset: Array | None, weights: Array | None) -> Array:
        if offset is not None:
            self._dense -= offset[self._heavy]
            self._origin += offset
            self._origin[self._heavy] = 0
        light = self._light
        if weights is not None:
            weights = weights.astype(self.dtype)
            self._dense *= weights[self._heavy]
            self._origin *= weights
            light = replace(light, data=light.data * weights[light.indices])
            self._light = light
        stored = light.row_sums(light.data * (light.data - 2 * self._origin[light.indices]))
        squares: Array = stored + np.sum(np.square(self._origin, dtype=float))
        squares += np.vecdot(self._dense, self._dense)
        return squares

    def furthest(self, left: Array, right: Array, units: Array) -> Array:
        """Choose among the columns that a row stores or that are heavy, or else give -1."""
        light = self._light
        heavy = self._heavy
        left = left.astype(right.dtype)
        rows = light.by_value(np.arange(len(light)))
        rest = light.data - self._origin[light.indices]
        step = max(_GATHERED // len(right), 1)
        for span in (slice(start, start + step) for start in range(0, len(rest), step)):
            rest[span] -= np.vecdot(left[rows[span]], right.T[light.indices[span]])
        dense = (self._dense - left @ right[:, heavy]).ravel()
        rows = np.append(rows, np.repeat(np.arange(len(light)), len(heavy)))
        columns = np.append(light.indices, np.tile(heavy, len(light)))
        sizes = np.abs(np.append(rest, dense)) / units[columns]
        largest = np.zeros(len(light))
        np.maximum.at(largest, rows, sizes.astype(float))
        found = np.full(len(light), -1)
        is_largest = sizes == largest[rows]
        found[rows[is_largest]] = columns[is_largest]
        return found


def _parted(stored: Sparse, columns: Array) -> tuple[Sparse, Sparse]:
    """Split `stored` into the values in the `columns` that are marked, and the others."""
    is_marked = columns.take(stored.indices)
    positions = np.flatnonzero(is_marked)
    stays = ~is_marked
    ends = np.searchsorted(positions, stored.indptr)
    return (
        Sparse(stored.data[positions], stored.indices[positions], ends, stored.width),
        Sparse(stored.data[stays], stored.indices[stays], stored.indptr - ends, stored.width),
    )


class SparseRows(Rows):
    """These are rows whose `values` are `Sparse`, or that have very many `levels`."""

    def stored(self, positions: slice | Array) -> Sparse:
        """Give the rows at `positions` with all their columns: numbers, levels and marks."""
        values: Any = self.values[positions]
        values = values if isinstance(values, Sparse) else Sparse.of(csr(values.astype(float)))
        count = len(values)
        blocks = []
        if self.ones is not None:
            ones = self.ones[positions]
            row, column = np.nonzero(ones >= 0)
            cells = (np.ones(len(row)), (row, ones[row, column]))
            blocks.append(csr(cells, shape=(count, self.levels)))
        if self.fill is not None:
            gaps = np.flatnonzero(np.isnan(values.data))
            data = values.data.astype(float)
            data[gaps] = self.fill[values.indices[gaps]]
            values = replace(values, data=data)
            if self.gapped is not None and len(self.gapped):
                marks = (np.ones(len(gaps)), (values.row_of(gaps), values.indices[gaps]))
                blocks.append(csr(marks, shape=values.shape)[:, self.gapped])
        if not blocks:
            return Sparse(values.data, values.indices, values.indptr, values.width)
        from scipy.sparse import hstack

        return Sparse.of(hstack([values.matrix(), *blocks], "csr"))

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self._are_products_sparse()

    def _are_products_sparse(self) -> bool:
        sampled = np.diff(self.stored(self.spread(_SAMPLED_ROWS).positions).indptr)
        return bool(SPARSE_COST * np.mean(np.square(sampled, dtype=float)) < self.width**2)

    def gram(self, origin: Array, tile_rows: int, units: Array | None = None) -> Products:
        if origin.dtype != float or not self._are_products_sparse():
            return super().gram(origin, tile_rows, units)
        return self._tile(self._positions(0, len(self)), origin).gram()

    def tiles(self, origin: Array, size: int) -> Iterator[Any]:
        """Yield tiles that are taller than dense ones, since each has a cost for every column."""
        for start in range(0, len(self), _TILE_ROWS):
            positions = self._positions(start, min(_TILE_ROWS, len(self) - start))
            yield self._tile(positions, origin)

    def _tile(self, positions: slice | Array, origin: Array) -> SparseTile:
        weights = None if self.weights is None else self.weights[positions]
        return SparseTile(positions, self.stored(positions), origin, weights)

    def centred_arrays(self, origin: Array, size: int) -> Iterator[Array]:
        buffer = np.empty((min(size, len(self)), self.width), origin.dtype)
        for start in range(0, len(self), size):
            stored = self.stored(self._positions(start, size))
            tile = buffer[: len(stored)]
            data = stored.data
            if origin.any():
                tile[...] = -origin
                data = data - origin[stored.indices]
            else:
                tile.fill(0)
            tile.ravel()[stored.by_value(np.arange(len(tile)) * self.width) + stored.indices] = data
            yield tile

    def typical(self) -> Array:
        stored = self.stored(self.spread(_SAMPLED_ROWS).positions)
        origin = np.zeros(self.width)
        counts = np.bincount(stored.indices, minlength=self.width)
        heavy = np.flatnonzero(counts > _DENSE * len(stored))
        if len(heavy):
            origin[heavy] = Rows(stored.take(heavy).matrix().toarray()).typical()
        return origin

    def columns(self, which: Array) -> Rows:
        return SparseRows(self.stored(slice(None)).take(which), self.keep, None, self.weights)  # type: ignore[arg-type]


def rows_of(
    values: Any,
    keep: Array | None = None,
    fill: Array | None = None,
    weights: Array | None = None,
    *,
    levels: int = 0,
    ones: Array | None = None,
) -> Rows:
    """Make `Rows` of these fields, held dense or sparse as suits them."""
    kind = SparseRows if isinstance(values, Sparse) or levels > MANY_LEVELS else Rows
    return kind(values, keep, fill, weights, levels, ones)


def packed(rows: Rows, positions: Array) -> Array:
    """Give some of the rows as one array for a `Sample`: their values, then their `ones`."""
    if not len(positions):
        return np.zeros(0)
    values: Any = rows.values[positions]
    if isinstance(values, Sparse):
        cells = np.empty((len(values), 1), object)
        for row in range(len(values)):
            cells[row, 0] = values[row : row + 1]
        values = cells
    return values if rows.ones is None else np.hstack([values, rows.ones[positions]])


def unpacked(sample: Array, fill: Array, categories: int, levels: int) -> Rows:
    """Turn a `packed` sample, with so many `categories` and `levels`, back into rows."""
    values, ones = np.hsplit(sample, [sample.shape[1] - categories])
    found = Sparse.joined(list(values[:, 0])) if values.dtype == object else values
    return rows_of(found, None, fill, levels=levels, ones=ones.astype(int) if categories else None)


def row_sums(values: Any) -> Array:
    """Sum each of some dense or sparse rows, without its gaps."""
    with np.errstate(invalid="ignore"):
        if not isinstance(values, Sparse):
            return np.asarray(np.nansum(values, axis=1, dtype=float))
        sums = values.row_sums(values.data)
        return values.row_sums(np.nan_to_num(values.data)) if np.isnan(sums).any() else sums
