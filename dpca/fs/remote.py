"""Files behind any fsspec URL, with patience for a server that goes away."""

from __future__ import annotations

import ftplib
import io
import itertools
import posixpath
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, ClassVar, TypeVar

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from dpca.errors import InputError, StorageError
from dpca.fs.connection import Connection
from dpca.fs.location import Bytes, Entry, Location, Request
from dpca.secrets import redact_url, scrub

T = TypeVar("T")
R = TypeVar("R")
Info = Mapping[str, Any]
"""This is what fsspec says of a file or a folder."""

PATIENCE_SECONDS = 30.0
_REQUESTS_IN_FLIGHT = 16
_DEEPEST_FOLDER = 64
_STAMP_KEYS = (
    "ETag",
    "etag",
    "generation",
    "LastModified",
    "Last-Modified",
    "modify",
    "last_modified",
    "mtime",
    "created",
)


class RemoteLocation(Location):
    """This is a location that asks only what every file system can do.

    Subclasses know theirs better.
    """

    is_remote = True
    _counts_from_end: ClassVar[bool] = False
    """A range may be given as the last so many bytes. On Azure it may not."""

    def __init__(self, fs: Any, path: str, label: str, secrets: tuple[str, ...]) -> None:
        super().__init__(path.rstrip("/"), label)
        self._connection = Connection(fs)
        self._secrets = secrets
        self._opening = uuid.uuid4().hex

    @property
    def fs(self) -> Any:
        return self._connection.shared

    def __eq__(self, other: object) -> bool:
        """Compare the credentials too, so that no cache hands on ones that have expired."""
        if not isinstance(other, RemoteLocation):
            return False
        return super().__eq__(other) and self._connection.access == other._connection.access

    __hash__ = Location.__hash__

    @property
    def canonical(self) -> str:
        return redact_url(self.fs.unstrip_protocol(self.path))

    @property
    def creates_atomically(self) -> bool:
        """Tell whether `create` is safe. fsspec's fallback looks, and then writes."""
        return not _inherits(self.fs, "pipe_file")

    def _ask(self, action: str, request: Callable[[Any], T]) -> T | None:
        """Give the answer to `request`, with retries, or None if there is no such file."""
        for attempt in Retrying(
            retry=retry_if_exception_type(StorageError),
            stop=stop_after_delay(PATIENCE_SECONDS),
            wait=wait_exponential(0.25, max=4),
            reraise=True,
        ):
            with attempt:
                if attempt.retry_state.attempt_number > 1:
                    self._connection.renew()
                try:
                    with self._connection.request() as fs:
                        return request(fs)
                except FileNotFoundError:
                    break
                except Exception as error:
                    reason = scrub(str(error), self._secrets).rstrip(".") or type(error).__name__
                    advice = _lasting_fault(error)
                # Raised out here, so that the library's error is not chained to ours.
                what = f"Cannot {action} {self}: {' '.join(reason.split())}."
                if advice:
                    raise InputError(f"{what} {advice}")
                raise StorageError(f"{what} Check that the server is up, then run again.")
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        if len(items) < 2:
            return super().each(function, items)
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            return list(pool.map(function, items))

    def _describe(self, fs: Any) -> Info:
        return dict(fs.info(self.path))

    def _list(self, fs: Any) -> list[Info]:
        return list(fs.ls(self.path, detail=True))

    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        return bytes(fs.cat_file(self.path, start=start or None, end=stop))

    def entry(self) -> Entry | None:
        info = self._ask("list", self._describe)
        return None if info is None else self._entry(self.name, info)

    def children(self) -> list[Entry]:
        found = dict(self._below(self._ask("list", self._list) or []))
        names = [name for name, info in found.items() if _is_link(info)]
        targets = self.each(lambda name: self._followed(name, found[name]), names)
        links = dict(zip(names, targets, strict=True))
        return [links.get(name) or self._entry(name, info) for name, info in found.items()]

    def _followed(self, name: str, link: Info) -> Entry:
        """Describe what the child `name`, which is a link, points to."""
        entry = (self / name).entry()
        if link.get("to_folder") and not (entry and entry.is_folder):
            raise InputError(f"Cannot list {self / name}, which {self} names. Check the server.")
        return entry or Entry(name, False, 0, "")  # a broken link must not pass for no file at all

    def files(self) -> Iterator[Entry]:
        if not self._finds_at_once:
            return self._walk(depth=0)
        found = self._below(self._found().values())
        return (self._entry(name, info) for name, info in found if info["type"] != "directory")

    @property
    def _finds_at_once(self) -> bool:
        """Tell whether the file system has a `find` of its own.

        fsspec's general one leaves out a folder that it cannot list, and a wrapper may use that.
        """
        return not (_inherits(self.fs, "find") or hasattr(self.fs, "fs"))

    def _found(self) -> dict[str, Info]:
        found = self._ask("list", lambda fs: fs.find(self.path, detail=True))
        return found if isinstance(found, dict) else {}  # adlfs gives a list for a file

    def _walk(self, depth: int) -> Iterator[Entry]:
        if depth > _DEEPEST_FOLDER:
            raise InputError(f"{self} is over {_DEEPEST_FOLDER} folders deep. Do links go round?")
        for child in self.children():
            if child.is_folder:
                for entry in (self / child.name)._walk(depth + 1):
                    yield entry._replace(name=f"{child.name}/{entry.name}")
            else:
                yield child

    def _below(self, found: Iterable[Info]) -> Iterator[tuple[str, Info]]:
        """Yield each of `found` with its name relative to this folder."""
        for info in found:
            name = posixpath.relpath(f"/{info['name']}", f"/{self.path}")
            if name != ".":
                yield name, info

    def _entry(self, name: str, info: Info) -> Entry:
        size = info.get("size") or 0
        # Where the server does not say when a file was written, no later run trusts it.
        written = next((info[key] for key in _STAMP_KEYS if info.get(key)), self._opening)
        return Entry(name, info["type"] == "directory", size, f"{size}:{written}")

    def read(self, start: int = 0, stop: int | None = None) -> bytes | None:
        def fetch(fs: Any) -> bytes:
            first = start
            if start < 0 and not self._counts_from_end:
                first = max(self._describe(fs)["size"] + start, 0)
            try:
                return self._fetch(fs, first, stop)
            except Exception as error:
                if _status(error) == 416 or "not satisfiable" in str(error):
                    return b""  # it starts past the end
                raise

        return b"" if start == stop else self._ask("read", fetch)

    def read_each(self, requests: Iterable[Request]) -> Iterator[Bytes | None]:
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            asked = (pool.submit((self / name).read, start, stop) for name, start, stop in requests)
            waiting = deque(itertools.islice(asked, _REQUESTS_IN_FLIGHT))
            while waiting:
                yield waiting.popleft().result()
                waiting.extend(itertools.islice(asked, 1))

    def open(self, size: int, buffer: int) -> IO[bytes]:
        file: Any = _RangeFile(None, self, cache_type="none", size=size)
        return io.BufferedReader(file, buffer) if buffer else file

    def write(self, data: Bytes, *, durable: bool = False) -> None:
        self._written(lambda fs: self._put(fs, data))

    def create(self, data: bytes) -> bool:
        """Write this file unless it exists. Of several writers at once, one succeeds."""

        def put(fs: Any) -> bool:
            try:
                self._put(fs, data, mode="create")
            except OSError as error:
                if not (isinstance(error, FileExistsError) or "pre-condition" in str(error)):
                    raise
                # It may be ours, from an attempt whose answer was lost.
                return self._fetch(fs, 0, None) == data
            return True

        return self._written(put)

    def _put(self, fs: Any, data: Bytes, mode: str = "overwrite") -> bool:
        if not fs.async_impl:  # object stores have no folders to make
            fs.makedirs(self.parent.path, exist_ok=True)
        fs.pipe_file(self.path, bytes(data), mode=mode)
        return True

    def _written(self, put: Callable[[Any], bool]) -> bool:
        """Make a write, and give what `put` says of it."""
        if (done := self._ask("write", put)) is None:
            raise InputError(f"Cannot write {self}: its bucket does not exist. Create it first.")
        self.fs.invalidate_cache()  # so that the user's own code sees the change
        return done

    def move_to(self, target: Location) -> None:
        def move(old: RemoteLocation, new: Location) -> None:
            old._copy_to(new)
            old._delete(old.path)

        if (entry := self.entry()) and entry.is_folder:
            self.each(lambda file: move(self / file.name, target / file.name), self.files())
        elif entry:
            move(self, target)

    def _copy_to(self, target: Location) -> None:
        # Azure may answer a copy as pending, and until it is done the target reads as empty.
        if (data := self.read()) is not None:
            target.write(data)

    def flush(self) -> None:
        """Do nothing: a write that the server has acknowledged is already durable."""

    def remove(self) -> None:
        # By name, since fsspec would take a bracket in a path for a pattern.
        if self._finds_at_once:
            paths = self._ask("list", lambda fs: fs.find(self.path)) or []
        elif (entry := self.entry()) and entry.is_folder:
            paths = [(self / file.name).path for file in self.files()]
        else:
            paths = [self.path]
        self.each(self._delete, paths)

    def remove_each(self, entries: Iterable[Entry]) -> None:
        def remove(entry: Entry) -> None:
            child = self / entry.name
            if entry.is_folder:
                child.remove()
            else:
                self._delete(child.path)

        self.each(remove, entries)

    def _delete(self, path: str) -> None:
        self._ask("delete", lambda fs: fs.rm_file(path))
        self.fs.invalidate_cache()


class _RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    """This is a file of which each read is one range request, retried like any other."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.path.read(start, min(end, self.size)) or b""

    def seek(self, loc: int, whence: int = io.SEEK_SET) -> int:
        try:
            return int(super().seek(loc, whence))
        except ValueError as error:  # zipfile knows a file that is too short by an OSError
            raise OSError(error) from None


def _inherits(fs: Any, method: str) -> bool:
    """Tell whether `fs` has only fsspec's general form of `method`."""
    if fs.async_impl:
        return getattr(type(fs), f"_{method}") is getattr(AsyncFileSystem, f"_{method}")
    return getattr(type(fs), method) is getattr(AbstractFileSystem, method)


def _is_link(info: Info) -> bool:
    return info["type"] not in ("file", "directory")


def _status(error: Exception) -> int | None:
    """Give the HTTP status of an error, which each library keeps under another name."""
    if str(error).startswith("Forbidden"):  # gcsfs keeps none for this one
        return 403
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _lasting_fault(error: Exception) -> str | None:
    """Give advice for a failure that waiting will not mend, or None for one that it may."""
    status = _status(error)
    kind = type(error).__name__
    if (
        isinstance(error, PermissionError | ftplib.error_perm)
        or status in (401, 403)
        or any(word in kind for word in ("Credential", "Authentication"))
    ):
        return "Access was refused. Check the credentials in storage_options or the environment."
    if (
        isinstance(error, TypeError | ValueError | NotImplementedError)
        or status in (400, 405, 410, 414, 451)
        or "Validation" in kind
    ):
        return "Check the URL and storage_options."
    return None
