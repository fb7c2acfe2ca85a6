"""Web servers, well and badly behaved."""

import re
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from helpers import assert_reduces, columns, parquet, refused, rows, store
from servers import web_server

import dpca
from dpca.errors import StorageError
from dpca.fs import locate, remote

pytestmark = pytest.mark.usefixtures("small_blocks")

X = rows()


class IgnoresRange(SimpleHTTPRequestHandler):
    """Python's own, which also has index pages."""


class SendsNoLength(SimpleHTTPRequestHandler):
    def send_header(self, name, value):
        if name != "Content-Length":
            super().send_header(name, value)


class ServesRanges(SimpleHTTPRequestHandler):
    def do_GET(self):
        file = Path(self.translate_path(self.path))
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (span and file.is_file()):
            return super().do_GET()
        data, first = file.read_bytes(), int(span[1])
        if not (part := data[first : int(span[2] or len(data)) + 1]):
            return self.send_error(416)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", len(part))
        self.send_header("Last-Modified", file.stat().st_mtime_ns)
        self.end_headers()
        return self.wfile.write(part)


def answering(status, where):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(status) if where(self.path) else super().send_head()

    return Handler


def partitions():
    parquet("t/day=1/a b.parquet", columns(X[:100]))
    parquet("t/day=2/#2.parquet", columns(X[100:]))
    Path("t/_SUCCESS").touch()


SOURCES = {
    "t.csv": lambda: pd.DataFrame(columns(X)).to_csv("t.csv", index=False),
    "t.parquet": lambda: parquet("t.parquet", columns(X), row_group_size=70),
    "t.npy": lambda: np.save("t.npy", X),
    "t": partitions,
    "x.zarr": lambda: store(X, shards=(100, 6)),
    "g/": lambda: pd.DataFrame(X).stack().to_xarray().to_zarr("g", zarr_format=2),
}


@pytest.mark.parametrize("handler", [ServesRanges, IgnoresRange, SendsNoLength])
@pytest.mark.parametrize("name", SOURCES)
def test_every_format_from_every_server(name, handler):
    SOURCES[name]()
    with web_server(handler) as url:
        assert_reduces(dpca.reduce(f"{url}/{name}", "out"), X)


def test_only_a_changed_file_is_read_again():
    partitions()
    with web_server(ServesRanges) as url:
        assert list(dpca.reduce(f"{url}/t", "out").to_pandas()["day"][99:101]) == [1, 2]
        assert not dpca.reduce(f"{url}/t", "out").is_new
        parquet("t/day=1/a b.parquet", columns(2 * X[:100]))
        assert_reduces(dpca.reduce(f"{url}/t", "out"), np.vstack([2 * X[:100], X[100:]]))


def test_a_file_that_comes_whole_is_fetched_once_a_run():
    asked = []
    with web_server(answering(500, asked.append)) as url:
        for data in (b"0123456789", b"abcdefghij"):
            Path("file").write_bytes(data)
            file = locate(f"{url}/file")
            assert b"".join(file.read(i, i + 2) for i in range(2, 12, 2)) == data[2:]
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (403, dpca.InputError, "403 Forbidden. Access was refused"),
        (404, dpca.InputError, "Cannot list .*day=2, which .* names"),
        (503, StorageError, "503 Service Unavailable"),
    ],
)
def test_a_folder_that_fails_is_not_left_out(monkeypatch, status, error, message):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    partitions()
    with (
        web_server(answering(status, lambda path: "day=2" in path)) as url,
        pytest.raises(error, match=message),
    ):
        dpca.reduce(f"{url}/t", "out")


def test_a_passing_fault_is_not_a_missing_file():
    SOURCES["t.npy"]()
    faults = iter([True])
    with web_server(answering(503, lambda path: next(faults, False))) as url:
        assert_reduces(dpca.reduce(f"{url}/t.npy", "out"), X)


def test_patience_grows_and_ends_without_the_librarys_error(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    monkeypatch.setattr("time.monotonic", lambda: sum(waits))
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 10)
    with pytest.raises(StorageError, match="Cannot read .*: gone") as failure:
        locate("memory://file")._ask("read", Mock(side_effect=OSError("gone")))
    assert waits == [0.25, 0.5, 1, 2, 4, 4]
    assert failure.value.__context__ is failure.value.__cause__ is None


@pytest.mark.parametrize("name", ["t.csv.zip", "t.zarr.zip", "t.parquet"])
def test_a_file_too_short_for_its_footer(name):
    Path(name).write_bytes(b"PK")
    with web_server(ServesRanges) as url:
        refused(f"Cannot read .*{name}", f"{url}/{name}")


def test_true_causes():
    class Login(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return "login.html"

    Path("login.html").write_text("<html><a href='/help'>Sign in</a></html>")
    with web_server(Login) as url:
        refused("t.csv: the server answered with a web page", f"{url}/t.csv")
        refused("zarr.json: the server answered with a web page", f"{url}/x.zarr")
    Path(store(X), "index.html").write_text("<html>Our data</html>")
    with web_server(IgnoresRange) as url:
        refused("x.zarr cannot be listed", f"{url}/x.zarr")
        refused("nothing at", f"{url}/typo.csv")
        refused("cannot be a DEST", X, f"{url}/out")
