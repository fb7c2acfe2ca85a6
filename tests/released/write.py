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

import frozen  # noqa: F401
import numpy as np
import pandas as pd
import xarray as xr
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


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    page._plotly = lambda: b""
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for job in sys.argv[2:] or JOBS:
            write_job(job)
            archive.add(job, filter=anonymous)
