"""Tonight's run costs tonight's rows, and equals a fresh one."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import append, assert_reduces, columns, parquet, rows, snapshot, store
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.engine import sizing
from dpca.sources.arrays.zarr.array import ZarrArray

pytestmark = pytest.mark.usefixtures("small_blocks")


def night(day, n=20_000, seed=None, name="p"):
    x = rows(n, 4, seed=day if seed is None else seed)
    parquet(f"src/day={day}/{name}.parquet", columns(x, id=day * n + np.arange(n)))
    return x


@pytest.mark.parametrize("refit", ["always", "never", "on-drift"])
def test_the_same_run_again_reads_and_changes_nothing(refit, cli, monkeypatch):
    dpca.reduce(store(rows(310)), "out", refit=refit)
    before = snapshot("out")
    monkeypatch.setattr(ZarrArray, "read", None)
    run = cli("reduce", "x.zarr", "out", "--refit", refit, "--workers", 1)
    assert run.status == 0
    assert "unchanged: v1 is up to date" in run.err
    assert snapshot("out") == before


def test_a_new_selection_needs_no_pass_to_fit():
    x = rows()
    dpca.reduce(store(x), "out")
    result = dpca.reduce("x.zarr", "out", components=5, standardize=True)
    assert result.run["rows_read"]["fit"] == 0
    assert_reduces(result, x, standardize=True)


@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
def test_a_refit_reads_the_new_rows_and_one_old_block(solver):
    x, have = rows(100_000, 4), 52_345
    dpca.reduce(store(x[:have], chunks=(5000, 4)), "out", solver=solver)
    for added in (1, 2654, 12_000, 33_000):
        append("x.zarr", x[have : have + added])
        have += added
        result = dpca.reduce("x.zarr", "out", solver=solver)
        assert added <= result.run["rows_read"]["fit"] < added + 5000
        assert_reduces(result, x[:have])


def test_a_rolling_window(monkeypatch):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**20)
    days = {day: night(day) for day in range(6)}
    dpca.reduce("src", "out")
    for day in range(6, 10):
        shutil.rmtree(f"src/day={day - 6}")
        del days[day - 6]
        days[day], days[day - 3] = night(day), night(day - 3, seed=100 + day)
        result = dpca.reduce("src", "out")
        assert result.run["rows_read"]["fit"] == 40_000
        assert_reduces(result, np.vstack(list(days.values())))


def test_many_nights_leave_little_state():
    x = rows(60 * 500, 4)
    dpca.reduce(store(x[:500], chunks=(500, 4)), "out")
    for day in range(1, 60):
        append("x.zarr", x[500 * day : 500 * day + 500])
        result = dpca.reduce(
            "x.zarr", "out", refit="always" if day % 6 == 5 else "never", keep_versions=1
        )
    assert len(snapshot("out/.dpca")) < 16
    assert_reduces(result, x)


def test_signs_follow_the_previous_version():
    flips = 0
    for seed in range(30):
        # The two largest loadings are nearly equal and opposite: the usual rule flips at random.
        x = np.random.default_rng(seed).normal(size=(420, 3)) @ [[3, -3, 0], [1, 1, 0], [0, 0, 0.3]]
        first = dpca.reduce(x[:400], f"out{seed}", components=3).model
        second = dpca.reduce(x, f"out{seed}", components=2)
        cosines = np.sum(first.components[:2] * second.model.components, axis=1)
        assert np.all(cosines > 0.99)
        assert_allclose(
            second.run["change"]["degrees_turned"], np.degrees(np.arccos(cosines)), atol=1e-5
        )
        assert second.run["change"]["components_changed"]
        flips += np.any(np.sum(first.components * dpca.fit(x, components=3).components, axis=1) < 0)
    assert flips


@pytest.mark.parametrize("output", ["zarr", "parquet"])
@pytest.mark.parametrize("layout", [{}, {"shards": (150, 6)}])
def test_never_appends_each_row_once(output, layout):
    x = rows(500)
    data = xr.Dataset({"x": (("t", "f"), x)}, {"t": pd.date_range("2026", periods=500, freq="h")})
    encoding = {"x": {"chunks": (50, 6), **layout}, "t": {"chunks": (1000,)}}
    data.isel(t=slice(120)).to_zarr("src", encoding=encoding, consolidated=False)
    model = dpca.reduce("src", "out", format=output).model
    for start, stop in [(120, 121), (121, 300), (300, 500)]:
        data.isel(t=slice(start, stop)).to_zarr("src", append_dim="t", consolidated=False)
        for _ in range(2):
            result = dpca.reduce("src", "out", format=output, refit="never")
        assert (result.version, result.model.id) == ("v1", model.id)
        assert result.run["rows_read"]["scores"] < stop - start + 50
        assert result.drift["rows"] == stop - start
        assert_allclose(result.scores, model.transform(x[:stop]), atol=1e-12)
        assert_array_equal(result.to_pandas().t, data.t[:stop])
    assert dpca.verify("out")


@pytest.mark.parametrize("change", ["early row", "last chunk", "shrunk"])
def test_stale_scores_are_never_left_standing(change):
    model = dpca.reduce(store(rows(120)), "out").model
    array = zarr.open_array("x.zarr", mode="r+")
    if change == "shrunk":
        array.resize((110, 6))
    else:
        array[3 if change == "early row" else 115] = 0
        array.append(rows(40, seed=1))
    result = dpca.reduce("x.zarr", "out", refit="never")
    assert (result.version, result.model.id) == ("v2", model.id)
    assert_allclose(result.scores, model.transform(array[:]), atol=1e-12)


@pytest.mark.parametrize("keep", ["id", None])
def test_a_new_file_that_sorts_before_old_ones(keep):
    x = rows(300, 4)

    def write(name, span):
        parquet(f"src/{name}.parquet", columns(x[span], **({"id": span} if keep else {})))

    write("c", np.arange(200, 300))
    model = dpca.reduce("src", "out").model
    for name, start in (("b", 100), ("a", 0)):
        write(name, np.arange(start, start + 100))
        result = dpca.reduce("src", "out", refit="never")
    order = result.to_pandas().id if keep else np.arange(300)
    assert result.version == ("v1" if keep else "v3")
    assert sorted(order) == list(range(300))
    assert_allclose(result.scores, model.transform(x[order]), atol=1e-12)
    assert_reduces(dpca.reduce("src", "out"), x)


@pytest.mark.parametrize("refit", ["always", "never"])
@pytest.mark.parametrize("change", ["added", "dropped", "renamed"])
def test_changed_columns_leave_dest_as_it_was(refit, change):
    frame = pd.DataFrame(columns(rows()))
    dpca.reduce(parquet("t.parquet", frame), "out")
    before = snapshot("out")
    changed = {
        "added": frame.assign(more=1.5),
        "dropped": frame.drop(columns="f1"),
        "renamed": frame.rename(columns={"f1": "g"}),
    }
    with pytest.raises(
        dpca.InputError, match="columns of t.parquet are not those of out/v1.*(more|f1)"
    ):
        dpca.reduce(parquet("t.parquet", changed[change]), "out", refit=refit)
    assert snapshot("out") == before


def test_never_does_not_refit_for_a_changed_setting():
    dpca.reduce(store(rows()), "out", components=2)
    assert not dpca.reduce("x.zarr", "out", refit="never").is_new
    with pytest.raises(dpca.InputError, match="fitted with components"):
        dpca.reduce("x.zarr", "out", refit="never", components=3)


def test_on_drift_appends_until_the_rows_drift(cli):
    days = [night(0, 2000)]
    dpca.reduce("src", "out", refit="on-drift")
    days.append(night(1, 500))
    assert dpca.reduce("src", "out", refit="on-drift").run["action"] == "append"
    days.append(rows(500, 4, seed=2) + [0, 0, 5, 0])
    parquet("src/day=2/p.parquet", columns(days[2], id=np.arange(500)))
    shutil.copytree("out", "gated", symlinks=True)
    for _ in range(2):  # a retry does not turn the gate green
        run = cli("reduce", "src", "gated", "--refit", "never", "--fail-on-drift")
        assert run.status == 3
        assert "Most changed: column 'f2'" in run.out
    assert dpca.open("gated").rows == 3000
    for dest in ("out", "gated"):
        result = dpca.reduce("src", dest, refit="on-drift")
        assert result.version == "v2"
        assert_reduces(result, np.vstack(days))


def test_a_rolling_window_judges_only_its_new_rows():
    for day in range(20):
        night(day, 200)
    dpca.reduce("src", "out")
    shutil.rmtree("src/day=0")
    parquet("src/day=20/p.parquet", columns(rows(200, 4) * [1, 0, 1, 1], id=np.arange(200)))
    verdict = dpca.reduce("src", "out", refit="never").drift
    assert (verdict["drifted"], verdict["rows"]) == (True, 200)


def test_a_kept_model_keeps_its_options():
    night(0, 2000)
    dpca.reduce("src", "default")
    assert not dpca.reduce("src", "default", refit="never", threshold=0.9).is_new
    with pytest.raises(dpca.InputError, match="fitted with columns"):
        dpca.reduce("src", "default", refit="never", columns="f0,f1")
    dpca.reduce("src", "out", components=2, whiten=True)
    parquet("src/day=1/p.parquet", columns(rows(500, 4) + 5, id=np.arange(500)))
    result = dpca.reduce("src", "out", refit="on-drift")
    assert (result.version, result.model.n_components, result.model.whiten) == ("v2", 2, True)


def test_small_files_are_not_read_again(monkeypatch):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**24)
    for day in range(28):
        parquet(f"src/part.{day}.parquet", columns(rows(300, 64, "f4", seed=day, decay=0.95)))
        if day >= 23:
            assert dpca.reduce("src", "out").run["rows_read"]["fit"] == 300 or day == 23


def test_slices_of_a_data_frame_append():
    frame = pd.DataFrame(columns(rows()))
    os.mkdir("src")
    for start in (0, 100, 200):
        frame[start : start + 100].to_parquet(f"src/{start}.parquet")
        result = dpca.reduce("src", "out", refit="never")
    assert (result.version, result.rows) == ("v1", 300)


@pytest.mark.parametrize(
    ("refit", "results", "action", "fitted", "projected"),
    [
        ("always", "parquet", "fit", 1, 10),
        ("never", "parquet", "project", 0, 10),
        ("never", "delta", "project", 0, 1),
        ("on-drift", "parquet", "project", 0, 10),
    ],
)
def test_the_night_on_the_architecture_page(monkeypatch, refit, results, action, fitted, projected):
    monkeypatch.setattr(sizing, "BLOCK_BYTES", 2**19)  # so that these files count as large
    size = 20_000
    options = {"refit": refit, "format": results}

    def write(day):
        ids = np.arange(day * size, (day + 1) * size)
        x = np.random.default_rng(day).normal(size=(size, 4)) / np.arange(1, 5)
        parquet(f"t/{day:02}.parquet", columns(x, id=ids))

    for day in range(10):
        write(day)
    dpca.reduce("t", "out", **options)
    Path("t/03.parquet").unlink()
    write(10)
    result = dpca.reduce("t", "out", **options)
    assert (result.version, result.run["action"]) == ("v2", action)
    assert result.run["rows_read"] == {"fit": fitted * size, "scores": projected * size}
    assert action == "fit" or result.drift["rows"] == size
