"""What a run that keeps the model takes over from the last one, and what it says of itself."""

import numpy as np
import pytest
from helpers import append, assert_fits, columns, parquet, rows, store

import dpca

X = rows(400, 5)


def test_what_cosine_implied_goes_with_it():
    dpca.reduce(store(X), "out", cosine=True, components=2)
    assert_fits(dpca.reduce("x.zarr", "out", cosine=False, refit="on-drift").model, X)


def test_no_center_is_inherited_where_it_was_chosen():
    dpca.reduce(store(X), "out", center=False, components=2)
    assert not dpca.reduce("x.zarr", "out", components=3, refit="on-drift").model.center


def test_an_excluded_column_stays_excluded_through_a_refit_on_drift():
    parquet("t/0.parquet", columns(X))
    dpca.reduce("t", "out", exclude="f0")
    parquet("t/1.parquet", columns(X + 50))
    result = dpca.reduce("t", "out", refit="on-drift")
    assert result.version == "v2"
    assert_fits(result.model, np.vstack([X, X + 50])[:, 1:])


def test_a_result_describes_its_own_call():
    first = dpca.reduce(store(X), "out")
    again = dpca.reduce("x.zarr", "out")
    assert (first.is_new, first.run["action"]) == (True, "fit")
    assert (again.is_new, again.run["action"]) == (False, "up to date")
    assert not any(again.run["rows_read"].values())
    assert dpca.open("out").run["action"] == "fit"


def test_another_int8_scale_is_another_model():
    model = dpca.fit(X, "a.npz", dtype="int8", components=2)
    with np.load("a.npz") as stored:
        np.savez("b.npz", **{**stored, "int8_scale": 2 * stored["int8_scale"]})
    assert dpca.load_model("b.npz").id != model.id
    first = dpca.transform(store(X), "out", "a.npz").scores.compute()
    second = dpca.transform("x.zarr", "out", "b.npz").scores.compute()
    np.testing.assert_allclose(second, first / 2, atol=1)


def test_reconstruct_refuses_a_source_that_has_shrunk():
    model = dpca.fit(X)
    for number in range(4):
        parquet(f"t/{number}.parquet", columns(X[100 * number :][:100]))
    dpca.reconstruct("t", "out", model)
    for number in range(1, 4):
        parquet(f"t/{number}.parquet", columns(X[100 * number :][:1]))
    with pytest.raises(dpca.InputError, match="shrunk"):
        dpca.reconstruct("t", "out", model)
    assert dpca.reconstruct("t", "out", model, max_loss=1).rows == 103


def test_an_append_is_new():
    dpca.reduce(store(X), "out")
    append("x.zarr", X[:10])
    assert dpca.reduce("x.zarr", "out", refit="never").is_new
