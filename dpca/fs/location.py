"""What dpca needs of a disk or a store that holds files."""

from __future__ import annotations

import json
import math
import posixpath
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import IO, Any, ClassVar, NamedTuple, Self, TypeVar

import google_crc32c
import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpca.errors import InputError

T = TypeVar("T")
R = TypeVar("R")
Bytes = bytes | memoryview


def crc32c(data: Bytes | NDArray[Any], before: int = 0) -> int:
    """Give the checksum of `data`, continuing from the checksum `before`."""
    if isinstance(data, np.ndarray):
        octets = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    else:
        octets = np.frombuffer(data, np.uint8)
    return int(google_crc32c.extend(before, octets))


class Entry(NamedTuple):
    """This is a file or a folder. `stamp` changes whenever a file is written."""

    name: str
    is_folder: bool
    size: int
    stamp: str


class Request(NamedTuple):
    """This asks for bytes start:stop of a file. A negative start counts from its end."""

    name: str
    start: int = 0
    stop: int | None = None


class Scratch(threading.local):
    """Each thread reuses this buffer, since faulting in fresh pages costs as much as decoding."""

    _buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        """Give `size` bytes of this thread's buffer. They hold whatever was there before."""
        if size > len(self._buffer):
            self._buffer = np.empty(size + size // 16, np.uint8)  # the next may be a little larger
        return self._buffer[:size]

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Give an array in this thread's buffer."""
        return self.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class Location(ABC):
    """This is a file or folder. Its text form is safe to show; `path` may not be.

    A file that is not there is None, and a folder that is not there is empty. Every other
    failure is a `DpcaError` that names the location.
    """

    is_remote: ClassVar[bool]

    def __init__(self, path: str, label: str) -> None:
        self.path = path
        self.label = label

    def __str__(self) -> str:
        return self.label

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and (self.path, self.label) == (other.path, other.label)

    def __hash__(self) -> int:
        return hash(self.path)

    def __truediv__(self, name: str) -> Self:
        return self._at(posixpath.join(self.path, name), posixpath.join(self.label, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self.path), posixpath.dirname(self.label))

    def _at(self, path: str, label: str) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), path=path, label=label)
        return other

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map `function` over independent requests. A server is sent many of them at once."""
        return list(map(function, items))

    def remove_each(self, entries: Iterable[Entry]) -> None:
        """Delete these of this folder's files and folders."""
        self.each(lambda entry: (self / entry.name).remove(), entries)

    def holds(self, other: Location) -> bool:
        """Tell whether `other` is this location or lies inside it, links followed."""
        return f"{other.canonical}/".startswith(f"{self.canonical.rstrip('/')}/")

    def could_match(self, folder: Location) -> bool:
        """Tell whether this, read as a pattern, would take in what dpca writes to `folder`."""
        words = self.canonical.split("/")
        others = folder.canonical.split("/")
        if "**" in words:
            last = words[-1]
            words = words[: words.index("**")]
            if not any(fnmatchcase(name, last) for name in ("part-0.parquet", "scores.parquet")):
                return False
        return len(others) >= len(words) and all(map(fnmatchcase, others, words))

    def read_json(self) -> dict[str, Any] | None:
        """Read this file as a JSON object."""
        data = self.read()
        if data is None:
            return None
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise InputError(f"{self} is damaged: it is not a JSON object. Restore it.")
        return document

    @property
    @abstractmethod
    def canonical(self) -> str:
        """Give one spelling for this location, free of credentials."""

    @abstractmethod
    def entry(self) -> Entry | None:
        """Describe this file or folder."""

    @abstractmethod
    def children(self) -> list[Entry]:
        """List the files and folders in this folder."""

    @abstractmethod
    def files(self) -> Iterator[Entry]:
        """Yield every file below this folder, named relative to it, in no order."""

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes | None:
        """Read the bytes start:stop of this file. A negative start counts from its end."""

    @abstractmethod
    def read_each(self, requests: Iterable[Request]) -> Iterator[Bytes | None]:
        """Read files of this folder in order. Each may be overwritten by the next."""

    @abstractmethod
    def open(self, size: int, buffer: int) -> IO[bytes]:
        """Open this file of `size` bytes. It reads at least `buffer` bytes at a time."""

    @abstractmethod
    def write(self, data: Bytes, *, durable: bool = False) -> None:
        """Replace this file atomically. Unless `durable`, only `flush` makes it outlast a crash."""

    def create(self, data: bytes) -> bool:
        """Write this file unless it exists. On a disk, the caller's lock keeps others out."""
        is_new = self.entry() is None
        if is_new:
            self.write(data, durable=True)
        return is_new

    def release(self, size: int) -> None:
        """Say that this file of `size` bytes, just written, will not be read again soon."""
        return

    @abstractmethod
    def move_to(self, target: Location) -> None:
        """Move this file or folder, if it is there. Each file arrives whole, and durably."""

    @abstractmethod
    def flush(self) -> None:
        """Make everything below this folder outlast a crash."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file or tree, if it is there."""
