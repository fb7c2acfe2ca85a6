"""Whether the arrays of several files are rows of one kind, and what it takes to make them so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.linalg import Array
from dpca.sources.arrays.cf import Packing, decoded, encoded_times, own_attributes
from dpca.sources.arrays.coordinates import as_text
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.stored import Stored
from dpca.sources.arrays.variables import neighbours
from dpca.sources.features import check_order
from dpca.sources.files import Listing

Arrays = Mapping[str, Stored]

_CHOOSE = "Choose some files with a pattern"


def check_alike(
    listing: Listing,
    files: Sequence[Arrays],
    names: Sequence[str],
    axis: int,
    beside: Sequence[str],
) -> None:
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
        by_unit = {
            str(a[name].attributes["units"]): a[name]
            for a in files
            if "units" in a[name].attributes
        }
        if len(by_unit) > 1:
            raise _other_units(*list(by_unit.values())[:2])


def _check_rows(first: Stored, shard: Stored, axis: int) -> None:
    shapes = {each.shape[:axis] + each.shape[axis + 1 :] for each in (first, shard)}
    if len(shard.shape) < 2 or len(shapes) > 1 or shard.dims != first.dims:
        shown = [
            f"{each.shape}{f' over {listed(each.dims)}' if each.dims else ''}"
            for each in (shard, first)
        ]
        other = f" and {first.label} {shown[1]}" * (shard is not first)
        raise InputError(
            f"{shard.label} has the shape {shown[0]}{other}, so the files are not blocks of the "
            f"same kind of rows. {_CHOOSE}, or give them the same features."
        )
    if shard.dtype.kind not in "biuf":
        raise InputError(f"{shard.label} holds {shard.dtype} values. Convert them.")


def _other_units(first: Stored, shard: Stored) -> InputError:
    own, other = ([a.attributes.get(key) for key in ("units", "calendar")] for a in (shard, first))
    return InputError(
        f"{shard.label} is in {' '.join(filter(None, own))!r}, and {first.label} in "
        f"{' '.join(filter(None, other))!r}. Convert one. Or: {_CHOOSE.lower()}."
    )


def order_of(
    first: Arrays, name: str, axis: int, known: dict[str, Array], arrays: Arrays
) -> Array | None:
    """Where a file has each of the first one's features, unless in place. `known` is a cache."""
    dims, paths, order = first[name].dims or (), neighbours(first, [name]), None
    more = str(first[name].attributes.get("coordinates", "")).split()
    for key in (key for key in (*dims, *more) if key in paths):
        wanted, own = first[paths[key]], arrays.get(paths[key])
        if not wanted.shape or dims[axis : axis + 1] in [(d,) for d in (key, *(wanted.dims or ()))]:
            continue
        if own is None or own.shape != wanted.shape:
            raise InputError(f"{arrays[name].label} has no {key} to show its grid. {_CHOOSE}.")
        if key not in known:
            known[key] = _values(wanted)
        labels, are_numbers = _values(own), wanted.dtype.kind in "iuf"
        # One writer may have rounded the same grid to float32.
        same = (
            np.isclose(labels, known[key], 2e-7, 1e-12, True)
            if are_numbers
            else labels == known[key]
        )
        if same.all():
            continue
        if are_numbers or dims[1 - axis :][:1] != (key,) or len(dims) != 2:
            at = int(same.argmin())
            raise InputError(
                f"{arrays[name].label} is on another grid than {first[name].label}: {key} has "
                f"{labels[at]} in place of {known[key][at]}. {_CHOOSE}, or regrid it."
            )
        if own.by_position or wanted.by_position:
            check_order(as_text(labels), as_text(known[key]), arrays[name].label)
        order = _by_name(as_text(labels), as_text(known[key]), arrays[name], first[name])
    return order


def _values(coordinate: Stored) -> Array:
    packing, values = (
        Packing.of(coordinate.attributes, coordinate.dtype),
        coordinate.whole().ravel(),
    )
    return values if packing is None else packing.decode(values)


def _by_name(names: Sequence[str], wanted: Sequence[str], shard: Stored, first: Stored) -> Array:
    places = {name: at for at, name in enumerate(names)}
    if (absent := [name for name in wanted if name not in places]) or len(places) < len(names):
        fault = f"lacks {listed(absent)}, which {first.label} has" if absent else "repeats names"
        raise InputError(f"{shard.label} {fault}. {_CHOOSE}, or give them the same features.")
    return np.array([places[name] for name in wanted])


def in_units_of(first: Stored, shard: Stored) -> Stored:
    """Each file may count its times from a date of its own."""
    wanted, own = (own_attributes(each.attributes) for each in (first, shard))
    packings = {Packing.of(each.attributes, each.dtype) for each in (first, shard)}
    if len(packings) == 1 and all(own.get(k) == wanted.get(k) for k in ("units", "calendar")):
        return shard
    try:
        values = encoded_times(decoded(shard.whole(), own), wanted)
    except (ValueError, TypeError, OverflowError):
        raise _other_units(first, shard) from None
    converted = InMemory(values, shard.label)
    converted.location, converted.identity = shard.location, shard.identity
    return converted
