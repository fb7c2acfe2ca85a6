"""The values of an HDF5 dataset: fetched here in the plain cases, and by h5py in all others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (importing it teaches h5py Zstandard, Blosc and other filters)
import numcodecs
import numpy as np
from isal import isal_zlib

from dpca.errors import DpcaError, InputError
from dpca.fs import Bytes, Entry, Location, Request
from dpca.linalg import Array
from dpca.sources.arrays.cf import Packing, fill_is_missing
from dpca.sources.arrays.chunked import ChunkedArray, Index
from dpca.sources.arrays.raw import RawArray, identity_of
from dpca.sources.arrays.stored import Copy, StoredArray, Unreadable
from dpca.sources.arrays.zarr.array import restaged
from dpca.sources.layout import Reading
from dpca.sources.limits import check_chunks

_DEFLATE = 1
_SHUFFLE = 2
_FLETCHER = 3


class File(NamedTuple):
    """This is an HDF5 file as it was when the source was opened."""

    location: Location
    entry: Entry
    fingerprint: tuple[object, ...]

    @classmethod
    def at(cls, location: Location) -> File:
        entry = location.entry()
        if entry is None:
            raise InputError(f"{location} has gone. Restore it.")
        return cls(location, entry, tuple(identity_of(location, entry)))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with self.location.open(self.entry.size, 2**16) as stream, h5py.File(stream) as root:
                yield root
        except (DpcaError, MemoryError):
            raise
        except (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"Cannot read {self.location} as NetCDF or HDF5: {str(error).rstrip('.')}. Let its "
                "writer finish, or write it again."
            ) from None

    def identity(self, path: str, dtype: np.dtype[Any]) -> list[object]:
        """Give a fingerprint of one of the file's arrays, as it is stored now."""
        return [path, dtype.str, *self.fingerprint]


def array_of(file: File, dataset: Any, attributes: Mapping[str, Any], absent: str) -> StoredArray:
    """Choose the fastest way that reads `dataset` rightly."""
    label = f"{dataset.name.lstrip('/')} of {file.location}"
    layout = dataset.id.get_create_plist()
    filters = [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]
    if problem := _why_unreadable(dataset, filters, attributes):
        return Unreadable(label, dataset.shape, problem)
    is_numeric = dataset.dtype.kind in "biuf"
    # Types with padding or an odd layout of bits are converted by the library.
    is_plain = (
        is_numeric
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        and not dataset.file.userblock_size
    )
    if is_numeric and dataset.chunks:
        # HDF5 lists the chunks in wrong places when a later dimension is unlimited.
        is_plain = is_plain and None not in dataset.maxshape[1:]
        if is_plain and set(filters) <= {_DEFLATE, _SHUFFLE, _FLETCHER}:
            chunks = _StoredChunks(file, dataset.name, label, filters)
            return _Chunked(chunks, dataset, attributes, absent)
        return _Chunked(_LibraryChunks(file, dataset.name, label), dataset, attributes, absent)
    if is_plain and (start := dataset.id.get_offset()):
        return RawArray(file.location, label, start, dataset.shape, dataset.dtype)
    return ByLibrary(file, label, dataset, partial(_read_dataset, dataset.name))


def _read_dataset(path: str, root: Any, box: tuple[slice, ...]) -> Any:
    return root[path][box]


def _why_unreadable(dataset: Any, filters: Sequence[int], attributes: Mapping[str, Any]) -> str:
    if dataset.is_virtual or dataset.external:
        return "only points to other files. Give those, as a pattern."
    if unknown := [number for number in filters if not h5py.h5z.filter_avail(number)]:
        return f"needs the HDF5 filter {unknown[0]}. Install that, or write it again with gzip."
    is_numeric = dataset.dtype.kind in "biuf"
    if is_numeric and dataset.size and not dataset.chunks and not dataset.id.get_storage_size():
        packing = Packing.of(attributes, dataset.dtype)
        if dataset.ndim > 1 and not fill_is_missing(dataset.fillvalue, packing):
            return "was never written. Check the job that writes it."
    return ""


class ByLibrary(StoredArray):
    """This is an array that a library slices.

    `read` takes the root of the open file, and the slices.
    """

    reading = Reading.SLOW

    def __init__(self, file: File, label: str, values: Any, read: Callable[..., Array]) -> None:
        self._file = file
        self._read_box = read
        self.location = self.probe_file = file.location
        self.label = label
        self.shape = values.shape
        self.dtype = np.dtype(np.dtype(values.dtype).str)
        self.chunks = values.chunks or (1,) * values.ndim

    def decode_bytes(self, axis: int) -> int:
        return 3 * math.prod(self.chunks) * self.dtype.itemsize

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(self._read, axis, start, stop)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        box = [slice(0, size) for size in self.shape]
        box[axis] = slice(start, stop)
        with self._file.opened() as root:
            values = self._read_box(root, tuple(box))
        return np.moveaxis(values, axis, 0)


@lru_cache(maxsize=64)
def _chunk_table(file: File, path: str) -> Array:
    """Give for each chunk its start, its size, and the mask of the filters that it skipped."""
    with file.opened() as root:
        dataset = root[path]
        chunks = dataset.chunks
        table = np.zeros((*-(-np.array(dataset.shape) // chunks), 3), np.int64)

        def note(chunk: Any) -> None:
            index = tuple(at // size for at, size in zip(chunk.chunk_offset, chunks, strict=True))
            table[index] = chunk.byte_offset, chunk.size, chunk.filter_mask

        dataset.id.chunk_iter(note)
    return table


@dataclass(frozen=True)
class _LibraryChunks:
    """h5py decodes each chunk. It is asked first whether the chunk was ever written."""

    file: File
    path: str
    label: str

    def describe(self, index: Index) -> str:
        return f"Chunk {'.'.join(map(str, index))} of {self.label}"

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        with self.file.opened() as root:
            dataset = root[self.path]
            for index in wanted:
                yield index, _read_chunk(dataset, index)

    def unfiltered(self, index: Index, data: Bytes, item_size: int, buffer: Array) -> Any:
        return data

    @property
    def reading(self) -> Reading:
        return Reading.SLOW


def _read_chunk(dataset: Any, index: Index) -> Bytes | None:
    corner = tuple(at * size for at, size in zip(index, dataset.chunks, strict=True))
    try:
        dataset.id.read_direct_chunk(corner)
    except (RuntimeError, OSError) as error:
        if "not allocated" in str(error) or not dataset.id.get_storage_size():
            return None
        raise
    box = tuple(slice(at, at + size) for at, size in zip(corner, dataset.chunks, strict=True))
    values = dataset[box]
    chunk = np.zeros(dataset.chunks, dataset.dtype)  # one at an edge is padded
    chunk[tuple(map(slice, values.shape))] = values
    return chunk.tobytes()


@dataclass(frozen=True)
class _StoredChunks(_LibraryChunks):
    """h5py tells where each chunk lies, and it is fetched and inflated outside h5py's lock."""

    filters: Sequence[int]

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        table = _chunk_table(self.file, self.path)
        file = self.file.location
        yield from ((index, None) for index in wanted if not table[index][1])
        spans = {index: table[index][:2].tolist() for index in wanted if table[index][1]}
        found = file.parent.read_each(Request(file.name, at, at + n) for at, n in spans.values())
        yield from zip(spans, (data or b"" for data in found), strict=True)

    def unfiltered(self, index: Index, data: Bytes, item_size: int, buffer: Array) -> Any:
        skipped = _chunk_table(self.file, self.path)[index][2]
        stored: Any = data
        for at, kind in reversed(list(enumerate(self.filters))):
            if skipped >> at & 1:
                continue
            if kind == _DEFLATE:
                stored = isal_zlib.decompress(stored, bufsize=len(buffer) + 8)
            elif kind == _FLETCHER:
                stored = numcodecs.Fletcher32().decode(stored)
            else:
                stored = _unshuffled(np.frombuffer(stored, np.uint8), item_size, buffer)
        return stored

    @property
    def reading(self) -> Reading:
        return Reading.SLOW if _DEFLATE in self.filters else Reading.PLAIN


class _Chunked(ChunkedArray):
    _files: _LibraryChunks

    def __init__(
        self, chunks: _LibraryChunks, dataset: Any, attributes: Mapping[str, Any], absent: str
    ) -> None:
        self.label = chunks.label
        self.location = self.probe_file = chunks.file.location
        self.shape = dataset.shape
        self.dtype = np.dtype(dataset.dtype.str)
        self.chunks = dataset.chunks
        self.reading = chunks.reading
        check_chunks(self.label, self.shape, self.chunks)
        self._files = chunks
        self._absent = absent
        self._fill = dataset.fillvalue
        self._fill_is_missing = fill_is_missing(self._fill, Packing.of(attributes, self.dtype))

    def decode_bytes(self, axis: int) -> int:
        return 4 * self._chunk_bytes

    def _decodes_in_place(self, axis: int) -> bool:
        return axis == 0 and self.chunks[1:] == self.shape[1:]

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Copy:
        return restaged(self, folder, axis, batch_rows)

    def _refuse_absence(self, index: Index) -> None:
        raise InputError(
            f"{self._files.describe(index)} was never written. Read it as {self._fill} with "
            "`absent_chunks='fill'`, or leave its rows out with `absent_chunks='drop'`."
        )

    def _decoded(self, index: Index, data: Bytes, buffer: Array) -> Array:
        stored = self._files.unfiltered(index, data, self.dtype.itemsize, buffer)
        return np.frombuffer(stored, self.dtype).reshape(self.chunks)


def _unshuffled(planes: Array, size: int, buffer: Array) -> Array:
    out = buffer if len(buffer) == len(planes) else planes.copy()
    count = len(planes) // size
    for byte in range(size):
        out[byte : count * size : size] = planes[byte * count : (byte + 1) * count]
    return out
