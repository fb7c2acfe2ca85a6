"""Which columns are features, and that the choice is seen."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from helpers import assert_fits, assert_reduces, columns, lists, parquet, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.sources.names import is_identifier, is_label

X = np.where(np.arange(160).reshape(40, 4) % 7 == 0, 0, rows(40, 4).round(4))
COUNTS = np.arange(40) * 37 % 500
SPARK = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def spark(row, sparse=True):
    if not sparse:
        return {"type": 1, "values": list(row)}
    at = np.flatnonzero(row)
    return {"type": 0, "size": len(row), "indices": at, "values": row[at]}


def printed(write):
    return [write(row) for row in X]


VECTORS = {
    "list": lists(X),
    "list view": pa.array(X.tolist(), pa.list_view(pa.float64())),
    "spark": pa.array([spark(row, i % 3) for i, row in enumerate(X)], SPARK),
    "spark, dense": pa.array([spark(row, False) for row in X], SPARK),
    "nested": pa.array(X.reshape(40, 2, 2).tolist()),
    "nested, fixed": pa.array(
        X.reshape(40, 1, 2, 2).tolist(), pa.list_(pa.list_(pa.list_(pa.float64(), 2)))
    ),
    "json": printed(lambda row: str(row.tolist())),
    "numpy": printed(lambda row: np.array2string(row, max_line_width=20)),
    "postgres": printed(lambda row: "{" + ",".join(map(str, row)) + "}"),
    "tuple": printed(lambda row: str(tuple(row.tolist()))),
    "numpy scalars": printed(lambda row: str(list(row))),
    "tensor": printed(lambda row: f"tensor({row.tolist()}, device='cuda:0')"),
    "r": printed(lambda row: f"c{tuple(row.tolist())}"),
    "nested json": printed(lambda row: str(row.reshape(2, 2).tolist())),
    "nested numpy": printed(lambda row: str(row.reshape(2, 2))),
}


@pytest.mark.parametrize("kind", VECTORS)
def test_a_vector_column_alone_is_the_features(kind):
    table = pa.table({"clicked": COUNTS % 2, "v": VECTORS[kind], "tokens": COUNTS})
    sources = [table] if kind == "list view" else [table, parquet("t.parquet", table)]
    if isinstance(VECTORS[kind], list):
        table.to_pandas().to_csv("t.csv", index=False)
        sources += ["t.csv", pd.read_csv("t.csv")]
    for index, source in enumerate(sources):
        with pytest.warns(UserWarning, match=r"clicked, tokens \(beside a vector\)"):
            result = dpca.reduce(source, f"out{index}", components=4)
        assert_reduces(result, X)
        assert result.model.feature_shape[-2:] == ((2, 2) if "nested" in kind else (4,))
        assert_array_equal(result.to_pandas().tokens, COUNTS)
    dpca.reconstruct("out0", "back", "out0")
    back = pq.read_table("back/v1/reconstructed.parquet")["v"].to_pylist()
    assert_allclose(back, X.reshape(40, *result.model.feature_shape), atol=1e-12)


@pytest.mark.parametrize("kind", VECTORS)
def test_a_null_vector_is_a_missing_row_wherever_it_is(kind):
    cells = pa.array(VECTORS[kind])
    nulls = pa.nulls(300, cells.type)
    table = pa.table({"n": range(0, 1280, 2), "v": pa.concat_arrays([nulls, cells, nulls])})
    result = dpca.reduce(table, "out", missing="drop", max_loss=1, vector_column="s")
    assert_fits(result.model, X)
    scores = pq.read_table("out/v1/scores.parquet")["s"]
    assert scores.is_null().equals(table["v"].is_null())
    assert_allclose(scores.drop_null().to_pylist(), result.model.transform(X), atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "cell", "message"),
    [
        ("spark", spark(np.ones(5)), "list of 5 values"),
        ("spark", spark(np.ones(4)) | {"indices": [0, 1, 2, 4]}, "index 4 in a vector of 4"),
        ("spark", spark(np.ones(4)) | {"indices": [0]}, "indices and values differ"),
        ("nested", [[1.0], [2.0, 3.0, 4.0]], "list of 1 values"),
        ("json", "[1, 2, 3]", "list of 3 values"),
        ("json", "[1, 2, x, 4]", "'x' in it, which is not a number"),
        ("json", "[1, 2, 3, 4.5", "not a dense list"),
        ("numpy", "[1. 2. ... 4.]", "left out in printing"),
        ("nested json", "[[1, 2, 3], [4]]", "not a dense list"),
    ],
)
def test_an_odd_vector_is_located(kind, cell, message):
    good = pa.array(VECTORS[kind])
    cells = pa.concat_arrays([good[:20], pa.array([None, cell], good.type), good[20:]])
    refused(f"row 21 of the table, column 'v' holds .*{message}", pa.table({"v": cells}))


@pytest.mark.parametrize(
    "write",
    [
        lambda row: f"(4,[0,1],[{row[0]},{row[1]}])",
        lambda row: str(row.tolist()).replace(",", ";").replace(".", ","),
    ],
)
def test_vectors_that_cannot_be_read_are_not_taken_for_labels(write):
    refused("column 'v' holds .*`exclude`", pa.table({"tokens": COUNTS, "v": printed(write)}))


def test_brackets_that_hold_no_vector():
    cells = {"a": "[1] See below", "b": "[2024-01-01]", "c": "(0.5, 5]", "d": "[]", "e": "[a, b]"}
    cells |= {"place": "(40.1, -73.2)", "tags": ["[1]", "[1, 2, 3, 4, 5]"] * 20}
    with pytest.warns(UserWarning, match=r"aside: place, tags \(stored as text"):
        assert_fits(dpca.fit(pd.DataFrame(columns(X, **cells))), X)


@pytest.mark.parametrize("cells", ["4.01D+01", '="40.1"', bytes(64), True, "40 mmol/L", "USD 40.1"])
def test_nothing_that_looks_numeric_is_left_out_without_a_word(cells):
    with pytest.warns(UserWarning, match="aside: odd .*ID_mm"):
        assert_fits(dpca.fit(pd.DataFrame(columns(X, odd=cells, ID_mm=COUNTS))), X)


def test_a_model_takes_only_vectors_of_its_own_shape():
    model = dpca.fit(pa.table({"v": lists(X)}))
    for cells in (lists(rows(40, 6)), VECTORS["nested"]):
        with pytest.raises(dpca.InputError, match="'v' of the table holds (6|2 x 2) values"):
            model.transform(pa.table({"v": cells}))
    assert_allclose(model.transform(pa.table({"v": VECTORS["json"]})), model.transform(X))


def test_names_that_are_no_features_in_any_spelling():
    ids = "id ID accountId AccountID account-id ACCOUNT_ID id_user userid input_ids tokenIDs index"
    assert all(map(is_identifier, [*ids.split(), "__null_dask_index__", "Unnamed: 0.1", "User Id"]))
    labels = "label Target YEAR date event_ts eventTs birthDate zip ZipCode postal_code timestamp"
    assert all(map(is_label, labels.split()))
    features = "acid grid RAPID valid price_index income_per_year counts ID1 update x1"
    for name in features.split():
        assert not is_identifier(name)
        assert not is_label(name)


def test_what_is_set_aside_is_named_even_in_a_wide_table(cli):
    x, texts = rows(40, 30), {f"text{i}": "a" for i in range(50)}
    aside = {"accountId": COUNTS, "Label": COUNTS % 2, "price": COUNTS.astype(str), "zip": COUNTS}
    frame = pd.DataFrame({"序号": range(1, 41), **columns(x, **texts), **aside})
    frame["nested"] = [{"a": 1.5}] * 40
    frame.to_parquet("t.parquet")
    (line,) = re.findall("Numbers set aside: .*", cli("reduce", "t.parquet", "out").err)
    assert line.startswith(
        "Numbers set aside: 序号 (looks like a row number); accountId (an id); Label, zip (named "
        "as a label or date); price (stored as text); nested (stored in a struct"
    )
    assert_reduces(dpca.open("out"), x)
    assert list(dpca.open("out").run["source"]["set_aside"]) == ["序号", *aside, "nested"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dpca.fit(frame, exclude="序号,label,price,zip,nested")
        assert dpca.fit(frame, columns="f0,zip").feature_names == ("f0", "zip")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_first_column_that_counts_is_carried(suffix):
    frame = pd.DataFrame(columns(X, 编号=range(101, 141), name="a"))
    getattr(frame, f"to_{suffix}")(f"long.{suffix}", index=False)
    getattr(frame[:6], f"to_{suffix}")(f"short.{suffix}", index=False)
    result = dpca.reduce(f"long.{suffix}", "out", keep="name")
    assert_reduces(result, X)
    assert_array_equal(result.to_pandas()["编号"], frame["编号"])
    assert dpca.fit(f"short.{suffix}").n_features == 4


@pytest.mark.parametrize(
    "cell", ["{}%", "¥{}", "{}元", "{} kg", "US${}", "{} €", "{}°C", "{} mmol/L", "CHF {}"]
)
def test_numbers_with_a_unit_sign(cell):
    frame = pd.DataFrame(columns(X, cost=[cell.format(count / 10) for count in COUNTS]))
    frame.to_csv("t.csv", index=False)
    for source in (frame, "t.csv"):
        refused(f"'cost' .* unit sign '{re.escape(cell.format('').strip())}'.*`exclude`", source)
        assert_fits(dpca.fit(source, exclude="cost"), X)


def test_labels_with_digits_are_not_units():
    cells = {"cabin": ["1st", "2nd", "3rd", "3rd"], "seat": ["1A", "2B", "7C", "9A"]}
    cells |= {"net": ["4G", "5G", "5G", "3G"], "when": ["2026-01-01", "10:30", "Q1", "#4"]}
    assert_fits(dpca.fit(pd.DataFrame(columns(X, **{n: c * 10 for n, c in cells.items()}))), X)


def test_exclude_drops_nothing_and_a_dest_follows_it():
    parquet("t.parquet", columns(X, churned=COUNTS, note=["a"] * 40))
    assert dpca.reduce("t.parquet", "out").model.n_features == 5
    result = dpca.reduce("t.parquet", "out", exclude="CHURN*")
    assert_reduces(result, X)
    assert result.run["source"]["carried"] == ["churned", "note"]
    assert dpca.reduce("t.parquet", "out").model.n_features == 5
    options = {"columns": "f*", "exclude": "f3", "keep": []}
    result = dpca.reduce("t.parquet", "chosen", **options)
    assert_reduces(result, X[:, :3])
    assert result.run["source"]["carried"] == ["f3"]
    refused("`exclude` names 'churn'.*Did you mean 'churned'", "t.parquet", "typo", exclude="churn")


def test_exclude_in_an_array():
    data = xr.DataArray(X, {"f": list("abcd"), "kind": ("row", COUNTS)}, ("row", "f"))
    result = dpca.reduce(data, "out", exclude="b,kind", keep=[])
    assert_reduces(result, X[:, [0, 2, 3]])
    assert_array_equal(result.to_pandas()[["kind", "b"]], np.c_[COUNTS, X[:, 1]])
    assert_reduces(dpca.reduce(store(X), "bare", exclude="3"), X[:, :3])
    refused("no features", "x.zarr", "none", exclude="*")


def test_a_group_keeps_its_ids():
    group = zarr.create_group("g.zarr")
    for name, values in {"x": X, "id": COUNTS, "label": COUNTS % 2, "other": COUNTS}.items():
        group.create_array(name, data=values)
    assert dpca.reduce("g.zarr", "out", keep="label").run["source"]["carried"] == ["id", "label"]


@pytest.mark.parametrize("day", [0, 1])
@pytest.mark.parametrize("output", ["parquet", "zarr"])
def test_a_column_that_only_some_files_have_is_null_elsewhere(day, output):
    for part in range(2):
        frame = pd.DataFrame({"e": list(X[20 * part : 20 * part + 20])})
        parquet(f"t/day={part}/p.parquet", frame.assign(note="new") if part == day else frame)
    result = dpca.reduce("t", "out", columns="e", format=output)
    assert_reduces(result, X)
    assert (result.to_pandas().note == "new").tolist() == [day == 0] * 20 + [day == 1] * 20


@pytest.mark.parametrize("name", ["time", "valid_time", "Time", "time_counter"])
def test_time_that_is_not_first(name):
    data = xr.DataArray(X.T.reshape(2, 2, 40), dims=("lat", "lon", name), name="v")
    data.to_zarr("g.zarr", consolidated=False)
    for source in (data, "g.zarr"):
        refused(f"`sample_dim={name!r}`, or `sample_dim='lat'`", source)
    model = dpca.fit("g.zarr", sample_dim=name)
    assert_fits(model, X)
    assert_allclose(model.transform("g.zarr"), model.transform(X))
    assert dpca.fit("g.zarr", sample_dim="lat").n_samples == 2


def test_a_list_of_arrays_is_ambiguous_unless_a_model_tells():
    blocks = np.split(X, 4)
    for source in (blocks, tuple(map(pd.DataFrame, blocks))):
        refused("list of 4 arrays.*stack.*concatenate", source)
    refused("list of paths", ["a.npy", "b.npy"])
    model = dpca.fit(np.stack(blocks))
    assert_array_equal(model.transform(blocks), model.transform(np.stack(blocks)))


@pytest.mark.parametrize("output", ["parquet", "zarr"])
def test_a_feature_that_is_also_carried_is_reconstructed_once(output):
    frame = pd.DataFrame(columns(X)).convert_dtypes().set_axis(pd.Index(COUNTS, name="key"))
    dpca.reduce(frame, "out", columns="f*", keep="f0", components=4)
    back = dpca.reconstruct("out", "back", "out", format=output)
    assert_allclose(back.reconstructed, X, atol=1e-12)
    if output == "parquet":
        stored = pd.read_parquet("back/v1/reconstructed.parquet")
        pd.testing.assert_frame_equal(stored, frame.astype(float), atol=1e-12)
