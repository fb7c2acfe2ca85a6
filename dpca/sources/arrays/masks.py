"""Which features are used, where a row's total is still over all of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import decoded
from dpca.sources.arrays.grids import cells_of_array, over_features
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.features import VARIABLE, ExpectedSchema, Features
from dpca.sources.names import find_names
from dpca.sources.source import Source

OF_FEATURES = "var:"
"""This goes before the names of an AnnData's columns on genes, which those on cells may share."""
_USUAL = "highly_variable"


class FeatureMask(NamedTuple):
    flags: Array
    of: Features
    has_totals: bool
    notes: tuple[str, ...] = ()


def find_mask(
    source: Source,
    whole: Features,
    others: Mapping[str, StoredArray],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
) -> FeatureMask | None:
    """Find which features the mask keeps. `whole` holds them all, before any choice of columns."""
    if expected is not None:
        return _as_fitted(source, expected)
    given = getattr(settings, "mask", None)
    found = {
        name.removeprefix(OF_FEATURES): array
        for name, array in others.items()
        if array.dtype.kind in "biuf" and _spans(array, whole)
    }
    if given is None and not settings.columns and _USUAL in found:
        given = _USUAL
    if given is None or (isinstance(given, str) and given.lower() == "none"):
        return None
    if isinstance(given, str):
        word = given.rpartition("/")[2]
        if word in others and word not in found:
            raise _not_a_mask(others[word], whole)
        name = find_names([word], list(found), "`mask`", source.label)[0]
        origin = found[name].label
        values = _stored_values(found[name], whole)
    else:
        origin = "the mask"
        values = over_features(given, whole, "`mask`", source.label)
    values = np.nan_to_num(values)
    if not np.isin(values, (0, 1)).all():
        raise InputError(f"{origin} is no mask: it holds more than true and false, or 1 and 0.")
    flags = values == 1 if source.take is None else values[source.take] == 1
    if not flags.any():
        raise InputError(f"No feature is marked by {origin}. Use them all with `mask='none'`.")
    note = f"Using the {flags.sum():,} of {len(flags):,} features that {origin} marks."
    return FeatureMask(
        flags, source.features, bool(getattr(settings, "normalize_total", None)), (note,)
    )


def _not_a_mask(array: StoredArray, features: Features) -> InputError:
    extra = [dim for dim in array.dims or () if features.dims and dim not in features.dims]
    finding = f"it lies along {listed(extra)}" if extra else f"it is {array.dtype} {array.shape}"
    return InputError(
        f"{array.label} is no mask: {finding}. Give `mask` one true or false for each feature."
    )


def _spans(array: StoredArray, features: Features) -> bool:
    """Tell whether it has a value for each feature, or for each along some of their dimensions."""
    if array.dims and features.dims:
        sizes = zip(array.dims, array.shape, strict=True)
        return set(sizes) <= set(zip(features.dims, features.shape, strict=True))
    is_stacked = (features.dims or ())[:1] == (VARIABLE,)
    return array.shape == features.shape or (is_stacked and array.shape == features.shape[1:])


def _stored_values(array: StoredArray, features: Features) -> Array:
    if array.dims and features.dims:
        return cells_of_array(array, features.dims, features.shape)
    return np.resize(decoded(array.whole().ravel(), array.attributes), len(features))


def _as_fitted(source: Source, expected: ExpectedSchema) -> FeatureMask | None:
    if expected.mask is None or expected.unmasked is None:
        return None
    own = source.features
    fitted = expected.unmasked
    is_for_model = expected.is_for_model
    if is_for_model and not expected.has_totals:
        if (own.names and fitted.names) or len(own) == len(expected.features) < len(fitted):
            return None
    elif len(own) < len(fitted) or (len(own) > len(fitted) and not is_for_model):
        absent = own.lacking(fitted) if own.names else []
        finding = f"lacks {listed(absent)}" if absent else f"has {counted(len(own), 'feature')}"
        raise InputError(
            f"{source.label} {finding}, and the model takes all {len(fitted):,} features from "
            "which its mask chose. Give it those, or fit anew."
        )
    return FeatureMask(expected.mask, fitted, expected.has_totals)
