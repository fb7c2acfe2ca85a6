"""Data, stores, and the oracle: NumPy's SVD of the centred rows."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

import dpca
from dpca.monitor import Monitor
from dpca.result import version_of

ROOT = Path(__file__).parent.parent
DPCA = [sys.executable, "-m", "dpca"]


def rows(n=300, d=6, dtype="f8", seed=0, decay=0.7):
    """Rows with distinct variances along random axes. The axes are the same for every seed."""
    axes = np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0]
    scores = np.random.default_rng(seed).normal(size=(n, d)) * decay ** np.arange(d)
    return (scores @ axes + np.linspace(1, 2, d)).astype(dtype)


def with_singular_values(singular, n=500, d=None, seed=0):
    random, r = np.random.default_rng(seed), len(singular)
    left = random.normal(size=(n, r))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    return (left * singular) @ np.linalg.qr(random.normal(size=(d or r, r)))[0].T


def oracle(x, standardize=False, ddof=1):
    x = np.asarray(x).reshape(len(x), -1)
    if x.dtype.kind in "iu":
        x = x.astype(object) - x[0].astype(object)  # exact, whatever their size
    x = x.astype(np.float64)
    x = x - x[0]
    x -= x.mean(axis=0)
    if standardize:
        deviation = x.std(axis=0, ddof=ddof)
        x /= np.where(deviation > 0, deviation, 1)
    _, singular, axes = np.linalg.svd(x, full_matrices=False)
    axes *= np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]
    return SimpleNamespace(variances=singular**2 / (len(x) - ddof), axes=axes, scores=x @ axes.T)


def assert_fits(model, x, rtol=None, **options):
    rtol = rtol or (1e-6 if np.asarray(x).dtype in (np.float32, np.float16) else 1e-9)
    truth = oracle(x, **options)
    np.testing.assert_allclose(
        model.explained_variance, truth.variances[: model.n_components], rtol=rtol
    )
    np.testing.assert_allclose(model.total_variance, truth.variances.sum(), rtol=rtol)
    return truth


def assert_reduces(result, x, **options):
    truth = assert_fits(result.model, x, **options)
    scores = result.scores.compute()
    expected = truth.scores[:, : scores.shape[1]]
    expected = expected * np.sign(np.sum(expected * scores, axis=0))
    closeness = 1e-5 if scores.dtype == np.float32 else 1e-8
    np.testing.assert_allclose(scores, expected, atol=closeness * np.abs(expected).max())


def ocean(n=60):
    sst = (rows(n, 12, decay=0.8) + 280).reshape(n, 3, 4)
    sst[:, 0, 1] = np.nan
    coords = {
        "time": pd.date_range("2026-01-01", periods=n),
        "lat": [10.0, 20.0, 30.0],
        "lon": [1, 2, 3, 4],
        "ship": ("time", [f"s{i % 3}" for i in range(n)]),
    }
    return xr.Dataset({"sst": (("time", "lat", "lon"), sst)}, coords)


class Midway(Monitor):
    """Does something once each of the named passes is under way."""

    def __init__(self, **actions):
        self.actions = actions

    @contextmanager
    def progress(self, label, total, unit="rows"):
        yield lambda done: self.actions.pop(label, lambda: None)()


def store(x, path="x.zarr", chunks=None, **options):
    chunks = chunks or (50, *x.shape[1:])
    array = zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=chunks, **options)
    array[...] = x
    return path


def append(path, x, **options):
    zarr.open_array(path, mode="r+", **options).append(x)


def columns(x, **others):
    return {**others, **{f"f{j}": x[:, j] for j in range(x.shape[1])}}


def lists(x):
    return pa.ListArray.from_arrays(np.arange(0, x.size + 1, x.shape[1], dtype="i4"), x.ravel())


def parquet(path, table, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def refused(pattern, source, dest="out", **options):
    """Bad input: a message that matches, and nothing left behind."""
    with pytest.raises(dpca.InputError, match=pattern):
        dpca.reduce(source, dest, **options)
    assert not Path(dest).exists()


def snapshot(folder, *, history=False):
    """By default without the history, which grows with any run."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    files = (path for path in files if history or ".dpca/history/" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def published(dest="out"):
    """All that readers see of a DEST."""
    return {name: data for name, data in snapshot(dest).items() if not name.startswith(".dpca")}


def rows_in(place, x):
    """How many rows of `x` lie in some bytes, or in the binary files below a folder."""
    files = {"": place} if isinstance(place, bytes) else snapshot(place)
    data = b"".join(data for name, data in files.items() if not name.endswith((".html", ".json")))
    return sum(row.tobytes() in data for row in np.ascontiguousarray(x))


def bits(result):
    """Checksums of a version's model and scores."""
    files = version_of(result).manifest.files
    return {name: files[name] for name in files if name.startswith(("model", "scores"))}


def projection(result):
    """The same without the drift profile, for which `fit` and `reduce` sample other rows."""
    return bits(result) | {"model.npz": result.model.id}


def command(*arguments, **options):
    return subprocess.run(
        [*DPCA, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
