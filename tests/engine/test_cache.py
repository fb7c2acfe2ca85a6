"""Rows that are slow to read are read once, as far as there is room for them."""

from pathlib import Path

import dask.array as da
import pytest
from helpers import assert_reduces, bits, rows, store

import dpca
from dpca.fs.remote import RemoteLocation

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.xdist_group("s3")
def test_a_chunk_is_fetched_once(s3, monkeypatch):
    fetched, read = [], RemoteLocation.read
    monkeypatch.setattr(RemoteLocation, "read", lambda f, *a: fetched.append(f.path) or read(f, *a))
    store(x := rows(400), url := f"{s3.url}/x.zarr", (50, 6), storage_options=s3.options)
    result = dpca.reduce(url, "out", storage_options=s3.options)
    assert len([path for path in fetched if "/c/" in path]) == 8
    assert_reduces(result, x)


def test_what_finds_no_room_is_read_again_with_the_same_result(monkeypatch):
    calls, x = [], rows(4000)
    lazy = da.from_array(x, (500, 6)).map_blocks(lambda b: calls.append(1) or b, meta=x[:0])
    Path("tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "tmp")
    whole = dpca.reduce(lazy, "whole")
    assert len(calls) == 8
    usage = type("Usage", (), {"free": 2 * 3 * x[:500].nbytes})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    part = dpca.reduce(lazy, "part", workers=1)
    assert len(calls) == 8 + 8 + 5
    assert bits(part) == bits(whole)
    assert not list(Path("tmp").iterdir())


def test_a_temporary_folder_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "absent")
    x = rows(400)
    assert_reduces(dpca.reduce(da.from_array(x, (50, 6)) + 0, "out"), x)
