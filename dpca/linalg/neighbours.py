"""Exact search among a sample of rows, and how much of its result shorter vectors keep."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dpca.linalg.products import Array

NEAREST = 10
_QUERIES_AT_ONCE, _PAIRS_AT_ONCE = 125, 256
_FOLDS = 16


class Search:
    """Some of the rows are queries, and each is held out of its own search.

    With several `parts`, it also searches each of so many subsets, to show the effect of size.
    """

    def __init__(self, rows: Array, queries: Array, *, by_product: bool, parts: int, threads: int):
        self._queries, self._by_product = queries, by_product
        self._parts, self._threads = parts, threads
        self._rows, self._true = rows, self._nearest(rows)
        last = self._true[..., -1]
        self._least = self._closeness(np.indices(last.shape)[0].ravel(), last.ravel(), slack=-1)
        self._least = self._least.reshape(last.shape)

    def recall(self, shorter: Array) -> Array:
        """(2, queries): the share of its nearest that each finds among all, and in the subsets."""
        found = self._nearest(shorter)
        hits = (found[..., None] == self._true[..., None, :]).any(axis=-1)
        # Another row that is as near, such as a copy, is as good.
        query, search, _ = others = np.nonzero(~hits)
        hits[others] = self._closeness(query, found[others]) >= self._least[query, search]
        shares = hits.mean(axis=-1)
        return np.array([shares[:, 0], shares[:, -self._parts :].mean(axis=1)])

    def _closeness(self, queries: Array, places: Array, slack: int = 0) -> Array:
        """Of pairs, with so many times what rounding may do to it."""
        found = np.empty(len(places), self._rows.dtype)
        for span in (
            slice(at, at + _PAIRS_AT_ONCE) for at in range(0, len(places), _PAIRS_AT_ONCE)
        ):
            own, other = self._rows[self._queries[queries[span]]], self._rows[places[span]]
            half = 0 if self._by_product else np.vecdot(other, other) / 2
            rounding = slack and 16 * slack * np.finfo(found.dtype).eps * np.vecdot(own, own)
            found[span] = np.vecdot(own, other) - half + rounding
        return found

    def _nearest(self, rows: Array) -> Array:
        """(queries, all and then each subset, NEAREST)"""
        halves = None if self._by_product else np.vecdot(rows, rows) / 2
        batches = np.array_split(self._queries, -(-len(self._queries) // _QUERIES_AT_ONCE))
        with ThreadPoolExecutor(self._threads) as pool:
            return np.concatenate(list(pool.map(partial(self._search, rows, halves), batches)))

    def _search(self, rows: Array, halves: Array | None, queries: Array) -> Array:
        parts, count = self._parts, len(rows)
        columns = max(-(-count // (_FOLDS * parts)), NEAREST)
        closeness = np.empty((len(queries), _FOLDS * columns * parts), rows.dtype)
        np.matmul(rows[queries], rows.T, out=closeness[:, :count])
        if halves is not None:
            closeness[:, :count] -= halves
        closeness[:, count:] = closeness[np.arange(len(queries)), queries] = -np.inf
        # The nearest lie in the columns that have the largest maxima, which are quick to find.
        maxima = closeness.reshape(len(queries), _FOLDS, columns, parts).max(axis=1)
        best = _largest(maxima.swapaxes(1, 2)) * parts + np.arange(parts)[:, None]
        places = (best[..., None] + np.arange(_FOLDS) * columns * parts).reshape(
            *best.shape[:2], -1
        )
        each = _closest(closeness, places)
        return np.hstack([_closest(closeness, each.reshape(len(queries), 1, -1)), each])


def _largest(values: Array) -> Array:
    """With the least of them last."""
    return np.argpartition(values, -NEAREST, axis=-1)[..., : -NEAREST - 1 : -1]


def _closest(closeness: Array, places: Array) -> Array:
    found = closeness[np.arange(len(places))[:, None, None], places]
    return np.take_along_axis(places, _largest(found), axis=-1)
