"""A source in another place, or with other permissions."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from deltalake import write_deltalake
from helpers import append, assert_fits, columns, parquet, rows, store
from lakes import batch

import dpca

X = rows(3000)


def test_a_moved_store_is_the_same_store(small_blocks):
    dpca.reduce(store(X[:2000], chunks=(500, 6)), "out")
    for old, new in (("x.zarr", "y.zarr"), ("y.zarr", "z.zarr")):
        os.rename(old, new)
        assert not dpca.reduce(new, "out").is_new
    append("z.zarr", X[2000:2500])
    assert dpca.reduce("z.zarr", "out").run["rows_read"]["fit"] == 500
    os.rename("z.zarr", "x.zarr")
    result = dpca.reduce("x.zarr", "out")
    assert not result.is_new
    assert_fits(result.model, X[:2500])


def test_where_the_contents_cannot_be_shown_the_same_the_run_says_why():
    parquet("t/a.parquet", columns(X))
    first = dpca.reduce("t/*.parquet", "out")
    shutil.copytree("t", "copy")
    copied = dpca.reduce("copy/*.parquet", "out")
    assert "It was at t/*.parquet, and nothing shows" in copied.run["reason"]
    os.chmod("copy/a.parquet", 0o600)
    touched = dpca.reduce("copy/*.parquet", "out")
    assert "A chmod or a copy" in touched.run["reason"]
    assert touched.model.id == first.model.id
    assert "new space" not in dpca.history("out")[-1]["reason"]


def test_a_table_with_a_log_may_be_copied():
    write_deltalake("t", batch(0, 100))
    dpca.reduce("t", "out")
    assert not dpca.reduce(shutil.copytree("t", "copy"), "out").is_new
    write_deltalake("copy", batch(100, 200), mode="append")
    dpca.reduce("copy", "out")
    write_deltalake("t", batch(200, 300), mode="append")  # another commit of the same number
    assert dpca.reduce("t", "out", refit="never").drift["rows"] == 100


@pytest.mark.xdist_group("s3")
def test_a_copy_within_an_object_store(s3):
    store(X, f"{s3.url}/a", chunks=(1000, 6), storage_options=s3.options)
    dpca.reduce(f"{s3.url}/a", "out", storage_options=s3.options)
    s3.fs.copy(f"{s3.url}/a", f"{s3.url}/b", recursive=True)
    assert not dpca.reduce(f"{s3.url}/b", "out", storage_options=s3.options).is_new


def test_a_label_may_have_absent_chunks_while_the_features_may_not(cli):
    label = (np.arange(3000) == 7).astype(int)
    data = xr.Dataset({"x": (("row", "f"), X)}, {"label": ("row", label)})
    chunks = {"x": {"chunks": (1000, 6), "fill_value": 0.0}, "label": {"chunks": (1000,)}}
    data.to_zarr("g.zarr", encoding=chunks, consolidated=False)
    Path("g.zarr/label/c/1").unlink(missing_ok=True)
    assert "pass --fill-absent label" in cli("reduce", "g.zarr", "out").err
    result = dpca.reduce("g.zarr", "out", fill_absent="label")
    assert result.to_pandas().label.tolist() == label.tolist()
    Path("g.zarr/x/c/1/0").unlink()
    assert "--absent-chunks" in cli("reduce", "g.zarr", "other", "--fill-absent", "label").err
