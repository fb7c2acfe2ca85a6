"""Sources that are too large to open, or to hold at once."""

import gc
import io
import json
import threading
import weakref
import zipfile
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from distributed import LocalCluster
from helpers import assert_fits, assert_reduces, columns, parquet, refused, rows
from numpy.lib import format as npy
from numpy.testing import assert_allclose

import dpca
from dpca.settings import ReadSettings
from dpca.sources import lazy, limits, open_source


def claimed_zarr(shape, chunks):
    Path("x.zarr").mkdir()
    plain = {"order": "C", "compressor": None, "filters": None, "fill_value": 0, "dtype": "<f8"}
    metadata = {"zarr_format": 2, "shape": shape, "chunks": chunks, **plain}
    Path("x.zarr/.zarray").write_text(json.dumps(metadata))
    return "x.zarr"


def claimed_npy(shape):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(800)


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((10**10, 4), (20, 4), "500,000,000 chunks.*at most 20,000,000"),
        ((10**15, 4), (20, 4), "rows.*at most 1,000,000,000,000"),
        ((10**30, 4), (20, 4), "rows"),
        ((9, 10**20, 10**20), (1, 1, 1), "features.*at most 10,000,000"),
        ((10**12, 10**7), (10**6, 10**6), "values"),
        ((100, 4), (0, 4), "a chunk size is 0"),
        ((2,) * 71, (1,) * 71, "71 dimensions.*at most 32"),
    ],
)
def test_zarr_beyond_a_limit(shape, chunks, message):
    refused(f"x.zarr.*{message}", claimed_zarr(shape, chunks))


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((4 * 10**8, 4), (20, 4)),
        ((10**12, 4), (10**6, 4)),
        ((100, 10**7), (10, 10**6)),
        ((100, 2, *[1] * 30), (10, 2, *[1] * 30)),
    ],
)
def test_zarr_at_a_limit(shape, chunks):
    assert open_source(claimed_zarr(shape, chunks), ReadSettings()).rows == shape[0]


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**15, 4), "cut short"), ((-5, 4), "its shape is"), ((1,) * 71, "71 dimensions")],
)
def test_npy_headers(shape, message):
    Path("x").mkdir()
    for name in ("x/a.npy", "x/b.npy"):
        Path(name).write_bytes(claimed_npy(shape))
    refused(message, "x/a.npy")
    refused(message, "x")


def test_objects_beyond_a_limit():
    refused("rows", da.zeros((10**15, 4), chunks=(10**13, 4)))
    refused("chunks", da.zeros((10**4, 10**4), chunks=1))
    refused("chunks", zarr.create_array({}, shape=(10**10, 4), chunks=(20, 4), dtype="f8"))


@pytest.mark.parametrize("size", [2 * 10**6, 2 * 10**9])
def test_a_vector_beyond_a_limit(size):
    vector = {"type": 0, "size": size, "indices": [1], "values": [1.0]}
    refused(f"x.parquet has {size:,} features", parquet("x.parquet", {"v": [vector] * 5}))


@pytest.mark.parametrize("title", ["", "Survey\n"])
def test_a_wide_csv_is_refused_before_the_rest_is_read(title):
    Path("x.csv").write_text(title + ",".join(["1.5"] * 10**6) + "\n\0\n")
    refused("x.csv has 1,000,000 columns.*at most 100,000", "x.csv")


def test_a_quoted_vector_is_one_column(monkeypatch):
    monkeypatch.setitem(limits.MOST, "columns", 5)
    x = rows(30)
    pd.DataFrame({"id": range(30), "v": x.tolist()}).to_csv("x.csv", index=False)
    assert_fits(dpca.fit("x.csv"), x)


def test_a_model_that_claims_terabytes():
    dpca.fit(rows(), "small.npz")
    with zipfile.ZipFile("small.npz") as small, zipfile.ZipFile("large.npz", "w") as large:
        for name in small.namelist():
            is_claim = name == "components.npy"
            large.writestr(name, claimed_npy((10**6, 10**6)) if is_claim else small.read(name))
    with pytest.raises(dpca.InputError, match=r"large\.npz is not a dpca model"):
        dpca.load_model("large.npz")


def row_bytes(source):
    return open_source(source, ReadSettings()).layout.row_bytes


LONG = "a" * 2000


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ([LONG] * 600, {}),
        ([LONG] * 600, {"use_dictionary": False}),
        ([LONG] * 600, {"use_dictionary": False, "column_encoding": {"t": "DELTA_BYTE_ARRAY"}}),
        ([LONG.encode()] * 600, {}),
        ([[LONG]] * 600, {}),
        ([{"body": LONG, "n": 1}] * 600, {}),
        (pa.array([LONG] * 600).dictionary_encode(), {}),
        ([None] * 300 + [2 * LONG] * 300, {}),
        (["short"] * 500 + [LONG] * 100, {"row_group_size": 250}),
    ],
)
def test_long_text_counts_however_it_is_stored(text, options):
    assert row_bytes(parquet("x.parquet", columns(rows(600), t=text), **options)) > 4 * len(LONG)


def test_long_text_counts_in_any_file():
    for number in range(20):
        text = [LONG] * 50 if number == 7 else ["short"] * 100
        parquet(f"x/{number}.parquet", columns(rows(len(text)), t=text))
    assert row_bytes("x") > 4 * len(LONG)


def test_ordinary_text_leaves_batches_as_they_were():
    for text in (["a" * 200] * 2000, ["short"] * 1999 + [LONG]):
        assert row_bytes(parquet("x.parquet", columns(rows(2000), t=text))) < 200


@pytest.fixture
def short_batches(monkeypatch, small_blocks):
    monkeypatch.setattr(lazy, "_BATCH_BYTES", 4800)


@pytest.mark.usefixtures("short_batches")
def test_one_parquet_file_is_transformed_in_blocks():
    x = rows()
    scores = dpca.PCA(2).fit_transform(parquet("x.parquet", columns(x), row_group_size=100))
    assert scores.chunks[0] == (100, 100, 100)
    assert_allclose(scores, dpca.PCA(2).fit_transform(x), atol=1e-12)


def test_lazy_scores_outlast_the_estimator_of_a_csv():
    pd.DataFrame(columns(x := rows())).to_csv("a.csv", index=False)
    scores = dpca.PCA(2).fit_transform("a.csv")[10:] + 1
    gc.collect()
    assert_allclose(scores.compute(), dpca.PCA(2).fit_transform(x)[10:] + 1, atol=1e-12)


def test_a_dask_frame_is_never_whole():
    x, made, alive = rows(2000), [], []

    def partition(start):
        values = x[start : start + 100].T.copy()  # by column, so that Arrow too refers to it
        made.append(weakref.ref(values))
        alive.append(sum(ref() is not None for ref in made))
        return pd.DataFrame(values.T, columns=list("abcdef"), copy=False)

    partition.__dask_tokenize__ = lambda: "partition"
    frame = dd.from_map(partition, range(0, 2000, 100), meta=partition(0).iloc[:0].copy())
    with dask.config.set(num_workers=2):
        scores = dpca.PCA(2, workers=2).fit_transform(frame)
        assert scores.numblocks[0] == 20
        assert_allclose(scores.compute(), dpca.PCA(2).fit_transform(x), atol=1e-12)
    assert max(alive) < 10


class Sliced:
    """Like an HDF5 dataset: a slice is read at once."""

    def __init__(self, values):
        self._values, self.shape, self.dtype, self.reads = values, values.shape, values.dtype, []

    def __getitem__(self, index):
        part = self._values[index]
        self.reads.append((len(part), threading.current_thread() is threading.main_thread()))
        return part.copy()


@pytest.mark.usefixtures("short_batches")
def test_a_lazy_array_is_sliced_on_the_workers():
    data = Sliced(x := rows())
    assert_reduces(dpca.reduce(data, "out"), x)
    pca = dpca.PCA(2).fit(data)
    before, scores = len(data.reads), pca.transform(data)
    assert len(data.reads) == before
    assert_allclose(scores.compute(), pca.transform(x), atol=1e-12)
    assert all(length <= 100 and not in_client for length, in_client in data.reads)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_hdf5_reaches_other_processes(mode):
    x = rows()
    with h5py.File("x.h5", "w") as file:
        file["group/x"] = x
    cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, h5py.File("x.h5", mode) as file:
        assert_fits(dpca.fit(file["group/x"], scheduler=cluster.scheduler_address), x)
        scores = dpca.PCA(2).fit_transform(file["group/x"]).compute(scheduler="processes")
    assert_allclose(scores, dpca.PCA(2).fit_transform(x), atol=1e-12)
