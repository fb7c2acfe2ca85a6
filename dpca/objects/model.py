"""The fitted model as users hold it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from dpca.errors import InputError, counted
from dpca.extras import imported
from dpca.fs import Address, locate
from dpca.linalg import Array
from dpca.model import Projection, files, transform
from dpca.model import labelled as labels
from dpca.model.arrays import Arrays
from dpca.model.explain import factor_rotation, factor_variances
from dpca.options import ReadOptions

if TYPE_CHECKING:
    from dpca.plots import ModelPlots


class Model(Arrays):
    """Principal components of d features, of which k are kept.

    Get one from `dpca.fit`, `dpca.load_model` or `result.model`.

    Scores are `((x - mean) / scale) @ components.T`, divided by `sqrt(explained_variance)` if
    `whiten`, where x has been through any `log1p`, and has its gaps filled and its `levels` added.
    Each array of the model's file is an attribute of the same name.
    """

    @cached_property
    def _projection(self) -> Projection:
        return Projection(**self.__getstate__())

    def __repr__(self) -> str:
        return (
            f"<dpca.Model: {counted(self.n_components, 'component')} of {self.n_features:,} "
            f"features, {self.cumulative_ratio[-1]:.1%} of the variance>"
        )

    def _repr_html_(self) -> str:
        return str(imported("report:summary")(self._projection))

    @property
    def id(self) -> str:
        """A fingerprint. Scores can be compared if the models that gave them have the same."""
        return self._projection.id

    @property
    def plot(self) -> ModelPlots:
        """Plotly figures: `scree()`, `patterns()` and `biplot()`."""
        from dpca.plots import ModelPlots

        return ModelPlots(self._projection)

    def transform(
        self,
        rows: Any,
        *,
        labelled: bool = False,
        dtype: Any = None,
        **options: Unpack[ReadOptions],
    ) -> Any:
        """The scores (n, k) of any source: lazy for a Dask collection, else a NumPy array.

        Named features are matched by name.

        Keywords:
            labelled: Give a pandas or polars frame or an xarray, as `rows` is, with its labels.
            dtype: Of the scores: float64, float32, float16 or int8. By default the model's.
            missing: For missing values: error, drop or mean. By default the model's.
            variable, sample_dim, features_in_rows, columns, header, delimiter, decimal, encoding,
            absent_chunks, storage_options and the like: How to read `rows`, as in `dpca.fit`.
        """
        given = options if dtype is None else {**options, "dtype": dtype}
        if not labelled:
            return transform.transform(self._projection, rows, given)
        return labels.of_rows(self._projection, rows, given, self.component_names)

    def inverse_transform(self, scores: Any, *, labelled: bool = False) -> Any:
        """The rows (n, d) that `scores` (n, k) stand for, in the original units.

        A level is about 1 where it is likely, and about 0 where it is not. If `labelled`, the rows
        come as a pandas frame, or as an xarray if the features have dimensions.
        """
        rows = transform.inverse_transform(self._projection, scores)
        return labels.of_scores(self._projection, scores, rows) if labelled else rows

    def anomalies(self, rows: Any, **options: Unpack[ReadOptions]) -> Any:
        """A data frame of how odd each row is: `t2`, `spe`, `anomalous` and `worst_feature`.

        It reads `rows` as `transform` does, and keeps the index of a pandas frame.
        """
        found = transform.anomalies_of(self._projection, rows, options)
        return labels.frame(found, index=labels.index_of(rows, len(found["t2"])))

    def contribution_table(self, *, whole: bool = False) -> Any:
        """A data frame of each component's variance, contribution and cumulative contribution.

        The variances are the eigenvalues. If `whole`, of all that the solver found, kept or not.
        """
        return self._contributions(self.spectrum if whole else self.explained_variance, "pc")

    def loadings(self) -> Any:
        """A data frame of each feature's correlation with each component.

        Without centring, they are correlations about zero: cosines.
        """
        correlations = self._projection.correlations.T
        return labels.frame(correlations, index=self.feature_names, columns=self.component_names)

    def patterns(self) -> Any:
        """The components as an xarray with the features' coordinates; NaN where unused."""
        values = np.where(self.empty, np.nan, self.components)
        found = labels.over_features(self._projection, values, "component").rename("patterns")
        shares = ("component", self.explained_variance_ratio)
        return found.assign_coords(component=self.component_names, contribution=shares)

    def factors(self, count: int | None = None) -> Any:
        """A data frame of the first `count` loadings after varimax, and the communalities."""
        rotation = self._rotation(count)
        loadings = self._projection.correlations[: len(rotation)].T @ rotation
        names = _numbered("factor", len(rotation))
        table = labels.frame(loadings, index=self.feature_names, columns=names)
        return table.assign(communality=np.sum(loadings**2, axis=1))

    def factor_table(self, count: int | None = None) -> Any:
        """As `contribution_table`, of those `factors`."""
        variances = factor_variances(self._projection, self._rotation(count))
        return self._contributions(variances, "factor")

    def factor_scores(
        self,
        rows: Any,
        count: int | None = None,
        *,
        labelled: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Any:
        """The scores of `rows` on those `factors`: uncorrelated, and of unit variance.

        The keywords are those of `transform`.
        """
        model = self._projection
        rotation = self._rotation(count)
        deviations = np.sqrt(self.explained_variance[: len(rotation)])
        if not self.center or deviations[-1] <= 1e-12 * deviations[0]:
            raise InputError(
                "Factor scores need centred components that vary. Ask for fewer factors, or fit "
                "without `cosine` and `center=False`."
            )
        weights = np.zeros((self.n_components, len(rotation)))
        weights[: len(rotation)] = (model.score_scale[:count] / deviations)[:, None] * rotation
        given = {**options, "dtype": "float64"}
        if not labelled:
            return transform.transform(model, rows, given) @ weights
        return labels.of_rows(model, rows, given, _numbered("factor", len(rotation)), weights)

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn transformer that gives the same scores and needs no dpca."""
        return imported("model.export.sklearn:to_sklearn")(self._projection)

    def save(self, path: Address, storage_options: Mapping[str, Any] | None = None) -> str | None:
        """Write an .npz file. A model already there is kept, under the name returned."""
        return files.save(self._projection, locate(path, storage_options))

    def _rotation(self, count: int | None) -> Array:
        if count is not None and not (
            isinstance(count, Integral) and 0 < count <= self.n_components
        ):
            raise InputError(
                f"The model has {counted(self.n_components, 'component')}, which cannot give "
                f"{count} factors. Ask for 1 to {self.n_components}, or fit more components."
            )
        return factor_rotation(self._projection, self._projection.correlations[:count].T)

    def _contributions(self, variances: Array, stem: str) -> Any:
        shares = variances / self.total_variance
        columns = {"variance": variances, "contribution": shares, "cumulative": np.cumsum(shares)}
        return labels.frame(columns, index=_numbered(stem, len(variances)))


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(1, count + 1)]


def model_of(projection: Projection) -> Model:
    return Model(**projection.__getstate__())


def projection_of(model: Model) -> Projection:
    return model._projection
