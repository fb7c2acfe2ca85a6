"""The features that a model takes, and the scores that it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dpca.linalg import Array
from dpca.sources import ExpectedSchema, Features

if TYPE_CHECKING:
    from dpca.model.model import Model


@dataclass(frozen=True)
class ModelSchema:
    """A source offers `all_inputs`. A mask picks `inputs`, and the levels make them `features`."""

    all_inputs: Features
    inputs: Features
    features: Features
    categories: Mapping[str, Sequence[str]]
    mask: Array | None
    component_names: tuple[str, ...]
    profiled: Array
    """The drift profile covers the features at these positions."""
    expected: ExpectedSchema
    """A reader needs to know this to open a source for the model."""

    @classmethod
    def of(cls, model: Model) -> ModelSchema:
        features = Features(
            shape=model.feature_shape,
            names=model.feature_names,
            dims=model.feature_dims,
            coords=model.feature_coords,
            attributes=model.feature_attributes,
            units=model.feature_units,
            corners=model.feature_corners,
        )
        inputs = features
        if model.categories:
            levels = sum(map(len, model.categories.values()))
            inputs = features.subset(range(model.n_features - levels))
        unmasked = None if model.unmasked is None else Features.from_json(model.unmasked)
        profiled = model.profile_features
        return cls(
            all_inputs=inputs if unmasked is None else unmasked,
            inputs=inputs,
            features=features,
            categories=model.categories,
            mask=model.mask,
            component_names=tuple(model.component_names),
            profiled=np.arange(model.n_features) if profiled is None else profiled,
            expected=ExpectedSchema(
                inputs,
                categorical=model.categories,
                mask=model.mask,
                unmasked=unmasked,
                has_totals=model.normalize_total is not None,
                is_logged=model.log1p,
                has_bare_levels=model.id_version == 1,
            ),
        )

    @cached_property
    def input_of(self) -> Array:
        """Give each feature's position (d,) among the `inputs` and then the categorical columns."""
        sizes = [1] * len(self.inputs) + [len(levels) for levels in self.categories.values()]
        return np.repeat(np.arange(len(sizes)), sizes)

    def scores(self, dim: str | None = None) -> Features:
        """Describe a row of scores, which lies along the dimension `dim`."""
        shape = (len(self.component_names),)
        return Features(shape, self.component_names, (dim,) if dim else None)

    def over_all_inputs(self, values: Array, others: float) -> Array:
        """Widen `values` (any, inputs) with `others` for the features that the mask leaves out."""
        if self.mask is None:
            return values
        wide = np.full((len(values), len(self.mask)), float(others))
        wide[:, self.mask] = values
        return wide

    def over_features_of_refit(self, values: Array, features: Features) -> Array:
        """Lay `values` (any, d) over the `features` of a refit, with zeros for its new levels."""
        if not self.categories:
            return values
        known = {name: position for position, name in enumerate(self.features.names or ())}
        positions = [known.get(name, -1) for name in features.names or ()]
        with_zeros_last = np.pad(values, ((0, 0), (0, 1)))
        return with_zeros_last[:, positions]
