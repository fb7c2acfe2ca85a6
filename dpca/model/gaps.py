"""Where values are missing or extreme, in dense and in sparse rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array, Sparse
from dpca.sources import Features


class Gaps:
    """These are the gaps in the `present` rows of `values`, and in `more` columns of masks."""

    counts: Array
    """Each column has so many gaps."""

    @staticmethod
    def of(values: Any, more: Sequence[Array], present: Array) -> Gaps:
        """Find the gaps of dense or sparse `values`."""
        return (_SparseGaps if isinstance(values, Sparse) else Gaps)(values, more, present)

    def __init__(self, values: Array, more: Sequence[Array], present: Array) -> None:
        width = values.shape[1]
        self._mask = np.empty_like(values, bool, shape=(len(values), width + len(more)))
        self._mask[:, :width] = np.isnan(values)  # NumPy 2.4 leaves holes in a strided `out`
        for at, mask in enumerate(more, width):
            self._mask[:, at] = mask
        if not present.all():
            self._mask &= present[:, None]
        self.counts = self._mask.sum(axis=0, dtype=np.uint32).astype(np.int64)

    def in_all(self, ignored: Array) -> Array:
        """Give a mask of the rows that have no value outside the columns `ignored`."""
        self._mask[:, ignored] = True
        return np.asarray(self._mask.all(axis=1))

    def in_any(self, ignored: Array) -> Array:
        """Give a mask of the rows that have a gap outside the columns `ignored`."""
        self._mask[:, ignored] = False
        return np.asarray(self._mask.any(axis=1))

    def first(self, row: int) -> int:
        """Give the column of the first gap in `row`, among those that `in_any` counted."""
        return int(self._mask[row].argmax())


class _SparseGaps(Gaps):
    """These are the gaps of sparse rows, as a list of cells and a mask of wholly absent rows."""

    def __init__(self, values: Sparse, more: Sequence[Array], present: Array) -> None:
        self._whole = values.absent_rows & present
        self._width = values.width + len(more)
        positions = np.flatnonzero(np.isnan(values.data))
        found = [np.flatnonzero(mask) for mask in more]
        rows = np.concatenate([values.row_of(positions), *found])
        others = np.repeat(np.arange(values.width, self._width), list(map(len, found)))
        columns = np.append(values.indices[positions], others)
        is_counted_with_its_row = self._whole[rows] & (columns < values.width)
        counts = present[rows] & ~is_counted_with_its_row
        self._rows = rows[counts]
        self._columns = columns[counts].astype(np.intp)
        self.counts = np.bincount(self._columns, minlength=self._width)
        self.counts[: values.width] += self._whole.sum()

    def _per_row(self, ignored: Array) -> Array:
        """Count each row's gaps outside the columns `ignored`, and forget the others."""
        counts = ~np.isin(self._columns, ignored)
        self._rows = self._rows[counts]
        self._columns = self._columns[counts]
        return np.bincount(self._rows, minlength=len(self._whole))

    def in_all(self, ignored: Array) -> Array:
        return np.asarray(self._whole | (self._per_row(ignored) == self._width - len(ignored)))

    def in_any(self, ignored: Array) -> Array:
        return np.asarray(self._whole | (self._per_row(ignored) > 0))

    def first(self, row: int) -> int:
        return int(next(iter(self._columns[self._rows == row]), 0))


def first_extreme(values: Any, chosen: Array, limit: float) -> tuple[int, int, float] | None:
    """Give the row, the column and the value of the first that lies beyond `limit`."""
    data = values.data if isinstance(values, Sparse) else values
    if data.dtype.kind != "f" or not data.size:
        return None
    if not (np.fmax.reduce(data, axis=None) > limit or np.fmin.reduce(data, axis=None) < -limit):
        return None
    if isinstance(values, Sparse):
        positions = np.flatnonzero((np.abs(data) > limit) & values.by_value(chosen))[:1]
        found = zip(
            values.row_of(positions), values.indices[positions], data[positions], strict=True
        )
    else:
        rows, columns = np.nonzero((np.abs(data) > limit) & chosen[:, None])
        found = zip(rows[:1], columns[:1], data[rows[:1], columns[:1]], strict=True)
    return next(((int(row), int(column), value) for row, column, value in found), None)


def refuse_alternating(features: Features, present: Array, rows: int) -> None:
    """Refuse a grid whose slices take turns, as two versions of a reanalysis do.

    `present` counts the values of each feature in so many `rows`. Filling the gaps of such rows
    would give those of the rarer slice scores of zero.
    """
    if len(features.shape) < 2 or features.dims is None or len(present) != len(features):
        return
    for axis, dim in enumerate(features.dims):
        by_slice = np.moveaxis(present.reshape(features.shape), axis, 0)
        fullest = by_slice.reshape(len(by_slice), -1).max(axis=1)
        if np.count_nonzero(fullest) > 1 and fullest.sum() == rows:
            labels = features.labels().get(dim, np.arange(len(fullest)))[fullest > 0]
            raise InputError(
                f"Each row has values at only one of {dim} = {listed(labels.tolist())}, so those "
                "are stretches of one series, and not other features. Merge them first, as "
                f"xarray's mean({dim!r}) does."
            )
