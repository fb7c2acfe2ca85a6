"""The neighbours of an array in its group: they name its features, or are carried with its rows."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import decoded, is_coded, own_attributes
from dpca.sources.arrays.stored import Stored
from dpca.sources.features import Features
from dpca.sources.names import find_names, is_identifier

if TYPE_CHECKING:
    import pyarrow as pa

ATTRIBUTES_KEY = b"dpca:attributes"
"""Where an Arrow field keeps the attributes of the variable that it came from."""


def features_of(array: Stored, axis: int, others: Mapping[str, Stored], decode: bool) -> Features:
    """Named by their coordinates: as stored, unless `decode`."""
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    if not (array.dims and shape):
        return Features(shape or (1,))
    dims = array.dims[:axis] + array.dims[axis + 1 :]
    coords, attributes, labels = {}, {}, {}
    for dim, size in zip(dims, shape, strict=True):
        if dim in others and others[dim].shape == (size,):
            values, attributes[dim] = others[dim].whole(), own_attributes(others[dim].attributes)
            if decode:
                values, attributes[dim] = _as_numbers(values, attributes[dim])
                labels[dim] = _labels(values, attributes[dim])
            else:
                labels[dim] = list(map(_text, values))
            coords[dim] = values.tolist() if values.dtype.kind in "iuf" else labels[dim]
    if not coords:
        return Features(shape, dims=dims)
    names = labels[dims[0]] if len(dims) == 1 else _grid_names(dims, shape, labels)
    described = json.dumps(attributes) if decode else None
    return Features(shape, tuple(names), dims, json.dumps(coords), described)


def _grid_names(
    dims: tuple[str, ...], shape: tuple[int, ...], labels: Mapping[str, list[str]]
) -> list[str]:
    """Sorted by dimension, so that a transposed grid has the same names."""
    axes = [[f"{d}={v}" for v in labels.get(d, range(n))] for d, n in zip(dims, shape, strict=True)]
    return [",".join(sorted(at)) for at in itertools.product(*axes)]


def _as_numbers(values: Array, attributes: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
    """Times in memory, as they would be stored."""
    if values.dtype.kind not in "mM":
        return values, attributes
    import xarray as xr

    coded = xr.conventions.encode_cf_variable(xr.Variable("row", values, attributes))
    return coded.to_numpy(), own_attributes(coded.attrs)


def _labels(values: Array, attributes: Mapping[str, Any]) -> list[str]:
    try:
        values = decoded(values, attributes)
    except (ValueError, OverflowError):  # such as months since a date, which xarray cannot decode
        return [f"{value} {attributes.get('units', '')}" for value in values]
    if values.dtype.kind == "M":
        return list(np.datetime_as_string(values, "auto").tolist())
    if values.dtype.kind == "m":
        return list(map(str, values.astype("m8[us]").tolist()))
    return [_text(v).removesuffix(" 00:00:00" * hasattr(v, "calendar")) for v in values]


def as_text(values: Array) -> list[str]:
    return list(map(_text, values.tolist()))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def arrays_beside(array: Stored, axis: int, others: Mapping[str, Stored]) -> dict[str, Stored]:
    """The arrays that are meant to have one value per row."""
    dim, rows = array.dims[axis] if array.dims else None, array.shape[axis]
    return {
        name: other
        for name, other in others.items()
        if (other.dims == (dim,) if dim and other.dims else other.shape == (rows,))
    }


def carried_arrays(
    array: Stored,
    axis: int,
    beside: Mapping[str, Stored],
    settings: ReadSettings,
    excluded: Collection[str],
) -> dict[str, Stored]:
    found, rows = dict(beside), array.shape[axis]
    if settings.keep is not None:
        kept = {*find_names(settings.keep, list(beside), "`keep`", array.label), *excluded}
        kept.update((array.dims or ())[axis : axis + 1], filter(is_identifier, beside))
        found = {name: other for name, other in beside.items() if name in kept}
    if uneven := [name for name, other in found.items() if other.shape != (rows,)]:
        raise InputError(
            f"{array.label} has {rows:,} rows, but {listed(uneven)} beside it has "
            f"{math.prod(found[uneven[0]].shape):,}. Let the job that appends to it finish."
        )
    return found


def carried_schema(
    beside: Mapping[str, Stored], excluded: Mapping[str, np.dtype[Any]]
) -> pa.Schema | None:
    """`excluded` are columns of the array itself."""
    if not (beside or excluded):
        return None
    import pyarrow as pa

    fields = []
    for name, array in beside.items():
        try:
            kind = to_arrow(array.slab(0, 0, 1)()).type
        except pa.ArrowException:
            raise InputError(
                f"{array.label} holds {array.dtype} values, which cannot be carried beside the "
                "scores. Name the arrays to carry with `keep`."
            ) from None
        attributes = json.dumps(own_attributes(array.attributes))
        fields.append(pa.field(name, kind, metadata={ATTRIBUTES_KEY: attributes}))
    return pa.schema([*fields, *((n, to_arrow(np.zeros(0, t)).type) for n, t in excluded.items())])


def attributes_of(column: pa.Field) -> dict[str, Any]:
    return dict(json.loads((column.metadata or {}).get(ATTRIBUTES_KEY, "{}")))


def decoded_column(column: pa.Field, cells: Any) -> tuple[pa.Field, Any]:
    """Dates as dates, and packed numbers as what they stand for."""
    import pyarrow as pa

    if not is_coded(attributes := attributes_of(column)):
        is_ours = ATTRIBUTES_KEY in (column.metadata or {})
        return column.remove_metadata() if is_ours else column, cells
    try:
        values = decoded(cells.to_numpy(), attributes)
    except (ValueError, OverflowError):  # months since a date stay numbers
        return column.remove_metadata(), cells
    # Arrow has no type for the dates of other calendars.
    cells = pa.array([str(date) for date in values] if values.dtype == object else values)
    return pa.field(column.name, cells.type), cells


def to_arrow(values: Array) -> pa.Array:
    """A copy. Objects become text, since only all of them together would tell their type."""
    import pyarrow as pa

    if values.dtype.kind in "OUT":
        with suppress(pa.ArrowException):
            return pa.array(values.tolist(), pa.string(), from_pandas=True)
        cells = [None if v is None or v != v else _text(v) for v in values.tolist()]
        return pa.array(cells, pa.string())
    return pa.array(values.astype(values.dtype.newbyteorder("=")))
