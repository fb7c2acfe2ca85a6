"""The grids of arrays, of models and of settings, laid over each other by the rule in `labels`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array
from dpca.settings import Labelled
from dpca.sources.arrays.cf import Packing, is_time, own_attributes
from dpca.sources.arrays.coordinates import as_numbers, coordinates_along, label_texts
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.features import VARIABLE, Features
from dpca.sources.labels import (
    ABSENT,
    Axis,
    Mismatch,
    cell_order,
    counterpart,
    first_absent,
    made_unique,
)


def axes_of(features: Features) -> list[Axis]:
    """Give the grid that the features lie on. Named features with no grid are one axis."""
    if features.dims is None:
        if features.names is not None and len(features.shape) == 1:
            return [Axis(None, len(features), np.array(features.names, object))]
        return [Axis(None, size) for size in features.shape]
    labels = features.labels()
    sizes = zip(features.dims, features.shape, strict=True)
    return [_axis(dim, size, labels.get(dim), features.attributes_of(dim)) for dim, size in sizes]


def axes_of_array(
    array: StoredArray, axis: int | None, others: Mapping[str, StoredArray]
) -> list[Axis]:
    """Give the grid of an array, without its `axis` of samples."""
    kept = [at for at in range(len(array.shape)) if at != axis]
    if array.dims is None:
        return [Axis(None, array.shape[at]) for at in kept]
    axes = []
    for at in kept:
        dim = array.dims[at]
        size = array.shape[at]
        if coordinate := coordinates_along([dim], [size], others).get(dim):
            values = coordinate.whole()
            axes.append(
                _axis(dim, size, *as_numbers(values, own_attributes(coordinate.attributes)))
            )
        else:
            axes.append(Axis(dim, size))
    return axes


def _axis(dim: str, size: int, values: Array | None, attributes: Mapping[str, Any]) -> Axis:
    if values is None:
        return Axis(dim, size)
    if values.dtype.kind in "iuf" and not is_time(attributes):
        packing = Packing.of(attributes, values.dtype)
        labels = packing.decode(values) if packing else values
    else:
        labels = np.array(label_texts(values, attributes), object)
    return Axis(dim, size, labels, str(attributes.get("units", "")))


def cells_of_array(array: StoredArray, dims: Sequence[str], shape: Sequence[int]) -> Array:
    """Give the value of `array` at each cell of a grid that has its dimensions, and maybe more."""
    grid = [Axis(dim, size) for dim, size in zip(dims, shape, strict=True)]
    values = array.whole().ravel()
    if packing := Packing.of(array.attributes, array.dtype):
        values = packing.decode(values)
    return np.asarray(values[cell_order(axes_of_array(array, None, {}), grid)])


def over_features(
    given: Labelled | Sequence[float],
    features: Features,
    setting: str,
    label: str,
    needed: Array | None = None,
) -> Array:
    """Give the value that a setting has for each feature: by its labels, or else by position.

    Labels may be lacking for the features that are not `needed`.
    """
    if not isinstance(given, Labelled):
        if len(given) != len(features):
            raise InputError(
                f"{setting} has {counted(len(given), 'value')}, and {label} has "
                f"{counted(len(features), 'feature')}. Give one for each."
            )
        return np.array(given, float)
    wanted = axes_of(features)
    own = [_given_axis(*axis) for axis in zip(given.dims, given.shape, given.labels, strict=True)]
    try:
        own, wanted = _comparable(own, wanted, features.names)
        order = cell_order(own, wanted)
        if np.any((order if needed is None else order[needed]) == ABSENT):
            raise Mismatch(f"lacks {first_absent(own, wanted)}")
    except Mismatch as mismatch:
        raise InputError(
            f"{setting} {mismatch}, and so does not fit the features of {label}. Give it their "
            "labels, or a flat list in their order."
        ) from None
    return np.asarray(np.array(given.values, float)[order])


def _given_axis(dim: str | None, size: int, labels: Sequence[object] | None) -> Axis:
    if labels is None:
        return Axis(dim, size)
    are_texts = any(isinstance(label, str) for label in labels)
    if are_texts and len(set(labels)) < size:  # as the genes of an AnnData are named
        labels = made_unique(list(map(str, labels)))
    return Axis(dim, size, np.array(labels, object if are_texts else None))


def _comparable(
    own: list[Axis], wanted: list[Axis], names: Sequence[str] | None
) -> tuple[list[Axis], list[Axis]]:
    """Make two grids comparable, though one is given flat, or once for several variables."""
    cells = math.prod(axis.size for axis in wanted)
    is_a_dimension = own[0].name is not None and counterpart(own[0], wanted) is not None
    if len(own) == 1 and own[0].size == cells and not is_a_dimension:
        by_name = Axis(None, cells, np.array(names, object) if names else None)
        flat = wanted[0] if len(wanted) == 1 else by_name
        labels = set(own[0].texts)
        # A Series that was sorted has the places of the features as its labels.
        if labels == set(map(str, range(cells))) and labels != set(flat.texts):
            flat = Axis(None, cells, np.arange(cells))
        return own, [flat]
    if wanted[0].name == VARIABLE and len(own) == len(wanted) - 1 and not own[0].name:
        pairs = zip(own, wanted[1:], strict=True)
        return [replace(axis, name=named.name) for axis, named in pairs], wanted
    return own, wanted


def named_like(features: Features, fitted: Features) -> Features:
    """Give the cells that are those of a model's grid the names that the model has for them."""
    if not (features.coords and features.names and fitted.coords and fitted.names):
        return features
    if features.names == fitted.names or len(features.shape) != len(fitted.shape):
        return features
    try:
        order = cell_order(axes_of(features), axes_of(fitted))
    except Mismatch:
        return features  # matching by name will say what is wrong
    if np.array_equal(order, np.arange(len(features))):
        return replace(fitted, units=features.units, corners=features.corners)
    names = np.array(features.names, object)
    names[order[order != ABSENT]] = np.array(fitted.names, object)[order != ABSENT]
    return replace(features, names=tuple(names))
