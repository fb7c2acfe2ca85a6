"""What dpca guesses about a table rests on evidence, is alike in each format, and can be undone."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_fits, columns, refused, rows

import dpca

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = rows(400, 3)
RANDOM = np.random.default_rng(0)
FEATURES = ("f0", "f1", "f2")


@pytest.fixture(params=["csv", "parquet", "feather"])
def saved(request):
    def save(frame):
        path = f"t.{request.param}"
        options = {} if request.param == "feather" else {"index": False}
        getattr(pd.DataFrame(frame), f"to_{request.param}")(path, **options)
        return path

    return save


NO_MEASURES = {
    "station": 61_617 + np.cumsum(RANDOM.integers(1, 4, 400)),
    "case": np.arange(1, 401),
    "subject": RANDOM.permutation(400) + 1,
    "countdown": np.arange(400, 0, -1),
    "created_on": RANDOM.integers(45_000, 46_000, 400),
    "closed_at": RANDOM.uniform(1.7e9, 1.8e9, 400),
    "ts": RANDOM.integers(1_700_000_000, 1_800_000_000, 400),
}
MEASURES = {
    "Ts": RANDOM.normal(288, 5, 400),
    "IDS": RANDOM.poisson(3, 400),
    "index": RANDOM.normal(100, 5, 400),
    "idx": np.r_[np.full(200, 100.0), RANDOM.normal(100, 5, 200)],
    "ramp": np.r_[np.arange(200.0), RANDOM.normal(size=200)],
    "hours_on": RANDOM.integers(0, 24, 400),
    "day_of_year": np.arange(400) % 365 + 1,
    "drawn": np.r_[RANDOM.permutation(400)[:200], RANDOM.integers(0, 400, 200)],
}


@pytest.mark.parametrize("name", NO_MEASURES)
def test_ids_and_dates_are_set_aside(saved, name):
    path = saved(columns(X, **{name: NO_MEASURES[name]}))
    assert dpca.fit(path).feature_names == FEATURES
    assert dpca.fit(path, columns="*").feature_names == (name, *FEATURES)


@pytest.mark.parametrize("name", MEASURES)
def test_measures_that_resemble_them_are_features(saved, name):
    assert dpca.fit(saved(columns(X, **{name: MEASURES[name]}))).feature_names == (name, *FEATURES)


def test_a_rising_measure_further_right_is_a_feature(saved):
    population = np.cumsum(RANDOM.integers(100, 999, 400))
    assert dpca.fit(saved(columns(X) | {"population": population})).n_features == 4


def test_a_short_table_numbered_from_one(saved):
    assert dpca.fit(saved(columns(X[:5], no=range(1, 6)))).feature_names == FEATURES


@pytest.mark.parametrize(("thousands", "decimal"), [",.", ".,", " ,"])
def test_row_numbers_with_thousands_marks(thousands, decimal):
    orders = [f"{number:,}".replace(",", thousands) for number in range(990, 1390)]
    pd.DataFrame(columns(X, order=orders)).to_csv("t.csv", sep="\t", decimal=decimal, index=False)
    assert dpca.fit("t.csv").feature_names == FEATURES


def test_a_table_of_row_numbers_alone_says_so(saved):
    refused(r"no numeric features.*case \(looks like a row number\)", saved({"case": range(50)}))


def test_a_dest_keeps_a_feature_that_comes_to_look_like_a_row_number(saved):
    path = saved(columns(X, case=MEASURES["day_of_year"]))
    dpca.reduce(path, "out")
    saved(columns(X, case=NO_MEASURES["case"]))
    assert dpca.reduce(path, "out").model.feature_names == ("case", *FEATURES)


def test_addresses_do_not_decide_the_decimal_mark():
    x = RANDOM.integers(1000, 9999, (30, 2)) / 1000
    frame = pd.DataFrame(columns(x, host=[f"192.168.100.{n}" for n in range(200, 230)]))
    frame.to_csv("t.csv", index=False, float_format="%.3f")
    assert_fits(dpca.fit("t.csv"), x)


@pytest.mark.parametrize("other", [["1", "2", "1,2"], ["4.849.728", "1.200.300", "7.000.111"]])
def test_another_column_alone_does_not_settle_the_mark_of_a_tsv(other):
    frame = pd.DataFrame({"grade": RANDOM.uniform(2, 4, 30), "other": other * 10})
    frame.to_csv("t.tsv", sep="\t", index=False, float_format="%.3f")
    refused("'grade'.*decimal=", "t.tsv")


def test_a_count_that_equals_the_sum_of_the_others_is_a_row():
    counts = np.zeros(400, int)
    counts[1], counts[100:105] = 5, 1
    pd.DataFrame(columns(X, claims=counts)).to_csv("t.csv", index=False)
    assert dpca.fit("t.csv").n_samples == 400


def test_totals_can_be_declared_data():
    x = np.vstack([np.abs(X), np.abs(X).sum(axis=0)])
    pd.DataFrame(columns(x)).to_csv("t.csv", index=False)
    with pytest.raises(dpca.InputError, match=r"totals.*rows_are_data") as refusal:
        dpca.fit("t.csv")
    assert "delete" not in str(refusal.value).lower()
    assert_fits(dpca.fit("t.csv", rows_are_data=True), x)


def test_na_is_a_level_only_in_quotes():
    frame = pd.DataFrame(columns(X, country=["DE", "FR", "DE", "NA"] * 100))
    frame.to_csv("bare.csv", index=False)
    frame.to_csv("quoted.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    options = {"categorical": "country", "missing": "drop"}
    assert dpca.fit("bare.csv", **options).n_samples == 300
    assert "country=NA" in dpca.fit("quoted.csv", **options).feature_names


def test_a_model_of_an_earlier_format_keeps_its_bare_level():
    frame = pd.DataFrame(columns(X, country=["DE", "FR", "DE", "NA"] * 100))
    dpca.fit(frame, "model.npz", categorical="country")
    with np.load("model.npz") as stored:
        earlier = {name: stored[name] for name in stored if name != "id_version"}
    np.savez("earlier.npz", **earlier | {"format": 2})
    Path("r.csv").write_text(
        frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).replace('"NA"', "NA")
    )
    model = dpca.load_model("earlier.npz")
    np.testing.assert_allclose(model.transform("r.csv"), model.transform(frame))


def test_one_word_among_numbers_offers_settings_first():
    cylinders = ["rotary", *RANDOM.choice(["4", "6", "8"], 399)]
    pd.DataFrame(columns(X, cylinders=cylinders)).to_csv("t.csv", index=False)
    refused("rotary.*`categorical`.*`exclude`", "t.csv")


def test_scales_that_differ_a_thousandfold_get_a_remark(cli):
    pd.DataFrame(columns(X * [1, 20, 1454])).to_csv("t.csv", index=False)
    said = cli("reduce", "t.csv", "out")
    assert "--standardize" in said.out + said.err


def test_names_with_dots_and_commas(cli):
    frame = pd.DataFrame(X, columns=["Sepal.Length", "Depth, mm", "width"]).assign(w=X[::-1, 0])
    frame.to_csv("t.csv", index=False)
    assert '"Sepal.Length"' in cli("fit", "t.csv", "m.npz", "--fit-where", "Sepal.Length > 1").err
    assert cli("fit", "t.csv", "m.npz", "--exclude", "Depth, mm").status == 0
    assert dpca.load_model("m.npz").feature_names == ("Sepal.Length", "width", "w")


def test_a_long_list_of_features_says_where_the_rest_is(cli):
    pd.DataFrame(columns(rows(100, 30))).to_csv("t.csv", index=False)
    said = cli("reduce", "t.csv", "out")
    assert "feature_names" in said.out + said.err
    assert Path("out/v1/model.npz").exists()


def test_a_row_of_means_is_no_sample():
    table = pd.DataFrame(columns(X[:40]), index=[f"site {n}" for n in range(40)])
    table.loc["All"] = table.mean()
    table.to_csv("t.csv")
    refused("Line 42 .* the means of the others", "t.csv")


def test_a_title_stays_one_when_the_rows_are_data():
    lines = pd.DataFrame(columns(X)).to_csv(index=False)
    Path("t.csv").write_text("Sales" + "," * (len(FEATURES) - 1) + "\n" + lines)
    assert_fits(dpca.fit("t.csv", rows_are_data=True), X)


def test_the_cell_that_is_no_number_is_named():
    p = ["0.48", "<0.05", "<0.01", "n.s."] * (len(X) // 4)
    pd.DataFrame(columns(X, p=p)).to_csv("t.csv", index=False)
    with pytest.raises(dpca.InputError, match=r"such as '<0\.05'"):
        dpca.fit("t.csv", columns=[*FEATURES, "p"])


def test_dotted_dates_are_no_numbers(cli):
    days = pd.date_range("2020-01-01", periods=len(X)).strftime("%d.%m.%Y")
    pd.DataFrame(columns(X, tag=days)).to_csv("t.csv", index=False)
    assert "set aside" not in cli("reduce", "t.csv", "out").err
