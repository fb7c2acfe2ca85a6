"""Files on a web server, whose index pages are its folders.

The requests are made here, on fsspec's session. fsspec's own take any failure for a missing file,
a folder for a file, and a whole file for the range that was asked for.
"""

from __future__ import annotations

import posixpath
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from html import unescape
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from fsspec.asyn import sync

from dpca.fs.remote import Info, RemoteLocation

_HEAD_BYTES = 512
_DOWNLOADS_KEPT = 16
_STEP_BYTES = 2**20
_NOT_DATA = "the server answered with a web page, such as a login, and not with data"
_LINK = re.compile(r"""<a\s[^>]*?\bhref\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.I)


@dataclass
class _Answer:
    """This is a response whose body is yet to be read."""

    response: Any
    loop: Any

    @property
    def file_size(self) -> int | None:
        """Give the whole file's size, unless the server does not say or compresses it."""
        headers = self.response.headers
        name = "Content-Range" if self.response.status == 206 else "Content-Length"
        size = headers.get(name, "").rpartition("/")[2]
        is_plain = headers.get("Content-Encoding", "identity") == "identity"
        return int(size) if is_plain and size.isdecimal() else None

    def body(self) -> Iterator[bytes]:
        while data := sync(self.loop, self.response.content.read, _STEP_BYTES):
            yield data

    def first(self, count: int) -> bytes:
        data = bytearray()
        body = self.body()
        while len(data) < count and (more := next(body, b"")):
            data += more
        return bytes(data[:count])


class HttpLocation(RemoteLocation):
    def __init__(self, fs: Any, path: str, label: str, secrets: tuple[str, ...]) -> None:
        path, mark, query = path.partition("?")
        super().__init__(fs, path, label, secrets)
        self._query = mark + query

    @property
    def creates_atomically(self) -> bool:
        return False

    @contextmanager
    def _get(self, fs: Any, span: str = "", slash: str = "") -> Iterator[_Answer]:
        """Request the bytes `span` of this file, or with a `slash` its index page."""
        # Never HEAD, which a signed URL does not allow.
        headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"

        async def get() -> Any:
            session = await fs.set_session()
            url = fs.encode_url(self.path + slash + self._query)
            return await session.get(url, **{**fs.kwargs, "headers": headers})

        response = sync(fs.loop, get)
        try:
            if response.status == 404:
                raise FileNotFoundError
            if response.status >= 400:
                raise _StatusError(response.status, response.reason)
            yield _Answer(response, fs.loop)
        finally:
            fs.loop.call_soon_threadsafe(response.release)

    def _describe(self, fs: Any) -> Info:
        try:
            return self._probe(fs, f"0-{_HEAD_BYTES - 1}")
        except _StatusError as error:
            if error.status != 416:
                raise
        return self._probe(fs, "")  # an empty file has no first byte

    def _probe(self, fs: Any, span: str) -> Info:
        """Describe this file or folder from the answer to one small request."""
        with self._get(fs, span) as answer:
            headers = answer.response.headers
            head = next(answer.body(), b"")
            if self._is_unexpected_page(answer, head):
                if not self._is_folder(fs, answer):
                    raise ValueError(_NOT_DATA)
                return {"type": "directory"}
            if (size := answer.file_size) is None:
                if span and answer.response.status == 206:
                    return self._probe(fs, "")
                size = len(head) + sum(map(len, answer.body()))
        stamps = {key: headers.get(key) for key in ("ETag", "Last-Modified")}
        return {"type": "file", "size": size, **stamps}

    def _is_unexpected_page(self, answer: _Answer, head: bytes) -> bool:
        return _is_page(answer, head) and not self.name.endswith((".html", ".htm"))

    def _is_folder(self, fs: Any, page: _Answer) -> bool:
        """Tell whether a page is the index of a folder, and not a login or the like."""
        is_named_so = posixpath.splitext(self.name)[1] in ("", ".zarr")
        with suppress(FileNotFoundError):
            is_sent_on = page.response.url.path.endswith(f"/{unquote(self.name)}/")
            return is_named_so or is_sent_on or bool(self._list(fs))
        return False

    def _list(self, fs: Any) -> list[Info]:
        with self._get(fs, slash="/") as answer:
            head = next(answer.body(), b"")
            base = urlsplit(str(answer.response.url))
            if not _is_page(answer, head):
                return []
            page = b"".join([head, *answer.body()]).decode(errors="replace")
        names = {}
        for match in _LINK.findall(page):
            link = urlsplit(urljoin(base.geturl(), unescape("".join(match))))
            folder, _, name = link.path.rstrip("/").rpartition("/")
            if link.netloc == base.netloc and unquote(f"{folder}/") == unquote(base.path) and name:
                # Plain, so that hive keys show, but for what would change the URL's meaning.
                name = re.sub("[%#?/]", lambda sign: f"%{ord(sign[0]):X}", unquote(name))
                names[name] = link.path.endswith("/")
        return [
            {"name": f"{self.path}/{name}", "type": "link", "to_folder": to_folder}
            for name, to_folder in names.items()
        ]

    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        key = (self._opening, self.path)
        if (download := _downloads.get(key)) is None:
            span = "" if stop is None and not start else f"{start}-{stop - 1 if stop else ''}"
            with self._get(fs, span) as answer:
                if answer.response.status == 206 or not span:
                    data = b"".join(answer.body())
                    if not span and self._is_unexpected_page(answer, data):
                        raise ValueError(_NOT_DATA)
                    return data
                if stop and not start:
                    return answer.first(stop)
                download = _Download(answer.body())
                _downloads[key] = download
            for old in list(_downloads)[:-_DOWNLOADS_KEPT]:
                _downloads.pop(old, None)
        return download.read(start, stop)


class _Download:
    """This is a file whose server ignores Range, fetched once instead of once for each part."""

    def __init__(self, body: Iterator[bytes]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._file.writelines(body)

    def read(self, start: int, stop: int | None) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(-1 if stop is None else stop - start)


_downloads: dict[tuple[str, str], _Download] = {}


class _StatusError(OSError):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"the server answered {status} {reason}")
        self.status = status


def _is_page(answer: _Answer, head: bytes) -> bool:
    """Tell whether an answer is a web page. Scripts often label data as text/html too."""
    return answer.response.content_type == "text/html" and head.lstrip().startswith(b"<")
