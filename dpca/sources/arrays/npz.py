""".npz files: .npy files in a zip. Compressed ones too are read a stretch at a time."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from dpca.errors import DpcaError, InputError
from dpca.fs import Bytes, Entry, Location, Scratch
from dpca.fs.packing import NPZ_ERRORS, npy_header_lock
from dpca.settings import ReadSettings
from dpca.sources.arrays.coordinates import as_text
from dpca.sources.arrays.npy import HEADER_BYTES, header
from dpca.sources.arrays.raw import RawArray
from dpca.sources.arrays.shards import open_files
from dpca.sources.arrays.source import ArraySource
from dpca.sources.arrays.sparse.checks import broken
from dpca.sources.arrays.sparse.compressed import Compressed
from dpca.sources.arrays.sparse.memory import SparseInMemory
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing
from dpca.sources.layout import Reading

_STEP_BYTES = 2**18
_MOST_MARKS = 256

_unpacked = Scratch()


def open_npz(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource:
    return open_files(listing, arrays_in, settings, expected)


class _Member(NamedTuple):
    file: Location
    stamp: str
    start: int
    stop: int
    checksum: int

    def damaged(self, cause: object) -> InputError:
        return InputError(f"Cannot read {self.file}: {cause}. Restore it or save it again.")


class _Mark(NamedTuple):
    """This is a point from which inflating can go on."""

    position: int
    stored: int
    checksum: int
    state: Any


class _Inflating:
    """A deflated stream has no index, so each process makes one as it goes."""

    def __init__(self, member: _Member) -> None:
        self._member = member
        self._lock = threading.Lock()
        self._marks = [_Mark(0, member.start, 0, zlib.decompressobj(-zlib.MAX_WBITS))]
        self._spacing = (member.stop - member.start) // _MOST_MARKS

    def read(self, first: int, size: int) -> Bytes:
        member = self._member
        marks = self._marks
        out = _unpacked.take(size).data
        position, at, checksum, state = marks[bisect_right(marks, first, key=lambda m: m[0]) - 1]
        state = state.copy()
        while position < first + size and at < member.stop:
            packed = member.file.read(at, min(at + _STEP_BYTES, member.stop)) or b""
            at += _STEP_BYTES
            for step in range(0, len(packed), 2**14):  # deflate can pack a thousand to one
                data = state.decompress(packed[step : step + 2**14])
                wanted = data[max(first - position, 0) : max(first + size - position, 0)]
                out[max(position - first, 0) :][: len(wanted)] = wanted
                position += len(data)
                checksum = zlib.crc32(data, checksum)
            with self._lock:
                if marks[-1].stored + self._spacing < at < member.stop:
                    marks.append(_Mark(position, at, checksum, state.copy()))
        if at >= member.stop and checksum != member.checksum:
            raise member.damaged("it does not match its checksum")
        return out[: max(position - first, 0)]


_inflating = lru_cache(maxsize=8)(_Inflating)


def _inflated(member: _Member, first: int, size: int) -> Bytes:
    try:
        return _inflating(member).read(first, size)
    except zlib.error as error:
        raise member.damaged(error) from None


class _Deflated(RawArray):
    member: _Member
    reading = Reading.SLOW

    def _ranges(self, firsts: Iterable[int], size: int) -> Iterator[Bytes]:
        return (_inflated(self.member, first, size) for first in firsts)

    def decode_bytes(self, axis: int) -> int:
        return 8 * _STEP_BYTES


def arrays_in(file: Location) -> dict[str, StoredArray]:
    if (entry := file.entry()) is None:
        raise InputError(f"{file} has gone. Restore it.")
    arrays: dict[str, StoredArray] = {}
    try:
        with file.open(entry.size, 2**12) as stream, zipfile.ZipFile(stream) as archive:
            for info in (info for info in archive.infolist() if info.filename.endswith(".npy")):
                name = info.filename.removesuffix(".npy")
                with archive.open(info) as opened:
                    known = header(opened.read(HEADER_BYTES), f"array {name!r} of {file}")
                # A local header of 30 bytes ends in the lengths of two fields that follow it.
                stream.seek(info.header_offset + 26)
                start = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                member = _Member(file, entry.stamp, start, start + info.compress_size, info.CRC)
                arrays[name] = _array(info, member, known)
                arrays[name].identity = [name, arrays[name].dtype.str, entry.stamp]
    except DpcaError:
        raise
    except (*NPZ_ERRORS, struct.error) as error:
        raise InputError(f"Cannot read {file}: {error}. Restore it or save it again.") from None
    if {"format", "shape", "data"} <= arrays.keys():
        return {"": _sparse(file, entry, arrays)}
    return arrays


def _sparse(file: Location, entry: Entry, arrays: dict[str, StoredArray]) -> StoredArray:
    """Open a sparse matrix as SciPy saves it. Only CSR and CSC can be read a stretch at a time."""
    arrays["format"].shape = (1,)
    if (kind := as_text(arrays["format"].whole())[0]) in ("csr", "csc"):
        return Compressed(str(file), arrays["shape"].whole().tolist(), int(kind == "csc"), arrays)
    from scipy.sparse import load_npz

    try:
        with npy_header_lock, file.open(entry.size, 2**20) as stream:
            loaded = load_npz(stream)
    except NPZ_ERRORS as error:
        raise broken(str(file), str(error)) from None
    matrix = SparseInMemory(loaded, str(file))
    matrix.location = file
    matrix.probe_file = file
    matrix.identity = arrays["data"].identity
    return matrix


def _array(info: zipfile.ZipInfo, member: _Member, known: dict[str, Any]) -> RawArray:
    array: RawArray
    if info.compress_type == zipfile.ZIP_STORED:
        array = RawArray(member.file, **known | {"start": member.start + known["start"]})
        size = member.stop
    elif info.compress_type == zipfile.ZIP_DEFLATED:
        array = _Deflated(member.file, **known)
        size = info.file_size
        array.member = member
    else:
        raise member.damaged("it is not compressed as NumPy does it")
    if not array.dtype.hasobject:
        array.check_within(size)
    return array
