"""What is made of the values: gaps, levels, logarithms, feature weights, and no centring."""

import csv
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import assert_fits, columns, lists, ocean, parquet, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal
from raw_tables import CATEGORIES, NUMBERS, assert_agrees, by_numpy, files, table

import dpca

MIXED = {"columns": NUMBERS, "categorical": CATEGORIES}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram"])
def test_gaps_in_a_sorted_store_far_from_zero(solver):
    x = rows(600) + np.linspace(0, 50, 600)[:, None] * [1, 0, -1, 0, 0, 0]
    x[np.random.default_rng(0).random(x.shape) < [0.5, 0.02, 0.9, 0, 0, 0.99]] = np.nan
    x[:250, 1] = x[400:, 2] = x[100:170] = np.nan
    x = (x + 1e6) - 1e6
    filled = np.where(np.isnan(x), np.nanmean(x, axis=0), x)[~np.isnan(x).all(axis=1)]
    model = dpca.fit(store(x + 1e6), missing="mean", solver=solver, components=5)
    assert_fits(model, filled)


def test_float32_products_beside_a_block_with_gaps():
    x = rows(400_000, 16, "f4", decay=0.9)
    x[-5000::3, 2] = np.nan
    result = dpca.reduce(x, "out", missing="mean", components=4)
    assert result.model.precision == "float32"
    assert_fits(result.model, np.where(np.isnan(x), np.nanmean(x, 0, float), x), rtol=1e-6)


@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_a_model_remembers_what_to_do_with_gaps(missing):
    x = rows()
    dpca.fit(x, "model.npz", missing=missing)
    x[5, 2] = np.nan
    model = dpca.load_model("model.npz")
    filled = np.where(np.isnan(x), model.mean, x)
    expected = model.transform(filled)
    expected[5] *= np.nan if missing == "drop" else 1
    assert_allclose(model.transform(x), expected, atol=1e-12)
    assert_allclose(dpca.transform(x, "out", "model.npz").scores, expected, atol=1e-12)
    back = dpca.reconstruct(x, "back", model).reconstructed
    assert_allclose(back, model.inverse_transform(expected), atol=1e-12)
    with pytest.raises(dpca.InputError, match="row 5"):
        model.transform(x, missing="error")


@pytest.mark.parametrize("ddof", [0, 1])
def test_standardized_levels_are_famd(ddof):
    import prince

    frame = table().assign(size=lambda t: pd.qcut(t.f2, 3, ["S", "M", "L"]))
    x, categorical = frame[[*NUMBERS, *CATEGORIES, "size"]], [*CATEGORIES, "size"]
    theirs = prince.FAMD(n_components=5, engine="scipy", categorical_columns=categorical).fit(x)
    model = dpca.fit(x, categorical=categorical, standardize=True, components=5, ddof=ddof)
    assert_allclose(model.explained_variance, theirs.eigenvalues_)
    assert_allclose(100 * model.explained_variance_ratio, theirs.percentage_of_variance_)
    scores = model.transform(x) * np.sqrt(400 / (400 - ddof))
    assert_allclose(np.abs(scores), np.abs(theirs.row_coordinates(x)), atol=1e-9)
    assert list(model.loadings().index[4:]) == [
        *("country=DE", "country=FR", "country=NA", "country=xx"),
        *("tier=1", "tier=2", "tier=10", "size=L", "size=M", "size=S"),
    ]


def test_levels_are_the_same_however_they_are_stored():
    frame = table(gaps=0.03).assign(paid=lambda t: t.id % 3 == 0)
    options = MIXED | {"categorical": [*CATEGORIES, "paid"], "missing": "mean", "components": 3}
    first = dpca.fit(frame, **options)
    spaced = frame.assign(country=" " + frame.country)
    spaced.to_csv("t.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)  # bare, NA would be a gap
    frame.to_parquet("hive", partition_cols=["country", "tier"])
    typed = frame.astype({"country": "category", "tier": float}).rename(columns=str.upper)
    data = xr.Dataset({"x": (("row", "f"), frame[NUMBERS].values)}, {"f": NUMBERS})
    beside = {name: ("row", frame[name].to_numpy()) for name in options["categorical"]}
    for source in (
        "t.csv",
        "hive",
        files(typed),
        pl.from_pandas(frame),
        data.assign_coords(beside),
    ):
        model = dpca.fit(source, **options)
        assert_allclose(model.explained_variance, first.explained_variance)
        assert_allclose(np.sort(first.transform(source), 0), np.sort(first.transform(frame), 0))


@pytest.mark.parametrize(
    "levels",
    [
        [12345678901, 12345678902, 3],
        [1e-5, 0.1, 1e10],
        np.array([1e-5, 0.1, 7], "f4"),
        pd.date_range("2026-01-01", periods=3, freq="5h", tz="Europe/Paris"),
        [uuid.UUID(int=number) for number in range(3)],
    ],
)
def test_levels_of_other_types(levels):
    frame = table()[NUMBERS].assign(c=pd.Series(levels).take(np.arange(400) % 3).array)
    pca = dpca.PCA(3, categorical=frame.columns[4:], missing="mean").fit(frame)
    expected = pca.transform(frame)
    assert (pca.n_features_in_, len(pca.model_.categories["c"])) == (5, 3)
    frame.assign(c=frame.c.mask(frame.index == 399)).to_csv("t.csv", index=False)
    assert_allclose(pca.model_.transform("t.csv")[:399], expected[:399], atol=1e-12)
    assert_allclose(pca.to_sklearn().transform(frame), expected, atol=1e-12)
    with pytest.raises(dpca.InputError, match="log1p has changed"):
        pca.set_params(log1p=True).partial_fit(frame)


def test_codes_in_the_columns_of_an_array():
    frame = table()
    x = frame[["f0", "tier", "f1"]].to_numpy()
    pca = dpca.PCA(2, categorical=[1]).fit(x)
    truth = by_numpy(frame, numbers=["f0", "f1"], categorical=["tier"])
    assert_allclose(pca.explained_variance_, truth.variances[:2])
    assert pca.model_.feature_names == ("0", "2", "1=1", "1=2", "1=10")
    assert_allclose(np.abs(pca.transform(x)), np.abs(truth.scores[:, :2]), atol=1e-12)
    assert_allclose(pca.to_sklearn().transform(x), pca.transform(x), atol=1e-12)
    assert_allclose(pca.model_.transform(x[0]), pca.transform(x)[0])


def test_only_levels():
    frame = table()[["id", *CATEGORIES]]
    options = {"categorical": CATEGORIES, "standardize": True}
    result = dpca.reduce(files(frame), "out", components=2, anomaly=True, **options)
    assert_agrees(result.model, result.scores.compute(), by_numpy(frame, numbers=[], **options))
    assert_allclose(dpca.transform(table(), "new", "out").scores, result.scores)


def test_an_unseen_level_is_none_of_the_known_and_is_counted(cli):
    frame, options = table(), {"categorical": CATEGORIES, "standardize": True}
    frame.loc[[300, 390], "country"] = "KP"
    truth = by_numpy(frame, frame.id < 300, **options)
    result = dpca.reduce(files(frame), "out", fit_where="id < 300", columns=NUMBERS, **options)
    assert_agrees(result.model, result.scores.compute(), truth)
    assert result.run["unseen_levels"] == {"country": 2}
    assert "known ones: country in 2 rows" in cli("transform", "t", "new", "--model", "out").out
    assert list(result.to_pandas())[:3] == ["id", "event_ts", "w"]


def test_a_column_of_new_levels_is_drift():
    frame = table(3000, countries=[f"C{number}" for number in range(40)]).assign(f2=lambda t: t.f3)
    dpca.reduce(files(frame[:2000]), "out", **MIXED)
    files(frame[2000:2500], 1, first=4)
    assert not dpca.reduce("t", "out", refit="never", **MIXED).drift["drifted"]
    files(frame[2500:].assign(country=frame.country.str.lower()), 1, first=5)
    verdict = dpca.reduce("t", "out", refit="never", **MIXED).drift["verdict"]
    assert "its column is missing or has a new level in 100% of rows" in verdict


def test_levels_that_cannot_be():
    frame = table(9000).assign(
        email=lambda t: t.id.astype(str), late=lambda t: t.id * (t.id > 6500)
    )
    refused("'email' has 8,192 levels.*as an id", frame, categorical="country,email")
    assert dpca.fit(files(frame, 9), categorical="late", components=1).n_features > 2500
    refused(
        "'e'.*a category is one value", parquet("e.parquet", {"e": lists(rows())}), categorical="e"
    )
    refused("'c'.*Convert it to text", table().assign(c=pd.Interval(0, 1)), categorical="c")
    banded = dpca.fit(table().assign(c=lambda t: pd.cut(t.f0, [-99, 0, 99])), categorical="c")
    assert banded.categories == {"c": ["(-99, 0]", "(0, 99]"]}
    refused("grid", ocean(), categorical="ship")
    frame.loc[77, "country"] = ""
    refused("row 77 of the table, column 'country'.*level of its own", frame, categorical="country")
    with pytest.raises(dpca.InputError, match="'country', which the table does not have"):
        dpca.fit(table(), **MIXED).transform(frame[NUMBERS])


@pytest.mark.parametrize("form", ["parquet", "zarr", "delta"])
def test_reconstruction_undoes_what_it_can(form):
    frame = table(gaps=0.02)
    options = {"log1p": True, "standardize": True, "feature_weights": "f1=3", "missing": "mean"}
    dpca.reduce(files(frame), "out", threshold=1, **MIXED, **options)
    back = dpca.reconstruct("out", "back", "out", format=form).to_pandas()
    assert_allclose(back[NUMBERS].where(frame.notna()), frame[NUMBERS], atol=1e-9)
    assert list(back.country) == list(frame.country.fillna("(missing)"))
    assert list(back.tier) == list(frame.tier.astype(str))


def test_log1p_of_float32_far_from_zero_and_of_integers():
    x = (1e6 + 30 * rows()).astype("f4")
    assert_fits(dpca.fit(x, log1p=True, components=3), np.log1p(x.astype(float)))
    counts = np.random.default_rng(0).integers(-128, 127, (300, 4), "i1")
    model = dpca.fit(counts, log1p=True, components=4, missing="mean")
    assert_fits(model, np.sign(counts) * np.log1p(np.abs(counts.astype(float))))
    for each in (model, model.to_sklearn()):
        assert_allclose(each.inverse_transform(each.transform(counts)), counts, atol=1e-9)


@pytest.mark.parametrize("solver", ["auto", "tsqr", "gram", "randomized"])
def test_uncentred_a_constant_counts_and_the_rank_reaches_n(solver, cli):
    x = np.c_[rows(5, 8, decay=0.9), np.full(5, 3.0)]
    flags = "--no-center", "--components", 5, "--solver", solver
    assert "not centred" in cli("reduce", store(x), "out", *flags).out
    result = dpca.open("out")
    assert_allclose(result.model.explained_variance, np.linalg.svd(x)[1] ** 2 / 4)
    assert_allclose(result.model.inverse_transform(result.scores.compute()), x)
    cosines = np.linalg.norm(result.model.loadings().to_numpy().T, axis=0)
    assert_allclose(cosines, 1)
    assert result.run["constant_columns"] == []


def test_uncentred_rows_drift_only_when_they_move():
    x = rows(3000) + 1e5
    dpca.fit(x[:2000], "model.npz", center=False, components=3)
    assert not dpca.transform(x[2000:], "a", "model.npz").drift["drifted"]
    moved = dpca.transform(x[2000:] + [2 * x[:, 0].std(), 0, 0, 0, 0, 0], "b", "model.npz")
    assert "column 0 (mean up by 2" in moved.drift["verdict"]


@pytest.mark.parametrize(
    "given",
    [
        "f0=2, F2=0.5",
        {"f0": 2, "f2": 0.5},
        "2,1,0.5,1",
        np.array([2, 1, 0.5, 1]),
        pd.Series({"f0": 2, "f2": 0.5}),
    ],
)
def test_feature_weights_by_name_or_position(given):
    x = rows(300, 4)
    model = dpca.fit(pd.DataFrame(columns(x)), feature_weights=given)
    assert_fits(model, x * [2, 1, 0.5, 1])
    scores = (x - model.mean) / model.scale @ model.components.T
    assert_allclose(model.loadings().to_numpy().T[0], np.corrcoef(scores[:, 0], x.T)[0, 1:])


def test_coslat_with_a_pole_and_land():
    data = ocean().assign_coords(lat=[10.0, 60.0, 90.0])
    result = dpca.reduce(data.transpose("time", "lon", "lat"), "out", feature_weights="CosLat")
    weighted = (data.sst * np.sqrt(np.cos(np.radians(data.lat)))).values.reshape(60, -1)
    assert_fits(result.model, np.delete(weighted, 1, axis=1))
    back = dpca.reconstruct("out", "back", "out").reconstructed
    assert_allclose(back[0, :, 2], data.sst[:, 2].mean("time"))
    assert_array_equal(result.model.loadings().to_numpy().T[:, 2::3], 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("coslat", "latitude"),
        ("1,2", "2 values.*4 features"),
        ("f0=-1", "should be 0, or from"),
        ("f0=two", "should be coslat, or numbers"),
        ("g0=2", "'g0'"),
        ("f*=0", "all zero"),
    ],
)
def test_feature_weights_that_cannot_be(given, message):
    refused(message, table()[NUMBERS], feature_weights=given)


def test_units_that_plainly_differ_are_pointed_out(cli):
    source = files(pd.DataFrame(columns(rows(decay=1) * [3e4, 2e4, 2e4, 1, 1, 10])))
    assert "times that of f" in cli("reduce", source, "out").err
    assert "use <code>standardize=True</code>" in Path("out/v1/report.html").read_text()
    assert "different units" not in cli("reduce", source, "out", "--standardize").err
    assert "different units" not in cli("reduce", store(rows()), "even").err


def test_a_level_that_ends_in_nul():
    frame = pd.DataFrame(columns(rows(60, 2), country=["DE\0", "USA"] * 30))
    first = dpca.reduce(frame, "out", categorical="country", components=2)
    model = dpca.load_model("out")
    assert model.feature_names[2:] == ("country=DE\0", "country=USA")
    assert_allclose(model.transform(frame), first.scores.compute())
