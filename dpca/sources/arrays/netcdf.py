"""NetCDF files. The classic ones are a header and plain bytes; all others are HDF5.

No library reads a classic file by ranges, as a URL needs, so its header is read here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any, TypeVar

import numpy as np

from dpca.errors import InputError
from dpca.extras import needs_extra
from dpca.fs import Location, Scratch
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.netcdf_variables import as_xarray_reads
from dpca.sources.arrays.raw import RawArray, identity_of
from dpca.sources.arrays.shards import open_files
from dpca.sources.arrays.source import ArraySource
from dpca.sources.arrays.stored import StoredArray, Wanted
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing

T = TypeVar("T")

_TYPES = dict(
    enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1)
)
_LONGEST_ITEM = 10**7
_NEAR = 2**14
_SPAN_BYTES = 2**22

_records = Scratch()


def open_netcdf(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource:
    contents = partial(_arrays, Wanted.of(settings, expected))
    return open_files(listing, contents, settings, expected)


def _arrays(wanted: Wanted, file: Location) -> Mapping[str, StoredArray]:
    if file.read(0, 3) != b"CDF" or (entry := file.entry()) is None:
        with needs_extra("hdf5", "NetCDF-4, HDF5 and .h5ad files"):
            from dpca.sources.arrays import hdf5
        return hdf5.arrays_in(wanted, file)
    try:
        with file.open(entry.size, 2**16) as stream:
            arrays = _Header(stream).arrays(file)
    except (ValueError, LookupError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"The header of {file} is damaged or cut short. Copy it again.") from None
    identity = identity_of(file, entry)
    for name, array in arrays.items():
        array.check_within(entry.size)
        array.identity = [name, array.dtype.str, *identity]
    return as_xarray_reads(arrays)


class _Header:
    """This reads a header of CDF-1, CDF-2 or CDF-5, which differ in the widths of their numbers."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._count_bytes, self._offset_bytes = {1: (4, 4), 2: (4, 8), 5: (8, 8)}[self._bytes(4)[3]]

    def _bytes(self, size: int) -> bytes:
        if size > _LONGEST_ITEM:
            raise ValueError
        data = self._stream.read(size + -size % 4)  # each item is padded to four bytes
        if len(data) < size:
            raise ValueError
        return data[:size]

    def _number(self, size: int = 0) -> int:
        return int.from_bytes(self._bytes(size or self._count_bytes))

    def _named(self, item: Callable[[], T]) -> dict[str, T]:
        self._number(4)  # what kind of list it is
        return {self._bytes(self._number()).decode(): item() for _ in range(self._number())}

    def _attribute(self) -> Any:
        kind = np.dtype(_TYPES[self._number(4)])
        data = self._bytes(self._number() * kind.itemsize)
        if kind.kind == "S":
            return data.rstrip(b"\0").decode(errors="replace")
        values = np.frombuffer(data, kind)
        return values[0] if len(values) == 1 else values

    def _variable(self) -> tuple[list[int], dict[str, Any], np.dtype[Any], int]:
        dims = [self._number() for _ in range(self._number())]
        attributes = self._named(self._attribute)
        kind = np.dtype(_TYPES[self._number(4)])
        self._number()  # its size, which is wrong beyond 4 GB
        return dims, attributes, kind, self._number(self._offset_bytes)

    def arrays(self, file: Location) -> dict[str, RawArray]:
        records = self._number()
        dims = list(self._named(self._number).items())
        self._named(self._attribute)
        arrays: dict[str, RawArray] = {}
        for name, (numbers, attributes, kind, start) in self._named(self._variable).items():
            shape = tuple(dims[number][1] or records for number in numbers)
            grows = bool(numbers) and not dims[numbers[0]][1]
            array = (_Records if grows else RawArray)(file, f"{name} of {file}", start, shape, kind)
            arrays[name] = array
            array.dims = tuple(dims[number][0] for number in numbers)
            array.attributes = attributes
        growing = [array for array in arrays.values() if isinstance(array, _Records)]
        stride = sum(array.size for array in growing)
        if len(growing) > 1:  # each is then padded to four bytes
            stride += sum(-array.size % 4 for array in growing)
        for array in growing:
            array.stride = stride
        return arrays


class _Records(RawArray):
    """The variables along the unlimited dimension take turns, a record of each at a time."""

    stride: int

    @property
    def size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _bytes(self) -> int:
        return (self.shape[0] - 1) * self.stride + self.size

    def _read(self, axis: int, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[:axis], *self.shape[axis + 1 :])
        out = _records.array(shape, self.dtype)
        if axis:
            for record in range(self.shape[0]):
                first = self._start + record * self.stride
                one = RawArray(self.location, self.label, first, self.shape[1:], self.dtype)
                out[:, record] = one.slab(axis - 1, start, stop)()
            return out
        rows = out.reshape(len(out), -1).view(np.uint8)
        stride = self.stride
        step = max(_SPAN_BYTES // stride, 1) if stride - self.size < _NEAR else 1
        firsts = range(0, len(rows), step)
        offsets = [self._start + (start + first) * stride for first in firsts]
        spans = self._ranges(offsets, (min(step, len(rows)) - 1) * stride + self.size)
        for first, data in zip(firsts, spans, strict=True):
            some = rows[first : first + step]
            if data is None or len(data) < (len(some) - 1) * stride + self.size:
                raise InputError(f"{self.label} is cut short before row {stop}. Copy it again.")
            some[...] = np.ndarray(some.shape, np.uint8, data, strides=(stride, 1))
        return out
