"""AnnData and 10x files, against scanpy."""

from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import assert_fits, assert_reduces, refused
from numpy.testing import assert_allclose, assert_array_equal

import dpca

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.xdist_group("cells")]
USUAL = {"normalize_total": 1e4, "log1p": True, "components": 4}


@pytest.fixture(autouse=True)
def object_strings():
    """The AnnData that installs beside pandas 3 on Python 3.11 cannot write its strings."""
    with pd.option_context("future.infer_string", False):
        yield


def cells(n=300, kind=sp.csr_matrix, first=0):
    random = np.random.default_rng(first)
    rates = np.random.default_rng(0).gamma(0.4, 1, (5, 40))[kinds := random.integers(5, size=n)]
    counts = random.poisson(rates * random.uniform(0.5, 2, (n, 1))).astype("f8")
    obs = {
        "type": pd.Categorical(np.array(["B", "T", "NK", "DC", None])[kinds]),
        "depth": counts.sum(axis=1),
        "donor": pd.array(np.where(kinds, kinds, None), "Int64"),
        "doublet": False,
    }
    names = [f"cell{number}" for number in range(first, first + n)]
    var = pd.DataFrame({"highly_variable": np.arange(40) % 3 > 0}, [f"G{j}" for j in range(40)])
    return ad.AnnData(kind(counts), pd.DataFrame(obs, names), var)


def normalized(adata, mask=True):
    counts = sp.csr_array(adata.X).toarray()
    logs = np.log1p(counts / counts.sum(axis=1, keepdims=True) * 1e4)
    return logs[:, adata.var.highly_variable] if mask else logs


def test_the_numbers_of_scanpy(cli):
    (adata := cells()).write_h5ad("cells.h5ad", compression="gzip")
    before = Path("cells.h5ad").read_bytes()
    said = cli(
        *["reduce", "cells.h5ad", "out", "--normalize-total", "1e4", "--log1p", "--components", "4"]
    )
    assert "Using the 26 of 40 features that var/highly_variable" in said.err
    dpca.open("out").annotate(ours := adata[::-1].copy())
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 4, dtype="float64")
    assert_allclose(ours.obsm["X_pca"][::-1], adata.obsm["X_pca"], atol=1e-8)
    assert_allclose(ours.varm["PCs"], adata.varm["PCs"], atol=1e-8)
    for name in ("variance", "variance_ratio"):
        assert_allclose(ours.uns["pca"][name], adata.uns["pca"][name])
    assert Path("cells.h5ad").read_bytes() == before
    with pytest.raises(dpca.InputError, match="no scores for the cells cell300"):
        dpca.open("out").annotate(cells(first=1))


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_matrix, np.asarray])
@pytest.mark.parametrize("form", ["h5ad", "zarr", "object", "backed"])
def test_every_form(kind, form):
    source = adata = cells(kind=kind)
    adata.obsm["spatial"] = normalized(adata)[:, :2]  # the only dense matrix beside a sparse X
    if form == "zarr":
        adata.write_zarr(source := "cells.zarr")
    elif form != "object":
        adata.write_h5ad(source := "cells.h5ad")
    source = ad.read_h5ad(source, backed="r") if form == "backed" else source
    result = dpca.reduce(source, "out", format="parquet" if kind is np.asarray else None, **USUAL)
    assert_reduces(result, normalized(adata))
    assert result.model.feature_names == tuple(adata.var_names[adata.var.highly_variable])
    frame = result.to_pandas()
    assert list(frame.obs) == list(adata.obs_names)
    assert list(frame.type.fillna("")) == list(adata.obs.type.astype(object).fillna(""))
    assert_array_equal(frame.donor, adata.obs.donor.astype(float))
    assert dpca.reduce(source, "out", **USUAL | {"format": result.format}).is_new != isinstance(
        source, str
    )


def test_layers_raw_and_masks():
    whole = cells()
    adata = whole[:, :20].copy()
    adata.raw, adata.layers["half"], adata.obsm["xy"] = whole, adata.X / 2, normalized(whole)[:, :2]
    adata.var["early"] = np.arange(20) < 9
    adata.write_h5ad("cells.h5ad")
    x = whole.X.toarray()
    for source in (adata, "cells.h5ad"):
        assert_fits(dpca.fit(source, variable="half", mask="early"), x[:, :9] / 2)
        assert_fits(dpca.fit(source, variable="raw/X", mask="none"), x)
        assert_fits(dpca.fit(source, variable="obsm/xy"), adata.obsm["xy"])
        assert_fits(
            dpca.fit(source, fit_where="type = 'B'", mask="none"), x[adata.obs.type == "B", :20]
        )
        refused("'late'.*It has: highly_variable, early", source, mask="late")
    ad.AnnData(obs=adata.obs, var=adata.var).write_h5ad("none.h5ad")
    refused("none.h5ad is AnnData without X", "none.h5ad")


def test_a_model_takes_all_the_genes_in_any_order():
    model = dpca.fit(adata := cells(), "model.npz", **USUAL)
    want = model.transform(adata)
    dpca.export("model.npz", "model.onnx")
    dense = adata.X.toarray()
    for found in (
        dpca.load_model("model.npz").transform(adata[:, ::-1]),
        model.transform(adata.X),
        model.transform(dense),
        model.to_sklearn().transform(dense),
        onnxruntime.InferenceSession("model.onnx").run(None, {"features": dense})[0],
        dpca.PCA(4, normalize_total=1e4, log1p=True).fit(adata).transform(adata),
    ):
        assert_allclose(found, want, atol=1e-9)
    with pytest.raises(dpca.InputError, match="takes all 40"):
        model.transform(adata[:, adata.var.highly_variable])


def test_files_are_matched_by_gene():
    parts = [cells(), cells(200, sp.csc_matrix, 300), cells(100, np.asarray, 500)]
    parts[0].write_h5ad("s1.h5ad")
    dpca.reduce("s*.h5ad", "out", **USUAL)
    for number in (1, 2):
        parts[number][:, ::-1].write_h5ad(f"s{number + 1}.h5ad")
    result = dpca.reduce("s*.h5ad", "out", **USUAL)
    assert_reduces(result, np.vstack(list(map(normalized, parts))))
    assert list(result.to_pandas().obs) == [f"cell{number}" for number in range(600)]
    parts[0].var_names = ["XIST", *parts[0].var_names[1:]]
    parts[0].write_h5ad("s4.h5ad")
    refused("s4.h5ad lacks var=G0", "s*.h5ad", "new")


def test_names_that_repeat_are_not_matched():
    adata = cells()
    adata.var_names = ["TP53", *adata.var_names[1:-1], "TP53"]
    adata.write_h5ad("s1.h5ad")
    result = dpca.reduce("s*.h5ad", "out", mask="none")
    for use in (result.annotate, result.model.transform):
        use(adata)
        with pytest.raises(dpca.InputError, match="repeats names"):
            use(adata[:, ::-1].copy())
    adata.write_h5ad("s2.h5ad")
    twice = dpca.reduce("s*.h5ad", "out", mask="none", duplicate_samples="keep")
    with pytest.raises(dpca.InputError, match="no unique names"):
        twice.annotate(ad.AnnData(obs=pd.concat([adata.obs] * 2)))
    adata[:, ::-1].write_h5ad("s2.h5ad")
    refused("s2.h5ad repeats names", "s*.h5ad", "new")


def test_10x_gives_its_genes():
    x = sp.csr_matrix(cells().X, dtype="i4")
    names = np.array([*(f"G{j % 35}" for j in range(38)), "CD3", "CD4"], "S")
    with h5py.File("10x.h5", "w") as file:
        for name, values in {
            **{part: getattr(x, part) for part in ("data", "indices", "indptr")},
            "shape": x.shape[::-1],
            "barcodes": cells().obs_names.to_numpy().astype("S"),
            **{f"features/{key}": names for key in ("name", "id", "genome")},
            "features/feature_type": np.array(["Gene Expression"] * 38 + ["Antibody"] * 2, "S"),
        }.items():
            file.create_dataset(f"matrix/{name}", data=values, compression="gzip", shuffle=True)
    (adata := sc.read_10x_h5("10x.h5")).var_names_make_unique()
    assert_reduces(result := dpca.reduce("10x.h5", "out"), adata.X.toarray().astype(float))
    assert result.model.feature_names == tuple(adata.var_names)
    assert list(result.to_pandas().obs) == list(adata.obs_names)
