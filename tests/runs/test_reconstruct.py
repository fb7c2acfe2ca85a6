import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from helpers import lists, ocean, oracle, parquet, rows, store
from numpy.testing import assert_allclose

import dpca

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("source", ["out", "out/v1", "out/latest/scores.zarr"])
def test_a_grid_comes_back_whole(source, cli):
    data = ocean()
    dpca.reduce(data, "out", threshold=1, standardize=True, whiten=True)
    assert cli("reconstruct", source, "back", "--model", "out").status == 0
    back = xr.open_zarr("back/latest/reconstructed.zarr").reconstructed.load()
    xr.testing.assert_allclose(back.drop_vars("ship"), data.sst.drop_vars("ship"), rtol=1e-13)
    assert_allclose(dpca.open("back").reconstructed, data.sst, rtol=1e-13)
    assert dpca.verify("back")
    assert "up to date" in cli("reconstruct", source, "back", "--model", "out").err


@pytest.mark.parametrize("vector_column", [None, "v"])
def test_a_table_comes_back_with_its_columns(vector_column):
    x = rows(120, dtype="f4")
    parquet("t/day=1/p.parquet", {"id": range(120), "age": x[:, 0], "e": lists(x[:, 1:])})
    dpca.reduce("t", "out", columns="age,e", components=6, vector_column=vector_column)
    assert_allclose(dpca.reconstruct("out", "back", "out").reconstructed, x, atol=1e-5)
    table = pq.read_table("back/v1/reconstructed.parquet")
    assert table.column_names == ["id", "age", "e", "day"]
    assert_allclose(table["e"].to_pylist(), x[:, 1:], atol=1e-5)


def test_the_squared_error_is_the_variance_left_out():
    x = rows()
    model = dpca.fit(store(x), components=2, whiten=True)
    for index, source in enumerate(
        ["x.zarr", model.transform(x), pd.DataFrame(model.transform(x), columns=["pc1", "pc2"])]
    ):
        back = dpca.reconstruct(source, f"back{index}", model).reconstructed.compute()
        assert_allclose(np.sum((back - x) ** 2) / 299, oracle(x).variances[2:].sum())


def test_what_would_be_a_guess_is_refused():
    x = rows()
    result = dpca.reduce(x, "out", components=6)
    for source, dest, model, message in [
        (x, "back", "out", "`input='scores'` or `input='rows'`"),
        (x[:, :4], "back", "out", "4 features"),
        ("out", "back", dpca.fit(x, components=6, whiten=True), "another model"),
        ("out", "out", "out", "overlaps"),
        (store(x), "out", dpca.fit(x), "holds scores.zarr"),
    ]:
        with pytest.raises(dpca.InputError, match=message):
            dpca.reconstruct(source, dest, model)
    assert_allclose(dpca.reconstruct(result.scores, "back", "out", input="scores").reconstructed, x)
