"""The fitted function: its arrays, and how they turn rows into scores."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpca.blas import blas_threads, one_blas_thread
from dpca.linalg import Array, Counts, Rows, Tile, cached_tile_rows, is_single, reaching
from dpca.model.preparation import LARGEST, Place, Preparation, looks_clean
from dpca.settings import FitSettings
from dpca.sources import Batch, Features, digest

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


def score_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32 if is_single(stored) else np.float64)


class Scored(NamedTuple):
    """Some rows that have just been projected."""

    tile: Tile
    offset: Array
    """(d,) what the tile still lacks of being centred on the mean."""
    squared_scores: Array
    """In float64, and not whitened."""
    squares: Array
    """(k,) their sums."""


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """Of d features onto k components. Each field is stored as an array of the same name."""

    mean: Array
    """(d,)"""
    mean_residual: Array
    """(d,) what float64 rounds off the mean. It matters when the mean dwarfs the spread."""
    scale: Array
    """(d,) the standard deviations if `standardize`, else ones."""
    components: Array
    """(k, d) with orthonormal rows."""
    explained_variance: Array
    """(k,)"""
    explained_variance_ratio: Array
    """(k,) the contribution of each component to `total_variance`."""
    spectrum: Array
    """The variances of all the components that the solver found, kept or not."""
    total_variance: float
    feature_variance: Array
    """(d,) before scaling."""
    feature_missing: Array
    """(d,) the share of each feature's values that were missing."""
    constant: Array
    """(d,) mask of the features that do not vary."""
    empty: Array
    """(d,) mask of the features that had no values. Their loadings are zero."""
    n_samples: int
    ddof: int
    standardize: bool
    whiten: bool
    solver: str
    solver_reason: str
    precision: str
    """The arithmetic that is enough for projecting float32 rows: float32 or float64."""
    feature_shape: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    feature_dims: tuple[str, ...] | None
    feature_coords: str | None
    profile_cuts: Array
    """Quantiles of a sample of the fitted rows, against which drift is judged."""
    profile_below: Array
    profile_rows: int
    feature_attributes: str | None = None
    settings: str | None = None
    """JSON: those that decided it, given its rows. Format 1 has none."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @property
    def cumulative_ratio(self) -> Array:
        return np.cumsum(self.explained_variance_ratio)

    @cached_property
    def component_names(self) -> list[str]:
        return [f"pc{number}" for number in range(1, self.n_components + 1)]

    @cached_property
    def correlations(self) -> Array:
        """(k, d) of each component's scores with each feature; zero for one that does not vary."""
        deviation = np.where(self.constant | self.empty, np.inf, np.sqrt(self.feature_variance))
        correlations: Array = (
            self.components * np.sqrt(self.explained_variance)[:, None] * (self.scale / deviation)
        )
        return correlations

    @property
    def features(self) -> Features:
        return Features(
            self.feature_shape,
            self.feature_names,
            self.feature_dims,
            self.feature_coords,
            self.feature_attributes,
        )

    def score_features(self, dim: str | None = None) -> Features:
        """What a row of scores consists of."""
        return Features((self.n_components,), tuple(self.component_names), (dim,) if dim else None)

    @property
    def profile(self) -> Counts:
        return Counts(self.profile_rows, self.profile_below)

    @cached_property
    def id(self) -> str:
        """A fingerprint of the projection."""
        parts = (self.mean, self.mean_residual, self.scale, self.components, self.score_scale)
        return digest(*parts, self.feature_names, self.precision).hex()

    @property
    def score_scale(self) -> Array:
        """(k,) what the projections are divided by."""
        return np.sqrt(self.explained_variance) if self.whiten else np.ones(self.n_components)

    @cached_property
    def _maps(self) -> dict[tuple[bool, bool], _Map]:
        return {}

    def _map(self, stored: np.dtype[Any], *, centred: bool) -> _Map:
        """For rows of that type. Unless `centred`, the mean is left to the shift if it is small."""
        if (key := (is_single(stored), centred)) not in self._maps:
            kind = np.float32 if key[0] and self.precision == "float32" else np.float64
            weights = np.ascontiguousarray((self.components / self.scale).T)
            origin: Array | None = self.mean.astype(kind)
            with np.errstate(all="ignore"):
                terms = (self.feature_variance + self.mean**2) @ weights**2
            if not centred and np.all(terms <= MOST_CANCELLATION[kind] * self.explained_variance):
                origin = None
            offset = (self.mean - (0 if origin is None else origin)) + self.mean_residual
            shift = (offset @ weights).astype(kind)
            self._maps[key] = _Map(origin, offset, weights.astype(kind, copy=False), shift)
        return self._maps[key]

    @property
    def options(self) -> dict[str, Any]:
        """The settings that would fit this model again."""
        known = {"standardize": self.standardize, "whiten": self.whiten, "ddof": self.ddof}
        return json.loads(self.settings or "{}") or known | {"components": self.n_components}

    def differences(self, settings: FitSettings) -> list[str]:
        """The names of those of `settings` that ask for another model."""
        own, wanted = self.options, settings.of_model()
        if self.settings is None:  # any way to ask for what it is will do
            own["solver"] = settings.solver if settings.solver == self.solver else "auto"
            if self.n_components == reaching(self.spectrum, self.total_variance, settings.share):
                own |= (
                    {} if settings.components else {"threshold": settings.share, "components": None}
                )
        return [name for name, value in wanted.items() if value not in (None, own.get(name))]

    def project(
        self, batch: Batch, out: Array, missing: str, place: Place, gaps: Array | None = None
    ) -> Iterator[Scored]:
        """Write the scores of `batch` to `out` (n, k), and add its missing values to `gaps`."""
        done, stop = 0, batch.start + len(out)
        largest = min(LARGEST, float(np.finfo(out.dtype).max))
        for scored in self._scored(Rows(batch.values), out) if looks_clean(batch) else ():
            if not np.all(scored.squares < largest**2):
                break
            done += len(scored.squared_scores)
            yield scored
        if done < len(out):
            limit = largest / self.n_features
            preparation = Preparation(self.features, missing, self.mean, self.empty, limit)
            rows, _, found = preparation.prepare(batch.between(batch.start + done, stop), place)
            if gaps is not None:
                gaps += found
            out[done:] = np.nan
            rest = replace(rows, values=batch.values, keep=done + rows.places) if done else rows
            yield from self._scored(rest, out)

    def _scored(self, rows: Rows, out: Array) -> Iterator[Scored]:
        origin, offset, weights, shift = self._map(rows.values.dtype, centred=True)
        assert origin is not None
        for tile in rows.around(origin, cached_tile_rows(self.n_features)):
            with np.errstate(all="ignore"):
                scores = tile.times(weights)
                scores -= shift
                out[tile.places] = scores / self.score_scale if self.whiten else scores
                squared = scores.astype(np.float64, copy=False)
                squares = np.dot(np.ones(len(scores)), np.square(squared, out=squared))
            yield Scored(tile, offset, squared, squares)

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
            scores = np.subtract(scores, shift, out=scores if self.whiten or out is None else out)
            if self.whiten:
                scores = np.divide(scores, self.score_scale, out=scores if out is None else out)
            scores = scores.astype(values.dtype, copy=False)
            return scores if float(np.vdot(scores, scores)) < LARGEST else None

    def reconstruct(self, scores: Array, out: Array) -> None:
        """Write the rows that `scores` (n, k) stand for to `out` (n, d)."""
        is_enough = self.precision == "float32" and is_single(out.dtype)
        kind = np.float32 if is_enough else np.float64
        axes, mean = self._inverse[kind], np.where(self.empty, np.nan, self.mean)
        origin = mean.astype(kind)
        offset = (mean - origin + self.mean_residual).astype(kind)
        step = max(cached_tile_rows(self.n_features), 256)
        buffer = np.empty_like(out[:step], kind)
        for start in range(0, len(scores), step):
            some = scores[start : start + step].astype(kind, copy=False)
            rows = np.matmul(some, axes, out=buffer[: len(some)])
            rows += offset
            np.add(rows, origin, out=out[start : start + step])

    @cached_property
    def _inverse(self) -> dict[type, Array]:
        axes = self.score_scale[:, None] * self.components * self.scale
        return {np.float64: axes} | (
            {np.float32: axes.astype("f4")} if self.precision == "float32" else {}
        )

    def scores_of(self, batch: Batch, missing: str, place: Place, dtype: np.dtype[Any]) -> Array:
        scores = np.empty((len(batch.values), self.n_components), dtype)
        deque(self.project(batch, scores, missing, place), maxlen=0)
        return scores
