"""Files on a mounted disk."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from dpca.errors import DpcaError, InputError, StorageError
from dpca.fs.location import Bytes, Entry, Location, Request, Scratch

_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.EHOSTDOWN}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY}
PARTIAL_SUFFIX = ".dpca-partial"
_LARGE_BYTES = 2**20
_FILES_IN_FLIGHT = 3

_stored = Scratch()
_in_flight: deque[str] = deque()


class LocalLocation(Location):
    is_remote = False

    @contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn the system's errors into dpca's."""
        try:
            yield
        except OSError as error:
            what = f"Cannot {action} {self}: {error.strerror or error}."
            if error.errno in _PASSING:
                raise StorageError(f"{what} Check the disk, then run again.") from None
            if error.errno in _FULL:
                raise DpcaError(f"{what} Free some space, then run again.") from None
            raise InputError(f"{what} Check the path and its permissions.") from None

    @property
    def canonical(self) -> str:
        return os.path.realpath(self.path)

    def entry(self) -> Entry | None:
        with self.explaining("read"), suppress(*_NOT_THERE):
            return _entry(self.name, os.stat(self.path))
        return None

    def children(self) -> list[Entry]:
        return list(self._scan())

    def _scan(self) -> Iterator[Entry]:
        with self.explaining("list"), suppress(*_NOT_THERE), os.scandir(self.path) as found:
            for child in found:
                try:
                    yield _entry(child.name, child.stat())
                except _NOT_THERE:
                    if child.is_symlink():  # a broken link must not pass for no file at all
                        yield Entry(child.name, False, 0, "")

    def files(self) -> Iterator[Entry]:
        for child in self._scan():
            if child.is_folder:
                for entry in (self / child.name).files():
                    yield entry._replace(name=f"{child.name}/{entry.name}")
            else:
                yield child

    def read(self, start: int = 0, stop: int | None = None) -> bytes | None:
        with self.explaining("read"), suppress(*_NOT_THERE), open(self.path, "rb") as file:
            return file.read(_seek(file, start, stop))
        return None

    def read_each(self, requests: Iterable[Request]) -> Iterator[Bytes | None]:
        for name, start, stop in requests:
            yield (self / name)._read_reusing(start, stop)

    def _read_reusing(self, start: int, stop: int | None) -> memoryview | None:
        with self.explaining("read"), suppress(*_NOT_THERE), open(self.path, "rb") as file:
            buffer = _stored.take(_seek(file, start, stop)).data
            return buffer[: file.readinto(buffer)]
        return None

    def open(self, size: int, buffer: int) -> IO[bytes]:
        with self.explaining("read"):
            return open(self.path, "rb", buffer)

    def write(self, data: Bytes, *, durable: bool = False) -> None:
        folder = os.path.dirname(self.path)
        partial = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        with self.explaining("write"):
            os.makedirs(folder, exist_ok=True)
            try:
                with open(partial, "wb") as file:
                    file.write(data)
                    file.flush()
                    if durable:
                        _sync(partial)
                    else:
                        _uncache(file)  # so that `flush` finds little left to wait for
                os.replace(partial, self.path)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial)
            if durable:
                _sync(folder)

    def release(self, size: int) -> None:
        # A few files later its pages are clean, and reusing them beats pushing the source out.
        if size >= _LARGE_BYTES:
            _in_flight.append(self.path)
        if len(_in_flight) > _FILES_IN_FLIGHT:
            with suppress(IndexError, OSError), open(_in_flight.popleft(), "rb") as file:
                _uncache(file)

    def flush(self) -> None:
        with self.explaining("write"):
            for folder, _, names in os.walk(self.path, topdown=False, onerror=_unless_absent):
                for name in names:
                    path = os.path.join(folder, name)
                    if name.endswith(PARTIAL_SUFFIX):  # left by a writer that was killed
                        os.unlink(path)
                    else:
                        _sync(path, drive_too=False)
                _sync(folder, drive_too=folder == self.path)  # which is the last

    def remove(self) -> None:
        with self.explaining("delete"), suppress(*_NOT_THERE):
            if os.path.isdir(self.path) and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def move_to(self, target: Location) -> None:
        if self.entry() is None:
            return
        with self.explaining("move"):
            os.makedirs(os.path.dirname(target.path), exist_ok=True)
            os.replace(self.path, target.path)
            _sync(os.path.dirname(target.path))


def _entry(name: str, status: os.stat_result) -> Entry:
    # ctime too, because tools that copy files set mtime back.
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return Entry(name, stat.S_ISDIR(status.st_mode), status.st_size, stamp)


def _seek(file: IO[bytes], start: int, stop: int | None) -> int:
    """Go to `start`, and return how many bytes there are before `stop`."""
    first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
    file.seek(first)
    return max(last - first, 0)


def _uncache(file: IO[bytes]) -> None:
    """Drop those of the file's cached pages that are on the disk, and start writing the rest."""
    if hasattr(os, "posix_fadvise"):
        with _where_supported():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync(path: str, *, drive_too: bool = True) -> None:
    """Make a file or a folder outlast a crash.

    On macOS `fsync` stops at the drive's cache. With `drive_too`, a slower call empties all of
    that.
    """
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _where_supported():  # many mounts cannot sync a folder
            os.fsync(descriptor)
        if drive_too and hasattr(fcntl, "F_FULLFSYNC"):
            with _where_supported():
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, _NOT_THERE):
        raise error
