"""What every kind of NetCDF file means by its variables: text, and values never written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpca.sources.arrays.cf import default_fill
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.stored import StoredArray, Unreadable

_SEARCHED_AT_ONCE = 2**20


def as_xarray_reads(variables: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    """Give the variables of one group with their characters joined, and with their fill values."""
    for path, array in variables.items():
        fill = default_fill(array.dtype)
        if fill is None or "_FillValue" in array.attributes:
            continue
        if _may_hold(array, fill, is_coordinate=array.dims == (path.rpartition("/")[2],)):
            array.attributes = {**array.attributes, "_FillValue": fill}
    return {**variables, **_texts(variables)}


def _may_hold(array: StoredArray, fill: np.generic, *, is_coordinate: bool) -> bool:
    """Look into a column, since a fill value that it does not need would make floats of it."""
    if len(array.shape) != 1:
        return len(array.shape) > 1
    (size,) = array.shape
    first = max(size - 1, 0) if is_coordinate else 0
    for start in range(first, size, _SEARCHED_AT_ONCE):
        if fill in array.slab(0, start, min(start + _SEARCHED_AT_ONCE, size))():
            return True
    return False


def _texts(variables: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    """Join arrays of characters. xarray tells which dimension only counts the letters."""
    arrays = {path: array for path, array in variables.items() if not isinstance(array, Unreadable)}
    characters = [path for path, array in arrays.items() if array.dtype == "S1" and array.shape]
    if not characters:
        return {}
    import xarray as xr

    stored = {}
    for path, array in arrays.items():
        values = array.whole() if path in characters else np.broadcast_to(0, array.shape)
        stored[path] = xr.Variable(array.dims, values)
    joined, _, _ = xr.conventions.decode_cf_variables(stored, {}, decode_times=False)
    return {path: _text(arrays[path], joined[path]) for path in characters}


def _text(characters: StoredArray, joined: Any) -> StoredArray:
    attributes = dict(characters.attributes)
    encoding = attributes.pop("_Encoding", "utf-8")
    attributes.pop("_FillValue", None)
    texts = [text.decode(encoding, "replace") for text in joined.to_numpy().ravel().tolist()]
    array = InMemory(np.array(texts, object).reshape(joined.shape), characters.label)
    array.dims = joined.dims
    array.attributes = attributes
    array.location = characters.location
    array.identity = characters.identity
    return array
