"""The fitted model. Its fields are what a fit finds, and its methods are what users call."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from dpca.errors import counted
from dpca.fs import Address, locate
from dpca.linalg import Array
from dpca.model import explain, quantize, steps, transform
from dpca.model import labelled as labels
from dpca.model.preprocess import Preprocessor
from dpca.model.schema import ModelSchema
from dpca.model.scoring import Projector
from dpca.options import ReadOptions
from dpca.sources import digest

if TYPE_CHECKING:
    from dpca.plots import ModelPlots

ID_VERSION = 2
"""A new fit has this version. Version 1 left out the int8 scale, and all that concerns gaps."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A model is the k principal components that were kept of d features.

    Get one from `dpca.fit`, `dpca.load_model` or `result.model`.

    Scores are `((x - mean) / scale) @ components.T`, divided by `sqrt(explained_variance)` if
    `whiten`, where x has been through any `log1p`, and has its gaps filled and its `levels` added.
    Each field is stored in the model's file as an array of the same name.

    Example:
        >>> model = dpca.fit(frame, standardize=True)
        >>> model.transform(frame, labelled=True)
    """

    # The projection.
    mean: Array
    """This (d,) is subtracted from each row. It is all zeros unless `center`."""
    mean_residual: Array
    """This (d,) is what float64 rounds off the mean. It matters if the mean dwarfs the spread."""
    scale: Array
    """Each feature is divided by this (d,): its deviation if `standardize`, over any weight."""
    components: Array
    """The rows of this (k, d) are the orthonormal axes."""
    center: bool = True
    standardize: bool
    whiten: bool
    precision: str
    """This arithmetic, float32 or float64, is enough for projecting float32 rows."""

    # The variance.
    explained_variance: Array
    """The scores of each component have this variance (k,), before any whitening."""
    explained_variance_ratio: Array
    """Each component contributes this share (k,) of `total_variance`."""
    spectrum: Array
    """These are the variances of all the components that the solver found, kept or not."""
    total_variance: float

    # What happens to a row before the projection.
    missing: str = "error"
    log1p: bool = False
    cosine: bool = False
    normalize_total: float | None = None
    mask: Array | None = None
    """The model uses these of a source's features. None stands for all."""
    levels: str = "{}"
    """This JSON lists the levels of each categorical column. They are the last features."""

    # Which features it takes. `schema` has these in a handier form.
    feature_shape: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    feature_dims: tuple[str, ...] | None
    feature_coords: str | None
    feature_attributes: str | None = None
    feature_units: str | None = None
    """This JSON gives the unit of each variable whose source stated one."""
    feature_corners: str | None = None
    """This JSON says where the corners of a curved grid lie."""
    unmasked: str | None = None
    """This JSON describes all the features that `mask` chooses from."""

    # What the fitted rows were like.
    n_samples: int
    effective_samples: float | None = None
    """If the rows had weights, this is their sum, squared, over the sum of their squares."""
    source_dtype: str = "float64"
    feature_mean: Array
    """These means (d,) fill the gaps."""
    feature_variance: Array
    """Each feature varies so much (d,) about its mean, before scaling."""
    feature_missing: Array
    """This share (d,) of each feature's values was missing."""
    constant: Array
    """This mask (d,) marks the features that add nothing, since they do not vary."""
    empty: Array
    """This mask (d,) marks the features that had no values. Their loadings are zero."""

    # What new rows are compared with, for drift and for anomalies.
    profile_cuts: Array
    """These are quantiles of a sample of the fitted rows."""
    profile_below: Array
    profile_rows: int
    profile_features: Array | None = None
    """The profile covers these features. None stands for all."""
    t2_limit: float | None = None
    spe_limit: float | None = None

    # How the scores are stored.
    dtype: str | None = None
    """The scores have this type. With None, they follow the rows."""
    int8_scale: float = 0.0
    """A score of 1 in int8 stands for this, in every component."""

    # How it was fitted.
    ddof: int
    solver: str
    solver_reason: str
    settings: str | None = None
    """This JSON has the settings that decided the model. A file of format 1 has none."""
    recall: str | None = None
    """This JSON has the measurements that chose the number of components, if any did."""
    id_version: int = 1
    """This says which fields make up `id`. It never changes, since stored scores name that id."""

    def __post_init__(self) -> None:
        if not self.int8_scale:
            scale = quantize.score_peak(self) / quantize.LARGEST_INT8
            object.__setattr__(self, "int8_scale", scale)
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        """Give the fields alone, since whatever is cached follows from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        return (
            f"<dpca.Model: {counted(self.n_components, 'component')} of {self.n_features:,} "
            f"features, {self.cumulative_ratio[-1]:.1%} of the variance>"
        )

    def _repr_html_(self) -> str:
        from dpca import report

        return report.summary(self)

    # The three parts that apply it.

    @cached_property
    def schema(self) -> ModelSchema:
        """Describe the features that the model takes, and the scores that it gives."""
        return ModelSchema.of(self)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """Give the steps that a row goes through before it is multiplied."""
        return Preprocessor.of_model(self, self.missing)

    @cached_property
    def projector(self) -> Projector:
        """Give the products that turn prepared rows into scores, and back."""
        return Projector(self)

    # What follows from the fields.

    @cached_property
    def id(self) -> str:
        """Give a fingerprint. Scores can be compared if the models that gave them have the same."""
        parts: list[object] = [self.mean, self.mean_residual, self.scale, self.components]
        parts += [self.score_scale, self.feature_names, self.precision]
        if self.log1p:
            parts.append("log1p")
        if self.cosine:
            parts.append("cosine")
        if not self.center:
            parts.append(self.feature_mean)
        if self.normalize_total:
            parts += [self.normalize_total, self.unmasked]
        if self.id_version > 1:
            parts += [self.int8_scale, self.feature_mean, self.feature_missing, self.empty]
        return digest(*parts, *steps.fingerprint(self.options)).hex()

    @property
    def n_components(self) -> int:
        """Count the components that were kept: k."""
        return len(self.components)

    @property
    def n_features(self) -> int:
        """Count the features that the components are made of: d."""
        return len(self.mean)

    @property
    def cumulative_ratio(self) -> Array:
        """Give the share (k,) of the variance that the components up to each one retain."""
        return np.cumsum(self.explained_variance_ratio)

    @cached_property
    def component_names(self) -> list[str]:
        """List pc1, pc2 and so on."""
        return explain.numbered("pc", self.n_components)

    @cached_property
    def categories(self) -> dict[str, list[str]]:
        """Give the levels of each categorical column."""
        return dict(json.loads(self.levels))

    @property
    def options(self) -> dict[str, Any]:
        """Give the settings that would fit this model again."""
        if stored := json.loads(self.settings or "{}"):
            return dict(stored)
        return {
            "standardize": self.standardize,
            "whiten": self.whiten,
            "ddof": self.ddof,
            "components": self.n_components,
        }

    @property
    def transform_defaults(self) -> dict[str, Any]:
        """Give the settings with which it projects, unless it is told otherwise."""
        return {"missing": self.missing, "dtype": self.dtype}

    @property
    def score_scale(self) -> Array:
        """Give what the projections are divided by (k,): ones, unless they are whitened."""
        return np.sqrt(self.explained_variance) if self.whiten else np.ones(self.n_components)

    @property
    def finite_scale(self) -> Array:
        """Give `scale`, with zero for a feature of no weight, of which the scores tell nothing."""
        return np.where(np.isinf(self.scale), 0, self.scale)

    @property
    def uncentred(self) -> Array:
        """Give what is left (d,) of each feature's mean once `mean` is subtracted."""
        return np.zeros(self.n_features) if self.center else self.feature_mean

    @cached_property
    def leverage(self) -> Array:
        """Give how much (d,) of the components each feature makes up. These add up to k."""
        return np.asarray(np.sum(self.components**2, axis=0))

    @cached_property
    def correlations(self) -> Array:
        """Give the correlation (k, d) of each component with each feature: `loadings`, plain."""
        return explain.correlations(self)

    def leading(self, count: int) -> Model:
        """Give the model of the first `count` components alone."""
        return replace(
            self,
            components=self.components[:count],
            explained_variance=self.explained_variance[:count],
            explained_variance_ratio=self.explained_variance_ratio[:count],
            int8_scale=0,
        )

    # Applying it.

    def transform(
        self,
        rows: Any,
        *,
        labelled: bool = False,
        dtype: Any = None,
        **options: Unpack[ReadOptions],
    ) -> Any:
        """Give the scores (n, k) of any source: lazy for a Dask collection, else a NumPy array.

        Args:
            rows: One row, or any source that `dpca.fit` takes. Named features are matched by name.
            labelled: Give a pandas or polars frame or an xarray, as `rows` is, with its labels.
            dtype: The type of the scores: float64, float32, float16 or int8. By default the
                model's.
            missing: What to do about missing values: error, drop or mean. By default the model's.
            variable, sample_dim, features_in_rows, columns, header, delimiter, decimal, encoding,
            absent_chunks, storage_options and the like: How to read `rows`, as in `dpca.fit`.

        Example:
            >>> scores = model.transform("tuesday.parquet", missing="drop")
        """
        given = options if dtype is None else {**options, "dtype": dtype}
        if labelled:
            return labels.scores(self, rows, given, self.component_names)
        return transform.transform(self, rows, given)

    def inverse_transform(self, scores: Any, *, labelled: bool = False) -> Any:
        """Give the rows (n, d) that `scores` stand for, in the original units.

        A level is about 1 where it is likely, and about 0 where it is not.

        Args:
            scores: An array (n, k), or a frame or an xarray with the components' names.
            labelled: Give a pandas frame, or an xarray if the features have dimensions.

        Example:
            >>> denoised = model.inverse_transform(model.transform(rows))
        """
        rows = transform.inverse_transform(self, scores)
        return labels.reconstructed(self, scores, rows) if labelled else rows

    def anomalies(self, rows: Any, **options: Unpack[ReadOptions]) -> Any:
        """Give a data frame of how odd each row is: `t2`, `spe`, `anomalous` and `worst_feature`.

        Args:
            rows: Any source. A pandas frame keeps its index.
            options: How to read `rows`, as for `transform`.

        Example:
            >>> odd = model.anomalies(frame).query("anomalous")
        """
        columns = transform.anomaly_columns(self, rows, options)
        return labels.frame(columns, index=labels.index_of(rows, len(columns["t2"])))

    def factor_scores(
        self,
        rows: Any,
        count: int | None = None,
        *,
        labelled: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Any:
        """Give the scores of `rows` on the `factors`. They are uncorrelated, and of unit variance.

        Args:
            rows: Any source.
            count: How many of the first components to rotate. By default all.
            labelled, options: As for `transform`.

        Example:
            >>> model.factor_scores(frame, 3, labelled=True)
        """
        weights = explain.factor_weights(self, count)
        given = {**options, "dtype": "float64"}
        if labelled:
            names = explain.numbered("factor", weights.shape[1])
            return labels.scores(self, rows, given, names, weights)
        return transform.transform(self, rows, given) @ weights

    # Reading it.

    @property
    def plot(self) -> ModelPlots:
        """Offer Plotly figures: `scree()`, `patterns()` and `biplot()`."""
        from dpca.plots import ModelPlots

        return ModelPlots(self)

    def contribution_table(self, *, whole: bool = False) -> Any:
        """Give a data frame of each component's variance, contribution and cumulative contribution.

        Args:
            whole: List all the eigenvalues that the solver found, and not only those kept.
        """
        return self._contributions(self.spectrum if whole else self.explained_variance, "pc")

    def loadings(self) -> Any:
        """Give a data frame of each feature's correlation with each component.

        Without centring, they are correlations about zero: cosines.
        """
        return labels.frame(
            self.correlations.T, index=self.feature_names, columns=self.component_names
        )

    def patterns(self) -> Any:
        """Give the components as an xarray with the features' coordinates, and NaN where unused."""
        values = np.where(self.empty, np.nan, self.components)
        patterns = labels.over_features(self, values, "component").rename("patterns")
        shares = ("component", self.explained_variance_ratio)
        return patterns.assign_coords(component=self.component_names, contribution=shares)

    def factors(self, count: int | None = None) -> Any:
        """Give a data frame of the loadings after a varimax rotation, and the communalities.

        Args:
            count: How many of the first components to rotate. By default all.
        """
        rotation = explain.rotation_of_first(self, count)
        loadings = self.correlations[: len(rotation)].T @ rotation
        names = explain.numbered("factor", len(rotation))
        table = labels.frame(loadings, index=self.feature_names, columns=names)
        return table.assign(communality=np.sum(loadings**2, axis=1))

    def factor_table(self, count: int | None = None) -> Any:
        """Give the `contribution_table` of the `factors`.

        Args:
            count: How many of the first components to rotate. By default all.
        """
        variances = explain.factor_variances(self, explain.rotation_of_first(self, count))
        return self._contributions(variances, "factor")

    def _contributions(self, variances: Array, stem: str) -> Any:
        shares = variances / self.total_variance
        columns = {"variance": variances, "contribution": shares, "cumulative": np.cumsum(shares)}
        return labels.frame(columns, index=explain.numbered(stem, len(variances)))

    # Taking it elsewhere.

    def to_sklearn(self) -> Any:
        """Give a fitted scikit-learn transformer that has the same scores and needs no dpca."""
        from dpca.model.export.sklearn import to_sklearn

        return to_sklearn(self)

    def save(self, path: Address, storage_options: Mapping[str, Any] | None = None) -> str | None:
        """Write an .npz file. A model that is already there is kept, under the name returned.

        Args:
            path: A path or a URL.
            storage_options: What fsspec needs to reach that URL.

        Example:
            >>> model.save("model.npz")
        """
        from dpca.model import files

        return files.save(self, locate(path, storage_options))
