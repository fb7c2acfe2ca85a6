"""How a model turns rows into scores, and scores into rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpca.blas import blas_threads, one_blas_thread
from dpca.linalg import Array, Rows, Tile, cached_tile_rows, is_single
from dpca.model.fitted import Fitted
from dpca.model.observed import faint_rows
from dpca.model.preprocess import LARGEST, Prepared, Preprocessor, RowLocator
from dpca.model.scaling import unit_rows
from dpca.sources import Batch

MOST_CANCELLATION: dict[type, int] = {np.float32: 2**8, np.float64: 2**16}
"""How many times its variance the squared terms of a score may add up to, in each arithmetic."""
_ONE_THREAD_VALUES = 2**21


class _Map(NamedTuple):
    """Scores are (rows - origin) @ weights - shift, before whitening."""

    origin: Array | None
    offset: Array
    """(d,) what the origin lacks of the mean."""
    weights: Array
    shift: Array


class Scored(NamedTuple):
    """Some rows that have just been projected."""

    tile: Tile
    offset: Array
    """(d,) what the tile still lacks of being centred on the mean."""
    scores: Array
    """Not whitened."""
    squared_scores: Array
    """In float64."""
    squares: Array
    """(k,) their sums."""


class Projecting:
    """Iterating over it writes the scores of a batch to `out` (n, k), a tile at a time."""

    prepared: Prepared
    """Once that is done, what was made of the batch."""
    faint: Array = np.zeros(0, np.intp)
    """And the rows that were multiplied, but have too little of what counts to keep a score."""

    def __init__(
        self, model: Projection, batch: Batch, out: Array, missing: str, place: RowLocator
    ):
        self._model = model
        self._batch = batch
        self._out = out
        self._missing = missing
        self._place = place

    def __iter__(self) -> Iterator[Scored]:
        model = self._model
        out = self._out
        done = 0
        largest = min(LARGEST, float(np.finfo(out.dtype).max))
        preparation = model.preparation(self._missing, largest / model.n_features)
        if unchecked := preparation.unchecked(self._batch):
            self.prepared = unchecked
            for scored in model.scored(unchecked.rows, out):
                if not np.all(scored.squares < largest**2):
                    break
                done += len(scored.scores)
                yield scored
        if done < len(out):
            self.prepared = preparation.prepare(self._batch, self._place)
            rows = self.prepared.rows
            out[done:] = np.nan
            yield from model.scored(
                replace(rows, keep=rows.positions[done:]) if done else rows, out
            )
            if self._missing == "mean":
                self.faint = faint_rows(model, rows)
                out[self.faint] = np.nan

    def finished(self) -> Prepared:
        deque(self, maxlen=0)
        return self.prepared


class Projection(Fitted):
    """A model as the pipeline holds it. Users get it as a `dpca.Model`."""

    def preparation(self, missing: str, largest: float = LARGEST) -> Preprocessor:
        numbers = slice(len(self.inputs))
        return Preprocessor(
            self.inputs,
            missing,
            fill=self.feature_mean[numbers],
            empty=self.empty[numbers],
            largest=largest,
            log1p=self.log1p,
            categorical=list(self.categories),
            levels=list(self.categories.values()),
            cosine=self.cosine,
            total=self.normalize_total,
            float32=self.precision == "float32",
        )

    @cached_property
    def _maps(self) -> dict[tuple[bool, bool], _Map]:
        return {}

    def _map(self, stored: np.dtype[Any], *, centred: bool) -> _Map:
        """For rows of that type. Unless `centred`, the mean is left to the shift if it is small."""
        if (key := (is_single(stored), centred)) not in self._maps:
            kind = np.float32 if key[0] and self.precision == "float32" else np.float64
            weights = np.divide(self.components.T, self.scale[:, None], order="C")
            origin: Array | None = self.mean.astype(kind)
            with np.errstate(all="ignore"):
                terms = np.einsum(
                    "j,jk,jk->k", self.feature_variance + self.feature_mean**2, weights, weights
                )
            if not centred and np.all(terms <= MOST_CANCELLATION[kind] * self.explained_variance):
                origin = None
            offset = (self.mean - (0 if origin is None else origin)) + self.mean_residual
            shift = (offset @ weights).astype(kind)
            self._maps[key] = _Map(origin, offset, weights.astype(kind, copy=False), shift)
        return self._maps[key]

    def scored(self, rows: Rows, out: Array) -> Iterator[Scored]:
        origin, offset, weights, shift = self._map(rows.values.dtype, centred=True)
        assert origin is not None
        for tile in rows.around(origin, cached_tile_rows(self.n_features)):
            with np.errstate(all="ignore"):
                scores = tile.times(weights)
                scores -= shift
                out[tile.positions] = (
                    self.finished(scores.copy()) if self.whiten or self.cosine else scores
                )
                squared = np.square(scores, dtype=np.float64)
                squares = np.dot(np.ones(len(scores)), squared)
            yield Scored(tile, offset, scores, squared, squares)

    def finished(self, scores: Array) -> Array:
        """Whitened and of unit length, as far as it asks for that, in place."""
        if self.whiten:
            scores /= self.score_scale
        if self.cosine:
            lengths = np.sqrt(np.vecdot(scores, scores))[:, None]
            scores /= np.where(lengths == 0, 1, lengths)
        return scores

    def scores_if_clean(self, values: Array) -> Array | None:
        """Of floats (n, d) in memory, on every core. None if a value is missing or extreme."""
        if values.size <= _ONE_THREAD_VALUES:
            return self._clean_scores(values)
        scores = np.empty((len(values), self.n_components), values.dtype)
        step = max(cached_tile_rows(self.n_features), 128)
        starts = iter(range(0, len(values), step))

        def work(_: int) -> bool:
            spans = (slice(start, start + step) for start in starts)
            return all(self._clean_scores(values[at], scores[at]) is not None for at in spans)

        threads = blas_threads()
        with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
            return scores if all(pool.map(work, range(threads))) else None

    def _clean_scores(self, values: Array, out: Array | None = None) -> Array | None:
        origin, _, weights, shift = self._map(values.dtype, centred=False)
        with np.errstate(all="ignore"):
            scores = (values if origin is None else values - origin) @ weights
            if self.cosine:  # the length of a row does not change its direction
                squares = np.vecdot(scores, scores)
                if not 1e-24 < squares.min(initial=1) <= squares.max(initial=1) < 1e24:
                    return None
            if self.whiten or self.cosine:
                scores = self.finished(np.subtract(scores, shift, out=scores))
                shift = np.zeros(1)
            scores = np.subtract(scores, shift, out=scores if out is None else out)
            scores = scores.astype(values.dtype, copy=False)
            return scores if float(np.vdot(scores, scores)) < LARGEST else None

    def reconstruct(self, scores: Array, out: Array) -> None:
        """Write the rows that `scores` (n, k) stand for to `out` (n, d)."""
        is_enough = self.precision == "float32" and is_single(out.dtype)
        kind = np.float32 if is_enough else np.float64
        mean = np.where(np.isinf(self.scale), self.feature_mean, self.mean)
        axes = self._inverse[kind]
        mean = np.where(self.empty, np.nan, mean)
        origin = mean.astype(kind)
        offset = (mean - origin + self.mean_residual).astype(kind)
        step = max(cached_tile_rows(self.n_features), 256)
        buffer = np.empty_like(out[:step], kind)
        for start in range(0, len(scores), step):
            some = scores[start : start + step].astype(kind, copy=False)
            rows = np.matmul(some, axes, out=buffer[: len(some)])
            rows += offset
            if self.cosine:
                rows[...] = unit_rows(rows, float32=True)
            np.add(rows, origin, out=rows if self.log1p else out[start : start + step])
            if self.log1p:
                numbers = rows[:, : len(self.inputs)]
                with np.errstate(over="ignore"):
                    np.copysign(np.expm1(np.abs(numbers)), numbers, out=numbers)
                    out[start : start + step] = rows

    @cached_property
    def _inverse(self) -> dict[type, Array]:
        axes = self.score_scale[:, None] * self.components * self.finite_scale
        return {np.float64: axes} | (
            {np.float32: axes.astype("f4")} if self.precision == "float32" else {}
        )

    def scores_of(
        self, batch: Batch, missing: str, place: RowLocator, dtype: np.dtype[Any]
    ) -> Array:
        scores = np.empty((len(batch.values), self.n_components), dtype)
        Projecting(self, batch, scores, missing, place).finished()
        return scores
