"""Files that each hold arrays: one file, or many that are joined along the samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.fs import Location
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.alike import Grid, check_alike, in_one_coding, unstated_units
from dpca.sources.arrays.cf import Packing
from dpca.sources.arrays.coordinates import arrays_beside
from dpca.sources.arrays.duplicates import first_occurrences, identifies_samples, refuse_duplicates
from dpca.sources.arrays.joining import Joined, JoinedPart, JoinedSlab, chained
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.source import ArraySource, array_source, sample_axis
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.arrays.variables import choose_variables, neighbours
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing, SourceFormat
from dpca.sources.names import is_time
from dpca.sources.source import digest

Contents = Callable[[Location], Mapping[str, StoredArray]]
"""This lists the arrays in a file, by name. One that has no name holds the features."""

FILE_COLUMN = "file"
_STAMPED_ROWS = 1024
_STAMPED_VALUES = 2**22


def open_files(
    listing: Listing, contents: Contents, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource:
    """Open one file, or join several, given a function that lists the arrays of each."""
    if settings.fill_absent:
        raise InputError(
            f"`fill_absent` is for a Zarr group, and {listing.location} is not one. Leave it out."
        )
    files = listing.each(lambda file: reopenable(contents, listing.root / file.name))
    first = files[0]
    names = choose_variables(
        first, (), settings, expected, str(listing.root / listing.files[0].name)
    )
    axis = sample_axis(first[names[0]], settings, expected)
    paths = neighbours(first, names)
    others = {name: first[path] for name, path in paths.items()}
    beside = arrays_beside(first[names[0]], axis, others)
    notes = []
    if pickled := [name for name, array in beside.items() if array.is_pickled]:
        notes.append(f"Not carried, as only pickle could read them: {listed(pickled)}.")
    is_optional = settings.keep is not None
    lacking = [n for n in beside if is_optional and any(paths[n] not in each for each in files)]
    others = {name: array for name, array in others.items() if name not in pickled + lacking}
    if listing.is_one_file:
        chosen = {name: first[name] for name in names}
        return array_source(chosen, settings, expected, others).noting(*notes)

    if settings.sample_dim is None and expected is None:
        _refuse_single_times(first[names[0]], others)
    carried = {name: paths[name] for name in beside if name in others}
    check_alike(listing, files, names, axis, list(carried.values()))
    samples = _sample_coordinate(first, names[0], axis, carried)
    policy = settings.duplicate_samples
    stack = Stack(listing, contents, files, samples if policy == "first" else None)
    chosen = {name: stack.joined(name, axis) for name in names}
    if samples and policy == "error":
        refuse_duplicates([arrays[samples] for arrays in files])
    others |= {name: stack.joined(path, 0) for name, path in carried.items()}
    if policy == "keep":
        _refuse_clash(others)
        others[FILE_COLUMN] = stack.file_names(names[0], axis)
        if settings.keep is not None:
            settings = settings.model_copy(update={"keep": (*settings.keep, FILE_COLUMN)})
    notes.append(f"Stacked {counted(len(files), 'file')} as blocks of rows.")
    notes += [note for name in names if (note := unstated_units([each[name] for each in files]))]
    stored_rows = sum(arrays[names[0]].shape[axis] for arrays in files)
    if repeats := stored_rows - chosen[names[0]].shape[axis]:
        notes.append(f"Left out {counted(repeats, 'sample')} that an earlier file has too.")
    return array_source(chosen, settings, expected, others).noting(*notes)


def _sample_coordinate(
    arrays: Mapping[str, StoredArray], name: str, axis: int, carried: Mapping[str, str]
) -> str | None:
    """Give the path of the times or the names that tell the samples apart, if there are any."""
    dims = arrays[name].dims
    path = carried.get(dims[axis]) if dims else None
    return path if dims and path and identifies_samples(dims[axis], arrays[path]) else None


def _refuse_clash(others: Mapping[str, StoredArray]) -> None:
    if FILE_COLUMN in others:
        raise InputError(
            f"{others[FILE_COLUMN].label} would clash with the column that "
            "`duplicate_samples='keep'` adds. Rename it."
        )


def _refuse_single_times(array: StoredArray, others: Mapping[str, StoredArray]) -> None:
    times = [name for name, other in others.items() if is_time(name) and not other.shape]
    if times and array.dims and not any(map(is_time, array.dims)):
        raise InputError(
            f"{array.label} is of a single {times[0]}, which is not one of its dimensions. Save "
            f"each file with that dimension, or take other samples: `sample_dim={array.dims[0]!r}`."
        )


def reopenable(contents: Contents, file: Location) -> Mapping[str, StoredArray]:
    arrays = contents(file)
    for name, array in arrays.items():
        array.opener = partial(_reopened, contents, file, name)
    return arrays


def _reopened(contents: Contents, file: Location, name: str) -> StoredArray:
    if (array := contents(file).get(name)) is None:
        raise InputError(f"{file} no longer holds {name!r}. Check the job that writes it.")
    return array


@dataclass(frozen=True)
class Stack:
    """This holds the arrays of each file of a listing, to be joined along their samples."""

    listing: Listing
    contents: Contents
    files: Sequence[Mapping[str, StoredArray]]
    samples: str | None
    """This is a coordinate's path, if each of its values counts only in its first file."""

    @cached_property
    def _kept(self) -> list[Array | None]:
        if self.samples is None:
            return [None] * len(self.files)
        return first_occurrences([arrays[self.samples] for arrays in self.files])

    def joined(self, name: str, axis: int) -> StoredArray:
        """Join the array `name` of each file."""
        arrays = [each[name] for each in self.files]
        if len(arrays[0].shape) == 1:
            parts = [JoinedPart(column, 0) for column in in_one_coding(arrays)]
        else:
            grid = Grid(self.files[0], name, axis)
            parts = [
                JoinedPart(
                    array, axis, 0, Packing.of(array.attributes, array.dtype), grid.order_in(each)
                )
                for array, each in zip(arrays, self.files, strict=True)
            ]
        shards = Shards(self.listing.location, name, self._in_turn(parts))
        origin = self.listing.location, self.listing.format, self.contents, self.samples
        shards.opener = partial(_joined_again, *origin, name, axis)
        return shards

    def file_names(self, name: str, axis: int) -> StoredArray:
        """Give a column that names the file of each row of the array `name`."""
        parts = []
        for file, arrays in zip(self.listing.files, self.files, strict=True):
            array = arrays[name]
            column = InMemory(np.broadcast_to(np.array(file.name, object), array.shape[axis]), "")
            column.dims = array.dims and array.dims[axis : axis + 1]
            column.identity = file.name
            parts.append(JoinedPart(column, 0))
        return Shards(self.listing.location, FILE_COLUMN, self._in_turn(parts))

    def _in_turn(self, parts: Sequence[JoinedPart]) -> list[JoinedPart]:
        placed: list[JoinedPart] = []
        for part, kept in zip(parts, self._kept, strict=True):
            placed.append(replace(part, start=placed[-1].stop if placed else 0, kept=kept))
        return placed


class Shards(Joined):
    """This joins one array of each file. A new file at the end is an append."""

    location: Location

    def __init__(self, location: Location, name: str, parts: Sequence[JoinedPart]) -> None:
        super().__init__([part for part in parts if part.stop > part.start] or parts)
        first = parts[0].array
        axis = parts[0].axis
        self.location = location
        self.label = f"{name} of {location}" if name else str(location)
        self._row = first.shape[:axis] + first.shape[axis + 1 :]
        self.shape = (*self._row[:axis], parts[-1].stop, *self._row[axis:])
        self.dims = first.dims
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
        """Give the rows of a band.

        The last is read to tell a change, so wide rows have short bands.
        """
        values = 1 if self._stored else max(math.prod(self._row), 1)
        rows = max(_STAMPED_VALUES // values, 1)
        power_of_two = 1 << (rows.bit_length() - 1)
        return min(_STAMPED_ROWS, power_of_two)

    def stamps(self, axis: int) -> Array:
        band = self.rows_per_file(axis)
        stamps = np.zeros(-(-self.shape[axis] // band), np.uint64)
        for part in self.parts:
            name = part.array.location and part.array.location.name
            kept = [] if part.kept is None else [part.kept]
            stamp = int.from_bytes(digest(name, part.start, part.array.identity, *kept)[:8])
            stamps[part.start // band : -(-part.stop // band)] ^= np.uint64(stamp)
        return stamps

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        reads = [self.parts[at].slab(start, stop) for at in self.overlapping(start, stop)]
        if self._stored:
            return partial(chained, reads)
        return JoinedSlab(reads, (stop - start, *self._row), self.dtype)


def _joined_again(
    location: Location,
    kind: SourceFormat,
    contents: Contents,
    samples: str | None,
    name: str,
    axis: int,
) -> StoredArray:
    """Join the files as they are now. One that lacks the array is new, and no concern of this."""
    listing = Listing.of(location, [kind])
    files = listing.each(lambda file: contents(listing.root / file.name))
    having = [arrays for arrays in files if {name, samples or name} <= arrays.keys()]
    if not having:
        raise InputError(f"{location} no longer holds {name!r}. Check the job that writes it.")
    return Stack(listing, contents, having, samples).joined(name, axis)
