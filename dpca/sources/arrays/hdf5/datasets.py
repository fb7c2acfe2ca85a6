"""The three ways to read a dataset: as plain bytes, chunk by chunk, or through h5py."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import h5py
import numcodecs
import numpy as np
from isal import isal_zlib

from dpca.errors import DpcaError, InputError
from dpca.fs import Bytes, Entry, Location, Request
from dpca.linalg import Array
from dpca.sources.arrays.cf import Packing, fill_is_missing
from dpca.sources.arrays.chunked import ChunkedArray, Index
from dpca.sources.arrays.raw import RawArray
from dpca.sources.arrays.stored import Copy, Stored
from dpca.sources.arrays.zarr.array import restaged
from dpca.sources.layout import Reading
from dpca.sources.limits import check_chunks

_DEFLATE, _SHUFFLE, _FLETCHER = 1, 2, 3


class File(NamedTuple):
    location: Location
    entry: Entry

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with self.location.open(self.entry.size, 2**16) as stream, h5py.File(stream) as root:
                yield root
        except (DpcaError, MemoryError):
            raise
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"Cannot read {self.location} as NetCDF or HDF5: {str(error).rstrip('.')}. Let its "
                "writer finish, or write it again with gzip or no compression."
            ) from None


def array_of(file: File, dataset: Any, attributes: Mapping[str, Any], absent: str) -> Stored:
    label, layout = f"{dataset.name.lstrip('/')} of {file.location}", dataset.id.get_create_plist()
    filters = [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]
    is_plain = dataset.dtype.kind in "biuf" and not dataset.file.userblock_size
    # Types with padding or an odd layout of bits are converted by the library.
    is_plain = is_plain and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if is_plain and dataset.chunks and set(filters) <= {_DEFLATE, _SHUFFLE, _FLETCHER}:
        return _Chunked(file, label, dataset, filters, attributes, absent)
    if is_plain and (start := dataset.id.get_offset()):
        return RawArray(file.location, label, start, dataset.shape, dataset.dtype)
    return _ByLibrary(file, label, dataset)


class _ByLibrary(Stored):
    reading = Reading.SLOW

    def __init__(self, file: File, label: str, dataset: Any) -> None:
        self._file, self._path, self.location, self.probe_file = (
            file,
            dataset.name,
            file.location,
            file.location,
        )
        self.label, self.shape, self.dtype = label, dataset.shape, np.dtype(dataset.dtype.str)
        self.chunks = dataset.chunks or (1,) * dataset.ndim
        self._is_elsewhere = bool(dataset.is_virtual or dataset.external)
        self._is_unwritten = dataset.ndim > 1 and not dataset.id.get_storage_size()

    def decode_bytes(self, axis: int) -> int:
        return 3 * math.prod(self.chunks) * self.dtype.itemsize

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        if self._is_elsewhere:
            raise InputError(f"{self.label} only points to other files. Give those, as a pattern.")
        if self._is_unwritten:
            raise InputError(f"{self.label} was never written. Check the job that writes it.")
        return partial(self._read, axis, start, stop)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        with self._file.opened() as root:
            values: Array = root[self._path][(slice(None),) * axis + (slice(start, stop),)]
        return np.moveaxis(values, axis, 0)


@lru_cache(maxsize=64)
def _places(file: File, path: str) -> Array:
    """For each chunk: its start, its size, and the mask of the filters that it skipped."""
    with file.opened() as root:
        chunks = (dataset := root[path]).chunks
        places = np.zeros((*-(-np.array(dataset.shape) // chunks), 3), np.int64)

        def note(chunk: Any) -> None:
            index = tuple(at // size for at, size in zip(chunk.chunk_offset, chunks, strict=True))
            places[index] = chunk.byte_offset, chunk.size, chunk.filter_mask

        dataset.id.chunk_iter(note)
    return places


@dataclass(frozen=True)
class _Chunks:
    file: File
    path: str
    label: str

    def describe(self, index: Index) -> str:
        return f"Chunk {'.'.join(map(str, index))} of {self.label}"

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        places, file = _places(self.file, self.path), self.file.location
        yield from ((index, None) for index in wanted if not places[index][1])
        spans = {index: places[index][:2].tolist() for index in wanted if places[index][1]}
        found = file.parent.read_each(Request(file.name, at, at + n) for at, n in spans.values())
        yield from zip(spans, (data or b"" for data in found), strict=True)


class _Chunked(ChunkedArray):
    _files: _Chunks

    def __init__(
        self,
        file: File,
        label: str,
        dataset: Any,
        filters: Sequence[int],
        attributes: Mapping[str, Any],
        absent: str,
    ) -> None:
        self.label, self.location, self.probe_file = label, file.location, file.location
        self.shape, self.dtype, self.chunks = (
            dataset.shape,
            np.dtype(dataset.dtype.str),
            dataset.chunks,
        )
        check_chunks(label, self.shape, self.chunks)
        self._files, self._filters = _Chunks(file, dataset.name, label), filters
        self._fill, self._absent = dataset.fillvalue, absent
        self._fill_is_missing = fill_is_missing(self._fill, Packing.of(attributes, self.dtype))
        self.reading = Reading.SLOW if _DEFLATE in filters else Reading.PLAIN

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
        skipped, size = _places(self._files.file, self._files.path)[index][2], self.dtype.itemsize
        stored: Any = data
        for at, kind in reversed(list(enumerate(self._filters))):
            if skipped >> at & 1:
                continue
            if kind == _DEFLATE:
                stored = isal_zlib.decompress(stored, bufsize=len(buffer) + 8)
            elif kind == _FLETCHER:
                stored = numcodecs.Fletcher32().decode(stored)
            else:
                stored = _unshuffled(np.frombuffer(stored, np.uint8), size, buffer)
        return np.frombuffer(stored, self.dtype).reshape(self.chunks)


def _unshuffled(planes: Array, size: int, buffer: Array) -> Array:
    out, count = buffer if len(buffer) == len(planes) else planes.copy(), len(planes) // size
    for byte in range(size):
        out[byte : count * size : size] = planes[byte * count : (byte + 1) * count]
    return out
