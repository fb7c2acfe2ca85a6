"""A bad night reaches no reader, and says why."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from deltalake import DeltaTable, write_deltalake
from helpers import append, assert_fits, columns, parquet, published, rows, snapshot, store
from lakes import batch

import dpca

MODES = ["always", "on-drift", "never"]
D = 8


def day(number, x=None, n=300, file="p"):
    x = rows(n, D, seed=number) if x is None else x
    parquet(f"t/day={number}/{file}.parquet", columns(x, id=10_000 * number + np.arange(len(x))))
    return "t"


def held(*arguments, **options):
    before = published()
    with pytest.raises(dpca.HeldError) as error:
        dpca.reduce(*arguments, "out", hold_on_drift=True, **options)
    assert published() == before
    return str(error.value)


def _as_files(x):
    for number, part in enumerate(np.split(x, range(1000, len(x), 1000))):
        if not Path(f"t/day={number}").exists():
            day(number, part)
    for folder in sorted(Path("t").iterdir())[number + 1 :]:
        shutil.rmtree(folder)
    return "t"


def _resized(x):
    if Path("x.zarr").exists():
        zarr.open_array("x.zarr", mode="r+").resize(x.shape)
        return "x.zarr"
    return store(x, chunks=(10, D))


def _saved(x):
    np.save("x.npy", x)
    return "x.npy"


def _as_csv(x):
    pd.DataFrame(columns(x[::-1])).to_csv("t.csv", index=False)
    return "t.csv"


WRITERS = {
    "files deleted": _as_files,
    "resized": _resized,
    "array written anew": lambda x: store(x.astype("f4"), chunks=(500, D), overwrite=True),
    "file written anew": lambda x: parquet("t.parquet", columns(x)),
    "npy": _saved,
    "csv": _as_csv,
    "in memory": lambda x: x,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_source_that_has_shrunk_is_refused(writer, cli):
    write, x = WRITERS[writer], rows(5000, D)
    dpca.reduce(write(x), "out", whiten=True)
    before, source = published(), write(x[:1000])
    for refit in MODES:
        with pytest.raises(dpca.InputError, match=r"5,000 rows to 1,000.*`max_loss=0\.8`\.$"):
            dpca.reduce(source, "out", refit=refit, keep_versions=1)
    with pytest.raises(dpca.InputError, match="shrunk"):
        dpca.transform(source, "out", "out")
    assert published() == before
    assert dpca.history("out")[-1]["outcome"] == "held"
    assert dpca.reduce(source, "out", max_loss=0.8).rows == 1000


@pytest.mark.parametrize("writer", list(WRITERS)[2:])
@pytest.mark.parametrize("components", [1, 4])
def test_a_batch_that_is_replaced_whole_may_be_any_size(writer, components):
    dpca.reduce(WRITERS[writer](rows(20_000, D)), "out", components=components)
    smaller = WRITERS[writer](rows(500, D, seed=1))
    assert dpca.reduce(smaller, "out", components=components).rows == 500


def test_a_delta_table_that_lost_most_of_each_file_or_was_cut_to_a_few_rows():
    write_deltalake("t", batch(0, 2000))
    dpca.reduce("t", "out")
    DeltaTable("t").delete("id % 5 > 0")
    with pytest.raises(dpca.InputError, match="shrunk"):
        dpca.reduce("t", "out")
    write_deltalake("t", batch(700, 705), mode="overwrite")
    with pytest.raises(dpca.InputError, match=r"`max_loss=1`\."):
        dpca.reduce("t", "out")


@pytest.mark.parametrize("refit", MODES)
def test_held_night_after_night_until_mended(refit):
    for number in range(5):
        day(number)
    first = dpca.reduce("t", "out")
    said = held(day(5, np.full((300, D), 1000.0)), refit=refit)
    assert "Drift in day=5. 100% of these rows have one value throughout." in said
    assert "stuck at one value, mean up by" in said
    assert "day=5" in held(day(6), refit=refit)
    shutil.rmtree("t/day=0")
    assert "are still there" in held("t", refit=refit)
    day(5, np.full((300, D), 999.0))  # so that they are judged anew, among good ones
    for number in range(7, 30):
        day(number)
    assert "Drift in day=5, 300 of the 7,500 new rows." in held("t", refit=refit)
    result = dpca.reduce(day(5), "out", refit=refit, hold_on_drift=True)
    assert result.rows == 8700
    assert (result.model.id == first.model.id) == (refit != "always")
    assert [line["outcome"] for line in dpca.history("out")][1:4] == ["held"] * 3


@pytest.mark.parametrize("refit", MODES)
def test_a_run_without_the_gate_accepts_the_rows(refit):
    dpca.reduce(store(x := rows(2000, D), chunks=(1000, D)), "out")
    append("x.zarr", np.ones((100, D)))
    assert "rows 2,000 to 2,099. 100% of these rows have one value" in held("x.zarr", refit=refit)
    append("x.zarr", x[:900])  # in the same chunk
    held("x.zarr", refit=refit)
    assert dpca.reduce("x.zarr", "out", refit=refit).rows == 3000
    assert not dpca.reduce("x.zarr", "out", refit="never", hold_on_drift=True).is_new
    append("x.zarr", rows(500, D, seed=3))
    assert dpca.reduce("x.zarr", "out", refit=refit, hold_on_drift=True).rows == 3500


def test_good_rows_are_judged_once_and_then_fitted():
    dpca.reduce(day(0, n=2000), "out")
    result = dpca.reduce(day(1), "out", hold_on_drift=True)
    assert_fits(result.model, np.vstack([rows(2000, D), rows(300, D, seed=1)]))
    assert result.run["drift_before_refit"]["rows"] == 300
    assert "new space" in dpca.history("out")[-1]["reason"]


def one_column(change):
    return lambda x: np.column_stack([x[:, :3], change(x[:, 3]), x[:, 4:]])


FAULTS = {
    "all zeros": (np.zeros_like, "100% of these rows are all zeros"),
    "other unit": (one_column(lambda c: 10 * c), "'f3' (1"),
    "shifted": (one_column(lambda c: c + 2 * c.std()), "'f3' (mean up by 2"),
    "lost": (one_column(lambda c: c * np.nan), "'f3' (missing in 100% of rows"),
    "columns swapped": (lambda x: x[:, ::-1], "Most changed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_file_among_many_new_ones(fault):
    change, words = FAULTS[fault]
    dpca.reduce(day(0, n=5000), "out", missing="mean")
    for number in range(1, 41):
        day(number, n=200)
    day(17, change(rows(200, D, seed=99)), file="q")
    said = held("t", refit="never", missing="mean")
    assert "Drift in day=17/q.parquet, 200 of the 8,200 new rows." in said
    assert words in said


def test_a_bad_stretch_of_an_array_and_of_a_first_transform(cli):
    model, x = dpca.fit(rows(5000, D), "m.npz"), rows(6000, D, seed=1)
    x[3000:3100] = 1
    said = cli("transform", store(x, chunks=(100, D)), "out", "--model", "m.npz", "--hold-on-drift")
    assert (said.status, published()) == (3, {})
    assert "Drift in rows 3,000 to 3,099" in said.err
    assert dpca.transform("x.zarr", "out", model).drift["places"] == ["rows 3,000 to 3,099"]


def test_partitions_that_always_differ_raise_no_alarm_unless_they_change():
    def night(number, **changed):
        for place, country in enumerate("abcdefghijkl"):
            x = rows(200, D, seed=100 * number + place) + changed.get(
                country, {"a": 2, "b": -1}.get(country, 0)
            )
            parquet(f"t/day={number}/country={country}/p.parquet", columns(x, id=range(200)))
        return "t"

    night(0), dpca.reduce(night(1), "out")
    for number in (2, 3, 4):
        assert not dpca.reduce(night(number), "out", refit="never", hold_on_drift=True).drift[
            "drifted"
        ]
    assert "Drift in day=5/country=c," in held(night(5, c=6), refit="never")


def test_a_refit_says_how_far_it_turned(cli):
    dpca.reduce(day(0), "out")
    said = cli("reduce", day(1), "out")
    assert "They have turned by at most" in said.out
    assert "v2 are in a new space" in said.err
    assert (
        "This is a different model" in cli("reduce", day(2, np.full((300, D), 1000.0)), "out").out
    )


@pytest.mark.parametrize("refit", ["always", "never"])
def test_new_rows_cannot_hide_among_old_ones_in_a_rewritten_file(refit):
    x = rows(10_000, D)
    pd.DataFrame(columns(x)).to_csv("t.csv", index=False)
    dpca.reduce("t.csv", "out")
    pd.DataFrame(columns(3 * x[:150])).to_csv("t.csv", index=False, header=False, mode="a")
    assert "Drift in t.csv, 150 of the 10,150 new rows" in held("t.csv", refit=refit)

    shutil.rmtree("out")
    write_deltalake("t", batch(0, 1800))
    dpca.reduce("t", "out")
    write_deltalake("t", batch(1800, 2000).set_column(1, "f0", [[1e3] * 200]), mode="append")
    held("t", refit=refit)
    DeltaTable("t").optimize.compact()
    held("t", refit=refit)


def test_some_rows_of_zeros_among_the_rest():
    dpca.reduce(day(0, n=5000), "out")
    x = rows(4000, D, seed=1)
    x[::8] = 0
    assert "12% of these rows are all zeros" in held(day(1, x))


def test_touching_every_file_neither_lifts_a_hold_nor_renews_one():
    def touch():
        for file in Path("t").rglob("*.parquet"):
            file.chmod(file.stat().st_mode ^ 0o020)
        return "t"

    for number in range(20):
        day(number)
    dpca.reduce("t", "out")
    wider = rows(300, D, seed=20)
    held(day(20, 3 * wider - 2 * wider.mean(axis=0)))
    assert "Drift in day=20," in held(touch())
    dpca.reduce("t", "out", refit="never")
    assert "are accepted" in dpca.history("out")[-1]["reason"]
    assert not snapshot("out/.dpca/held")
    assert dpca.reduce(touch(), "out", refit="never", hold_on_drift=True).rows == 6300


def test_one_bad_night_of_the_past_excuses_no_other():
    for number in range(16):
        day(number, np.zeros((300, D)) if number == 3 else None)
    dpca.reduce("t", "out")
    for number in range(16, 31):
        day(number, np.zeros((300, D)) if number == 20 else None)
    assert "Drift in day=20," in held("t")


def test_erasing_a_row_of_one_country_and_a_country_that_is_late():
    def write(number, countries, skip=0):
        for place in countries:
            x = rows(500, D, seed=10 * number + place) + place
            parquet(
                f"t/day={number}/country={place}/p.parquet", columns(x[skip:], id=range(skip, 500))
            )
        return "t"

    dpca.reduce(write(0, range(4)), "out")
    options = {"refit": "never", "hold_on_drift": True}
    assert not dpca.reduce(write(0, [3], skip=1), "out", **options).drift["drifted"]
    assert dpca.reduce(write(1, range(3)), "out", **options).rows == 3499


@pytest.mark.parametrize("levels", [2, 5, 9])
def test_fresh_rows_of_few_possible_values_are_not_taken_for_old_ones(levels):
    random = np.random.default_rng(levels)
    dpca.reduce(random.integers(0, levels, (10_000, 5)), "out")
    assert dpca.reduce(random.integers(0, levels, (3000, 5)), "out").rows == 3000


def test_sorted_files_in_a_rolling_window_are_not_held():
    def night(number):
        x = rows(4000, D, seed=number)
        x[:300] += 3  # a rare class, which comes first
        return day(number, x)

    night(0), night(1), dpca.reduce(night(2), "out")
    for number in range(3, 6):
        shutil.rmtree(f"t/day={number - 3}")
        result = dpca.reduce(night(number), "out", refit="never", hold_on_drift=True)
        assert not result.drift["drifted"]
