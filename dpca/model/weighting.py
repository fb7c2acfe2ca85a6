"""The weight of each feature, from what the user gave."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array
from dpca.sources import Described
from dpca.sources.arrays.cf import decoded
from dpca.sources.features import VARIABLE, column_of
from dpca.sources.names import find_names

Given = str | Mapping[str, float] | Sequence[float]


def input_weights(given: Given, source: Described) -> Array:
    """For each numeric feature, and then for each categorical column."""
    features, categorical = source.features, source.side.categorical
    if isinstance(given, str):
        weights = np.append(_by_latitude(source), np.ones(len(categorical)))
    elif isinstance(given, Mapping):
        weights = _by_name(given, [*map(features.name, range(len(features))), *categorical], source)
    elif categorical or len(given) != len(features):
        has = "categorical columns too" if categorical else counted(len(features), "feature")
        raise InputError(
            f"`feature_weights` has {counted(len(given), 'number')}, and {source.label} has {has}. "
            f"{'Name them' if categorical else 'Give one for each, or name them'}, as in age=2."
        )
    else:
        weights = np.array(given, float)
    if not weights.any():
        raise InputError("`feature_weights` are all zero. Give some feature a weight.")
    return weights


def _by_name(given: Mapping[str, float], names: Sequence[str], source: Described) -> Array:
    """The name of a vector column, or of one of several variables, stands for all its items."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        for word in {name, column_of(name), name.rpartition(f"{VARIABLE}=")[2].partition(",")[0]}:
            places.setdefault(word, []).append(place)
    weights, known = np.ones(len(names)), list(places)
    for word, weight in given.items():
        exact = [word] if word in places else None
        for name in exact or find_names([word], known, "`feature_weights`", source.label):
            weights[places[name]] = weight
    return weights


def _by_latitude(source: Described) -> Array:
    features = source.unmasked or source.features
    for dim, values in features.labels().items():
        attributes = features.attributes_of(dim)
        is_named = re.fullmatch(r"lat(itude)?s?(_?\d*)", dim, re.IGNORECASE)
        is_north = re.fullmatch(r"degrees?_?n(orth)?", str(attributes.get("units")), re.IGNORECASE)
        if (is_named or is_north) and values.dtype.kind in "iuf":
            degrees = decoded(values, attributes).astype(float)
            if not np.all(np.abs(degrees) <= 90):
                raise InputError(f"{dim} of {source.label} is not in degrees from -90 to 90.")
            # At a pole the cosine is 6e-17, and should be nothing.
            roots = np.sqrt(np.cos(np.radians(degrees)) * (np.abs(degrees) < 90))
            later = math.prod(features.shape[(features.dims or ()).index(dim) + 1 :])
            weights = np.resize(np.repeat(roots, later), len(features))
            return weights if source.mask is None else weights[source.mask]
    raise InputError(
        f"`feature_weights='coslat'` needs a latitude coordinate along the features, and "
        f"{source.label} has none. Give the weights as numbers."
    )
