"""On a large source, a sample chooses the precision and the solver before a pass is spent."""

from pathlib import Path

import numpy as np
import pytest
from helpers import append, assert_fits, bits, refused, rows, store, with_singular_values

import dpca

N, CHUNKS = 60_000, (250, 8)


@pytest.fixture(autouse=True)
def large_at_any_size(monkeypatch, small_blocks):
    monkeypatch.setattr("dpca.solvers.covariance.FLOAT32_FROM_VALUES", 0)
    monkeypatch.setattr("dpca.solvers.covariance._BLOCKS_PER_SAMPLED", 30)


def falling_to(ratio, dtype):
    return with_singular_values(np.logspace(0, np.log10(ratio) / 2, 8), N).astype(dtype)


@pytest.mark.parametrize(
    ("ratio", "dtype", "solver", "precision"),
    [
        (0.5, "f4", "covariance", "float32"),
        (1e-5, "f4", "covariance", "float64"),
        (1e-10, "f4", "tsqr", "float64"),
        (1e-3, "f8", "covariance", "float64"),
        (1e-12, "f8", "tsqr", "float64"),
    ],
)
def test_the_cheapest_sound_step_is_taken_at_once(ratio, dtype, solver, precision):
    x = falling_to(ratio, dtype)
    result = dpca.reduce(store(x[:-1400], chunks=CHUNKS), "out", components=8, workers=1)
    run = result.run
    assert (run["solver"], run["precision"], run["passes"]) == (solver, precision, 2)
    assert ("judging by a sample" in run["solver_reason"]) == (solver == "tsqr")
    assert_fits(result.model, x[:-1400])
    assert bits(dpca.reduce("x.zarr", "more", components=8, workers=3)) == bits(result)

    append("x.zarr", x[-1400:])
    result = dpca.reduce("x.zarr", "out", components=8)
    assert result.run["rows_read"]["fit"] == 1500
    assert_fits(result.model, x)


def test_a_refit_keeps_to_the_solver_that_was_needed():
    x = rows(N, 8)
    x[4000:4003] *= 1e7  # in the first sample, and not in that of the longer source
    first = dpca.reduce(store(x[:-10_000], chunks=CHUNKS), "out", components=8)
    assert (first.run["solver"], first.run["passes"]) == ("tsqr", 2)
    for stop in (N - 5000, N):
        append("x.zarr", x[stop - 5000 : stop])
        result = dpca.reduce("x.zarr", "out", components=8)
        assert result.run["rows_read"]["fit"] == 5000
    assert_fits(result.model, x)
    assert dpca.reduce("x.zarr", "out", components=1).run["solver"] == "covariance"


def test_what_the_sample_misses_the_pass_still_catches():
    x = rows(N, 8)
    x[:3] *= 1e7
    result = dpca.reduce(store(x, chunks=CHUNKS), "out", components=8)
    assert (result.run["solver"], result.run["passes"]) == ("tsqr", 3)
    assert_fits(result.model, x)


@pytest.mark.parametrize("elsewhere", [1.5, np.nan])
def test_a_sample_with_nothing_in_it_is_no_reason_to_refuse(elsewhere):
    x = rows(N, 8)
    x[2000:] = elsewhere
    model = dpca.fit(store(x, chunks=CHUNKS), components=3, missing="drop", max_loss=1)
    assert_fits(model, x[~np.isnan(x[:, 0])])


def test_a_named_solver_is_judged_on_all_the_rows():
    x = rows(N, 8)
    x[2000:, 1:] = x[2000:, :1]
    assert_fits(dpca.fit(store(x, chunks=CHUNKS), components=8, solver="covariance"), x)


def test_a_fault_in_a_sampled_block_is_reported():
    store(rows(N, 8), chunks=CHUNKS)
    Path("x.zarr/c/15/0").unlink()
    refused("c/15/0 of x.zarr is absent", "x.zarr")
