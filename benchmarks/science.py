"""Inputs for single cells, text and gridded fields."""

import h5py
import numpy as np
import scipy.sparse as sp
from workloads import Workload

JOBS = {
    "cells": Workload(100_000, 20_000, components=50, storage="h5ad"),
    "a million cells": Workload(100_000, 20_000, components=50, storage="h5ad", copies=10),
    "TF-IDF": Workload(1_000_000, 200_000, components=100, storage="npz"),
    "NetCDF": Workload(14_600, 64_800, components=20, storage="nc"),
}
FLAGS = {"h5ad": ["--normalize-total", 1e4, "--log1p"], "nc": ["--feature-weights", "coslat"]}
PEERS = {"h5ad": ["scanpy", "scanpy on Dask"], "npz": ["scikit-learn"], "nc": ["xeofs"]}


def cells(path, workload, random):
    """Write counts of which 6% are not zero, and 19% among the 2,000 highly variable genes."""
    import anndata as ad
    import pandas as pd

    genes = workload.columns
    parts = []
    is_variable = random.permutation(genes) < 2000
    rates = np.where(is_variable, 0.27, 0.05) * random.gamma(2, 0.5, genes)
    kinds = np.exp(random.normal(size=(80, genes)) * 0.7 * 0.98 ** np.arange(80)[:, None] - 0.1)
    for start in range(0, workload.rows, 2000):
        chances = (rates * kinds).astype("f4")[
            random.integers(80, size=min(2000, workload.rows - start))
        ]
        parts.append(sp.csr_matrix(random.random(chances.shape, "f4") < chances, dtype="f4"))
        parts[-1].data = random.geometric(0.6, parts[-1].nnz).astype("f4")
    pd.set_option("future.infer_string", False)
    x = sp.vstack(parts)
    rows = workload.rows * workload.copies
    obs = pd.DataFrame(
        {"batch": pd.Categorical(np.arange(rows) % 7)}, map("c{}".format, range(rows))
    )
    var = pd.DataFrame({"highly_variable": is_variable}, map("g{}".format, range(genes)))
    ad.AnnData(obs=obs, var=var).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        ad.io.write_elem(file, "X", x, dataset_kwargs={"indptr_dtype": "i8"})
        for _ in range(workload.copies - 1):
            ad.io.sparse_dataset(file["X"]).append(x)


def texts(path, workload, random):
    """Write texts of 100 words, drawn from Zipf's law and from 300 topics of unequal weight."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rows = workload.rows
    words = workload.columns
    ranks = (words ** random.random((rows, 116), "f4")).astype("i4") - 1
    shares = 1 / np.arange(5, 305)
    topics = random.choice(300, rows, p=shares / shares.sum())[:, None]
    ranks[:, :30] = (ranks[:, :30] + random.integers(words, size=300)[topics]) % words
    counts = sp.csr_matrix(
        (np.ones(ranks.size, "f4"), ranks.ravel(), np.arange(rows + 1) * 116), (rows, words)
    )
    counts.sum_duplicates()
    sp.save_npz(path, TfidfTransformer().fit_transform(counts), compressed=False)


def fields(path, workload, random):
    """Write daily maps of one degree, a file a year, with 30% land."""
    import pandas as pd
    import xarray as xr

    lat = np.linspace(-89.5, 89.5, workload.columns // 360)
    patterns = random.normal(size=(60, len(lat) * 360)).astype("f4")
    is_land = np.repeat(random.random(len(lat) * 12) < 0.3, 30)
    path.mkdir()
    for year in range(workload.rows // 365):
        sst = (random.normal(size=(365, 60)) * 0.9 ** np.arange(60)).astype("f4") @ patterns
        sst += 285 + 0.3 * random.standard_normal(sst.shape, "f4")
        sst[:, is_land] = np.nan
        times = pd.date_range(f"{1981 + year}-01-01", periods=365)
        coords = {"time": times, "lat": lat, "lon": np.arange(360.0)}
        data = xr.DataArray(sst.reshape(365, -1, 360), coords, name="sst")
        coding = {"zlib": True, "complevel": 1, "chunksizes": (1, len(lat), 360)}
        data.to_netcdf(path / f"sst_{1981 + year}.nc", encoding={"sst": coding})


def made(workload):
    path = workload.folder / f"data.{workload.storage}".removesuffix(".nc")
    if not (ready := workload.folder / "ready").exists():
        workload.folder.mkdir(parents=True, exist_ok=True)
        make = {"h5ad": cells, "npz": texts, "nc": fields}[workload.storage]
        make(path, workload, np.random.default_rng(workload.seed))
        ready.touch()
    return path
