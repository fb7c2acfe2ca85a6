"""Which files are a source's rows."""

import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
import zarr
from helpers import append, assert_fits, assert_reduces, columns, parquet, refused, rows, store
from numpy.testing import assert_allclose

import dpca

X = rows(60, 4)


def days(root="t"):
    for day in range(3):
        parquet(f"{root}/day={day}/p.parquet", columns(X[20 * day : 20 * day + 20]))


def touch(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize("source", ["t", "t/*/*.parquet", "t/**/*.parquet", "t/day=*", "*/*/p*"])
def test_a_folder_that_cannot_be_listed_is_never_passed_over(source, monkeypatch):
    days()
    assert_fits(dpca.fit(source), X)
    scandir = os.scandir

    def closed(path):  # as it is for anyone but root
        if str(path).endswith("day=1"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    with pytest.raises(dpca.InputError, match="Cannot list t/day=1: Permission denied"):
        dpca.fit(source)


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("t/day=[02]", [0, 2]),
        ("t/day=?/p.parquet", [0, 1, 2]),
        ("t/**/day=1/*", [1]),
        ("**/day=2/**/*.parquet", [2]),
    ],
)
def test_patterns(pattern, wanted):
    days()
    assert_fits(dpca.fit(pattern), X.reshape(3, 20, 4)[wanted].reshape(-1, 4))


LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-6f1c0b5e-8d0a.metadata.json",
    "Paimon": "snapshot/snapshot-1",
    "Spark": "_spark_metadata/0",
}


@pytest.mark.parametrize("system", LOGS)
def test_a_table_with_a_log_is_refused_however_it_is_named(system):
    days("lake/t/data")
    touch(f"lake/t/{LOGS[system]}")
    os.symlink("lake/t/data", "link")
    os.mkdir("links"), os.symlink("../lake/t/data/day=1/p.parquet", "links/p.parquet")
    named = ["lake", "lake/*", "lake/t/**/*.parquet", "lake/*/data/*/*.parquet"]
    named += ["lake/t"] * (system != "Delta")
    inside = ["lake/t/data", "lake/t/data/day=1", "lake/t/data/day=1/p.parquet", "link", "links"]
    for source in [*named, *inside, ds.dataset("lake/t/data"), ds.dataset("link/day=1")]:
        refused(f"{system}.*, whose log is .*{LOGS[system].split('/')[0]}", source)


def test_what_only_resembles_a_log_is_read():
    days("work/t")
    touch("work/metadata/survey.metadata.json"), touch("work/other/_delta_log/0.json")
    assert_fits(dpca.fit("work/t"), X)
    assert_fits(dpca.fit(parquet("base_20240101/a.parquet", columns(X))), X)
    assert_fits(dpca.fit("work/*/*/*.parquet"), X)


@pytest.mark.parametrize("name", ["delta_0000001_0000001_0000/0.parquet", f"ducklake-{'a' * 36}"])
def test_files_that_a_catalog_accounts_for(name):
    refused("transactional", Path(parquet(f"t/{name}", columns(X))).parent)


@pytest.mark.parametrize("source", ["t", "t/*.parquet"])
def test_the_markers_of_databricks(source):
    parquet("t/part-tid-1.parquet", columns(X))
    touch("t/_started_1"), touch("t/_committed_1", '{"added":["part-tid-1.parquet"],"removed":[]}')
    assert_fits(dpca.fit(source), X)
    parquet("t/part-tid-2.parquet", columns(X[:30]))
    touch("t/_started_2")
    refused("t/_started_2", source)
    touch("t/_committed_2", json.dumps({"added": [], "removed": ["part-tid-1.parquet"]}))
    refused("t/_committed_2", source)
    os.unlink("t/part-tid-1.parquet")
    assert_fits(dpca.fit(source), X[:30])


def test_no_file_counts_twice():
    days()
    shutil.copy("t/day=1/p.parquet", "t/day=1/p.parquet.old")
    assert_fits(dpca.fit("t"), X)
    os.symlink("day=2", "t/day=latest")
    refused("t/day=2/p.parquet and t/day=latest/p.parquet are one file", "t")


def test_a_hidden_folder_that_a_pattern_names():
    days("s/a/_raw")
    assert_fits(dpca.fit("s/*/_raw/*/*.parquet"), X)


def test_a_stream_of_csv_files():
    touch("t/_spark_metadata/0"), pd.DataFrame(columns(X)).to_csv("t/part-0.csv")
    refused("_spark_metadata", "t/*.csv")


@pytest.mark.parametrize("source", ["t/x.npy", "t"])
def test_a_npy_file_that_is_changed_through_an_open_map(source):
    os.mkdir("t"), np.save("t/x.npy", rows(20_000))
    mapped = np.load("t/x.npy", mmap_mode="r+")
    mapped[:] = mapped  # the first write to a page moves the time stamp, and later ones do not
    dpca.reduce(source, "out")
    mapped[12_000:13_000] *= 3
    assert_reduces(dpca.reduce(source, "out"), np.array(mapped))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("source", ["t", "t/*.npy"])
@pytest.mark.parametrize("turned", [False, True])
def test_npy_shards_are_stacked_and_appended_to(source, turned):
    x, edges = rows(5000, dtype="f4"), [0, 1, 700, 700, 3000, 3100, 5000]
    os.mkdir("t")

    def save(number):
        part = x[edges[number] : edges[number + 1]]
        np.save(f"t/part{5 * number}.npy", part.T if turned else part)

    list(map(save, range(5)))
    model = (first := dpca.reduce(source, "out", features_in_rows=turned)).model
    assert_reduces(first, x[:3100])
    save(5)
    result = dpca.reduce(source, "out", features_in_rows=turned, refit="never")
    assert (result.version, result.run["scores"]["rows_added"]) == ("v1", 1900)
    x[3050] = 0
    save(4)
    result = dpca.reduce(source, "out", features_in_rows=turned, refit="never")
    assert_allclose(result.scores, model.transform(x), atol=1e-6)


def test_npy_files_that_are_not_shards():
    os.mkdir("t"), np.save("t/X.npy", X), np.save("t/y.npy", X[:, 0])
    refused(r"t/y.npy has the shape \(60,\) and t/X.npy \(60, 4\)", "t")
    pd.DataFrame(X).to_csv("t/about.csv")
    refused("both CSV and .npy", "t")


@pytest.mark.parametrize("layout", [{}, {"shards": (40, 4)}, {"zarr_format": 2}])
@pytest.mark.parametrize("inside", [".", "x.zarr"])
def test_a_zipped_store(layout, inside):
    def zipped():
        return shutil.make_archive("x.zarr", "zip", *({"x.zarr", "."} - {inside}), inside)

    store(X[:40], chunks=(20, 4), **layout)
    assert_reduces(dpca.reduce(zipped(), "out"), X[:40])
    append("x.zarr", X[40:])
    assert dpca.reduce(zipped(), "out", refit="never").run["scores"]["rows_added"] == 20
    next(p for p in Path("x.zarr").rglob("1*") if p.is_file() or p.name == "1").rename("gone")
    refused("x.zarr.zip.* is absent", zipped(), "other")


def test_what_zarr_itself_zips_and_other_archives():
    with zarr.storage.ZipStore("g.zip", mode="w") as archive:
        zarr.create_group(archive).create_array("x", data=X)
    assert_fits(dpca.fit("g.zip", scheduler="processes", workers=1), X)
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    refused("not Zarr", "other.zip")
    os.truncate("g.zip", 200)
    refused("Cannot read g.zip", "g.zip")


def test_what_macos_leaves_beside_files():
    days(), touch("out/._latest.json"), touch("t/day=0/._p.parquet", "junk")
    dpca.reduce("t", "out")
    touch("out/._v1"), touch("out/v1/scores.parquet/day=0/._part-0000000000000.parquet")
    assert dpca.verify("out")
    assert_reduces(dpca.reduce("t", "out", components=2), X)
