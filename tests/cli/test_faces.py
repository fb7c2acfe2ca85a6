"""The functions, the model and the estimator take the same input, and match it alike."""

import gc

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import xarray as xr
from helpers import assert_fits, assert_reduces, columns, lists, parquet, rows
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.sources.tables.matrix import Matrix

X = rows(300, 4)
FRAME = pd.DataFrame(columns(X))


def stored(frame):
    for part in range(3):
        parquet(
            f"t/{part}.parquet", frame[100 * part :][:100].reset_index(drop=True), row_group_size=30
        )
    return "t"


TABLES = {
    "path": stored,
    "arrow": pa.table,
    "stream": lambda frame: pa.table(frame).to_reader(70),
    "dataset": lambda frame: ds.dataset(stored(frame)),
    "filtered dataset": lambda frame: ds.dataset(stored(frame)).filter(ds.field("f0") > -99),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=4),
    "dask, read": lambda frame: dd.read_parquet(stored(frame)).query("f0 > -99"),
    "polars": pl.from_pandas,
    "polars, lazy": lambda frame: pl.scan_parquet(stored(frame)),
    "duckdb": duckdb.from_df,
}


@pytest.mark.parametrize("kind", [*TABLES, "xarray"])
def test_every_face_matches_by_name(kind):
    def table(frame):
        if kind == "xarray":
            return xr.DataArray(frame.to_numpy(), {"f": list(frame)}, ("row", "f"))
        return TABLES[kind](frame)

    result = dpca.reduce(table(FRAME), "out", components=3)
    assert_reduces(result, X)
    scores, turned = result.scores.compute(), FRAME.iloc[:, ::-1]
    for pca in (dpca.PCA(3).fit(FRAME), dpca.PCA(3).fit(table(FRAME))):
        assert_allclose(pca.transform(table(turned)), scores, atol=1e-12)
    assert_allclose(result.model.transform(table(turned)), scores, atol=1e-12)
    assert_allclose(dpca.transform(table(turned), "again", result.model).scores, scores, atol=1e-12)
    twice = dpca.PCA(3).partial_fit(FRAME).partial_fit(table(turned))
    assert_fits(twice.model_, np.vstack([X, X]))
    for face in (result.model.transform, pca.transform, pca.partial_fit):
        with pytest.raises(dpca.InputError, match="lacks 1 feature of the model: f2"):
            face(table(FRAME.rename(columns={"f2": "g"})))


@pytest.mark.parametrize("kind", ["dataset", "stream", "dask", "polars, lazy"])
@pytest.mark.parametrize("output", ["parquet", "zarr"])
def test_a_lazy_table_is_read_in_pieces_with_its_ids(kind, output, monkeypatch, small_blocks):
    lengths, add = [], Matrix.add
    monkeypatch.setattr(Matrix, "add", lambda m, b, *a: lengths.append(len(b)) or add(m, b, *a))
    ids = [f"r{i}" for i in range(300)]
    result = dpca.reduce(TABLES[kind](FRAME.assign(id=ids)), "out", format=output)
    assert max(lengths) <= 75
    assert_reduces(result, X)
    assert result.to_pandas().id.tolist() == ids


def test_a_partition_is_computed_once_a_pass_and_never_all_at_once():
    calls = []
    frame = dd.from_pandas(FRAME, npartitions=5)
    counted = frame.map_partitions(lambda part: calls.append(len(part)) or part, meta=FRAME[:0])
    dpca.reduce(counted, "out")
    assert calls == [60] * 15  # to count the rows, to fit and to project
    assert isinstance(dpca.load_model("out").transform(frame), da.Array)


def test_a_query_whose_order_changes_is_run_once():
    shuffled = pl.from_pandas(FRAME.assign(id=range(300))).lazy().sort(pl.int_range(300).shuffle())
    result = dpca.reduce(shuffled, "out")
    assert_reduces(result, X[result.to_pandas().id])


def test_the_partition_keys_of_a_dataset_are_carried():
    for shard in range(3):
        parquet(f"t/shard={shard}/p.parquet", columns(X[100 * shard :][:100]))
    result = dpca.reduce(ds.dataset("t", partitioning="hive"), "out")
    assert_reduces(result, X)
    assert_array_equal(result.to_pandas().shard, np.arange(300) // 100)


def test_a_grid_in_another_shape_is_refused_by_every_face():
    images = rows(50, 24).reshape(50, 4, 6)
    pca = dpca.PCA(3).fit(da.from_array(images, (20, 2, 3)))
    model, turned = pca.model_, images.transpose(0, 2, 1)
    assert_allclose(pca.transform(da.from_array(images, 3)), model.transform(images), atol=1e-12)
    for face in (model.transform, pca.transform, pca.partial_fit):
        for source in (da.from_array(turned), xr.DataArray(turned)):
            with pytest.raises(
                dpca.InputError, match="grid of 6 .*x 4.*, and the model's is 4 x 6"
            ):
                face(source)


def test_the_estimator_takes_vector_columns_and_every_other_column():
    frame = pa.table({"year": X[:, 0], "e": lists(X[:, 1:])}).to_pandas()
    pca = dpca.PCA(2).fit(frame)
    assert_fits(pca.model_, X)
    assert_allclose(pca.transform(frame), pca.model_.transform(X))


def test_a_model_without_names_takes_no_label_to_make_its_count():
    model = dpca.fit(X)
    assert_allclose(model.transform(FRAME.assign(label=1, id=2)), model.transform(X))
    with pytest.raises(dpca.InputError, match="has 3 features, and the model has 4"):
        model.transform(FRAME.rename(columns={"f1": "label"}))


@pytest.mark.parametrize("names", [[2019, 2020, 2021, 2022], [0, 1, 2, 3]])
def test_the_estimator_matches_columns_that_are_named_by_numbers(names):
    frame = FRAME.set_axis(names, axis=1)
    pca = dpca.PCA(2).fit(frame)
    for turned in (frame.iloc[:, ::-1], dd.from_pandas(frame.iloc[:, ::-1], npartitions=2)):
        assert_allclose(pca.transform(turned), pca.transform(X), atol=1e-12)


def test_the_estimator_fits_no_index_and_no_partition_key():
    parquet("t/g=7/p.parquet", columns(X[:99])), parquet("t/g=900/p.parquet", columns(X[99:]))
    for table in (pa.Table.from_pandas(FRAME.sample(frac=1)), ds.dataset("t", partitioning="hive")):
        assert_fits(dpca.PCA(2).fit(table).model_, X)


def test_series_and_categories():
    vectors = pd.Series(list(X), name="e")
    for source in (vectors, pl.Series("e", X)):
        assert_fits(dpca.PCA(2).fit(source).model_, X)
    assert_fits(dpca.fit(dd.from_pandas(FRAME, npartitions=2).f0), X[:, :1])
    kinds = pl.Series(list("xyz") * 100, dtype=pl.Categorical)
    assert_reduces(dpca.reduce(pl.from_pandas(FRAME).with_columns(kind=kinds), "out"), X)


def test_lazy_scores_keep_their_staged_rows():
    FRAME.to_csv("t.csv", index=False)
    scores = dpca.PCA(2).fit_transform("t.csv")[:, :1] * 2
    gc.collect()
    assert_allclose(scores.compute(), dpca.PCA(2).fit_transform(X)[:, :1] * 2)


def test_scores_are_matched_by_name_on_the_way_back():
    model = dpca.fit(X, components=4)
    scores = pd.DataFrame(model.transform(X), columns=model.component_names).assign(id=1)
    for kind in (pd.DataFrame, pa.table, pl.from_pandas):
        assert_allclose(model.inverse_transform(kind(scores.iloc[:, ::-1])), X)
