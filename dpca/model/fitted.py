"""What follows from the arrays of a model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dpca.linalg import Array, Counts, orient
from dpca.model.arrays import Arrays
from dpca.model.categories import count
from dpca.sources import ExpectedSchema, Features, digest

ID_VERSION = 2
"""That of a new fit. Version 1 left out the scale of int8 scores, and what concerns gaps."""


class Fitted(Arrays):
    def __post_init__(self) -> None:
        if not self.int8_scale:
            object.__setattr__(self, "int8_scale", self.score_peak / 127)
        super().__post_init__()

    def leading(self, count: int) -> Self:
        names = ("components", "explained_variance", "explained_variance_ratio")
        return replace(self, int8_scale=0, **{name: getattr(self, name)[:count] for name in names})

    def completed(self) -> Self:
        """With one more component, of no variance, in a direction that the others leave out."""
        axes = self.components
        feature = np.argmin(np.where(self.empty, np.inf, np.sum(axes**2, axis=0)))
        extra = -axes[:, feature] @ axes
        extra[feature] += 1
        return replace(
            self,
            components=np.vstack([axes, orient(extra[None] / np.linalg.norm(extra))]),
            explained_variance=np.append(self.explained_variance, 0),
            explained_variance_ratio=np.append(self.explained_variance_ratio, 0),
        )

    @property
    def score_peak(self) -> float:
        """Hardly a score is larger: five standard deviations beyond the mean of any."""
        with np.errstate(all="ignore"):
            squares = self.explained_variance / self.score_scale**2
            means = np.abs(self.components @ (self.uncentred / self.scale)) / self.score_scale
            peak = np.max(means + 5 * np.sqrt(np.maximum(squares - means**2, 0)))
            return float(min(peak / np.sqrt(squares.sum()), 1) if self.cosine else peak)

    @cached_property
    def correlations(self) -> Array:
        """(k, d) of each component's scores with each feature; zero for one that does not vary."""
        rows = self.effective_samples or self.n_samples
        squares = self.feature_variance + self.uncentred**2 * rows / (rows - self.ddof)
        deviation = np.where(self.constant | self.empty | (squares == 0), np.inf, np.sqrt(squares))
        loadings = self.components * np.sqrt(self.explained_variance)[:, None]
        found = loadings * (self.finite_scale / deviation)
        # Of a feature that is lost in the rounding of the others, the loadings are noise.
        return np.where(np.hypot.reduce(found) > 1.01, 0.0, found)

    @cached_property
    def leverage(self) -> Array:
        """(d,) how much of the components each feature makes up. They add up to k."""
        return np.asarray(np.sum(self.components**2, axis=0))

    @cached_property
    def least_leverage(self) -> float:
        """What the features that a row has must exceed: a hundredth of a usual fitted row's."""
        return 0.01 * float(self.leverage @ (1 - self.feature_missing))

    @property
    def uncentred(self) -> Array:
        """(d,) what is left of each feature's mean once `mean` is subtracted."""
        return np.zeros(self.n_features) if self.center else self.feature_mean

    @property
    def finite_scale(self) -> Array:
        """With zero for a feature of no weight, of which the scores tell nothing."""
        return np.where(np.isinf(self.scale), 0, self.scale)

    @cached_property
    def inputs(self) -> Features:
        """The features that a source has as numbers: all but the levels."""
        if not self.categories:
            return self.features
        return self.features.subset(range(self.n_features - count(list(self.categories.values()))))

    @cached_property
    def input_of(self) -> Array:
        """(d,) each feature's place among the `inputs` and then the categorical columns."""
        sizes = [1] * len(self.inputs) + list(map(len, self.categories.values()))
        return np.repeat(np.arange(len(sizes)), sizes)

    def components_over(self, features: Features) -> Array:
        """Along those of a refit, which may have gained or lost levels."""
        if not self.categories:
            return self.components
        positions = {name: place for place, name in enumerate(self.feature_names or ())}
        found = [positions.get(name, -1) for name in features.names or ()]
        return np.pad(self.components, ((0, 0), (0, 1)))[:, found]

    @property
    def expected(self) -> ExpectedSchema:
        return ExpectedSchema(
            self.inputs,
            categorical=self.categories,
            mask=self.mask,
            unmasked=self.all_inputs if self.unmasked else None,
            has_totals=self.normalize_total is not None,
            is_logged=self.log1p,
            has_bare_levels=self.id_version == 1,
        )

    @cached_property
    def all_inputs(self) -> Features:
        """Before the mask."""
        return self.inputs if self.unmasked is None else Features.from_json(self.unmasked)

    def over_all_inputs(self, values: Array, others: float) -> Array:
        """`values` (any, inputs), with `others` for the features that the mask leaves out."""
        if self.mask is None:
            return values
        wide = np.full((len(values), len(self.mask)), float(others))
        wide[:, self.mask] = values
        return wide

    @cached_property
    def profiled(self) -> Array:
        return (
            np.arange(self.n_features) if self.profile_features is None else self.profile_features
        )

    @property
    def features(self) -> Features:
        return Features(
            self.feature_shape,
            self.feature_names,
            self.feature_dims,
            self.feature_coords,
            self.feature_attributes,
            self.feature_units,
            self.feature_corners,
        )

    def score_features(self, dim: str | None = None) -> Features:
        """What a row of scores consists of."""
        return Features((self.n_components,), tuple(self.component_names), (dim,) if dim else None)

    @property
    def profile(self) -> Counts:
        return Counts(self.profile_rows, self.profile_below)

    @cached_property
    def id(self) -> str:
        """A fingerprint of all that decides the score of a row."""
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
        return digest(*parts).hex()

    @property
    def score_scale(self) -> Array:
        """(k,) what the projections are divided by."""
        return np.sqrt(self.explained_variance) if self.whiten else np.ones(self.n_components)

    @property
    def transform_defaults(self) -> dict[str, Any]:
        """The settings with which it projects, unless it is told otherwise."""
        return {"missing": self.missing, "dtype": self.dtype}
