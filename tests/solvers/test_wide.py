"""The solvers for many features, against NumPy's SVD."""

import numpy as np
import pytest
from helpers import (
    append,
    assert_fits,
    assert_reduces,
    bits,
    oracle,
    refused,
    rows,
    store,
    with_singular_values,
)
from numpy.testing import assert_allclose

import dpca
from dpca.engine import Machine
from dpca.settings import FitSettings
from dpca.solvers import Fallbacks, candidates
from dpca.solvers.operator import ProductPass
from dpca.sources import Layout
from dpca.sources.arrays.zarr.array import ZarrArray

pytestmark = pytest.mark.usefixtures("small_blocks")
PLACES = np.arange(1, 200)
SPECTRA = {
    "fast": 0.7**PLACES,
    "slow": PLACES**-0.2,
    "flat": np.linspace(1, 0.9, 199),
    "all equal": np.ones(199),
    "repeated at the cut": np.r_[3, 2, np.ones(40), 0.9 * PLACES[:157] ** -0.1],
    "low rank": np.linspace(2, 1, 12),
}
wide_solvers = pytest.mark.parametrize(("solver", "rtol"), [("randomized", 1e-4), ("gram", None)])


def wide(spectrum="slow", dtype="f8", offset=0.0):
    return (100 * with_singular_values(SPECTRA[spectrum], n=200, d=1200) + offset).astype(dtype)


@wide_solvers
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("dtype", "offset"), [("f8", 0), ("f4", 1e4)])
def test_spectra(solver, rtol, spectrum, dtype, offset):
    x = wide(spectrum, dtype, offset)
    model = dpca.reduce(store(x, chunks=(70, 1200)), "out", components=10, solver=solver).model
    assert_fits(model, x, rtol)
    assert_allclose(model.components @ model.components.T, np.eye(10), atol=1e-9)


@wide_solvers
@pytest.mark.parametrize(
    ("spectrum", "threshold"), [("fast", 0.999), ("slow", 0.6), ("low rank", 1.0)]
)
def test_thresholds(solver, rtol, spectrum, threshold):
    x = wide(spectrum)
    model = dpca.fit(
        x, threshold=threshold, solver="auto" if (solver, threshold) == ("gram", 1) else solver
    )
    variances = assert_fits(model, x, rtol).variances
    assert (
        model.n_components
        == np.searchsorted(np.cumsum(variances) / variances.sum(), threshold - 1e-9) + 1
    )


def plateau(*above, dtype="f8"):
    """Variances in the ratio of `above`, then 300 of 1, then a tail."""
    variances = np.r_[above, np.ones(300), np.linspace(0.5, 0.01, 150)]
    return with_singular_values(np.sqrt(variances), n=500, d=600).astype(dtype)


@pytest.mark.parametrize(
    ("above", "dtype", "options"),
    [
        ((), "f4", {"components": 5}),
        ((1.001,), "f8", {"components": 5}),
        ((1.0002,), "f4", {"components": 1}),
        ((1.001, 1.0005, 1.0005), "f4", {"components": 5}),
        ((100, 10, 1.0005), "f4", {"components": 5}),
        ((1.001,), "f8", {"threshold": 0.01}),
    ],
)
def test_spikes_above_a_plateau_are_found(above, dtype, options):
    x = plateau(*above, dtype=dtype)
    assert_fits(dpca.fit(x, solver="randomized", **options), x, 1e-4)


def test_auto_steps_up_when_a_spike_may_still_hide(monkeypatch):
    monkeypatch.setattr("dpca.solvers.randomized.WIDE", 600)
    monkeypatch.setattr("dpca.solvers.choose.VERY_WIDE", 0)
    x = plateau(1.001)
    model = dpca.fit(x, components=5, max_passes=6)
    assert "after 6 passes" in model.solver_reason
    assert_fits(model, x)


def test_components_past_the_rank():
    x = wide("low rank")
    for solver in ("auto", "randomized"):
        model = dpca.reduce(x, solver, components=20, solver=solver).model
        assert_allclose(model.explained_variance, oracle(x).variances[:20], rtol=1e-4, atol=1e-20)
        refused("rank 12", x, components=20, whiten=True, solver=solver)


def test_float32_falls_back_when_the_variances_span_too_much():
    x = wide("fast", "f4")
    assert_fits(dpca.reduce(x, "out", components=24, solver="randomized").model, x, 1e-4)


def test_narrow_data_can_ask_for_them_too():
    for solver in ("randomized", "gram"):
        assert_reduces(dpca.reduce(rows(), solver, components=6, solver=solver), rows())


@wide_solvers
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_standardizing_whitening_and_missing_values(solver, rtol, missing):
    x = wide("fast") * np.geomspace(1e-3, 1e3, 1200) + 5
    x[::17, 3] = x[:, 9] = np.nan
    x[:, 11] = 14.62
    options = {"standardize": True, "whiten": True, "missing": missing, "solver": solver}
    result = dpca.reduce(store(x, chunks=(70, 1200)), "out", components=5, **options)
    used = np.delete(x, 9, axis=1)
    used = (
        used[~np.isnan(used[:, 3])]
        if missing == "drop"
        else np.where(np.isnan(used), np.nanmean(used, axis=0), used)
    )
    assert_fits(result.model, used, rtol, standardize=True)
    assert_allclose(np.nanvar(result.scores.compute(), axis=0, ddof=1), 1, rtol=1e-6)


def test_what_cannot_be_reached_says_what_to_change():
    with pytest.raises(dpca.AccuracyError, match="after 3 passes.*`max_passes`"):
        dpca.fit(wide("flat"), components=10, solver="randomized", max_passes=3)
    x = np.random.default_rng(0).normal(size=(600, 3000)).astype("f4")
    with pytest.raises(dpca.AccuracyError, match="at least .* components.*`memory`"):
        dpca.fit(x, solver="randomized", memory="20MB", max_passes=8)


@pytest.mark.parametrize("solver", ["randomized", "gram"])
def test_the_same_bits_on_a_cluster_and_after_an_interruption(solver, monkeypatch):
    store(
        with_singular_values(0.9 ** np.arange(300), n=1300, d=4200).astype("f4"), chunks=(100, 4200)
    )
    options = {"components": 4, "solver": solver}
    unbroken = dpca.reduce("x.zarr", "unbroken", workers=1, **options)
    assert bits(dpca.reduce("x.zarr", "cluster", scheduler="processes", **options)) == bits(
        unbroken
    )

    on_block, calls = ProductPass.on_block, []

    def failing(*arguments):
        if len(calls) == (7 if solver == "randomized" else 1):
            raise KeyboardInterrupt
        calls.append(1)
        return on_block(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ProductPass, "on_block", failing)
        dpca.reduce("x.zarr", "out", workers=1, **options)
    resumed = dpca.reduce("x.zarr", "out", **options)
    assert bits(resumed) == bits(unbroken)
    assert resumed.run["passes"] <= unbroken.run["passes"] - 2


def test_appending_reads_only_new_rows_and_a_refit_says_why_it_cannot(cli):
    x, options = wide("fast"), ["--components", 3, "--solver", "randomized"]
    cli("reduce", store(x[:150], chunks=(50, 1200)), "out", *options)
    append("x.zarr", x[150:])
    cli("reduce", "x.zarr", "out", "--refit", "never")
    assert dpca.open("out").run["scores"]["rows_added"] == 50
    assert dpca.open("out").run["rows_read"]["fit"] == 0
    assert "reads all the rows again" in cli("reduce", "x.zarr", "out", *options).err
    assert_fits(dpca.open("out").model, x, 1e-4)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("band", [6000, 2500])
def test_a_store_chunked_by_column_is_decoded_once(monkeypatch, turned, band):
    x = with_singular_values(0.8 ** np.arange(30), n=6000, d=1000).astype("f4")
    store(x.T if turned else x, chunks=(band, 30)[:: -1 if turned else 1])
    decoded, decode = [], ZarrArray._decode

    def counting(array, index, *rest):
        decoded.extend([index] * (array.label == "x.zarr"))
        return decode(array, index, *rest)

    monkeypatch.setattr(ZarrArray, "_decode", counting)
    model = dpca.fit("x.zarr", components=3, memory="9MB", features_in_rows=turned)
    assert model.solver == "randomized"
    assert_fits(model, x, 1e-4)
    assert max(map(decoded.count, decoded)) <= (1 if band == 6000 else 3)


def test_large_summaries_merge_in_a_chain():
    x = with_singular_values(0.9 ** np.arange(100), n=5000, d=1500)
    options = {"components": 5, "memory": "130MB", "solver": "covariance"}
    solvers = candidates(
        Layout(5000, 1500, 12_000), FitSettings(**options), Machine(2, 10**10), Fallbacks()
    )
    assert solvers[0].plan.is_chain
    assert_reduces(dpca.reduce(store(x, chunks=(50, 1500)), "out", **options), x)


@pytest.mark.parametrize(
    ("n", "d", "memory", "solver"),
    [
        (10**9, 256, None, "covariance"),
        (10**6, 4000, None, "covariance"),
        (10**6, 4000, "300MB", "randomized"),
        (50_000, 20_000, None, "randomized"),
        (10**6, 100_000, "2GB", "randomized"),
        (200, 60_000, "600MB", "gram"),
    ],
)
def test_auto_chooses_by_cost_and_memory(n, d, memory, solver):
    layout = Layout(n, d, 4 * d, chunk_rows=100, decode_bytes=400 * d, is_single=True)
    chosen = candidates(
        layout, FitSettings(components=32, memory=memory), Machine(2, 24 * 10**9), Fallbacks()
    )[0]
    assert chosen.name == solver
    assert chosen.plan.worker_bytes <= chosen.plan.budget


@pytest.mark.parametrize("threshold", [0.9, 1])
def test_a_subspace_that_fills_the_space(threshold):
    x = np.random.default_rng(0).normal(size=(1000, 50))
    model = dpca.fit(x, solver="randomized", threshold=threshold)
    assert_fits(model, x)
    assert model.n_components == dpca.fit(x, threshold=threshold).n_components
