"""Files that each hold arrays: one file, or many that are joined along the samples."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.fs import Location, Scratch
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.coordinates import arrays_beside
from dpca.sources.arrays.source import ArraySource, array_source, sample_axis
from dpca.sources.arrays.stored import Stored
from dpca.sources.arrays.variables import choose_variable
from dpca.sources.features import Expected
from dpca.sources.files import Format, Listing
from dpca.sources.source import digest

Contents = Callable[[Location], Mapping[str, Stored]]
"""The arrays in a file, by name. One that has no name is alone."""

_STAMPED_ROWS = 1024

_stack = Scratch()


def open_files(
    listing: Listing, contents: Contents, settings: ReadSettings, expected: Expected | None
) -> ArraySource:
    files = listing.each(lambda file: _in_file(contents, listing.root / file.name))
    first, label = files[0], str(listing.root / listing.files[0].name)
    name = "" if "" in first else choose_variable(first, (), settings.variable, expected, label)
    axis = sample_axis(first[name], settings, expected)
    beside = arrays_beside(first[name], axis, {n: a for n, a in first.items() if n != name})
    notes = []
    if pickled := [other for other, array in beside.items() if array.dtype.hasobject]:
        notes.append(f"Not carried, as only pickle could read them: {listed(pickled)}.")
    axes = {name: axis} | {other: 0 for other in beside if other not in pickled}
    if listing.is_one_file:
        arrays = {each: first[each] for each in axes}
    else:
        _check_alike(listing, files, axes)
        arrays = {each: Shards(listing, contents, files, each, axes[each]) for each in axes}
        notes.append(f"Stacked {counted(len(files), 'file')} as blocks of rows.")
    return array_source(arrays.pop(name), settings, expected, arrays).noting(*notes)


def _in_file(contents: Contents, file: Location) -> Mapping[str, Stored]:
    for name, array in (arrays := contents(file)).items():
        array.opener = partial(_reopened, contents, file, name)
    return arrays


def _reopened(contents: Contents, file: Location, name: str) -> Stored:
    if (array := contents(file).get(name)) is None:
        raise InputError(f"{file} no longer holds {name!r}. Check the job that writes it.")
    return array


def _check_alike(
    listing: Listing, files: Sequence[Mapping[str, Stored]], axes: Mapping[str, int]
) -> None:
    (name, axis), *beside = axes.items()
    first = files[0][name]
    for file, arrays in zip(listing.files, files, strict=True):
        if lacking := [each for each in axes if each not in arrays]:
            raise InputError(
                f"{listing.root / file.name} lacks {listed(lacking)}, which the first file "
                "has. Give every file the same arrays, or choose some with a pattern."
            )
        shard = arrays[name]
        if len(shard.shape) < 2 or _row_shape(shard, axis) != _row_shape(first, axis):
            other = f" and {first.label} {first.shape}" * (shard is not first)
            raise InputError(
                f"{shard.label} has the shape {shard.shape}{other}, so the files of "
                f"{listing.location} are not blocks of the same kind of rows. Choose some with a "
                "pattern, or stack them into one array."
            )
        if shard.dtype.kind not in "biuf":
            raise InputError(f"{shard.label} holds {shard.dtype} values. Convert them.")
        for each in (arrays[other] for other, _ in beside):
            if each.shape != (shard.shape[axis],) or each.dtype.hasobject:
                raise InputError(
                    f"{each.label} is {each.dtype} of shape {each.shape}, beside "
                    f"{counted(shard.shape[axis], 'row')}. Give it one plain value for each."
                )


class Shards(Stored):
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
        self.location, self.label = listing.location, str(listing.location)
        self.opener = partial(_restacked, listing.location, listing.format, contents, name, axis)
        first, *_ = shards = [arrays[name] for arrays in files if name in arrays]
        self._row, self._shards = _row_shape(first, axis), [s for s in shards if s.shape[axis]]
        self._edges = [0, *itertools.accumulate(shard.shape[axis] for shard in self._shards)]
        self.shape = (*self._row[:axis], self._edges[-1], *self._row[axis:])
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        if self.dtype.kind == "f" and all(shard.dtype.kind in "iu" for shard in shards):
            raise InputError(
                f"The files of {self.label} hold {name or 'their values'} as signed and as "
                "unsigned integers, which no one type can hold. Save them in the same type."
            )
        self.chunks, self.probe_file, self.reading = first.chunks, first.location, first.reading
        kind = "text" if self.dtype.kind in "SU" else self.dtype.str  # whatever its length
        self.identity = [name, kind] if name else kind

    def rows_per_file(self, axis: int) -> int:
        return _STAMPED_ROWS

    def stamps(self, axis: int) -> Array:
        stamps = np.zeros(-(-self._edges[-1] // _STAMPED_ROWS), np.uint64)
        for shard, (start, stop) in zip(self._shards, itertools.pairwise(self._edges), strict=True):
            name = shard.location and shard.location.name
            stamp = int.from_bytes(digest(name, start, shard.identity)[:8])
            stamps[start // _STAMPED_ROWS : -(-stop // _STAMPED_ROWS)] ^= np.uint64(stamp)
        return stamps

    def decode_bytes(self, axis: int) -> int:
        largest = max(self._shards, key=lambda shard: math.prod(shard.shape))
        return min(math.prod(largest.shape) * self.dtype.itemsize, 2**25) + largest.decode_bytes(
            axis
        )

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        edges, reads = self._edges, []
        for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            low, high = max(start, edges[index]), min(stop, edges[index + 1])
            reads.append(self._shards[index].slab(axis, low - edges[index], high - edges[index]))
        return partial(_stacked, reads, (stop - start, *self._row), self.dtype)


def _restacked(
    location: Location, kind: Format, contents: Contents, name: str, axis: int
) -> Shards:
    listing = Listing.of(location, [kind])
    files = listing.each(lambda file: contents(listing.root / file.name))
    return Shards(listing, contents, files, name, axis)


def _row_shape(array: Stored, axis: int) -> tuple[int, ...]:
    return array.shape[:axis] + array.shape[axis + 1 :]


def _stacked(
    reads: Sequence[Callable[[], Array]], shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> Array:
    if len(reads) == 1:
        return reads[0]().astype(dtype, copy=False)
    out, row = _stack.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape), 0
    for read in reads:
        values = read()
        out[row : (row := row + len(values))] = values
    return out
