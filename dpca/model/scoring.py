"""How a model turns rows into scores, and scores into rows. All scoring is by `score_rows`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from dpca.blas import blas_threads, one_blas_thread
from dpca.linalg import Array, Rows, Tile, cached_tile_rows, float_dtype, is_single
from dpca.model import quantize
from dpca.model.preprocess import LARGEST, Prepared, Preprocessor, RowLocator
from dpca.sources import Batch

if TYPE_CHECKING:
    from dpca.model.model import Model

MOST_CANCELLATION: dict[type, int] = {np.float32: 2**8, np.float64: 2**16}
"""In each arithmetic, the squared terms of a score may add up to so many times its variance."""
_ONE_THREAD_VALUES = 2**21


class ScoredTile(NamedTuple):
    """These are a few rows that have just been projected."""

    tile: Tile
    offset: Array
    """This (d,) is the mean minus the origin that the tile is centred on."""
    scores: Array
    """These are not whitened yet."""
    squared_scores: Array
    """These are in float64."""
    squares: Array
    """These (k,) are the sums of the squared scores."""


class Observer(ABC):
    """An observer gathers something from the tiles of a batch, while each is still in the cache."""

    spoils_tile: ClassVar[bool] = False
    """An observer that overwrites the tile is called after all the others."""

    @abstractmethod
    def add(self, scored: ScoredTile) -> None:
        """Take note of one tile."""


class ScoredBatch(NamedTuple):
    """What was found in scoring a batch."""

    prepared: Prepared
    scores: Array
    """These (n, k) are not rounded to int8 or float16. A row that has no scores holds NaN."""
    faint: Array
    """The rows at these positions were multiplied, but have too many gaps to keep their scores."""
    clipped: int
    """So many scores were beyond the range of int8."""


def score_batch(
    model: Model,
    batch: Batch,
    out: Array,
    missing: str,
    describe_row: RowLocator,
    observers: Sequence[Observer] = (),
) -> ScoredBatch:
    """Prepare and project a batch, and write its scores to `out` (n, k) in the type of that."""
    preprocessor = model.preprocessor
    if missing != preprocessor.missing:
        preprocessor = Preprocessor.of_model(model, missing)
    scores = out
    if quantize.is_short(out.dtype):
        scores = np.empty_like(out, float_dtype(batch.values.dtype))
    largest = min(LARGEST, float(np.finfo(scores.dtype).max))

    # Take the rows for clean until a score shows otherwise. Then check them, and do the rest.
    done = 0
    faint = np.zeros(0, np.intp)
    prepared = preprocessor.unchecked(batch)
    if prepared is not None:
        done = score_rows(model, prepared.rows, scores, observers, stop_at=largest)
    if prepared is None or done < len(scores):
        prepared = preprocessor.prepare(batch, describe_row, largest=largest / model.n_features)
        rows = prepared.rows
        rest = replace(rows, keep=rows.positions[done:]) if done else rows
        scores[done:] = np.nan
        score_rows(model, rest, scores, observers)
        if filling := preprocessor.filling:
            faint = filling.faint_rows(rows)
            scores[faint] = np.nan

    clipped = 0
    if scores is not out:
        clipped = quantize.round_into(
            out, scores, model, lambda row: describe_row(batch.start + row)
        )
    return ScoredBatch(prepared, scores, faint, clipped)


def score_rows(
    model: Model,
    rows: Rows,
    out: Array,
    observers: Sequence[Observer] = (),
    stop_at: float | None = None,
) -> int:
    """Write the scores of prepared `rows` to `out`, a tile at a time, and count the rows done.

    With `stop_at`, it stops before the first tile whose scores are NaN or beyond that.
    """
    projector = model.projector
    origin, offset, weights, shift = projector.linear_map(rows.values.dtype, centred=True)
    assert origin is not None
    observers = sorted(observers, key=lambda observer: observer.spoils_tile)
    done = 0
    for tile in rows.tiles(origin, cached_tile_rows(model.n_features)):
        with np.errstate(all="ignore"):
            scores = tile.times(weights)
            scores -= shift
            finished = projector.finish(scores.copy()) if projector.rescales else scores
            out[tile.positions] = finished
            squared = np.square(scores, dtype=np.float64)
            squares = np.dot(np.ones(len(scores)), squared)
        if stop_at is not None and not np.all(squares < stop_at**2):
            break
        scored = ScoredTile(tile, offset, scores, squared, squares)
        for observer in observers:
            observer.add(scored)
        done += len(scores)
    return done


def float64_scores(model: Model, batch: Batch, missing: str, describe_row: RowLocator) -> Array:
    """Give the scores of a batch in a new array."""
    out = np.empty((len(batch.values), model.n_components))
    return score_batch(model, batch, out, missing, describe_row).scores


class LinearMap(NamedTuple):
    """Before whitening, scores are (rows - origin) @ weights - shift."""

    origin: Array | None
    offset: Array
    """This (d,) is the mean minus the origin."""
    weights: Array
    shift: Array


class Projector:
    """This does a model's products, with their matrices kept ready in each arithmetic."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._maps: dict[tuple[bool, bool], LinearMap] = {}
        self.rescales = model.whiten or model.cosine
        """The products need `finish` to become scores."""

    def linear_map(self, dtype: np.dtype[Any], *, centred: bool) -> LinearMap:
        """Give the map for rows of that type.

        Unless `centred`, a mean that is small enough is left to the shift, which spares a copy.
        """
        key = (is_single(dtype), centred)
        if key not in self._maps:
            self._maps[key] = self._new_map(self._arithmetic(dtype), centred=centred)
        return self._maps[key]

    def _arithmetic(self, dtype: np.dtype[Any]) -> Any:
        is_float32_enough = is_single(dtype) and self._model.precision == "float32"
        return np.float32 if is_float32_enough else np.float64

    def _new_map(self, kind: type, *, centred: bool) -> LinearMap:
        model = self._model
        weights = np.divide(model.components.T, model.scale[:, None], order="C")
        with np.errstate(all="ignore"):
            mean_squares = model.feature_variance + model.feature_mean**2
            terms = np.einsum("j,jk,jk->k", mean_squares, weights, weights)
        is_mean_small = np.all(terms <= MOST_CANCELLATION[kind] * model.explained_variance)
        origin: Array | None = model.mean.astype(kind)
        if is_mean_small and not centred:
            origin = None
        offset = (model.mean - (0 if origin is None else origin)) + model.mean_residual
        shift: Array = (offset @ weights).astype(kind)
        return LinearMap(origin, offset, weights.astype(kind, copy=False), shift)

    def finish(self, scores: Array) -> Array:
        """Whiten `scores` and scale them to unit length, in place, as far as the model asks."""
        if self._model.whiten:
            scores /= self._model.score_scale
        if self._model.cosine:
            lengths = np.sqrt(np.vecdot(scores, scores))[:, None]
            scores /= np.where(lengths == 0, 1, lengths)
        return scores

    def scores_if_clean(self, values: Array) -> Array | None:
        """Project floats (n, d) in memory on every core, for a model whose preparation is linear.

        This is the shortcut for queries. It gives None if a value is missing or extreme.
        """
        if values.size <= _ONE_THREAD_VALUES:
            return self._clean_scores(values)
        scores = np.empty((len(values), self._model.n_components), values.dtype)
        step = max(cached_tile_rows(self._model.n_features), 128)
        starts = iter(range(0, len(values), step))

        def take_tiles(_: int) -> bool:
            tiles = (slice(start, start + step) for start in starts)
            return all(self._clean_scores(values[at], scores[at]) is not None for at in tiles)

        threads = blas_threads()
        with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
            is_clean = all(pool.map(take_tiles, range(threads)))
        return scores if is_clean else None

    def _clean_scores(self, values: Array, out: Array | None = None) -> Array | None:
        origin, _, weights, shift = self.linear_map(values.dtype, centred=False)
        with np.errstate(all="ignore"):
            scores = (values if origin is None else values - origin) @ weights
            if self._model.cosine:  # the length of a row does not change its direction
                squares = np.vecdot(scores, scores)
                if not 1e-24 < squares.min(initial=1) <= squares.max(initial=1) < 1e24:
                    return None
            if self.rescales:
                scores -= shift
                self.finish(scores)
                shift = np.zeros(1)
            scores = np.subtract(scores, shift, out=scores if out is None else out)
            scores = scores.astype(values.dtype, copy=False)
            return scores if float(np.vdot(scores, scores)) < LARGEST else None

    def reconstruct(self, scores: Array, out: Array) -> None:
        """Write the rows that `scores` (n, k) stand for to `out` (n, d)."""
        model = self._model
        kind = self._arithmetic(out.dtype)
        axes = self._float32_axes if kind is np.float32 else self._axes
        mean = np.where(np.isinf(model.scale), model.feature_mean, model.mean)
        mean = np.where(model.empty, np.nan, mean)
        origin = mean.astype(kind)
        offset = (mean - origin + model.mean_residual).astype(kind)
        steps = model.preprocessor.explicit_steps
        tile_rows = max(cached_tile_rows(model.n_features), 256)
        buffer = np.empty_like(out[:tile_rows], kind)
        for start in range(0, len(scores), tile_rows):
            tile = slice(start, start + tile_rows)
            some = scores[tile].astype(kind, copy=False)
            rows = np.matmul(some, axes, out=buffer[: len(some)])
            rows += offset
            if not steps:
                np.add(rows, origin, out=out[tile])
                continue
            rows += origin
            numbers = rows[:, : len(model.schema.inputs)]
            with np.errstate(over="ignore"):
                for step in reversed(steps):
                    numbers[...] = step.undo(numbers)
                out[tile] = rows

    @cached_property
    def _axes(self) -> Array:
        """Give the matrix (k, d) from scores back to centred rows."""
        model = self._model
        return np.asarray(model.score_scale[:, None] * model.components * model.finite_scale)

    @cached_property
    def _float32_axes(self) -> Array:
        return self._axes.astype(np.float32)
