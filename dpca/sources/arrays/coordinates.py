"""The neighbours of an array in its group: they name its features, or are carried with its rows."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import (
    Packing,
    decoded,
    is_coded,
    is_masked_integer,
    own_attributes,
)
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.features import Features
from dpca.sources.labels import Axis
from dpca.sources.names import find_names, is_identifier

if TYPE_CHECKING:
    import pyarrow as pa

ATTRIBUTES_KEY = b"dpca:attributes"
"""Under this key an Arrow field keeps the attributes of the variable that it came from."""


def features_of(
    array: StoredArray, axis: int, others: Mapping[str, StoredArray], decode: bool
) -> Features:
    """Name the features by their coordinates: as those are stored, unless `decode`."""
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    stated = array.units_by_variable()
    units = json.dumps(stated) if stated else None
    if not (array.dims and shape):
        return Features(shape or (1,), units=units)
    dims = array.dims[:axis] + array.dims[axis + 1 :]
    coords = {}
    attributes = {}
    labels = {}
    for dim, coordinate in coordinates_along(dims, shape, others).items():
        values = coordinate.whole()
        attributes[dim] = own_attributes(coordinate.attributes)
        if decode:
            values, attributes[dim] = as_numbers(values, attributes[dim])
            labels[dim] = label_texts(values, attributes[dim])
        else:
            labels[dim] = list(map(_text, values))
        coords[dim] = values.tolist() if values.dtype.kind in "iuf" else labels[dim]
    corners = _corners(set(dims) - set(coords), others)
    if not coords:
        return Features(shape, dims=dims, units=units, corners=corners)
    names = labels[dims[0]] if len(dims) == 1 else _grid_names(dims, shape, labels)
    described = json.dumps(attributes) if decode else None
    return Features(
        shape,
        names=tuple(names),
        dims=dims,
        coords=json.dumps(coords),
        attributes=described,
        units=units,
        corners=corners,
    )


def _corners(unlabelled: set[str], others: Mapping[str, StoredArray]) -> str | None:
    """Give `Features.corners`, from the latitudes and longitudes over `unlabelled` dimensions."""
    found = {}
    for name, array in sorted(others.items()):
        direction = Axis(name, 0, units=array.units).direction
        if direction and array.dims and set(array.dims) <= unlabelled and array.dtype.kind == "f":
            with suppress(InputError):  # nothing else needs them, so they may be incomplete
                by_name = array.whole().transpose(np.argsort(array.dims))
                corners = by_name[np.ix_(*[[0, -1]] * by_name.ndim)]
                found[direction] = np.nan_to_num(corners).ravel().tolist()
    return json.dumps(found) if found else None


def coordinates_along(
    dims: Sequence[str], shape: Sequence[int], others: Mapping[str, StoredArray]
) -> dict[str, StoredArray]:
    """Find, for those of the dimensions that have one, the array that labels it."""
    sizes = zip(dims, shape, strict=True)
    return {
        dim: others[dim] for dim, size in sizes if dim in others and others[dim].shape == (size,)
    }


def _grid_names(
    dims: tuple[str, ...], shape: tuple[int, ...], labels: Mapping[str, list[str]]
) -> list[str]:
    """Name each cell of a grid.

    Dimensions are sorted, so that a transposed grid has the same names.
    """
    axes = [[f"{d}={v}" for v in labels.get(d, range(n))] for d, n in zip(dims, shape, strict=True)]
    return [",".join(sorted(at)) for at in itertools.product(*axes)]


def as_numbers(values: Array, attributes: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
    """Turn times in memory into the numbers that would be stored for them."""
    if values.dtype.kind not in "mM":
        return values, attributes
    import xarray as xr

    coded = xr.conventions.encode_cf_variable(xr.Variable("row", values, attributes))
    return coded.to_numpy(), own_attributes(coded.attrs)


def label_texts(values: Array, attributes: Mapping[str, Any]) -> list[str]:
    """Spell out the values of a coordinate, with its dates as dates."""
    try:
        values = decoded(values, attributes)
    except (ValueError, OverflowError):  # such as months since a date, which xarray cannot decode
        return [f"{value} {attributes.get('units', '')}" for value in values]
    if values.dtype.kind == "M":
        return list(np.datetime_as_string(values, "auto").tolist())
    if values.dtype.kind == "m":
        return list(map(str, values.astype("m8[us]").tolist()))
    return [
        _text(value).removesuffix(" 00:00:00") if hasattr(value, "calendar") else _text(value)
        for value in values
    ]


def as_text(values: Array) -> list[str]:
    return list(map(_text, values.tolist()))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def arrays_beside(
    array: StoredArray, axis: int, others: Mapping[str, StoredArray]
) -> dict[str, StoredArray]:
    """Find the arrays that are meant to have one value per row."""
    dim = array.dims[axis] if array.dims else None
    rows = array.shape[axis]
    return {
        name: other
        for name, other in others.items()
        if (other.dims == (dim,) if dim and other.dims else other.shape == (rows,))
    }


def carried_arrays(
    array: StoredArray,
    axis: int,
    beside: Mapping[str, StoredArray],
    settings: ReadSettings,
    excluded: Collection[str],
) -> dict[str, StoredArray]:
    found = dict(beside)
    rows = array.shape[axis]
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
    beside: Mapping[str, StoredArray], excluded: Mapping[str, np.dtype[Any]]
) -> pa.Schema | None:
    """Give the schema of the carried columns. Those in `excluded` belong to the array itself."""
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
    """Decode a column, so that dates are dates and packed numbers are what they stand for."""
    import pyarrow as pa

    attributes = attributes_of(column)
    if not is_coded(attributes):
        is_ours = ATTRIBUTES_KEY in (column.metadata or {})
        return column.remove_metadata() if is_ours else column, cells
    stored = cells.to_numpy(zero_copy_only=False)
    packing = Packing.of(attributes, stored.dtype)
    if packing and is_masked_integer(attributes, stored.dtype):
        return column.remove_metadata(), pa.array(stored, mask=packing.is_marked_missing(stored))
    try:
        values = decoded(stored, attributes)
    except (ValueError, OverflowError):  # months since a date stay numbers
        return column.remove_metadata(), cells
    # Arrow has no type for the dates of other calendars.
    cells = pa.array([str(date) for date in values] if values.dtype == object else values)
    return pa.field(column.name, cells.type), cells


def to_arrow(values: Array) -> pa.Array:
    """Copy values to Arrow.

    Objects become text, since only all of them together would tell their type.
    """
    import pyarrow as pa

    if values.dtype.kind in "OUT":
        with suppress(pa.ArrowException):
            return pa.array(values.tolist(), pa.string(), from_pandas=True)
        cells = [None if v is None or v != v else _text(v) for v in values.tolist()]
        return pa.array(cells, pa.string())
    return pa.array(values.astype(values.dtype.newbyteorder("=")))
