"""Which rows are fitted: a condition, a sample, and weights."""

from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from deltalake import DeltaTable, write_deltalake
from helpers import assert_fits, columns, ocean, parquet, refused, rows, store
from numpy.testing import assert_allclose
from raw_tables import NUMBERS, assert_agrees, by_numpy, files, table

import dpca

BEFORE = "event_ts < '2026-01-10'"


def fitted(source, where, **options):
    return dpca.fit(source, fit_where=where, columns=NUMBERS, components=2, **options)


CONDITIONS = {
    "Event_TS between date '2026-01-03' and '2026-01-09 06:00'": lambda t: t.event_ts.between(
        "2026-01-03", "2026-01-09 06:00"
    ),
    "country <> 'xx' or id = 7": lambda t: (t.country.notna() & (t.country != "xx")) | (t.id == 7),
    'country is null or "id" in (3, 300) -- a remark': lambda t: (
        t.country.isna() | t.id.isin([3, 300])
    ),
    "not (id >= 90) and day(event_ts) <> 2": lambda t: (t.id < 90) & (t.event_ts.dt.day != 2),
    "f0 > 2 and lower(country) like 'f%'": lambda t: (t.f0 > 2) & (t.country == "FR"),
    "coalesce(country, 'none') = 'none'": lambda t: t.country.isna(),
    "paid and not id > 300 or paid = false and id < 9": lambda t: (
        (t.paid & (t.id <= 300)) | (~t.paid & (t.id < 9))
    ),
    "paid = 'true' and event_ts < make_date(2026, 1, 9)": lambda t: t.paid & (t.id < 192),
    "event_ts <= '2026/01/09' and (tier = 1 or tier > 9)": lambda t: (t.id <= 192) & (t.tier != 2),
    "100 > id or tier > f1": lambda t: (t.id < 100) | (t.tier > t.f1),
}


@pytest.mark.parametrize("where", CONDITIONS)
def test_a_condition_in_every_format(where):
    frame = table(gaps=0.05).assign(paid=lambda t: t.id % 3 == 0)
    frame.loc[:79, "country"] = frame.country.where(frame.country.isna(), "xx")
    truth = by_numpy(frame, CONDITIONS[where](frame), missing="mean")
    frame.to_csv("t.csv", index=False)
    write_deltalake("delta", frame, partition_by="country")
    frame.to_parquet("hive", partition_cols="country", row_group_size=16)
    aware = frame.assign(event_ts=frame.event_ts.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    for source in (files(aware, 2, row_group_size=20), "t.csv", "delta", "hive", frame):
        model = fitted(source, where, missing="mean")
        assert_agrees(model, model.transform(frame), truth)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_condition_and_weights_on_an_arrays_carried_columns(lazy):
    data = ocean(120).assign_coords(w=("time", np.arange(120) % 3))
    data.chunk(time=25).to_zarr("x.zarr")
    source, where = xr.open_zarr("x.zarr") if lazy else "x.zarr", "time < '2026-03-01'"
    options = {"fit_where": f"{where} and ship <> 's1'", "weights": "w", "ddof": 0}
    result = dpca.reduce(source, "out", **options)
    x = np.delete(data.sst.values.reshape(120, -1), 1, axis=1)
    assert_fits(result.model, np.repeat(x[2:59:3], 2, axis=0), ddof=0)
    assert (result.rows, result.run["rows_read"]["fit"]) == (120, 100)


def test_what_cannot_match_is_not_read():
    frame = table(1000).drop(columns="country")
    frame.assign(day=frame.id // 500).to_parquet("t", partition_cols="day", row_group_size=50)
    first, second = sorted(Path("t").rglob("*.parquet"))
    result = dpca.reduce("t", "out", fit_where="day = 0 and id % 500 < 100", exclude="w")
    assert result.run["rows_read"] == {"fit": 100, "scores": 1000}

    for file, group in ((first, 2), (second, 0)):  # all their pages from there on
        start = pq.read_metadata(file).row_group(group).column(0).dictionary_page_offset
        data = bytearray(file.read_bytes())
        stop = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        data[start:stop] = bytes(stop - start)
        file.write_bytes(data)
    where = "event_ts < '2026-01-05 04:00' and day in (0, 7)"
    assert_fits(fitted("t", where), frame[NUMBERS][:100])


@pytest.mark.parametrize("kind", ["parquet", "delta", "zarr"])
def test_new_rows_outside_the_condition_cause_no_refit(kind):
    def add(frame):
        if kind == "zarr":
            times = {"event_ts": ("row", frame.event_ts.values)}
            data = xr.Dataset({"x": (("row", "f"), frame[NUMBERS].values)}, times)
            data.to_zarr("t", **{"append_dim": "row"} if Path("t").exists() else {})
        elif kind == "delta":
            write_deltalake("t", frame, mode="append")
        else:
            files(frame, 1, first=len(list(Path().glob("t/*"))))

    options = {"fit_where": BEFORE, "columns": None if kind == "zarr" else NUMBERS}
    add(table(300))
    first = dpca.reduce("t", "out", **options)
    for night in (300, 330):
        add(table(30, first=night))
        result = dpca.reduce("t", "out", **options)
        assert (result.version, result.run["rows_read"]["fit"]) == ("v1", 0)
        assert "the model stays" in result.run["reason"]
    if kind == "delta":
        DeltaTable("t").delete("id = 299")
        assert dpca.reduce("t", "out", **options).model.id == first.model.id
        DeltaTable("t").delete("id = 1")
    else:
        add(table(1, first=5, seed=1))
    assert dpca.reduce("t", "out", **options).model.n_samples == 215 + 2 * (kind != "delta")


def test_rows_that_changed_under_a_kept_model_are_not_forgotten():
    options = {"fit_where": BEFORE, "columns": NUMBERS}
    dpca.reduce(files(table()), "out", **options)
    files(changed := table(seed=1))
    dpca.reduce("t", "out", refit="never", **options)
    files(table(30, first=400), 1, first=4)
    assert_fits(dpca.reduce("t", "out", **options).model, changed[NUMBERS][:216])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("evnt_ts < '2026-01-10'", "'evnt_ts'.*Did you mean 'event_ts'"),
        ("id < ", "syntax error"),
        ("id < 5; drop table t", "Cannot use `fit_where`"),
        ("true) from read_csv('t.csv') where (true", "Cannot use `fit_where`"),
        ("__import__('os').mkdir('out')", "Cannot use `fit_where`"),
        ("id in (select 1)", "beyond one row"),
        ("id > avg(id)", "Cannot use `fit_where`"),
        ("random() < 0.5", "random gives another value each time.*`fit_rows`"),
        ("event_ts > current_date - 90", "another value each time"),
        ("id + 1", "not true or false"),
        ("'id' < '5'", "names no column"),
        ("country = 'fr'", "0 rows of the 400.*letter case"),
        ("country < '2026-01-01'", "must read as '2026-10-01'"),
        ("event_ts < '10/01/2026'", "must read as '2026-10-01'"),
        pytest.param("(" * 20_000 + "id > 1" + ")" * 20_000, "Cannot use", id="nested"),
        pytest.param("id" + " + 1" * 900 + " > 1", "Cannot use", id="deep"),
    ],
)
def test_a_condition_is_refused(where, message):
    refused(message, files(table()), fit_where=where)


def test_text_is_compared_as_the_dates_and_numbers_that_it_holds():
    frame = table().assign(month=lambda t: (t.id // 30).map("{:02}".format))
    frame.assign(event_ts=frame.event_ts.dt.strftime("%Y-%-m-%-dT%H:%M:%S")).to_csv("t.csv")
    assert (fitted("t.csv", BEFORE).n_samples, fitted("t.csv", "month < 3").n_samples) == (216, 90)
    assert fitted("t.csv", "month = '00' or month = 2 or month like '1%'").n_samples == 160
    for literal in ("20260110", "10.01.2026"):
        refused("must read as '2026-10-01'", "t.csv", fit_where=f"event_ts < '{literal}'")
    frame.assign(event_ts=frame.event_ts.dt.strftime("%d/%m/%y")).to_csv("t.csv")
    refused("01/01/26.*must read as '2026-10-01'", "t.csv", fit_where=BEFORE)
    long = frame.assign(account=(2**60 + frame.id).astype(str))
    assert fitted(long, f"account <> {2**60}").n_samples == 399


def test_a_column_that_only_chooses_the_rows_is_no_feature():
    frame = table()[NUMBERS].assign(holdout=np.arange(400) // 300)
    assert dpca.fit(frame, fit_where="holdout = 0").feature_names == tuple(NUMBERS)
    with pytest.warns(UserWarning, match="'holdout'.*`exclude`"):
        dpca.fit(frame, fit_where="holdout < 1")


def test_drift_outside_the_condition_refits_nothing():
    options = {"fit_where": BEFORE, "columns": NUMBERS}
    dpca.reduce(files(table()), "out", **options)
    files(table(300, first=90_000), 1, first=4)
    for refit in ("on-drift", "on-drift", "always"):
        result = dpca.reduce("t", "out", refit=refit, **options)
        assert (result.version, result.drift["drifted"]) == ("v1", True)
    assert dpca.reduce("t", "out", anomaly=True, **options).drift == result.drift


def in_clusters(n=200_000):
    """Sorted, so that any one stretch is far from the whole."""
    centres = 5 * rows(10, 6, seed=5, decay=0.8)
    return rows(n, decay=0.9) + np.repeat(centres, n // 10, axis=0)


@pytest.mark.parametrize("kind", ["zarr", "npy", "parquet", "dask"])
def test_a_sample_is_spread_reads_little_and_says_what_it_cost(kind, cli):
    x = in_clusters()
    np.save("npy.npy", x)
    sources = {
        "zarr": lambda: store(x, chunks=(1000, 6)),
        "npy": lambda: "npy.npy",
        "parquet": lambda: files(pd.DataFrame(columns(x)), 7, row_group_size=500),
        "dask": lambda: da.from_array(x, (700, 6)),
    }
    result = dpca.reduce(source := sources[kind](), "out", components=2, fit_rows=30_000)
    model, centred = result.model, x - x.mean(axis=0)
    assert 27_000 < model.n_samples <= result.run["rows_read"]["fit"] < 50_000
    assert_allclose(model.explained_variance, dpca.fit(x, components=2).explained_variance, 0.15)
    retained = np.sum((centred @ model.components.T) ** 2) / np.sum(centred**2)
    assert result.run["fit"]["population"] == {"rows": len(x), "retained": pytest.approx(retained)}
    assert f"retains {retained:.2%}" in cli("inspect", "out").out
    assert f"<b>{retained:.1%}" in Path("out/v1/report.html").read_text()
    assert (
        dpca.fit(source, components=2, fit_rows=30_000, memory="8MB").n_samples == model.n_samples
    )


def test_a_sample_of_uneven_files_in_a_cycle_is_fair():
    x, sizes = np.zeros((0, 2)), [3000, 100, 100, 100] * 50
    for number, size in enumerate(sizes):
        block = rows(size, 2, seed=number) + [10 * (number % 4 == 0), 10 * (number % 4 == 1)]
        files(pd.DataFrame(columns(block)), 1, first=number)
        x = np.vstack([x, block])
    model = dpca.fit("t", fit_rows=20_000)
    assert_allclose(model.mean, x.mean(axis=0), atol=0.45)


def test_a_sample_of_the_rows_that_match():
    frame = table(40_000)
    model = fitted(files(frame, row_group_size=200), "country = 'FR' and id >= 8000", fit_rows=2000)
    assert 1800 < model.n_samples < 2200
    assert_allclose(model.mean, frame.query("country == 'FR' and id >= 8000")[NUMBERS].mean(), 0.05)
    frame["w"] = 1.0 * (frame.id % 20 == 0)
    assert 900 < fitted(frame, None, weights="w", fit_rows=1000).n_samples < 1100
    assert 900 < dpca.PCA(fit_rows=1000).fit(frame[NUMBERS], None, frame.w).n_samples_ < 1100
    assert fitted(frame, BEFORE, fit_rows=10**6).n_samples == 216


def test_weights_are_numpys_and_whole_ones_repeat_rows():
    x, w = rows() + 1e6, np.random.default_rng(0).integers(0, 4, 300)
    frame = pd.DataFrame(columns(x, w=w))
    result = dpca.reduce(frame, "out", weights="w", components=3)
    variances = np.linalg.eigvalsh(np.cov(x - 1e6, rowvar=False, aweights=w))[::-1]
    assert_allclose(result.model.explained_variance, variances[:3], rtol=1e-9)
    assert list(result.to_pandas().dropna().w) == list(w)
    assert_fits(dpca.fit(frame, weights="W", ddof=0), np.repeat(x, w, axis=0), ddof=0)
    assert_fits(dpca.fit(np.c_[x, w], weights=6, ddof=0), np.repeat(x, w, axis=0), ddof=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram"])
def test_weights_that_fall_away_over_hundreds_of_orders(solver):
    frame = table(gaps=0.2).assign(w=np.exp(2.0 * np.minimum(np.arange(-370, 30), 0)))
    frame.loc[:50, "f0"] += 1e9
    options = {"weights": "w", "missing": "mean"}
    model = dpca.fit(files(frame, 8), columns=NUMBERS, components=3, solver=solver, **options)
    assert_agrees(model, model.transform(frame), by_numpy(frame, **options))


@pytest.mark.parametrize(("weight", "word"), [(-1, "-1.0"), (np.nan, "missing"), (np.inf, "inf")])
def test_a_wrong_weight_is_located(weight, word):
    frame = table()
    frame.loc[307, "w"] = weight
    refused(f"weight at row 7 of t/003.parquet, column 'w', is {word}", files(frame), weights="w")
    frame.to_csv("t.csv", index=False)
    refused(f"weight at line 309 of t.csv, column 'w', is {word}", "t.csv", weights="w")
    with pytest.raises(dpca.InputError, match=f"weight at row 307 of the array is {word}"):
        dpca.PCA().fit(frame[NUMBERS], sample_weight=frame.w)
    assert fitted("t", BEFORE, weights="w").n_samples == np.count_nonzero(frame.w[:216])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "country"}, "'country'.*a weight is a number"),
        ({"weights": "f*"}, "matches f0, f1"),
        ({"weights": "none"}, "0 rows to fit on.*Check the weights"),
        ({"weights": "one"}, "lies on one row"),
        ({"weights": "tier", "categorical": "tier"}, "both name tier"),
        ({"exclude": "tier", "categorical": "tier"}, "both name tier"),
        ({"fit_rows": 3, "components": 3}, "too few"),
    ],
)
def test_what_makes_no_sense(options, message):
    frame = table().assign(none=0, one=lambda t: 1 + 1e12 * (t.id == 5))
    refused(message, frame, **options)


def test_rows_that_were_not_chosen_are_no_loss():
    frame = table(gaps=0.02)
    assert fitted(frame, "id < 40", missing="drop").n_samples == len(frame[NUMBERS][:40].dropna())
    frame.loc[:30, "f0"] = np.nan
    refused("would lose 3. of the 40 rows", frame, fit_where="id < 40", missing="drop")


@pytest.mark.parametrize("kind", ["naive", "utc", "text"])
def test_a_time_in_a_condition_keeps_its_offset(kind):
    hours = pd.Series(pd.date_range("2026-01-01", periods=48, freq="h"))
    times = {"naive": hours, "utc": hours.dt.tz_localize("UTC"), "text": hours.astype(str)}
    frame = pd.DataFrame(columns(rows(48, 3), ts=times[kind]))
    assert dpca.fit(frame, fit_where="ts < '2026-01-02T00:00:00-08:00'").n_samples == 32


@pytest.mark.parametrize("clock", ["now()", "ago(INTERVAL 1 DAY)", "pg_postmaster_start_time()"])
def test_no_condition_reads_the_clock(clock):
    refused("`fit_where`", table(), fit_where=f"event_ts < {clock}")


def test_arithmetic_on_padded_partition_keys():
    x = rows(90, 3)
    for month in (1, 2, 10):
        parquet(f"t/year=2026/month={month:02}/0.parquet", columns(x * month))
    model = dpca.fit("t", fit_where="year * 100 + month <= 202602")
    assert_fits(model, np.vstack([x, 2 * x]))
