"""A .npy file, or many as one array. They are read by byte range, never mapped or held whole."""

from __future__ import annotations

import io
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib import format as npy

from dpca.errors import InputError, counted
from dpca.fs import Location, Request, Scratch
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.source import ArraySource, array_source, sample_axis
from dpca.sources.arrays.stored import Stored
from dpca.sources.features import Expected
from dpca.sources.files import Listing
from dpca.sources.source import digest

_SAMPLES, _SAMPLE_BYTES = 32, 4096
_STAMPED_ROWS = 1024

_slab, _stack = Scratch(), Scratch()


def open_npy(listing: Listing, settings: ReadSettings, expected: Expected | None) -> ArraySource:
    if listing.is_one_file:
        return array_source(NpyArray(listing.location), settings, expected)
    shards = Shards(listing, partial(sample_axis, settings=settings, expected=expected))
    note = f"Stacked {counted(len(listing.files), 'file')} as blocks of rows."
    return array_source(shards, settings, expected).noting(note)


class NpyArray(Stored):
    location: Location

    def __init__(self, location: Location) -> None:
        self.location, self.probe_file, self.label = location, location, str(location)
        entry = location.entry()
        head = io.BytesIO(location.read(0, 2**16) or b"")
        try:
            old = npy.read_magic(head) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(head)
            if min(self.shape, default=0) < 0:
                raise ValueError(f"its shape is {self.shape}")
        except ValueError as error:
            raise InputError(f"{location} is not a .npy file: {error}. Save it again.") from None
        self._data_start = head.tell()
        size = self._data_start + math.prod(self.shape) * self.dtype.itemsize
        if entry and entry.size < size and not self.dtype.hasobject:
            raise InputError(f"{location} is cut short of its shape {self.shape}. Copy it again.")
        self.chunks = (1,) * len(self.shape)
        sampled = [] if location.is_remote or entry is None else [self._sampled(entry.size)]
        self.identity = [self.dtype.str, entry and entry.stamp, *sampled]

    def _sampled(self, size: int) -> str:
        """A fingerprint of values from across the file: writing to an open map moves no stamp."""
        starts = np.unique(np.linspace(0, max(size - _SAMPLE_BYTES, 0), _SAMPLES).astype(int))
        requests = (Request(self.location.name, at, at + _SAMPLE_BYTES) for at in starts.tolist())
        return digest(*(bytes(d or b"") for d in self.location.parent.read_each(requests))).hex()

    def reopened(self) -> NpyArray:
        return NpyArray(self.location)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(self._read, axis, start, stop)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        shape = self.shape[::-1] if self._fortran else self.shape
        along = len(shape) - 1 - axis if self._fortran else axis
        step = math.prod(shape[along + 1 :]) * self.dtype.itemsize
        runs, run_bytes = math.prod(shape[:along]), (stop - start) * step
        firsts = [self._data_start + (run * shape[along] + start) * step for run in range(runs)]
        requests = [Request(self.location.name, first, first + run_bytes) for first in firsts]
        out = _slab.take(runs * run_bytes).reshape(runs, run_bytes)
        for run, data in enumerate(self.location.parent.read_each(requests)):
            if data is None or len(data) != run_bytes:
                raise InputError(f"{self.label} is cut short before row {stop}. Copy it again.")
            if runs == 1:  # it can stay in the read buffer
                out = np.frombuffer(data, np.uint8)
            else:
                out[run] = np.frombuffer(data, np.uint8)
        values = out.view(self.dtype).reshape(*shape[:along], stop - start, *shape[along + 1 :])
        return np.moveaxis(values.T if self._fortran else values, axis, 0)


class Shards(Stored):
    """Files joined along the samples. A new one at the end is an append."""

    location: Location

    def __init__(self, listing: Listing, axis_of: Callable[[Stored], int]) -> None:
        self.location, self.label, self._axis_of = listing.location, str(listing.location), axis_of
        self._format = listing.format
        shards = listing.each(lambda file: NpyArray(listing.root / file.name))
        first, axis = shards[0], axis_of(shards[0])
        self._row = _row_shape(first, axis)
        for shard in shards:
            if len(shard.shape) < 2 or _row_shape(shard, axis) != self._row:
                other = f" and {first.label} {first.shape}" * (shard is not first)
                raise InputError(
                    f"{shard.label} has the shape {shard.shape}{other}, so the files of "
                    f"{self.label} are not blocks of the same kind of rows. Choose some with a "
                    "pattern, or stack them into one array."
                )
            if shard.dtype.kind not in "biuf":
                raise InputError(f"{shard.label} holds {shard.dtype} values. Convert them.")
        self._shards = [shard for shard in shards if shard.shape[axis]]
        self._edges = [0, *itertools.accumulate(shard.shape[axis] for shard in self._shards)]
        self.shape = (*self._row[:axis], self._edges[-1], *self._row[axis:])
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        self.chunks, self.probe_file, self.identity = first.chunks, first.location, self.dtype.str

    def reopened(self) -> Shards:
        return Shards(Listing.of(self.location, [self._format]), self._axis_of)

    def rows_per_file(self, axis: int) -> int:
        return _STAMPED_ROWS

    def stamps(self, axis: int) -> Array:
        stamps = np.zeros(-(-self._edges[-1] // _STAMPED_ROWS), np.uint64)
        for shard, (start, stop) in zip(self._shards, itertools.pairwise(self._edges), strict=True):
            stamp = int.from_bytes(digest(shard.location.name, start, shard.identity)[:8])
            stamps[start // _STAMPED_ROWS : -(-stop // _STAMPED_ROWS)] ^= np.uint64(stamp)
        return stamps

    def decode_bytes(self, axis: int) -> int:
        return min(max(math.prod(s.shape) * s.dtype.itemsize for s in self._shards), 2**25)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        edges, reads = self._edges, []
        for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            low, high = max(start, edges[index]), min(stop, edges[index + 1])
            reads.append(self._shards[index].slab(axis, low - edges[index], high - edges[index]))
        return partial(_stacked, reads, (stop - start, *self._row), self.dtype)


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
