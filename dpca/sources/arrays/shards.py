"""Files that each hold arrays: one file, or many that are joined along the samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.fs import Location
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.alike import check_alike, in_units_of, order_of
from dpca.sources.arrays.cf import Packing
from dpca.sources.arrays.coordinates import arrays_beside
from dpca.sources.arrays.joining import Joined, JoinedSlab, Part, chained
from dpca.sources.arrays.source import ArraySource, array_source, sample_axis
from dpca.sources.arrays.stored import Stored
from dpca.sources.arrays.variables import choose_variables, neighbours
from dpca.sources.features import Expected
from dpca.sources.files import Format, Listing
from dpca.sources.names import is_time
from dpca.sources.source import digest

Contents = Callable[[Location], Mapping[str, Stored]]
"""The arrays in a file, by name. One that has no name holds the features."""

_STAMPED_ROWS, _STAMPED_VALUES = 1024, 2**22


def open_files(
    listing: Listing, contents: Contents, settings: ReadSettings, expected: Expected | None
) -> ArraySource:
    files = listing.each(lambda file: reopenable(contents, listing.root / file.name))
    first, label = files[0], str(listing.root / listing.files[0].name)
    names = choose_variables(first, (), settings.variable, expected, label)
    axis, paths = sample_axis(first[names[0]], settings, expected), neighbours(first, names)
    others = {name: first[path] for name, path in paths.items()}
    beside, notes = arrays_beside(first[names[0]], axis, others), []
    if pickled := [name for name, array in beside.items() if array.is_pickled]:
        notes.append(f"Not carried, as only pickle could read them: {listed(pickled)}.")
    is_optional = settings.keep is not None
    lacking = [n for n in beside if is_optional and any(paths[n] not in each for each in files)]
    others = {name: array for name, array in others.items() if name not in pickled + lacking}
    chosen = {name: first[name] for name in names}
    if not listing.is_one_file:
        if settings.sample_dim is None and expected is None:
            _refuse_single_times(first[names[0]], others)
        carried = [name for name in beside if name in others]
        check_alike(listing, files, names, axis, [paths[name] for name in carried])
        chosen = {name: Shards(listing, contents, files, name, axis) for name in names}
        others |= {name: Shards(listing, contents, files, paths[name], 0) for name in carried}
        notes.append(f"Stacked {counted(len(files), 'file')} as blocks of rows.")
    return array_source(chosen, settings, expected, others).noting(*notes)


def _refuse_single_times(array: Stored, others: Mapping[str, Stored]) -> None:
    times = [name for name, other in others.items() if is_time(name) and not other.shape]
    if times and array.dims and not any(map(is_time, array.dims)):
        raise InputError(
            f"{array.label} is of a single {times[0]}, which is not one of its dimensions. Save "
            f"each file with that dimension, or take other samples: `sample_dim={array.dims[0]!r}`."
        )


def reopenable(contents: Contents, file: Location) -> Mapping[str, Stored]:
    for name, array in (arrays := contents(file)).items():
        array.opener = partial(_reopened, contents, file, name)
    return arrays


def _reopened(contents: Contents, file: Location, name: str) -> Stored:
    if (array := contents(file).get(name)) is None:
        raise InputError(f"{file} no longer holds {name!r}. Check the job that writes it.")
    return array


class Shards(Joined):
    """One array of each file. A new file at the end is an append."""

    location: Location

    def __init__(
        self,
        listing: Listing,
        contents: Contents,
        files: Sequence[Mapping[str, Stored]],
        name: str,
        axis: int,
    ) -> None:
        files, parts, rows = [arrays for arrays in files if name in arrays], list[Part](), 0
        first, order = files[0][name], partial(order_of, files[0], name, axis, {})
        for arrays in files:
            shard = arrays[name]
            if len(shard.shape) == 1:
                parts.append(Part(in_units_of(first, shard), axis, rows))
            else:
                packing = Packing.of(shard.attributes, shard.dtype)
                parts.append(Part(shard, axis, rows, packing, order(arrays)))
            rows += shard.shape[axis]
        super().__init__([part for part in parts if part.stop > part.start] or parts)
        self.location, self.label = (
            listing.location,
            f"{name} of " * bool(name) + str(listing.location),
        )
        self.opener = partial(_restacked, listing.location, listing.format, contents, name, axis)
        self._row = first.shape[:axis] + first.shape[axis + 1 :]
        self.shape, self.dims = (*self._row[:axis], rows, *self._row[axis:]), first.dims
        if self.dtype.kind == "f" and all(part.dtype.kind in "iu" for part in parts):
            raise InputError(
                f"{self.label} is signed in some files and unsigned in others, and no one type "
                "can hold both. Save them in the same type."
            )
        self.chunks = first.chunks
        counts = [part.array.stored(axis) for part in parts]
        self._stored = (
            max(count or math.prod(self._row) for count in counts) if any(counts) else None
        )
        kind = "text" if self.dtype.kind in "SU" else self.dtype.str  # whatever its length
        self.identity = [name, kind] if name else kind

    def stored(self, axis: int) -> int | None:
        return self._stored

    def rows_per_file(self, axis: int) -> int:
        """The last band is read to tell whether it has changed, so wide rows have short ones."""
        values = 1 if self._stored else max(math.prod(self._row), 1)
        return min(_STAMPED_ROWS, 2 ** (_STAMPED_VALUES // values).bit_length() // 2 or 1)

    def stamps(self, axis: int) -> Array:
        band = self.rows_per_file(axis)
        stamps = np.zeros(-(-self.shape[axis] // band), np.uint64)
        for part in self.parts:
            name = part.array.location and part.array.location.name
            stamp = int.from_bytes(digest(name, part.start, part.array.identity)[:8])
            stamps[part.start // band : -(-part.stop // band)] ^= np.uint64(stamp)
        return stamps

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        reads = [self.parts[at].slab(start, stop) for at in self.overlapping(start, stop)]
        if self._stored:
            return partial(chained, reads)
        return JoinedSlab(reads, (stop - start, *self._row), self.dtype)


def _restacked(
    location: Location, kind: Format, contents: Contents, name: str, axis: int
) -> Shards:
    listing = Listing.of(location, [kind])
    files = listing.each(lambda file: contents(listing.root / file.name))
    return Shards(listing, contents, files, name, axis)
