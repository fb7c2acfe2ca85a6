"""Exact search among a sample of rows, and how much of its result shorter vectors keep."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dpca.linalg.products import Array

NEAREST = 10
_QUERIES_AT_ONCE = 125
_PAIRS_AT_ONCE = 256
_FOLDS = 16
"""Rows are compared in groups of so many, by the best of each."""
_TIE = 1e-5
_MARGIN = 1e4


class Search:
    """Some of the rows are queries, and each is held out of its own search.

    With several `parts`, it also searches each of so many subsets, to show the effect of size.
    """

    def __init__(self, rows: Array, queries: Array, *, parts: int, threads: int, by_product: bool):
        """Find the true neighbours: the nearest, or `by_product` those of the largest product."""
        self._rows = rows
        self._queries = queries
        self._parts = parts
        self._threads = threads
        self._by_product = by_product
        squares = np.vecdot(rows[queries], rows[queries])
        for dtype in dict.fromkeys([rows.dtype, np.dtype(np.float64)]):
            self._dtype = dtype
            self._true = self._nearest(rows, by_product=by_product)
            last = self._true[..., -1]
            self._reach = self._distances(np.indices(last.shape)[0], last)
            rounding = _MARGIN * np.finfo(self._dtype).eps * squares
            self.blurred = 0.0 if by_product else float(np.mean(self._reach[:, 0] < rounding))
            """This share of the queries has neighbours that are too near for the arithmetic."""
            if self.blurred < 0.02:
                break

    def recall(self, shorter: Array, *, by_product: bool) -> Array:
        """Give the share (2, queries) of its nearest that each finds among all, and in subsets."""
        found = self._nearest(shorter, by_product=by_product)
        hits = (found[..., None] == self._true[..., None, :]).any(axis=-1)
        # Another row that is as near is as good.
        others = np.nonzero(~hits)
        query, search, _ = others
        reach = self._reach[query, search]
        hits[others] = self._distances(query, found[others]) <= reach + _TIE * np.abs(reach)
        shares = hits.mean(axis=-1)
        return np.array([shares[:, 0], shares[:, -self._parts :].mean(axis=1)])

    def _distances(self, queries: Array, positions: Array) -> Array:
        """Give the squared distances of pairs or, in a search by product, minus their products."""
        own = self._queries[queries.ravel()]
        others = positions.ravel()
        found = np.empty(len(own), self._rows.dtype)
        for span in (slice(at, at + _PAIRS_AT_ONCE) for at in range(0, len(own), _PAIRS_AT_ONCE)):
            left = self._rows[own[span]]
            right = self._rows[others[span]]
            if self._by_product:
                found[span] = -np.vecdot(left, right)
            else:
                left -= right  # differences keep the digits that products lose
                found[span] = np.vecdot(left, left)
        return found.reshape(positions.shape)

    def _nearest(self, rows: Array, *, by_product: bool) -> Array:
        """Give the nearest rows (queries, all and then each subset, NEAREST)."""
        rows = rows.astype(self._dtype, copy=False)
        halves = None if by_product else np.vecdot(rows, rows) / 2
        batches = np.array_split(self._queries, math.ceil(len(self._queries) / _QUERIES_AT_ONCE))
        with ThreadPoolExecutor(self._threads) as pool:
            return np.concatenate(list(pool.map(partial(self._search, rows, halves), batches)))

    def _search(self, rows: Array, halves: Array | None, queries: Array) -> Array:
        parts = self._parts
        count = len(rows)
        columns = max(math.ceil(count / (_FOLDS * parts)), NEAREST)
        closeness = np.empty((len(queries), _FOLDS * columns * parts), rows.dtype)
        np.matmul(rows[queries], rows.T, out=closeness[:, :count])
        if halves is not None:
            closeness[:, :count] -= halves
        closeness[:, count:] = -np.inf  # the padding
        closeness[np.arange(len(queries)), queries] = -np.inf  # each query itself
        # The nearest lie in the columns that have the largest maxima, which are quick to find.
        maxima = closeness.reshape(len(queries), _FOLDS, columns, parts).max(axis=1)
        best = _largest(maxima.swapaxes(1, 2)) * parts + np.arange(parts)[:, None]
        candidates = best[..., None] + np.arange(_FOLDS) * columns * parts
        each = _closest(closeness, candidates.reshape(*best.shape[:2], -1))
        return np.hstack([_closest(closeness, each.reshape(len(queries), 1, -1)), each])


def _largest(values: Array) -> Array:
    """Give the positions of the `NEAREST` largest values, with the least of them last."""
    return np.argpartition(values, -NEAREST, axis=-1)[..., : -NEAREST - 1 : -1]


def _closest(closeness: Array, positions: Array) -> Array:
    """Keep the `NEAREST` closest of each query's candidates at `positions`."""
    found = closeness[np.arange(len(positions))[:, None, None], positions]
    return np.take_along_axis(positions, _largest(found), axis=-1)
