import warnings
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from helpers import assert_fits, assert_reduces, columns, lists, parquet, refused, rows
from numpy.testing import assert_allclose, assert_array_equal

import dpca

pytestmark = pytest.mark.usefixtures("small_blocks")


def feature_store():
    x, ids = rows(360, dtype="f4"), 2**62 + np.arange(360)
    for day in range(12):
        span = slice(30 * day, 30 * day + 30)
        table = {
            "User_ID": ids[span],
            "age": x[span, 0],
            "embedding": lists(x[span, 1:]),
            "code": [f"{i:05}" for i in range(span.start, span.stop)],
            "seen": pd.date_range("2026-01-01", periods=30, tz="UTC"),
        }
        parquet(f"items/day={day}/part.0.parquet", table, row_group_size=13)
    for name in ("_SUCCESS", "_metadata", "day=1/.part.0.parquet.crc", "day=1/part.1.parquet"):
        Path("items", name).write_bytes(b"" if "part.1" in name else b"junk")
    return x, ids


@pytest.mark.parametrize("source", ["items", "items/day=*", "items/**/*.parquet"])
def test_a_partitioned_store_joins_back(source, cli):
    x, ids = feature_store()
    run = cli("reduce", source, "out", "--components", 3, "--columns", "age,embedding")
    assert "Features: age, embedding (list of 5)" in run.err
    assert "Carried: User_ID, code, seen, day" in run.err
    result = dpca.open("out")
    assert_reduces(result, x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        frame = pd.read_parquet("out/latest/scores.parquet").sort_values("User_ID")
    assert list(frame) == ["User_ID", "code", "seen", "pc1", "pc2", "pc3", "day"]
    assert_array_equal(frame.User_ID, ids)
    assert_array_equal(frame.day, np.arange(360) // 30)
    assert frame.code.iloc[7] == "00007"
    assert_array_equal(frame[["pc1", "pc2", "pc3"]], result.scores)
    assert_array_equal(result.to_pandas().User_ID, ids)
    query = "select count(*), max(User_ID) from 'out/v1/scores.parquet/**/*.parquet' where day = 11"
    assert duckdb.sql(query).fetchall() == [(30, ids[-1])]


def test_one_vector_column_and_chosen_roles():
    x, _ = feature_store()
    result = dpca.reduce(
        "items", "out", columns="EMB*", keep="age", vector_column="v", components=2
    )
    assert_reduces(result, x[:, 1:])
    table = pq.read_table("out/v1/scores.parquet/day=0")
    assert table.column_names == ["User_ID", "age", "v"]
    assert_array_equal(table["v"].to_pylist(), result.scores[:30])


def test_a_table_into_zarr():
    x, ids = feature_store()
    assert_reduces(dpca.reduce("items", "out", format="zarr"), x[:, 1:])
    scores = xr.open_zarr("out/v1/scores.zarr")
    assert_array_equal(scores.User_ID, ids)
    assert_array_equal(scores.day, np.arange(360) // 30)
    assert scores.code.values[7] == "00007"
    assert scores.seen.values[31] == np.datetime64("2026-01-02")


def test_what_a_format_cannot_hold_is_refused():
    x = rows(3)
    refused("'tags' holds list", pa.table(columns(x, tags=[["a"]] * 3)), format="zarr")
    refused("'id' holds nulls", pa.table(columns(x, id=[1, None, 3])), format="zarr")
    refused("'pc1' .* clash", pa.table(columns(x, pc1=list("abc"))))
    refused("`vector_column` is for Parquet", x, vector_column="v")
    refused("`features_in_rows` is for arrays", pa.table(columns(x)), features_in_rows=True)


def test_parts_are_matched_by_name_widened_and_in_numeric_order():
    x = rows(120, 3)
    x[:10], x[10:20] = np.round(x[:10] * 5), x[10:20].astype("f4")
    for part in range(12):
        table = columns(x[10 * part : 10 * part + 10].astype({0: "i4", 1: "f4"}.get(part, "f8")))
        parquet(f"t/part.{part}.parquet", dict(reversed(table.items())) if part % 2 else table)
    parquet("t/part.12.parquet", {"other": pa.array([], pa.string())})
    assert_reduces(dpca.reduce("t", "out"), x)


def test_parts_that_disagree():
    x = rows(20, 2)
    parquet("t/a.parquet", columns(x))
    parquet("t/b.parquet", columns(x, extra=x[:, 0]))
    refused("t/a.parquet lacks column 'extra', which t/b.parquet has", "t")
    assert dpca.reduce("t", "chosen", columns="f0,f1", keep=[]).rows == 40
    parquet("t/b.parquet", {"f0": x[:, 0].astype(str), "f1": x[:, 1]})
    refused("'f0' holds double in t/a.parquet, string in t/b.parquet", "t")
    Path("t/b.parquet").write_bytes(Path("t/a.parquet").read_bytes()[:-20])
    refused("Cannot read t/b.parquet", "t")
    parquet("t/b.parquet", columns(x))
    parquet("t/day=1/c.parquet", columns(x))
    refused("different partition keys", "t")
    parquet("t/_delta_log/0.parquet", columns(x))
    refused("Delta", "t")


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float64())])
def test_a_null_embedding_shifts_nothing(kind):
    x = rows(100, 4)
    cells = x.tolist()
    cells[0] = cells[41] = None
    cells[70][2] = None
    parquet("t.parquet", {"id": range(100), "e": pa.array(cells, kind)}, row_group_size=60)
    refused(r"Every value .* row 0 of t.parquet|row 70 of t.parquet, column .e\[2\]", "t.parquet")
    result = dpca.reduce("t.parquet", "kept", missing="drop")
    complete = np.delete(np.arange(100), [0, 41, 70])
    assert_fits(result.model, x[complete])
    assert_allclose(result.scores.compute()[complete], result.model.transform(x[complete]))
    cells[83] = [1.0, 2.0]
    parquet("t.parquet", {"e": pa.array(cells, kind)}, row_group_size=60)
    refused(
        "row 83 of t.parquet, column 'e' holds a list of 2 values, where other rows have 4",
        "t.parquet",
        missing="drop",
    )


def test_every_numeric_type():
    random = np.random.default_rng(0)
    small = random.integers(0, 50, (80, 7))
    table = {
        "nanos": np.int64(1.7e18) + small[:, 0],
        "half": small[:, 1].astype("f2"),
        "money": [Decimal(int(v)) for v in small[:, 2]],
        "fixed": pa.FixedSizeListArray.from_arrays(small[:, 3:5].astype("u1").ravel(), 2),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(small[:, 5:])),
        "flag": small[:, 0] > 9,
    }
    result = dpca.reduce(parquet("t.parquet", table), "out", components=7, columns=list(table)[:5])
    assert_reduces(result, small)
    assert result.run["source"]["carried"] == ["flag"]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(50) ** 2, name="key"),
        pd.Index(np.arange(50) ** 2),
        pd.RangeIndex(100, 150),
        pd.RangeIndex(50, name="n"),
        pd.RangeIndex(50),
    ],
)
@pytest.mark.parametrize("stored", [True, False])
def test_a_pandas_index_is_carried(index, stored):
    x = rows(50, 3)
    frame = pd.DataFrame(columns(x, id=pd.array([2**62 + 1, None] * 25, "Int64"))).set_axis(index)
    frame.to_parquet("t.parquet")
    result = dpca.reduce("t.parquet" if stored else frame, "out")
    assert_reduces(result, x)
    for scores in (pd.read_parquet("out/v1/scores.parquet"), result.to_pandas()):
        pd.testing.assert_series_equal(scores.id, frame.id)


def test_features_are_matched_by_name_at_transform():
    frame = pd.DataFrame(columns(rows(), id=range(300)))
    model = dpca.fit(frame)
    shuffled = frame[frame.columns[::-1]].assign(extra=1.5).rename(columns={"f2": "F2"})
    result = dpca.transform(parquet("t.parquet", shuffled), "out", model)
    assert_allclose(result.scores, model.transform(rows()), atol=1e-12)
    assert result.run["source"]["carried"] == ["id", "extra"]
    with pytest.raises(dpca.InputError, match="lacks 1 feature of the model: f3"):
        model.transform(frame.drop(columns="f3"))


def test_a_long_row_group_is_streamed(monkeypatch):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**24)
    x = rows(200_000, 16, "f4", decay=0.9)
    parquet("t.parquet", {"e": lists(x)})
    plan = dpca.plan("t.parquet", memory="20MB", components=3)
    assert plan["blocks"] == 1
    assert plan["batch_rows"] < 50_000
    assert_reduces(dpca.reduce("t.parquet", "out", memory="20MB", components=3), x)


def test_a_dominant_column_is_pointed_out(cli):
    parquet("t.parquet", columns(rows(), salary=np.arange(300) % 97 * 1e3))
    assert "Column 'salary' alone holds 100.0%" in cli("reduce", "t.parquet", "a").err
    assert "alone holds" not in cli("reduce", "t.parquet", "b", "--standardize").err


def test_carried_types_that_differ_only_in_how_they_are_stored():
    x, names = rows(30, 2), pa.array(list("abc") * 10)
    for part, kind in enumerate([names, names.dictionary_encode(), names.cast(pa.string_view())]):
        parquet(f"t/{part}.parquet", columns(x, name=kind))
    assert dpca.reduce("t", "mixed").to_pandas().name.tolist() == list("abc") * 30
    assert dpca.reduce("t/2.parquet", "views").rows == 30
    parquet("u/name=a/p.parquet", columns(x, name=names))
    refused("'name' of u/name=a/p.parquet varies", "u")
    months = pd.DataFrame(x, index=pd.period_range("2020-01", periods=30, freq="M"))
    refused("pandas.period", months, format="zarr")


@pytest.mark.parametrize("store_schema", [True, False])
def test_list_columns_in_another_order_in_each_file(store_schema):
    x, other = rows(200, 4), lists(rows(100, 4, seed=1) + 9)
    parquet("t/a.parquet", {"v": lists(x[:100]), "w": other}, store_schema=store_schema)
    parquet("t/b.parquet", {"w": other, "v": lists(x[100:])}, store_schema=store_schema)
    assert_fits(dpca.fit("t", columns="v"), x)
