"""SFTP, FTP, Azure, GCS, and disks that are not Linux's own."""

import errno
import fcntl
import json
import os
import shutil
import stat
import uuid
from pathlib import Path

import numpy as np
import pytest
from helpers import append, assert_fits, assert_reduces, columns, parquet, refused, rows, store
from numpy.testing import assert_allclose
from servers import SECRET, azure_server, ftp_server, proxy, sftp_server

import dpca
from dpca.errors import StorageError
from dpca.fs import locate
from dpca.result import version_of

pytestmark = pytest.mark.usefixtures("small_blocks")

X = rows(400)


@pytest.fixture(params=[sftp_server, ftp_server])
def served(request, tmp_path):
    with request.param(tmp_path) as server:
        yield server


def test_one_channel_serves_many_threads(served):
    options = {"storage_options": served.options, "workers": 4}
    parquet("t/day=1/p.parquet", columns(X[:100]))
    parquet("t/day=2/p.parquet", columns(X[100:]), row_group_size=100)
    store(X, chunks=(10, 6)), store(X, "sharded.zarr", shards=(200, 6))
    for name in ("x.zarr", "sharded.zarr", "t"):
        assert_reduces(dpca.reduce(f"{served.url}/{name}", f"out-{name}", **options), X)
    dpca.fit(X, f"{served.url}/models/m.npz", **options)
    assert_fits(dpca.load_model(f"{served.url}/models/m.npz", served.options), X)


def test_what_these_servers_cannot_do_is_refused(served):
    with pytest.raises(dpca.InputError, match="cannot be a DEST"):
        dpca.reduce(X, f"{served.url}/out", storage_options=served.options)
    assert not Path("out").exists()
    parquet("t/open/p.parquet", columns(X)), parquet("t/locked/p.parquet", columns(X))
    refused("Cannot list .*t/locked: .*refused", f"{served.url}/t", storage_options=served.options)


def test_an_ftp_file_that_is_refused_is_not_absent(tmp_path):
    Path("locked").write_text("rows")
    with ftp_server(tmp_path) as server:
        assert locate(f"{server.url}/absent").read() is None
        with pytest.raises(dpca.InputError, match="Access was refused"):
            locate(f"{server.url}/locked").read()


def test_sftp_follows_links_and_outlives_its_connection(tmp_path):
    parquet("elsewhere/p.parquet", columns(X))
    Path("t").mkdir()
    Path("t/day=1").symlink_to("../elsewhere")
    with sftp_server(tmp_path) as server:
        folder = locate(f"{server.url}/t", server.options)
        server.hang_up()
        assert [file.name for file in folder.files()] == ["day=1/p.parquet"]
        refused(
            "Authentication failed",
            f"{server.url.replace(SECRET, 'wrong')}/t",
            storage_options=server.options,
        )


@pytest.fixture(scope="module")
def azure():
    if shutil.which("azurite-blob") is None:
        assert not os.environ.get("DPCA_TEST_EVERYTHING"), "azurite-blob is not on PATH"
        pytest.skip("Azure tests need `azurite-blob` on PATH (npm's azurite)")
    with azure_server() as server:
        yield server


def never_copied(request):
    """Azure may take its time over a copy, which the emulator never does."""
    return "x-ms-copy-source" in request.headers and (202, "", {"x-ms-copy-status": "pending"})


@pytest.mark.xdist_group("azure")
@pytest.mark.parametrize("target_exists", [False, True])
def test_a_late_move_on_azure_undoes_no_newer_write(azure, monkeypatch, target_exists):
    with proxy(azure.address) as front:
        folder = locate(f"az://c{uuid.uuid4().hex}", azure.options(front.url))
        folder.fs.mkdir(folder.path)
        draft, target = folder / "draft", folder / "target"
        draft.write(b"monday")
        if target_exists:
            target.write(b"sunday")
        monkeypatch.setattr(draft, "read", lambda: target.write(b"tuesday") or b"monday")
        draft.move_to(target)
        assert target.read() == b"tuesday"


@pytest.mark.xdist_group("azure")
def test_azure_night_after_night(azure):
    with proxy(azure.address, never_copied) as front:
        options = {"storage_options": azure.options(front.url)}
        url = f"az://c{uuid.uuid4().hex}"
        fs = locate(url, options["storage_options"]).fs
        fs.mkdir(url)
        fs.put(store(X[:270], shards=(100, 6)), f"{url}/x.zarr", recursive=True)
        first = dpca.reduce(f"{url}/x.zarr", f"{url}/out", **options)
        assert_reduces(first, X[:270])
        append("x.zarr", X[270:])
        for name in ("c/2/0", "c/3/0", "zarr.json"):
            fs.put_file(f"x.zarr/{name}", f"{url}/x.zarr/{name}")
        result = dpca.reduce(f"{url}/x.zarr", f"{url}/out", refit="never", **options)
        assert result.run["action"] == "append"
        assert_allclose(result.scores, first.model.transform(X), atol=1e-12)
        assert dpca.verify(f"{url}/out", **options)
        assert (version_of(result).location / "run.json").read(10**6, 10**6 + 1) == b""
        refused(
            "Access was refused", f"{url}/x.zarr", storage_options=azure.options(front.url, "bm8=")
        )


@pytest.mark.parametrize("status", [401, 403])
def test_gcs_refusing_access(monkeypatch, status):
    """The real client, and a stand-in that answers as GCS does."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would speak gRPC
    body = {"error": {"code": status, "message": "Caller does not have storage.objects.get access"}}
    with proxy(None, lambda request: (status, json.dumps(body))) as front:
        options = {"token": "anon", "project": "none", "endpoint_url": front.url}
        for places in [("gs://lake/x.zarr", "out"), (X, "gs://lake/out")]:
            refused("storage.objects.get.*Access was refused", *places, storage_options=options)


def test_chained_and_memory_file_systems():
    shutil.make_archive("x", "zip", ".", store(X))
    assert_reduces(dpca.reduce("zip://x.zarr::x.zip", "out"), X)
    parquet("t/day=1/p.parquet", columns(X))
    assert_reduces(
        dpca.reduce(f"simplecache::file://{os.getcwd()}/t", f"memory://{uuid.uuid4()}"), X
    )


def failing(function, number, when):
    def call(target, *rest):
        if when(target):
            raise OSError(number, os.strerror(number))
        return function(target, *rest)

    return call


@pytest.mark.parametrize(
    ("number", "error"), [(errno.EACCES, dpca.InputError), (errno.EIO, StorageError)]
)
def test_a_local_folder_that_cannot_be_listed(monkeypatch, number, error):
    parquet("t/open/p.parquet", columns(X)), parquet("t/locked/p.parquet", columns(X))
    locked = failing(os.scandir, number, lambda path: str(path).endswith("locked"))
    monkeypatch.setattr(os, "scandir", locked)
    with pytest.raises(error, match="Cannot list t/locked"):
        list(locate("t").files())
    with pytest.raises(error, match="Cannot write t"):
        locate("t").flush()


def test_a_link_through_a_file_does_not_end_the_listing():
    np.save("a.npy", X)
    Path("link").symlink_to("a.npy/below")
    assert {entry.name for entry in locate(".").children()} == {"a.npy", "link"}


def test_a_mount_that_cannot_sync_folders(monkeypatch):
    def is_folder(descriptor):
        return stat.S_ISDIR(os.fstat(descriptor).st_mode)

    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", failing(fsync, errno.EINVAL, is_folder))
    assert_reduces(dpca.reduce(X, "out"), X)
    monkeypatch.setattr(os, "fsync", failing(fsync, errno.EIO, is_folder))
    with pytest.raises(StorageError, match="Input/output error"):
        dpca.reduce(X, "broken")


def test_macos_is_told_to_empty_the_drives_cache(monkeypatch):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, order: synced.append(os.fstat(fd).st_ino))
    dpca.reduce(X, "out")
    version, commit = (synced.index(os.stat(f"out/{n}").st_ino) for n in ("v1", "latest.json"))
    assert version < commit
    monkeypatch.setattr(fcntl, "fcntl", failing(None, errno.ENOTSUP, lambda fd: True))
    assert_reduces(dpca.reduce(X, "on-a-share"), X)
