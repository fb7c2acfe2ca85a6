"""The weight of each feature, from what the user gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.settings import Labelled
from dpca.sources import SourceInfo
from dpca.sources.arrays.grids import axes_of, over_features
from dpca.sources.features import VARIABLE, column_of
from dpca.sources.names import find_names

Given = str | Labelled | Mapping[str, float] | Sequence[float]


def input_weights(given: Given, source: SourceInfo) -> Array:
    """Give a weight to each numeric feature, and then to each categorical column."""
    features = source.features
    categorical = source.auxiliary.categorical
    if isinstance(given, str):
        weights = np.append(_by_latitude(source), np.ones(len(categorical)))
    elif isinstance(given, Mapping):
        weights = _by_name(given, [*map(features.name, range(len(features))), *categorical], source)
    elif categorical:
        raise InputError(
            f"`feature_weights` are not by name, and {source.label} has categorical columns too. "
            "Name them, as in age=2."
        )
    else:
        weights = _by_position(given, source)
    if np.isnan(weights).any():
        first = int(np.isnan(weights).argmax())
        raise InputError(
            f"`feature_weights` has no value for {features.describe(first)}. "
            "Give it one, or leave it out with `mask`."
        )
    if not weights.any():
        raise InputError("`feature_weights` are all zero. Give some feature a weight.")
    return weights


def _by_name(given: Mapping[str, float], names: Sequence[str], source: SourceInfo) -> Array:
    """Give weights by name. That of a vector column, or of a variable, stands for all its items."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        for word in {name, column_of(name), name.rpartition(f"{VARIABLE}=")[2].partition(",")[0]}:
            positions.setdefault(word, []).append(position)
    weights = np.ones(len(names))
    known = list(positions)
    for word, weight in given.items():
        exact = [word] if word in positions else None
        for name in exact or find_names([word], known, "`feature_weights`", source.label):
            weights[positions[name]] = weight
    return weights


def _by_position(given: Labelled | Sequence[float], source: SourceInfo) -> Array:
    """Give weights by position. Under a mask, they may be of all features or of those marked."""
    is_of_marked = not isinstance(given, Labelled) and len(given) == len(source.features)
    if source.unmasked is None or is_of_marked:
        return over_features(given, source.features, "`feature_weights`", source.label)
    weights = over_features(given, source.unmasked, "`feature_weights`", source.label, source.mask)
    return np.asarray(weights[source.mask])


def _by_latitude(source: SourceInfo) -> Array:
    """Give each feature the root of the cosine of its latitude, which evens out the areas."""
    for axis in axes_of(source.unmasked or source.features):
        if axis.direction == "latitude" and axis.labels is not None and axis.labels.dtype != object:
            degrees = axis.labels.astype(float)
            if not np.all(np.abs(degrees) <= 90):
                raise InputError(f"{axis.name} of {source.label} is not in degrees from -90 to 90.")
            # At a pole the cosine is 6e-17, and should be nothing.
            cosines = np.where(np.abs(degrees) < 90, np.cos(np.radians(degrees)), 0)
            roots = np.sqrt(cosines)
            along = Labelled(dims=[axis.name], shape=[axis.size], labels=[None], values=list(roots))
            return _by_position(along, source)
    raise InputError(
        f"`feature_weights='coslat'` needs a latitude coordinate along the features, and "
        f"{source.label} has none. Give the weights as numbers."
    )
