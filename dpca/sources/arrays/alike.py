"""Whether the arrays of several files are rows of one kind, and what it takes to make them so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.linalg import Array
from dpca.sources import labels
from dpca.sources.arrays.cf import (
    Packing,
    decoded,
    encoded_times,
    gap_marker,
    is_masked_integer,
    is_time,
    own_attributes,
    without_packing,
)
from dpca.sources.arrays.grids import axes_of_array, cells_of_array
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.stored import StoredArray, Unreadable
from dpca.sources.arrays.variables import neighbours
from dpca.sources.features import check_order
from dpca.sources.files import Listing

Arrays = Mapping[str, StoredArray]

_CHOOSE = "Choose some files with a pattern"


def check_alike(
    listing: Listing,
    files: Sequence[Arrays],
    names: Sequence[str],
    axis: int,
    beside: Sequence[str],
) -> None:
    """Refuse files that differ in their arrays `names`, or in the columns `beside` those."""
    for file, arrays in zip(listing.files, files, strict=True):
        if lacking := [each for each in (*names, *beside) if each not in arrays]:
            raise InputError(
                f"{listing.root / file.name} lacks {listed(lacking)}, which the first file has. "
                f"{_CHOOSE}, or the arrays to carry with `keep`."
            )
        for name in names:
            _check_rows(files[0][name], arrays[name], axis)
        rows = arrays[names[0]].shape[axis]
        for each in (arrays[name] for name in beside):
            if each.shape != (rows,) or each.is_pickled:
                raise InputError(
                    f"{each.label} is {each.dtype} of shape {each.shape}, beside "
                    f"{counted(rows, 'row')}. Give it one plain value for each."
                )
    for name in names:
        _check_units([arrays[name] for arrays in files])


def _check_rows(first: StoredArray, shard: StoredArray, axis: int) -> None:
    if isinstance(shard, Unreadable):
        raise shard.error
    sizes = [each.shape[:axis] + each.shape[axis + 1 :] for each in (first, shard)]
    if first.dims and shard.dims:  # the labels will tell where each dimension belongs
        has_same_samples = first.dims[axis : axis + 1] == shard.dims[axis : axis + 1]
        is_alike = has_same_samples and sorted(sizes[0]) == sorted(sizes[1])
    else:
        is_alike = sizes[0] == sizes[1] and first.dims == shard.dims
    if len(shard.shape) < 2 or not is_alike:
        other = "" if shard is first else f" and {first.label} {_shape_in_words(first)}"
        raise InputError(
            f"{shard.label} has the shape {_shape_in_words(shard)}{other}, so the files are not "
            f"blocks of the same kind of rows. {_CHOOSE}, or give them the same features."
        )
    if shard.dtype.kind not in "biuf":
        raise InputError(f"{shard.label} holds {shard.dtype} values. Convert them.")


def _shape_in_words(array: StoredArray) -> str:
    return f"{array.shape} over {listed(array.dims)}" if array.dims else str(array.shape)


def _check_units(shards: Sequence[StoredArray]) -> None:
    stated = [shard for shard in shards if shard.units]
    for shard in stated:
        if not labels.are_same_units(shard.units, stated[0].units):
            raise _other_units(stated[0], shard)


def unstated_units(shards: Sequence[StoredArray]) -> str | None:
    """Say which files are taken to be in the units of the others, as they state none."""
    units = next((shard.units for shard in shards if shard.units), None)
    silent = [shard.label for shard in shards if not shard.units]
    if not (units and silent):
        return None
    return f"Taken to be in {units!r}, like the other files: {listed(silent, 3)}."


def _other_units(first: StoredArray, shard: StoredArray) -> InputError:
    own, other = ([a.attributes.get(key) for key in ("units", "calendar")] for a in (shard, first))
    return InputError(
        f"{shard.label} is in {' '.join(filter(None, own))!r}, and {first.label} in "
        f"{' '.join(filter(None, other))!r}. Convert one. Or: {_CHOOSE.lower()}."
    )


class Grid:
    """These are the features of the first file, onto which those of the others are laid."""

    def __init__(self, arrays: Arrays, name: str, axis: int) -> None:
        self._name = name
        self._axis = axis
        self._array = arrays[name]
        others = _neighbours(arrays, name)
        self._axes = axes_of_array(self._array, axis, others)
        self._has_repeats = any(other.by_position for other in others.values())
        self._auxiliary = {
            key: values
            for key in str(self._array.attributes.get("coordinates", "")).split()
            if (values := self._over_cells(self._array, others.get(key))) is not None
        }
        """These coordinates are no dimensions, such as the latitudes of a curved grid."""

    def order_in(self, arrays: Arrays) -> Array | None:
        """Give the position in another file of each feature, or None if the order is the same."""
        shard = arrays[self._name]
        others = _neighbours(arrays, self._name)
        axes = axes_of_array(shard, self._axis, others)
        try:
            order = self._order_on(axes, others, shard)
        except labels.Mismatch as mismatch:
            raise InputError(
                f"{shard.label} {mismatch}, and so is not on the grid of {self._array.label}. "
                f"{_CHOOSE}, or give them the same features."
            ) from None
        is_in_place = np.array_equal(order, np.arange(len(order)))
        has_same_shape = [axis.size for axis in axes] == [axis.size for axis in self._axes]
        return None if is_in_place and has_same_shape else order

    def _order_on(self, axes: Sequence[labels.Axis], others: Arrays, shard: StoredArray) -> Array:
        for axis in axes:
            if axis.name and labels.counterpart(axis, self._axes) is None:
                raise labels.Mismatch(f"has the dimension {axis.name}")
        if _count_labelled(axes) < _count_labelled(self._axes):
            raise labels.Mismatch("has no coordinates along its features")
        if self._has_repeats or any(other.by_position for other in others.values()):
            check_order(axes[0].texts, self._axes[0].texts, shard.label)
        order = labels.cell_order(axes, self._axes)
        if np.any(order == labels.ABSENT):
            raise labels.Mismatch(f"lacks {labels.first_absent(axes, self._axes)}")
        for key, wanted in self._auxiliary.items():
            own = self._over_cells(shard, others.get(key))
            if own is None:
                raise labels.Mismatch(f"has no {key}")
            is_same = labels.are_same(own[order], wanted)
            if not is_same.all():
                at = is_same.argmin()
                raise labels.Mismatch(f"has {key}={own[order][at]} in place of {wanted[at]}")
        return order

    def _over_cells(self, array: StoredArray, coordinate: StoredArray | None) -> Array | None:
        if coordinate is None or not coordinate.dims or not array.dims:
            return None
        dims = array.dims[: self._axis] + array.dims[self._axis + 1 :]
        shape = array.shape[: self._axis] + array.shape[self._axis + 1 :]
        if not set(coordinate.dims) <= set(dims):
            return None
        return cells_of_array(coordinate, dims, shape)


def _neighbours(arrays: Arrays, name: str) -> dict[str, StoredArray]:
    return {key: arrays[path] for key, path in neighbours(arrays, [name]).items()}


def _count_labelled(axes: Sequence[labels.Axis]) -> int:
    return sum(axis.labels is not None for axis in axes)


def in_one_coding(columns: Sequence[StoredArray]) -> Sequence[StoredArray]:
    """Recode the same column of each file, so that the first one's attributes hold for all.

    Each file may pack its numbers in its own way, and count its times from a date of its own.
    """
    first = columns[0]
    if is_time(first.attributes):
        return [c if _coding(c) == _coding(first) else _as_times_of(first, c) for c in columns]
    _check_units(columns)
    if odd := [column for column in columns if is_time(column.attributes)]:
        raise _other_units(first, odd[0])
    if len({column.dtype.kind in "biuf" for column in columns}) > 1:
        return [_replaced(column, column.whole().astype(object), {}) for column in columns]
    if len({Packing.of(column.attributes, column.dtype) for column in columns}) == 1:
        return columns
    are_integers = all(
        column.dtype == first.dtype and is_masked_integer(column.attributes, column.dtype)
        for column in columns
    )
    return [_unpacked(column, keeps_integers=are_integers) for column in columns]


def _coding(column: StoredArray) -> tuple[object, ...]:
    packing = Packing.of(column.attributes, column.dtype)
    return packing, column.attributes.get("units"), column.attributes.get("calendar")


def _as_times_of(first: StoredArray, column: StoredArray) -> StoredArray:
    try:
        times = decoded(column.whole(), own_attributes(column.attributes))
        values = encoded_times(times, own_attributes(first.attributes))
    except (ValueError, TypeError, OverflowError):
        raise _other_units(first, column) from None
    return _replaced(column, values, first.attributes)


def _unpacked(column: StoredArray, *, keeps_integers: bool) -> StoredArray:
    values = column.whole()
    attributes = without_packing(column.attributes)
    packing = Packing.of(column.attributes, column.dtype)
    if keeps_integers:
        _, attributes["_FillValue"] = gap_marker(column.dtype)
        if packing:
            values[packing.is_marked_missing(values)] = attributes["_FillValue"]
        return _replaced(column, values, attributes)
    values = packing.decode(values) if packing else values
    return _replaced(column, values.astype(float), attributes)


def _replaced(column: StoredArray, values: Array, attributes: Mapping[str, object]) -> StoredArray:
    other = InMemory(values, column.label)
    other.dims = column.dims
    other.attributes = attributes
    other.location = column.location
    other.identity = column.identity
    return other
