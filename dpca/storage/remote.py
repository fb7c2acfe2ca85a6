"""Files behind any fsspec URL, with patience for a server that goes away."""

from __future__ import annotations

import io
import itertools
import posixpath
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self, TypeVar

import fsspec

from dpca.errors import InputError, StorageError
from dpca.storage.location import Bytes, Entry, Location, Request
from dpca.storage.secrets import redact_url, scrub, secrets_of

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
_REQUESTS_IN_FLIGHT = 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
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
    is_remote = True

    def __init__(
        self, fs: Any, path: str, label: str, secrets: tuple[str, ...], query: str
    ) -> None:
        super().__init__(path, label)
        self.fs = fs
        self._secrets, self._query = secrets, query
        self._opening = uuid.uuid4().hex

    @property
    def _signed(self) -> str:
        return self.path + self._query

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> Self:
        chosen = {key: value for key, value in options.items() if "://" not in key}
        for prefix in sorted(options.keys() - chosen.keys(), key=len):
            if url.startswith(prefix):
                chosen |= options[prefix]
        label, secrets = redact_url(url).rstrip("/"), secrets_of(url, chosen)
        protocol = url.partition("://")[0]
        try:
            fs, path = fsspec.url_to_fs(url, **chosen)
        except Exception as error:
            advice = "Check the URL and storage_options."
            if isinstance(error, ImportError) and protocol in _EXTRAS:
                advice = f"Install dpca with its extra: pip install '.[{_EXTRAS[protocol]}]'."
            raise InputError(
                f"Cannot open {label}: {scrub(str(error), secrets).rstrip('.')}. {advice}"
            ) from None
        query = "".join(path.partition("?")[1:]) if protocol.startswith("http") else ""
        return cls(fs, path.removesuffix(query).rstrip("/"), label, secrets, query)

    def call(self, action: str, request: Callable[[], T]) -> T | None:
        """The answer to `request`, or None if there is no such file."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        for attempt in itertools.count():
            try:
                return request()
            except FileNotFoundError:
                break
            except Exception as error:
                reason = scrub(str(error), self._secrets).rstrip(".") or type(error).__name__
                advice = _lasting_fault(error)
            # Raised out here, so that the library's error is not chained to ours.
            what = f"Cannot {action} {self}: {reason}."
            if advice:
                raise InputError(f"{what} {advice}")
            if time.monotonic() > deadline:
                raise StorageError(f"{what} Check that the server is up, then run again.")
            time.sleep(min(0.25 * 2**attempt, 4))
        return None

    def _fresh(self, request: Callable[[], T]) -> T | None:
        self.fs.invalidate_cache()
        return self.call("list", request)

    @property
    def canonical(self) -> str:
        return redact_url(self.fs.unstrip_protocol(self.path))

    def entry(self) -> Entry | None:
        info = self._fresh(lambda: self.fs.info(self._signed))
        return None if info is None else self._entry(self.name, info)

    def children(self) -> list[Entry]:
        found = self._fresh(lambda: self.fs.ls(self._signed, detail=True)) or []
        return list(self._below(found))

    def files(self) -> Iterator[Entry]:
        found = self._fresh(lambda: self.fs.find(self._signed, detail=True)) or {}
        return (entry for entry in self._below(found.values()) if not entry.is_folder)

    def _below(self, found: Iterable[Mapping[str, Any]]) -> Iterator[Entry]:
        for info in found:
            name = posixpath.relpath(f"/{info['name']}", f"/{self.path}")
            if name != ".":
                yield self._entry(name, info)

    def _entry(self, name: str, info: Mapping[str, Any]) -> Entry:
        size = info.get("size") or 0
        # Where the server does not say when a file was written, no later run trusts it.
        written = next((info[key] for key in _STAMP_KEYS if info.get(key)), self._opening)
        return Entry(name, info["type"] == "directory", size, f"{size}:{written}")

    def glob(self) -> list[Self]:
        matches = self._fresh(lambda: self.fs.glob(self._signed)) or []
        return [self._at(path, redact_url(self.fs.unstrip_protocol(path))) for path in matches]

    def read(self, start: int = 0, stop: int | None = None) -> bytes | None:
        def fetch() -> bytes:
            try:
                return bytes(self.fs.cat_file(self._signed, start=start or None, end=stop))
            except OSError as error:
                if "range is not satisfiable" in str(error):  # it starts past the end
                    return b""
                raise

        return self.call("read", fetch)

    def read_each(self, requests: Iterable[Request]) -> Iterator[Bytes | None]:
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            asked = (pool.submit((self / name).read, start, stop) for name, start, stop in requests)
            waiting = deque(itertools.islice(asked, _REQUESTS_IN_FLIGHT))
            while waiting:
                yield waiting.popleft().result()
                waiting.extend(itertools.islice(asked, 1))

    def open(self, size: int, buffer: int) -> IO[bytes]:
        return io.BufferedReader(_RangeFile(self, size), buffer)

    def write(self, data: Bytes, *, durable: bool = False) -> None:
        self._written(lambda: self._put(data))

    def create(self, data: bytes) -> bool:
        """Write this file unless it exists. Of several writers at once, one succeeds."""

        def put() -> bool:
            try:
                self._put(data, mode="create")
            except OSError as error:
                if not (isinstance(error, FileExistsError) or "pre-condition" in str(error)):
                    raise
                # It may be ours, from an attempt whose answer was lost.
                return bool(self.fs.cat_file(self._signed) == data)
            return True

        return self._written(put)

    def _put(self, data: Bytes, mode: str = "overwrite") -> bool:
        if not self.fs.async_impl:  # object stores have no folders to make
            self.fs.makedirs(self.parent.path, exist_ok=True)
        self.fs.pipe_file(self._signed, bytes(data), mode=mode)
        return True

    def _written(self, put: Callable[[], bool]) -> bool:
        if (done := self.call("write", put)) is None:
            raise InputError(f"Cannot write {self}: its bucket does not exist. Create it first.")
        return done

    def move_to(self, target: Location) -> None:
        self.call("copy", lambda: self.fs.cp_file(self.path, target.path))
        self._delete(self.path)

    def flush(self) -> None:
        """A write that the server has acknowledged is already durable."""

    def remove(self) -> None:
        # By name, since fsspec would take a bracket in a path for a pattern.
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            list(pool.map(self._delete, self._fresh(lambda: self.fs.find(self._signed)) or []))

    def _delete(self, path: str) -> None:
        self.call("delete", lambda: self.fs.rm_file(path))


class _RangeFile(io.RawIOBase):
    """Each read is one range request, retried like any other."""

    def __init__(self, file: RemoteLocation, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = (self._file.read(self._position, stop) if stop > self._position else None) or b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _lasting_fault(error: Exception) -> str | None:
    """Advice for a failure that waiting will not mend."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    kind = type(error).__name__
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        return "Check the credentials in storage_options or the environment."
    if isinstance(error, TypeError | ValueError | NotImplementedError) or "Validation" in kind:
        return "Check the URL and storage_options."
    return None
