"""Writes an archive of what a release stores, and of the scores that it gets.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/write.py ARCHIVE.tar.xz [JOB ...]

Each job has its source on two nights, the DEST of the first, and the release's own scores for the
first night, for an append of the second, and for a refit. The one thing left out is the plotting
library inside each report, which would be 5 MB.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import anndata
import frozen  # noqa: F401
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import scipy.sparse
import xarray as xr
from deltalake import write_deltalake
from helpers import columns, lists, parquet, rows, store

import dpca
from dpca.monitor import Monitor, watched_by
from dpca.report import page

X = rows(60, 5).round(3)
GAPPY = np.where(np.arange(300).reshape(60, 5) % 37 == 5, np.nan, X)
NUMBERS = np.arange(60)


def array(x):
    return lambda path, n: store(x[:n], path, chunks=(20, x.shape[1]))


def table(**cells):
    def write(path, n):
        for day in range(n // 20):
            part = {name: values[20 * day : 20 * day + 20] for name, values in cells.items()}
            parquet(f"{path}/day={day}/p.parquet", part)

    return write


def csv(path, n):
    Path(path).mkdir(parents=True)
    frame = pd.DataFrame(columns(X, n=NUMBERS, share=[f"{i}%" for i in NUMBERS]))
    for day in range(n // 20):
        frame[20 * day : 20 * day + 20].to_csv(f"{path}/{day}.csv", index=False)


def stations(path, n):
    """Time is not first, so it was taken for the features."""
    coords = {"time": pd.date_range("2001-01-01", periods=5), "station": NUMBERS[:n] + 1}
    packed = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -32768, "chunks": (20, 5)}
    data = xr.Dataset({"v": (("station", "time"), X[:n])}, coords)
    data.to_zarr(path, consolidated=False, encoding={"v": packed, "station": {"chunks": (20,)}})


def by_day(write_day):
    """Twenty rows a day. The second night keeps the very files of the first."""

    def write(path, n):
        first_night = Path(path).parent.with_name("first") / "x"
        if n == 40:
            Path(path).mkdir(parents=True)
        else:
            shutil.copytree(first_night, path)
        for day in (0, 1) if n == 40 else (2,):
            write_day(f"{path}/{day}", slice(20 * day, 20 * day + 20))

    return write


def delta_day(stem, span):
    cells = columns(X[span], id=NUMBERS[span], day=NUMBERS[span] // 20)
    write_deltalake(Path(stem).parent, pa.table(cells), mode="append", partition_by=["day"])


def arrow_day(stem, span):
    cells = columns(X[span], id=NUMBERS[span], kind=pa.array(KINDS[span]).dictionary_encode())
    pyarrow.feather.write_feather(pa.table(cells), f"{stem}.arrow", chunksize=8)


def guessed_day(stem, span):
    """Which of these are features, and whether NA is a level, was once guessed otherwise."""
    region = np.array(["EU", "NA", "AS"] * 20)[span]
    cells = {"case": NUMBERS[span] * 3 + 7, "Ts": X[span, 0] ** 2, "region": region}
    pd.DataFrame(columns(X[span], **cells)).to_csv(f"{stem}.csv", index=False)


def field_day(file_format):
    def write(stem, span):
        times = pd.date_range("2001-01-01", periods=60)[span]
        grid = {"time": times, "lat": [-30.5, 30.5], "lon": [0.0, 90.0, 180.0]}
        sst = xr.DataArray(rows(60, 6)[span].reshape(20, 2, 3), grid, attrs={"units": "K"})
        sea = (("lat", "lon"), np.array([[1, 1, 0], [1, 1, 1]], "i1"))
        data = xr.Dataset({"sst": sst, "sea": sea, "quality": ("time", NUMBERS[span] % 4)})
        data.to_netcdf(f"{stem}.nc", format=file_format)

    return by_day(write)


def stations_day(stem, span):
    """NetCDF-3 stores these names as characters."""
    grid = {"sample": NUMBERS[span], "station": ["oslo", "rome", "bern", "riga", "faro"]}
    xr.DataArray(X[span], grid, name="t").to_netcdf(f"{stem}.nc", format="NETCDF3_64BIT")


def hdf5_day(stem, span):
    with h5py.File(f"{stem}.h5", "w") as file:
        file.create_dataset("data/x", data=X[span], chunks=(8, 5), compression="gzip")
        file["data/run"] = NUMBERS[span] // 7


def cells_day(stem, span):
    cells = anndata.AnnData(scipy.sparse.csr_matrix(COUNTS[span]))
    cells.obs_names = pd.Index([f"cell{number}" for number in NUMBERS[span]], dtype=object)
    cells.var_names = pd.Index([f"gene{number}" for number in range(12)], dtype=object)
    cells.obs["batch"] = pd.Categorical(KINDS[span], pd.Index(list("abc"), dtype=object))
    cells.obs["depth"] = COUNTS[span].sum(axis=1)
    cells.var["highly_variable"] = np.arange(12) % 3 > 0
    cells.write_h5ad(f"{stem}.h5ad")


def sparse_day(stem, span):
    scipy.sparse.save_npz(f"{stem}.npz", scipy.sparse.csr_matrix(COUNTS[span]))


KINDS = np.array(list("abc" * 20))
COUNTS = np.random.default_rng(0).poisson(np.linspace(0.3, 4, 12), (60, 12)).astype(float)
WIDE = rows(60, 30, "f4").round(2)
LABELS = {
    "note": [f"Called about invoice {i}, and would like to be left alone" for i in NUMBERS],
    "kind": list("abc" * 20),
    "orderId": [f"o{i}" for i in NUMBERS],
    "accountId": NUMBERS * 7 % 11,
    "label": NUMBERS % 2,
}
JOBS = {
    "whitened": (array(X), {"components": 3, "whiten": True}),
    "tsqr": (array(X), {"solver": "tsqr", "format": "parquet"}),
    "filled": (array(GAPPY), {"missing": "mean", "standardize": True}),
    "gram": (array(WIDE), {"components": 2, "solver": "gram"}),
    "randomized": (array(WIDE), {"components": 2, "solver": "randomized"}),
    "stations": (stations, {"components": 2}),
    "labelled": (table(**columns(GAPPY, **LABELS)), {"missing": "drop", "standardize": True}),
    "embedding": (table(id=NUMBERS, tokens=NUMBERS % 9, e=lists(X)), {"vector_column": "v"}),
    "csv": (csv, {"components": 3, "keep": ["share"]}),
    "delta": (by_day(delta_day), {"components": 3}),
    "arrow": (by_day(arrow_day), {"components": 3}),
    "categories": (
        table(**columns(GAPPY, id=NUMBERS, kind=KINDS)),
        {"components": 3, "categorical": ["kind"], "missing": "mean", "format": "delta"},
    ),
    "guessed": (by_day(guessed_day), {"components": 3, "categorical": ["region"]}),
    "int8": (array(WIDE), {"components": 3, "cosine": True, "dtype": "int8"}),
    "field": (field_day("NETCDF4"), {"components": 2, "variable": "sst", "mask": "sea"}),
    "classic": (field_day("NETCDF3_CLASSIC"), {"components": 2, "variable": "sst"}),
    "characters": (by_day(stations_day), {"components": 2, "variable": "t"}),
    "hdf5": (by_day(hdf5_day), {"components": 2}),
    "cells": (by_day(cells_day), {"components": 3, "normalize_total": 100, "log1p": True}),
    "sparse": (by_day(sparse_day), {"components": 3}),
}


class StopsBeforeTheCheck(Monitor):
    def stage(self, name, work):
        if name == "Check":
            raise KeyboardInterrupt
        return work()


def write_job(name):
    write, options = JOBS[name]
    Path(name).mkdir()
    Path(name, "options.json").write_text(json.dumps(options))

    def night(folder, n):
        write(f"{name}/{folder}/x", n)
        shutil.rmtree("source", ignore_errors=True)
        shutil.copytree(f"{name}/{folder}", "source")

    night("first", 40)
    scores = {"first": dpca.reduce("frozen://x", f"{name}/out", **options).scores.compute()}
    night("second", 60)
    for refit in ("never", "always"):
        shutil.copytree(f"{name}/out", "copy", symlinks=True)
        scores[refit] = dpca.reduce("frozen://x", "copy", refit=refit, **options).scores.compute()
        shutil.rmtree("copy")
    np.savez(f"{name}/scores.npz", **scores)
    if name == "whitened":
        dpca.reconstruct(f"{name}/out", f"{name}/back", f"{name}/out")
        shutil.copytree(f"{name}/out", f"{name}/stopped", symlinks=True)
        with watched_by(StopsBeforeTheCheck()), contextlib.suppress(KeyboardInterrupt):
            dpca.reduce("frozen://x", f"{name}/stopped", refit="never", **options)
    if name == "delta":
        write_pinned_and_held(name, options)


def write_pinned_and_held(name, options):
    """One DEST was refitted on the second night and rolled back. The other met a bad day."""
    shutil.copytree(f"{name}/out", f"{name}/pinned", symlinks=True)
    dpca.reduce("frozen://x", f"{name}/pinned", **options)
    dpca.rollback(f"{name}/pinned")

    shutil.copytree(f"{name}/first", f"{name}/bad")
    bad_day = columns(X[40:] * 100, id=NUMBERS[40:], day=NUMBERS[40:] // 20)
    write_deltalake(f"{name}/bad/x", pa.table(bad_day), mode="append", partition_by=["day"])
    shutil.rmtree("source")
    shutil.copytree(f"{name}/bad", "source")
    shutil.copytree(f"{name}/out", f"{name}/held", symlinks=True)
    with contextlib.suppress(dpca.HeldError):
        dpca.reduce("frozen://x", f"{name}/held", refit="never", hold_on_drift=True, **options)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    page._plotly = lambda: b""
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for job in sys.argv[2:] or JOBS:
            write_job(job)
            archive.add(job, filter=anonymous)
