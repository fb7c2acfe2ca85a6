"""Float32 products are taken only where they keep the promise."""

import numpy as np
import pytest
from helpers import (
    append,
    assert_fits,
    assert_reduces,
    bits,
    oracle,
    projection,
    rows,
    store,
    with_singular_values,
)

import dpca
from dpca.fs.packing import pack, unpack
from dpca.linalg import Float32Moments, Mean, Moments, Rows
from dpca.linalg.products import Products
from dpca.linalg.summaries import byte_products

N = 100_000


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("dpca.solvers.covariance.FLOAT32_FROM_VALUES", 0)
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**18)


def ordinary(n=N):
    return rows(n, 16, "f4", decay=0.93)


def changed(where, change):
    x = ordinary()
    x[where] = change(x[where])
    return x


HARD = {
    "offset": lambda: ordinary() + np.float32(1e6),
    "float16": lambda: ordinary().astype("f2"),
    "far first rows": lambda: changed(slice(256), lambda x: x + 1e4),
    "one outlier": lambda: changed(70_001, lambda x: x * 1e4),
    "sorted": lambda: np.sort(ordinary(), axis=0),
    "few values": lambda: (ordinary() > 1.5) * np.float32(0.1),
    "few rows repeated": lambda: np.tile(ordinary(20), (N // 20, 1)),
    "runs of one row": lambda: np.repeat(ordinary(40), N // 40, axis=0),
    "huge": lambda: ordinary() * np.float32(1e25),
    "tiny": lambda: ordinary() * np.float32(1e-25),
    "one tiny column": lambda: changed(np.s_[:, 3], lambda x: x * 1e-24),
    "a dead column": lambda: changed(np.s_[:, 3], lambda x: x * 1e-33),
    "a column that comes alive": lambda: changed(np.s_[3:, 3], lambda x: x * 1e-33),
    "a constant column": lambda: changed(np.s_[:, 3], lambda x: 14.62),
    **{
        f"ratio 1e-{e}": lambda e=e: with_singular_values(np.logspace(0, -e / 2, 16), N).astype(
            "f4"
        )
        for e in (1, 2, 3, 5, 9)
    },
}


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("standardize", [False, True])
def test_the_promise_holds(case, standardize):
    x = HARD[case]()
    assert_fits(dpca.fit(x, components=14, standardize=standardize), x, standardize=standardize)


def embeddings(decay, n=40_000, d=192):
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((d, d)))[0] * np.arange(1, d + 1) ** (-decay / 2)
    return (random.standard_normal((n, d)) @ axes.T + 0.3).astype("f4")


KINDS = {
    "as they are": lambda x: x,
    "float16": lambda x: x.astype("f2").astype("f4"),
    "quantized": lambda x: np.round(x * 20) * np.float32(0.037),
    "signs": lambda x: np.where(x > 0.3, np.float32(0.07), np.float32(-0.07)),
    "a few rows repeated": lambda x: np.tile(x[:100], (len(x) // 100, 1)),
    "runs of one row": lambda x: np.repeat(x[:200], len(x) // 200, axis=0),
    "skewed": lambda x: np.exp(5 * x),
    "two values, blurred": lambda x: np.sign(x - 0.3) + x,
    "two clusters": lambda x: x + np.float32(0.3) * (x[:, :1] > 0.3),
    "louder and louder": lambda x: x * np.linspace(0.2, 2, len(x), dtype="f4")[:, None],
}


@pytest.mark.parametrize("decay", [0.5, 1.2, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_covers_the_error(kind, decay):
    given = Rows(KINDS[kind](embeddings(decay)))
    single, exact = Float32Moments.of(given, 2048).audited_on(given), Moments.of(given, 2048)
    directions = np.linalg.eigh(single.matrix)[1].T[::-1][:48]
    error = np.abs(np.vecdot(directions @ (single.matrix - exact.matrix), directions))
    relative = np.array([error, single.error_bound(directions)]) / np.vecdot(
        directions @ exact.matrix, directions
    )
    assert relative[0].max() <= max(relative[1].max(), 1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_repeated_values_after_a_head_that_has_none(seed):
    random = np.random.default_rng(seed)
    x = 0.3 * random.standard_normal((70_000, 32), "f4")
    x[:, 0] = (random.random(len(x)) < 0.5) * (5 + random.random())
    x[:1100, 0] = random.normal(2.7, 2.7, 1100)
    assert_fits(dpca.fit(x, components=1), x)


def test_embeddings_waste_no_pass():
    result = dpca.reduce(x := embeddings(1.2), "out", components=48)
    assert (result.run["precision"], result.run["passes"]) == ("float32", 2)
    assert_fits(result.model, x)


def with_outliers(size, tiles, place=0, columns=slice(None), base=ordinary):
    """One in each of `tiles`, of 2,048 rows."""
    x = base()
    x[2048 * np.array(tiles) + place, columns] = size * np.resize([1, -1], (len(tiles), 1))
    return x


OUTLIERS = {
    "rows": lambda: with_outliers(1e4, range(1, 48, 2)),
    "rows within a tile": lambda: with_outliers(5e3, range(1, 48, 2), place=800),
    "rows in every tile but the audited one": lambda: with_outliers(1e4, range(1, 48)),
    "cells": lambda: with_outliers(5e3, range(1, 48), columns=slice(3, 4)),
    "mild ones among few values": lambda: with_outliers(13, range(1, 48), base=HARD["few values"]),
    "heavy tails": lambda: (
        ordinary() * np.random.default_rng(0).standard_cauchy((N, 1)).astype("f4")
    ),
}


@pytest.mark.parametrize("case", OUTLIERS)
@pytest.mark.parametrize("standardize", [False, True])
def test_outliers_swamp_nothing(case, standardize):
    x = OUTLIERS[case]()
    assert_fits(dpca.fit(x, components=1, standardize=standardize), x, standardize=standardize)


def test_only_blocks_with_outliers_leave_float32():
    x = with_outliers(300, [30])
    assert np.all(Float32Moments.of(Rows(x[:60_000]), 2048).rounding > 0)
    assert not np.any(Float32Moments.of(Rows(x[60_000:]), 2048).rounding)
    result = dpca.reduce(x, "out", components=2)
    assert result.run["passes"] == 2
    assert_fits(result.model, x)


def test_a_tile_done_in_float64_is_no_audit_of_the_others():
    x = HARD["few values"]()
    x[0] *= 100
    assert_fits(dpca.fit(x, components=3), x)


def test_a_saved_summary_with_outliers_in_float32_is_doubted():
    x = rows(1_100_000, 2, "f4")
    x[2048 : 2048 * 25 : 2048] = 1e4
    origin = np.ones(2, "f4")
    products = Products.of(Rows(x).centred_arrays(origin, 2048))
    mean = Mean(origin.astype(float), products.total / len(x))
    summary = Float32Moments(len(x), mean, products.centred(len(x)), products.rounding)
    summary = unpack(pack(summary.audited_on(Rows(x[-2048:]))), "it")
    error = np.abs(summary.squares() - len(x) * x.var(axis=0, dtype="f8"))
    assert np.all(error < summary.error_bound(np.eye(2)))


@pytest.mark.parametrize("case", ["offset", "huge", "tiny", "sorted", "few values"])
def test_the_scores_are_right(case):
    x = HARD[case]()
    assert_reduces(dpca.reduce(x, "out", components=3), x)


@pytest.mark.parametrize("case", ["a dead column", "huge", "tiny"])
def test_columns_far_from_one_need_no_float64(case):
    x = HARD[case]()[:5000]
    summary = Float32Moments.of(Rows(x), 2048)
    assert np.all(summary.rounding > 0)
    np.testing.assert_allclose(summary.squares(), len(x) * x.var(axis=0, dtype="f8"), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_products_of_bytes_are_exact(dtype):
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.random.default_rng(0).integers(low, high + 1, (20_001, 6))
    x[:, 1], x[:, 2], x[:, 3], x[:, 4] = low, high, low, np.where(x[:, 0] % 2, low, high)
    x[777, 3] += 1
    origin, products = byte_products(Rows(x.astype(dtype)))
    around = x - origin.astype(int)
    assert np.abs(around.mean(axis=0)).max() <= 0.5
    np.testing.assert_array_equal(products.scatter, around.T @ around)
    np.testing.assert_array_equal(products.total, around.sum(axis=0))
    assert_fits(dpca.fit(x.astype(dtype), components=3, standardize=True), x, standardize=True)


def test_ordinary_rows_take_it_with_the_same_bits_in_every_way():
    x = ordinary()
    store(x[:90_000], chunks=(4096, 16))
    first = dpca.reduce("x.zarr", "out", components=4, workers=1)
    assert (first.run["precision"], first.run["passes"]) == ("float32", 2)
    assert bits(dpca.reduce("x.zarr", "more", components=4, workers=5)) == bits(first)
    steps = dpca.transform("x.zarr", "steps", dpca.fit("x.zarr", components=4))
    assert projection(steps) == projection(first)
    append("x.zarr", x[90_000:])
    result = dpca.reduce("x.zarr", "out", components=4)
    assert result.run["rows_read"]["fit"] < 10_000 + 4096
    assert_reduces(result, x)


def test_a_shortfall_is_remembered():
    x = HARD["ratio 1e-5"]()
    assert (
        dpca.reduce(store(x[:90_000], chunks=(4096, 16)), "out", components=16).run["passes"] == 3
    )
    append("x.zarr", x[90_000:])
    assert dpca.reduce("x.zarr", "out", components=16).run["passes"] == 2


def test_the_scores_catch_what_the_bound_missed(monkeypatch):
    monkeypatch.setattr(
        Float32Moments, "error_bound", lambda self, directions: np.zeros(len(directions))
    )
    x = HARD["ratio 1e-9"]()
    assert_fits(dpca.reduce(x, "out", components=12).model, x)


def test_a_threshold_equal_to_a_cumulative_contribution():
    x = ordinary()
    variances = oracle(x).variances
    for count in (2, 3, 4, 5):
        assert (
            dpca.fit(x, threshold=variances[:count].sum() / variances.sum()).n_components == count
        )


@pytest.mark.parametrize("size", [1e-33, 1e-37, 1e-44])
def test_gaps_filled_in_columns_near_the_end_of_float32(size):
    x = (ordinary()[:, :2] * np.float64(size)).astype("f4")
    x[50_000:90_000, 1] = np.nan
    filled = np.where(np.isnan(x), np.nanmean(x, axis=0, dtype="f8"), x)
    assert_fits(dpca.fit(x, components=2, missing="mean"), filled, rtol=1e-6)


def test_missing_values():
    x = ordinary()
    x[::1000, 2] = x[:, 5] = np.nan
    result = dpca.reduce(x, "out", components=3, missing="drop")
    assert result.run["precision"] == "float32"
    assert_fits(result.model, np.delete(x[np.arange(N) % 1000 > 0], 5, axis=1))
