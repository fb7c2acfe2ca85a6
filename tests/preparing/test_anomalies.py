import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from helpers import append, columns, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal
from raw_tables import files

import dpca

NAMES = ["t2", "spe", "anomalous", "worst_feature"]


def drawn(law, n, seed):
    random, x = np.random.default_rng(seed + 9), rows(n, 12, seed=seed, decay=0.8)
    if law == "student":
        return x / np.sqrt(random.chisquare(2, (n, 1)))
    return np.exp(3 * x) if law == "lognormal" else x.astype("f4")


@pytest.mark.parametrize("law", ["normal", "student", "lognormal"])
def test_one_row_in_a_hundred_is_flagged(law):
    x, fresh = drawn(law, 60_000, 0), drawn(law, 60_000, 1)
    x = x[np.argsort(x[:, 0])]
    flagged = dpca.reduce(store(x, chunks=(100, 12)), "a", components=4, anomaly=True)
    assert 0.007 < flagged.run["anomalous"] / len(x) < 0.013
    sampled = dpca.reduce("x.zarr", "c", components=4, anomaly=True, fit_rows=6000)
    assert 0.007 < sampled.run["anomalous"] / len(x) < 0.013
    models = flagged.model, dpca.reduce(x, "b", components=4).model, dpca.fit(x, components=4)
    for model in (*models, dpca.fit(x, components=12, standardize=True)):
        assert 0.007 < model.anomalies(fresh).anomalous.mean() < 0.013
    assert 0.005 < dpca.PCA(4).fit(x).model_.anomalies(fresh).anomalous.mean() < 0.02


@pytest.mark.parametrize("components", [1, 4, 11, 12])
def test_the_feature_that_was_changed_is_blamed(components):
    x = rows(5000, 12, decay=0.6)
    model, odd = dpca.fit(x, components=components, whiten=True), x[:12] + 30 * np.eye(12)
    found = model.anomalies(odd)
    assert found.anomalous.all()
    assert list(found.worst_feature) == list(map(str, range(12)))
    residuals = odd - model.inverse_transform(model.transform(odd))
    assert_allclose(found.spe, np.sum(residuals**2, axis=1), atol=1e-9)
    assert_allclose(found.t2, np.sum(model.transform(odd) ** 2, axis=1))


@pytest.mark.parametrize("form", ["parquet", "delta", "zarr"])
def test_stored_as_in_memory_also_after_an_append(form, cli):
    frame = pd.DataFrame(columns(rows(500), id=np.arange(500)))
    frame.loc[450, "f2"], frame.loc[[7, 460], "f1"] = 40, np.nan
    flags = "--anomaly", "--missing", "drop", "--format", form, "--refit", "never"
    assert "Anomalous: 2 of 400 rows" in cli("reduce", files(frame[:400]), "out", *flags).out
    cli("reduce", files(frame[400:], 1, first=4), "out", *flags)
    result = dpca.open("out")
    stored, in_memory = result.to_pandas(), result.model.anomalies(frame)
    assert (result.version, dpca.verify("out") > 0) == ("v1", True)
    assert_allclose(stored[["t2", "spe"]], in_memory[["t2", "spe"]])
    assert_array_equal(stored.anomalous, in_memory.anomalous)
    assert list(stored.worst_feature.fillna("")) == list(in_memory.worst_feature.fillna(""))
    assert tuple(in_memory.loc[450, NAMES[2:]]) == (True, "f2")
    assert not in_memory.anomalous[7]
    assert in_memory.loc[7].isna().sum() == 3


def test_it_can_be_turned_on_without_a_refit_and_xarray_opens_it():
    first = dpca.reduce(store(x := rows()), "out")
    result = dpca.reduce("x.zarr", "out", anomaly=True)
    assert (result.run["action"], result.model.t2_limit) == ("project", first.model.t2_limit)
    append("x.zarr", x[:1] + 50)
    dpca.reduce("x.zarr", "out", anomaly=True, refit="never")
    stored = xr.open_zarr("out/v2/scores.zarr")
    assert (stored.anomalous.dtype, int(stored.anomalous.sum())) == (bool, 3)


def test_rows_of_few_kinds_are_not_flagged_for_their_rounding():
    x = np.tile(rows(20, dtype="f4"), (100, 1))
    for components in (2, 6):
        assert not dpca.fit(x, components=components).anomalies(x).anomalous.any()


def test_a_carried_column_of_the_same_name():
    refused("'SPE'.*clash", pd.DataFrame(columns(rows(), SPE="a")), anomaly=True)


def test_a_filled_gap_is_no_anomaly():
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 1)) + 0.3 * random.normal(size=(20_000, 4))
    has_gap = random.random(len(x)) < 0.05
    x[has_gap, 1] = np.nan
    x[-1], has_gap[-1] = [0, np.nan, 0, 5], True
    frame = pd.DataFrame(columns(x))
    result = dpca.reduce(frame, "out", missing="mean", components=1, anomaly=True)
    stored = result.to_pandas()
    assert stored.anomalous[has_gap].mean() < 0.015
    assert "f1" not in set(stored.worst_feature[has_gap])
    assert (stored.anomalous.iloc[-1], stored.worst_feature.iloc[-1]) == (True, "f3")
    assert_allclose(result.model.anomalies(frame).spe, stored.spe, atol=1e-9)


@pytest.mark.parametrize("method", ["transform", "anomalies", "factor_scores"])
def test_one_row_alone_is_as_in_a_batch(method):
    frame = pd.DataFrame(columns(rows(100, 4), country=["DE", "FR"] * 50))
    apply = getattr(dpca.fit(frame, categorical="country", components=2), method)
    alone, together = np.ravel(apply(frame.iloc[7])), np.asarray(apply(frame))[7]
    assert_allclose(alone[:2].astype(float), together[:2].astype(float))


def test_a_null_vector_alone_has_no_scores():
    vectors = pa.array([*rows(50, 4).tolist(), None])
    model = dpca.fit(pa.table({"embedding": vectors}), missing="drop", components=2)
    assert np.isnan(model.transform(pa.table({"embedding": vectors[50:]}))).all()
