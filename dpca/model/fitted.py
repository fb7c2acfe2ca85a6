"""The fitted model: it projects, reconstructs, saves and loads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array, Counts, Rows, is_single, varimax
from dpca.planner.plan import projection_tile_rows
from dpca.settings import ReadSettings
from dpca.sources import Batch, Expected, Features, Reader, Source, digest, is_table, open_source
from dpca.sources.lazy import lazily, readers
from dpca.storage import Address, Location, locate
from dpca.values import (
    LARGEST,
    Place,
    first_true,
    missing_value,
    reject_extremes,
    without_values,
)


def score_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32 if is_single(stored) else np.float64)


class Tile(NamedTuple):
    """The complete rows among some that have just been projected."""

    rows: Array
    """Their places in the batch."""
    centred: Array
    offset: Array
    """(d,) what `centred` still lacks of being centred on the mean."""
    squared_scores: Array
    """In float64, and not whitened."""
    squares: Array
    """(k,) their sums."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Principal components of d features, of which k are kept.

    Scores are `((x - mean) / scale) @ components.T`, divided by `sqrt(explained_variance)` if
    `whiten`. Each field is an array of the same name in the model's file.
    """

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

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __repr__(self) -> str:
        return (
            f"<dpca.Model: {counted(self.n_components, 'component')} of {self.n_features:,} "
            f"features, {self.cumulative_ratio[-1]:.1%} of the variance>"
        )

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
    def _weights(self) -> dict[type, Array]:
        weights = np.ascontiguousarray((self.components / self.scale).T)
        return {np.float64: weights} | (
            {np.float32: weights.astype(np.float32)} if self.precision == "float32" else {}
        )

    def centred(self, values: Array, origin: Array, *, fill: bool) -> Iterator[Array]:
        """Tiles of `values - origin` (n, d). With `fill`, a missing value is the mean."""
        gaps = self.mean if fill else np.where(self.empty, self.mean, np.nan)
        needed = values.dtype.kind == "f" and (fill or self.empty.any())
        return Rows(values, fill=gaps if needed else None).tiles(
            origin, projection_tile_rows(self.n_features)
        )

    def project(self, batch: Batch, out: Array, missing: str, place: Place) -> Iterator[Tile]:
        """Write the scores of `batch` (n, d) to `out` (n, k), yielding each finished tile."""
        values = batch.values
        kind = np.float32 if self.precision == "float32" and is_single(values.dtype) else np.float64
        origin, weights, start = self.mean.astype(kind), self._weights[kind], 0
        offset = (self.mean - origin) + self.mean_residual
        shift = (offset @ self._weights[np.float64]).astype(kind)
        largest = min(LARGEST, float(np.finfo(out.dtype).max))
        for centred in self.centred(values, origin, fill=missing == "mean"):
            span, start = slice(start, start + len(centred)), start + len(centred)
            rows = np.arange(span.start, span.stop)
            if missing == "mean":  # with nothing to go by, there is nothing to fill in
                centred[without_values(values[span], ~self.empty)] = np.nan
            with np.errstate(all="ignore"):
                scores = centred @ weights
                scores -= shift
                out[span] = scores / self.score_scale if self.whiten else scores
                squared = scores.astype(np.float64, copy=False)
                squares = np.dot(np.ones(len(rows)), np.square(squared, out=squared))
            # A bad value spoils its row's scores, so the rows need no scan of their own.
            if not np.all(squares < largest**2):
                where = partial(_offset, place, batch.start + span.start)
                reject_extremes(values[span], self.features, where, largest / self.n_features)
                gaps = np.isnan(centred)
                complete = ~gaps.any(axis=1)
                if batch.dropped is not None:
                    gaps[batch.dropped[span]] = False
                if missing == "error" and gaps.any():
                    row, column = first_true(gaps)
                    raise missing_value(where(row), self.features, column, values[span][row])
                rows, centred, squared = rows[complete], centred[complete], squared[complete]
                squares = squared.sum(axis=0)
            yield Tile(rows, centred, offset, squared, squares)

    def scores_of(self, batch: Batch, missing: str, place: Place, dtype: np.dtype[Any]) -> Array:
        scores = np.empty((len(batch.values), self.n_components), dtype)
        deque(self.project(batch, scores, missing, place), maxlen=0)
        return scores

    def transform(self, rows: Any, **options: Any) -> Any:
        """The scores (n, k) of any source: lazy for a Dask collection, else a NumPy array.

        Named features are matched by name. `options` are those of reading, such as `missing`.
        """
        settings, expected = ReadSettings.parse(options), Expected(self.features)
        if _is_dask(rows) and not options.keys() - {"missing"}:
            open_source(np.zeros((1, *rows.shape[1:]), rows.dtype), settings, expected)
            return _by_chunk(partial(self.transform, **options), rows, self.n_components)
        is_plain = isinstance(rows, np.ndarray | list | tuple)
        if is_plain and self.n_features > 1 and np.ndim(rows) == 1:
            return self.transform([rows], **options)[0]
        if is_plain and not len(rows):
            return np.zeros((0, self.n_components), score_dtype(np.asarray(rows).dtype))
        source = open_source(rows, settings, expected)
        if is_table(rows) and hasattr(rows, "npartitions"):
            return self.lazy_scores(source, settings.missing)
        scores = np.empty((source.rows, self.n_components), score_dtype(source.dtype))
        for reader in readers(source):
            for batch in reader.batches(carry=False):
                out = scores[batch.start :][: len(batch.values)]
                deque(self.project(batch, out, settings.missing, reader.place), maxlen=0)
        return scores

    def lazy_scores(self, source: Source, missing: str) -> Any:
        dtype = score_dtype(source.dtype)
        return lazily(source, partial(_read_scores, self, missing, dtype), self.n_components, dtype)

    def inverse_transform(self, scores: Any) -> Any:
        """The rows (n, d) that `scores` (n, k) stand for, in the original units."""
        if _is_dask(scores):
            return _by_chunk(self.inverse_transform, scores, self.n_features)
        names = getattr(scores, "column_names", None) or getattr(scores, "columns", ())
        if is_table(scores) and set(self.component_names) <= set(names):
            scores = np.column_stack([scores[name] for name in self.component_names])
        scores = np.asarray(scores)
        if scores.shape[-1:] != (self.n_components,) or scores.dtype.kind not in "biuf":
            raise InputError(
                f"The scores are {scores.dtype} of shape {scores.shape}, and the model has "
                f"{counted(self.n_components, 'component')}. Pass one column of numbers for each."
            )
        rows = (scores * self.score_scale) @ self.components
        rows *= self.scale
        rows += self.mean_residual
        rows += np.where(self.empty, np.nan, self.mean)
        return rows.astype(score_dtype(scores.dtype), copy=False)

    def contribution_table(self) -> Any:
        """A data frame of each component's variance, contribution and cumulative contribution."""
        columns = {
            "variance": self.explained_variance,
            "contribution": self.explained_variance_ratio,
            "cumulative": self.cumulative_ratio,
        }
        return _frame(columns, index=self.component_names)

    def loadings(self) -> Any:
        """A data frame of each feature's correlation with each component."""
        return _frame(self.correlations.T, index=self.feature_names, columns=self.component_names)

    def factors(self, count: int | None = None) -> Any:
        """A data frame of the first `count` loadings after varimax, and the communalities."""
        loadings = self.correlations[:count].T
        names = [f"factor{number}" for number in range(1, loadings.shape[1] + 1)]
        table = _frame(varimax(loadings), index=self.feature_names, columns=names)
        return table.assign(communality=np.sum(loadings**2, axis=1))

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn transformer that gives the same scores and needs no dpca."""
        from dpca.model.sklearn import to_sklearn

        return to_sklearn(self)

    def save(
        self, path: Address | Location, storage_options: Mapping[str, Any] | None = None
    ) -> str | None:
        """Write an .npz file. A model already there is kept, under the name returned."""
        from dpca.model.files import save

        return save(self, locate(path, storage_options))


def _frame(values: Any, **axes: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(values, **axes)


def _offset(place: Place, start: int, row: int) -> str:
    return place(start + row)


def _is_dask(values: Any) -> bool:
    return hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def _read_scores(model: Model, missing: str, dtype: np.dtype[Any], reader: Reader) -> Array:
    batches = reader.batches(carry=False)
    return np.vstack([model.scores_of(batch, missing, reader.place, dtype) for batch in batches])


def _by_chunk(function: Callable[[Array], Array], values: Any, width: int) -> Any:
    """`function` of each chunk of whole rows, which keep their shape."""
    rows = values[:, None] if values.ndim == 1 else values
    rows = rows.rechunk(dict.fromkeys(range(1, rows.ndim), -1))
    return rows.map_blocks(
        function,
        chunks=(rows.chunks[0], (width,)),
        drop_axis=range(2, rows.ndim),
        meta=np.zeros((0, 0), score_dtype(values.dtype)),
    )
