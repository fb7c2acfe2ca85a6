"""Which features are used, where a row's total is still over all of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import decoded
from dpca.sources.arrays.stored import Stored
from dpca.sources.features import VARIABLE, Expected, Features
from dpca.sources.names import find_names
from dpca.sources.source import Source

OF_FEATURES = "var:"
"""Before the names of an AnnData's columns on its genes, which those on its cells may share."""
_USUAL = "highly_variable"


class Mask(NamedTuple):
    flags: Array
    of: Features
    has_totals: bool
    notes: tuple[str, ...] = ()


def find_mask(
    source: Source,
    whole: Features,
    others: Mapping[str, Stored],
    settings: ReadSettings,
    expected: Expected | None,
) -> Mask | None:
    """`whole` are its features before any choice of columns."""
    if expected is not None:
        return _as_fitted(source, expected)
    given: str | list[bool] | None = getattr(settings, "mask", None)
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
        name = find_names([given], list(found), "`mask`", source.label)[0]
        mask, origin = _flags(found[name], whole), found[name].label
    elif len(mask := np.array(given, bool)) == len(whole):
        origin = "the mask"
    else:
        raise InputError(
            f"The mask has {counted(len(mask), 'value')}, and {source.label} has "
            f"{counted(len(whole), 'feature')}. Give one for each."
        )
    if not (mask := mask if source.take is None else mask[source.take]).any():
        raise InputError(f"No feature is marked by {origin}. Use them all with `mask='none'`.")
    note = f"Using the {mask.sum():,} of {len(mask):,} features that {origin} marks."
    return Mask(mask, source.features, bool(getattr(settings, "normalize_total", None)), (note,))


def _spans(array: Stored, features: Features) -> bool:
    """One grid serves all of several variables."""
    first = (features.dims or ())[:1] == (VARIABLE,) and len(array.shape) < len(features.shape)
    is_along = not (array.dims and features.dims) or array.dims == features.dims[first:]
    return is_along and array.shape == features.shape[first:]


def _flags(array: Stored, features: Features) -> Array:
    values = np.nan_to_num(decoded(array.whole().ravel(), array.attributes))
    if not np.isin(values, (0, 1)).all():
        raise InputError(
            f"{array.label} is no mask: it holds more than true and false, or 1 and 0."
        )
    return np.resize(values == 1, len(features))


def _as_fitted(source: Source, expected: Expected) -> Mask | None:
    if expected.mask is None or expected.unmasked is None:
        return None
    own, fitted, is_for_model = source.features, expected.unmasked, expected.is_for_model
    if is_for_model and not expected.has_totals:
        if (own.names and fitted.names) or len(own) == len(expected.features) < len(fitted):
            return None
    elif len(own) < len(fitted) or (len(own) > len(fitted) and not is_for_model):
        raise InputError(
            f"{source.label} has {counted(len(own), 'feature')}, and the model takes all "
            f"{len(fitted):,} from which its mask chose. Give it those, or fit anew."
        )
    return Mask(expected.mask, fitted, expected.has_totals)
