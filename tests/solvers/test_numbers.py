"""Inputs on which a careless PCA is silently wrong."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from helpers import (
    assert_fits,
    assert_reduces,
    bits,
    oracle,
    refused,
    rows,
    store,
    with_singular_values,
)
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.linalg import ColumnStats, Moments, Rows, Spectrum

pytestmark = pytest.mark.usefixtures("small_blocks")
each_solver = pytest.mark.parametrize("solver", ["covariance", "tsqr"])


@each_solver
@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("f4", 100), ("f4", 1e3), ("f4", 1e6), ("f8", 1e9), ("f8", [1.7e9, 0, 0, 0, 0, 0])],
)
def test_offsets(solver, dtype, offset):
    x = (rows(1000) + offset).astype(dtype)
    assert_reduces(dpca.reduce(store(x), "out", components=6, solver=solver), x)


@each_solver
def test_small_spread_on_a_large_value(solver):
    x = np.array([10000000.2, *[10000000.1, 10000000.3] * 500])
    assert_allclose(np.sqrt(dpca.fit(x, solver=solver).explained_variance), 0.1, rtol=1e-8)


@each_solver
@pytest.mark.parametrize("base", [np.int64(1.7e18), np.int64(-1.7e18), np.uint64(1.8e19)])
@pytest.mark.parametrize("standardize", [False, True])
def test_integers_past_float64(solver, base, standardize):
    x = base + np.random.default_rng(0).integers(0, 50, (400, 3)).astype(base.dtype)
    result = dpca.reduce(store(x), "out", components=3, solver=solver, standardize=standardize)
    assert_reduces(result, x, standardize=standardize)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("u1", 0, 256),
        ("i1", -128, 128),
        ("?", 0, 2),
        ("f2", -60000, 60000),
        ("i8", -(2**63), 2**63),
    ],
)
def test_narrow_types_do_not_wrap(dtype, low, high):
    x = np.random.default_rng(0).integers(low, high, (500, 4)).astype(dtype)
    result = dpca.reduce(store(x), "out", components=4)
    assert_reduces(result, x)
    assert result.scores.dtype == ("f4" if dtype == "f2" else "f8")


@pytest.mark.parametrize("selection", [{"components": 11}, {"threshold": 1.0}])
def test_tiny_components_take_tsqr(selection):
    singular = np.logspace(0, -10, 11)
    x = store(with_singular_values(singular))
    with pytest.raises(dpca.AccuracyError, match="too little for the covariance.*`solver='tsqr'`"):
        dpca.reduce(x, "out", solver="covariance", **selection)
    result = dpca.reduce(x, "out", **selection)
    assert result.run["solver"] == "tsqr"
    assert "too little" in result.run["solver_reason"]
    assert_allclose(result.model.explained_variance, singular**2 / 499, rtol=1e-5)
    assert_allclose(result.model.explained_variance[:6], singular[:6] ** 2 / 499, rtol=1e-9)


@pytest.mark.parametrize("smallest", np.logspace(-1, -5, 17))
def test_the_promise_holds_on_both_sides_of_the_switch(smallest):
    x = with_singular_values(np.geomspace(1, smallest, 24), n=3000)
    assert_fits(dpca.fit(x, components=24), x)


@each_solver
@pytest.mark.parametrize("order", ["far first", "sorted", "far where sampled"])
def test_the_first_rows_are_not_typical(solver, order):
    x = rows(31_000, dtype="f4")
    if order == "sorted":
        x = x[np.argsort(x[:, 0])]
    else:
        x[slice(256) if order == "far first" else np.linspace(0, len(x) - 1, 31).astype(int)] += 1e4
    chunks = x.shape if order == "far where sampled" else (1000, 6)
    assert_fits(dpca.fit(store(x, chunks=chunks), components=3, solver=solver), x)


@each_solver
def test_constant_is_relative_to_the_values(solver, cli):
    x = rows(400, 4)
    x[:, 1] = 14.62
    x[:, 2] *= 1e-10
    run = cli("reduce", store(x), "out", "--standardize", "--components", 4, "--solver", solver)
    assert "Constant, so contributing nothing: column 1." in run.err
    model = dpca.open("out").model
    assert_allclose(model.explained_variance[:3], oracle(x, standardize=True).variances[:3])
    assert model.explained_variance[3] == 0
    assert not model.components[:3, 1].any()
    assert_allclose(model.total_variance, 3)


def test_a_wobble_in_the_last_bit_is_not_a_feature():
    x = rows(400, 3)
    x[:, 1] = np.resize([0.1 + 0.2, 0.3], 400)
    model = dpca.reduce(x, "out", standardize=True, components=3).model
    assert model.constant.tolist() == [False, True, False]


@pytest.mark.parametrize("solver", ["auto", "covariance", "tsqr"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_everything_means_the_numerical_rank(solver, dtype):
    x = rows(400, 3, dtype)
    x = np.column_stack([x, x[:, 0], x[:, 1] + x[:, 2], np.full(400, 3, dtype)])
    assert dpca.reduce(x, "rank", threshold=1.0, whiten=True, solver=solver).model.n_components == 3
    if solver != "covariance":
        refused("rank 3.*`components=3`", x, components=4, whiten=True, solver=solver)
        model = dpca.reduce(x, "all", components=6, solver=solver).model
        assert_allclose(model.components @ model.components.T, np.eye(6), atol=1e-12)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.full((50, 3), 14.62), {}, "Every feature .* is constant"),
        (np.full((50, 3), np.nan), {}, "no values"),
        (rows(1), {}, "1 row, and PCA needs at least 2"),
        (rows(0), {}, "no rows"),
        (np.zeros((5, 0)), {}, "no features"),
        (rows(4), {"components": 4}, "at most 3"),
        (rows(), {"components": 7}, "at most 6"),
        (rows(), {"threshold": 90}, r"write 0\.9"),
        (rows(), {"threshold": 0}, "above 0"),
        (rows(3), {"ddof": 3}, "at least 4"),
        (rows() * 1e-200, {}, "too small to square"),
        (rows() * [1, 1, 1e-200, 1, 1, 1], {"standardize": True}, "column 2 are below"),
        (rows().astype(complex), {}, "complex128.*real numbers"),
        (np.array([["a", "b"]] * 3), {}, "real numbers"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.float64(3), {}, "single number"),
    ],
)
def test_refusals(x, options, message):
    refused(message, x, **options)


@each_solver
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
@pytest.mark.parametrize("value", [1e200, -1e200, np.inf, -np.inf])
def test_extreme_values_are_located(solver, missing, value):
    x = rows()
    model = dpca.fit(x)
    x[217, 4] = value
    refused("row 217 of x.zarr, column 4", store(x), solver=solver, missing=missing)
    with pytest.raises(dpca.InputError, match="row 217 of x.zarr, column 4"):
        dpca.transform("x.zarr", "out", model, missing=missing)


def test_scores_that_overflow_float32_are_refused():
    x = np.random.default_rng(0).choice([-3e38, 3e38], (50, 1)).repeat(4, axis=1).astype("f4")
    refused("overflow", x)


def test_threshold_equal_to_a_cumulative_contribution():
    x = rows()
    variances = oracle(x).variances
    for count, threshold in enumerate(np.cumsum(variances)[:-1] / variances.sum(), 1):
        assert dpca.fit(x, threshold=threshold).n_components == count
        assert dpca.fit(x, threshold=threshold + 1e-9).n_components == count + 1


def test_counts_past_32_bits():
    x = rows(64)
    summary = Moments.of(Rows(x), 16)
    for _ in range(36):
        summary = summary.merge(replace(summary))
    spectrum = Spectrum.of(
        summary, ColumnStats.of(summary, x.dtype, standardize=False, ddof=0), len
    )
    assert summary.count == 2**42
    assert_allclose(spectrum.variances, oracle(x, ddof=0).variances)


@each_solver
@pytest.mark.parametrize(
    ("n", "d", "chunks"),
    [
        (101, 12, (3, 12)),
        (101, 12, (50, 5)),
        (101, 12, (101, 1)),
        (101, 12, ((40, 0, 1, 59, 1), (7, 0, 5))),
        (7, 30, (2, 8)),
    ],
)
def test_any_chunks(solver, n, d, chunks):
    x = rows(n, d, decay=0.9)
    assert_reduces(dpca.reduce(da.from_array(x, chunks), "a", components=5, solver=solver), x)
    if isinstance(chunks[0], int):
        assert_reduces(dpca.reduce(store(x, chunks=chunks), "b", components=5, solver=solver), x)


@each_solver
def test_the_same_bits_for_any_number_of_workers(solver):
    store(rows(3000, 20, "f4", decay=0.9), chunks=(130, 20))
    found = [bits(dpca.reduce("x.zarr", f"out{n}", workers=n, solver=solver)) for n in (1, 2, 8)]
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("options", [{}, {"standardize": True, "whiten": True, "ddof": 0}])
def test_fit_then_transform_is_reduce(options):
    x = rows(dtype="f4")
    whole = dpca.reduce(store(x), "whole", **options)
    dpca.fit("x.zarr", "m.npz", **options)
    assert bits(dpca.transform("x.zarr", "steps", "m.npz")) == bits(whole)
    assert_allclose(whole.model.transform(x), whole.scores, atol=1e-6)


@pytest.mark.parametrize("ddof", [0, 1, 5])
def test_whitened_scores_have_unit_covariance(ddof):
    x = rows() * [1, 10, 100, 1, 1, 1]
    result = dpca.reduce(x, "out", standardize=True, whiten=True, ddof=ddof, components=6)
    assert_fits(result.model, x, standardize=True, ddof=ddof)
    scores = result.scores.compute()
    assert_allclose(np.cov(scores.T, ddof=ddof), np.eye(6), atol=1e-9)
    assert_allclose(result.model.inverse_transform(scores), x)


def test_the_first_of_equal_loadings_is_positive():
    x = rows(100, 2) * [1, -1]
    for solver in ("covariance", "tsqr"):
        model = dpca.fit(x, standardize=True, components=2, solver=solver)
        assert_array_equal(np.sign(model.components[:, 0]), [1, 1])


@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
def test_a_named_solver_never_takes_a_small_component_for_none(solver):
    x = with_singular_values([1, 0.5, 1e-9], n=100, d=40)
    seconds = np.random.default_rng(0).normal(size=(600, 300))
    seconds[:, 0] = seconds[:, 0] * 3e7 + 1.7e9
    for data, options in (
        (x, {"threshold": 1}),
        (x, {"components": 3}),
        (seconds, {"components": 4}),
    ):
        with pytest.raises(dpca.AccuracyError, match="too little"):
            dpca.fit(data, solver=solver, **options)
    assert dpca.fit(x, threshold=1).n_components == 3


def test_the_rank_of_many_repeated_rows(monkeypatch):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**24)
    step = np.arange(7300) % 10
    x = np.column_stack([step, step, step * 10, step * 10.0, np.arange(7300) // 610, step % 2])
    assert dpca.fit(x, threshold=1, solver="tsqr").n_components == 3
    assert dpca.reduce(x, "out", components=6).run["solver"] == "tsqr"


@pytest.mark.parametrize("case", ["graded", "tiny", "duplicate", "rare", "heavy tails"])
def test_tsqr_on_long_blocks(case):
    random = np.random.default_rng(0)
    x = with_singular_values(np.logspace(0, -9 if case == "tiny" else -1, 12), n=20_000)
    if case == "graded":
        x = x * np.logspace(-12, 12, 12) + np.logspace(-10, 14, 12)
    elif case == "duplicate":
        x[:, 11] = x[:, 0]
    elif case == "rare":
        x[:, 3] = np.arange(len(x)) == 7777
    elif case == "heavy tails":
        x = x * random.standard_cauchy(x.shape)
    options = {"solver": "tsqr", "threshold": 1, "standardize": case == "graded"}
    model = dpca.reduce(store(x, chunks=(7000, 12)), "out", **options).model
    assert model.n_components == 12 - (case == "duplicate")
    assert_fits(model, x, 1e-6 if case == "tiny" else 1e-11, standardize=case == "graded")
