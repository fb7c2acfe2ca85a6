"""The fitted model as users hold it: it takes any source, explains itself, and is saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dpca.errors import InputError, counted
from dpca.fs import Address, Location, locate
from dpca.linalg import Array, float_dtype, varimax
from dpca.model import anomalies, rounding
from dpca.model.files import read_fields, save
from dpca.model.projection import Projecting, Projection
from dpca.model.wording import of_clipping, of_unseen
from dpca.monitor import monitor
from dpca.sources import Reader, Source, as_numpy, is_table, open_source
from dpca.sources.lazy import lazily, readers

if TYPE_CHECKING:
    from dpca.settings import ScoreSettings

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_MISSING = (None, "error", "drop", "mean")


class Model(Projection):
    """Principal components of d features, of which k are kept.

    Scores are `((x - mean) / scale) @ components.T`, divided by `sqrt(explained_variance)` if
    `whiten`, where x has been through any `log1p`, and has its gaps filled and its `levels` added.
    Each array of the model's file is an attribute of the same name.
    """

    @classmethod
    def read(cls, file: Location) -> Self:
        return cls(**read_fields(file))

    def __repr__(self) -> str:
        return (
            f"<dpca.Model: {counted(self.n_components, 'component')} of {self.n_features:,} "
            f"features, {self.cumulative_ratio[-1]:.1%} of the variance>"
        )

    def transform(self, rows: Any, **options: Any) -> Any:
        """The scores (n, k) of any source: lazy for a Dask collection, else a NumPy array.

        Named features are matched by name. `options` are those of reading, and `dtype`. That and
        `missing` are by default the model's.
        """
        if hasattr(rows, "tocsr") and rows.ndim == 1:
            return self.transform(rows.reshape(1, -1), **options)[0]
        rows = as_numpy(rows) if type(rows) is not np.ndarray else rows
        is_simple = not options or options.keys() == {"missing"}
        if is_simple and options.get("missing") in _MISSING and self._takes_at_once(rows):
            scores = self.scores_if_clean(rows if rows.ndim == 2 else rows[None])
            if scores is not None and self.dtype in (None, "int8", "float16", scores.dtype):
                scores = (
                    self._rounded(scores, self.dtype, "row {}".format) if self.dtype else scores
                )
                return scores if rows.ndim == 2 else scores[0]
        settings = self._settings(options)
        if _is_dask(rows) and not options.keys() - {"missing", "dtype"}:
            open_source(np.zeros((1, *rows.shape[1:]), rows.dtype), settings, self.expected)
            dtype = settings.dtype or float_dtype(rows.dtype)
            return _by_chunk(partial(self.transform, **options), rows, self.n_components, dtype)
        is_plain = isinstance(rows, np.ndarray | list | tuple)
        if is_plain and len(self.inputs) + len(self.categories) > 1 and np.ndim(rows) == 1:
            return self.transform([rows], **options)[0]
        if is_plain and not len(rows):
            dtype = settings.dtype or float_dtype(np.asarray(rows).dtype)
            return np.zeros((0, self.n_components), dtype)
        source = open_source(rows, settings, self.expected)
        if is_table(rows) and hasattr(rows, "npartitions"):
            return self.lazy_scores(source, settings.missing, settings.dtype)
        dtype = np.dtype(settings.dtype or float_dtype(source.dtype))
        scores = np.empty((source.rows, self.n_components), dtype)
        self._fill(scores, 0, readers(source), settings.missing)
        return scores

    def _settings(self, options: Mapping[str, Any]) -> ScoreSettings:
        from dpca.settings import ScoreSettings  # pydantic takes as long to load as NumPy

        return ScoreSettings.parse(self.habits, options)

    def _fill(self, scores: Array, first: int, sources: Iterable[Reader], missing: str) -> None:
        """With those of the rows from `first` on."""
        unseen, clipped = np.zeros(len(self.categories), int), 0
        for reader in sources:
            for batch in reader.batches(carry=False):
                out = scores[batch.start - first :][: len(batch.values)]
                storing = rounding.Storing(self, batch, out, reader.place)
                prepared = Projecting(self, batch, storing.scores, missing, reader.place).finished()
                unseen += np.array(prepared.unseen, int)
                clipped += storing.finish()
        if unseen.any():
            monitor().note(of_unseen(dict(zip(self.categories, unseen.tolist(), strict=True))))
        _warn_of_clipping(clipped)

    def _rounded(self, scores: Array, dtype: str, place: Callable[[int], str]) -> Array:
        scores, clipped = rounding.rounded(scores, np.dtype(dtype), self, place)
        _warn_of_clipping(clipped)
        return scores

    def anomalies(self, rows: Any, **options: Any) -> Any:
        """A data frame of how odd each row is: `t2`, `spe`, `anomalous` and `worst_feature`.

        It takes what `transform` takes, and keeps the index of a pandas frame.
        """
        anomalies.require_limits(self)
        settings, rows = self._settings(options), as_numpy(rows)
        is_one = isinstance(rows, np.ndarray | list | tuple) and np.ndim(rows) == 1
        source = open_source([rows] if is_one else rows, settings, self.expected)
        found: Any = {name: np.empty(source.rows, kind) for name, kind in anomalies.COLUMNS.items()}
        for reader in readers(source):
            for batch in reader.batches(carry=False):
                out = {
                    name: cells[batch.start :][: len(batch.values)] for name, cells in found.items()
                }
                scores = np.empty((len(batch.values), self.n_components), float_dtype(source.dtype))
                misfits = anomalies.Misfits(self, len(scores), blames=True)
                for scored in Projecting(self, batch, scores, settings.missing, reader.place):
                    misfits.add(scored)
                misfits.write(out)
        found["worst_feature"] = self.features.titles(found["worst_feature"], None)
        return _frame(found, index=rows.index if hasattr(rows, "axes") else None)

    def _takes_at_once(self, rows: Any) -> bool:
        is_prepared = self.log1p or self.categories or self.normalize_total
        if type(rows) is not np.ndarray or rows.dtype not in _FLOATS or is_prepared:
            return False
        width = self.n_features
        return rows.shape[1:] == (width,) or (rows.shape == (width,) and width > 1)

    def lazy_scores(self, source: Source, missing: str, dtype: str | None) -> Any:
        kind = np.dtype(dtype or float_dtype(source.dtype))
        return lazily(
            source, partial(self._scores_of_block, missing, kind), self.n_components, kind
        )

    def _scores_of_block(
        self, missing: str, dtype: np.dtype[Any], reader: Reader, rows: range
    ) -> Array:
        self._fill(
            scores := np.empty((len(rows), self.n_components), dtype), rows.start, [reader], missing
        )
        return scores

    def inverse_transform(self, scores: Any) -> Any:
        """The rows (n, d) that `scores` (n, k) stand for, in the original units.

        A level is about 1 where it is likely, and about 0 where it is not.
        """
        if _is_dask(scores):
            dtype = rounding.computed_dtype(scores.dtype)
            return _by_chunk(self.inverse_transform, scores, self.n_features, dtype)
        names = getattr(scores, "column_names", None) or getattr(scores, "columns", ())
        if is_table(scores) and set(self.component_names) <= set(names):
            scores = np.column_stack([scores[name] for name in self.component_names])
        scores = np.asarray(scores["scores"] if is_table(scores) and "scores" in names else scores)
        if scores.dtype == object and scores.ndim == 1:  # a column of vectors
            absent = np.full(self.n_components, np.nan)
            with suppress(ValueError):
                scores = np.array([absent if row is None else row for row in scores])
        if scores.shape[-1:] != (self.n_components,) or scores.dtype.kind not in "biuf":
            raise InputError(
                f"The scores are {scores.dtype} of shape {scores.shape}, and the model has "
                f"{counted(self.n_components, 'component')}. Pass one column of numbers for each."
            )
        scores = rounding.unrounded(scores, scores.dtype, self)
        rows = np.empty((*scores.shape[:-1], self.n_features), float_dtype(scores.dtype))
        self.reconstruct(scores.reshape(-1, self.n_components), rows.reshape(-1, self.n_features))
        return rows

    def contribution_table(self, *, whole: bool = False) -> Any:
        """A data frame of each component's variance, contribution and cumulative contribution.

        If `whole`, of all that the solver found, kept or not.
        """
        variances = self.spectrum if whole else self.explained_variance
        shares = variances / self.total_variance
        columns = {"variance": variances, "contribution": shares, "cumulative": np.cumsum(shares)}
        return _frame(columns, index=[f"pc{at + 1}" for at in range(len(variances))])

    def loadings(self) -> Any:
        """A data frame of each feature's correlation with each component."""
        return _frame(self.correlations.T, index=self.feature_names, columns=self.component_names)

    def factors(self, count: int | None = None) -> Any:
        """A data frame of the first `count` loadings after varimax, and the communalities."""
        if count is not None and not 1 <= count <= self.n_components:
            raise InputError(
                f"The model has {counted(self.n_components, 'component')}, which cannot give "
                f"{count} factors. Ask for 1 to {self.n_components}, or fit more components."
            )
        loadings = self.correlations[:count].T
        names = [f"factor{number}" for number in range(1, loadings.shape[1] + 1)]
        table = _frame(varimax(loadings), index=self.feature_names, columns=names)
        return table.assign(communality=np.sum(loadings**2, axis=1))

    def patterns(self) -> Any:
        """The components as an xarray with the features' coordinates; NaN where unused."""
        import xarray as xr

        features, numbers = (
            self.features if self.categories else self.all_inputs,
            np.where(self.empty, np.nan, self.components),
        )
        values = numbers if self.categories else self.over_all_inputs(numbers, np.nan)
        dims = features.dims or [f"dim_{axis + 1}" for axis in range(len(features.shape))]
        coords = {
            d: (d, labels, features.attributes_of(d)) for d, labels in features.labels().items()
        }
        if features.names and not features.dims and len(dims) == 1:
            dims, coords = ["feature"], {"feature": ("feature", np.array(features.names), {})}
        found = xr.Dataset(
            {"patterns": (("component", *dims), values.reshape(-1, *features.shape))}, coords
        )
        shares = ("component", self.explained_variance_ratio)
        return xr.decode_cf(found).patterns.assign_coords(
            component=self.component_names, contribution=shares
        )

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn transformer that gives the same scores and needs no dpca."""
        from dpca.model.sklearn import to_sklearn

        return to_sklearn(self)

    def save(
        self, path: Address | Location, storage_options: Mapping[str, Any] | None = None
    ) -> str | None:
        """Write an .npz file. A model already there is kept, under the name returned."""
        return save(self, locate(path, storage_options))


def _frame(values: Any, **axes: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(values, **axes)


def _is_dask(values: Any) -> bool:
    return hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def _warn_of_clipping(count: int) -> None:
    if count:
        monitor().warn(of_clipping(count))


def _by_chunk(function: Callable[[Array], Array], values: Any, width: int, dtype: Any) -> Any:
    """`function` of each chunk of whole rows, which keep their shape."""
    rows = values[:, None] if values.ndim == 1 else values
    rows = rows.rechunk(dict.fromkeys(range(1, rows.ndim), -1))
    return rows.map_blocks(
        function,
        chunks=(rows.chunks[0], (width,)),
        drop_axis=range(2, rows.ndim),
        meta=np.zeros((0, 0), dtype),
    )
