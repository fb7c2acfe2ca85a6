import numpy as np
import pytest
from helpers import assert_fits, assert_reduces, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal

import dpca

pytestmark = pytest.mark.usefixtures("small_blocks")


def gappy():
    x = rows(301) + 1e4
    x[np.random.default_rng(0).random(x.shape) < 0.03] = np.nan
    x[:100, 3] = np.nan  # whole blocks without this column
    x[300, 1] = np.nan  # a block of one row
    return x


@pytest.mark.parametrize(
    ("where", "row"), [(217, 217), (300, 300), (slice(50, 100), 50), (slice(0, 50), 0)]
)
def test_a_missing_value_is_located(where, row):
    x = rows(301)
    model = dpca.fit(x)
    x[where, 4] = np.nan
    refused(f"row {row} of x.zarr, column 4.*`missing=", store(x))
    with pytest.raises(dpca.InputError, match=f"row {row} of the array, column 4"):
        model.transform(x)


@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
def test_drop(solver):
    x = gappy()
    complete = ~np.isnan(x).any(axis=1)
    result = dpca.reduce(store(np.c_[x, x[:, 0] * np.nan]), "out", missing="drop", solver=solver)
    truth, scores = assert_fits(result.model, x[complete]), result.scores.compute()
    assert_array_equal(np.isnan(scores).all(axis=1), ~complete)
    assert_allclose(scores[complete], truth.scores[:, : scores.shape[1]], atol=1e-9)
    assert result.run["missing"] == {
        "values": np.isnan(x).sum(),
        "rows_dropped": np.sum(~complete),
        "absent_chunks": 0,
        "empty_columns": ["6"],
    }


@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
def test_mean(solver):
    x = gappy()
    x[:, 5] = np.where(np.isnan(x[:, 5]), np.nan, 14.62)
    filled = np.where(np.isnan(x), np.nanmean(x, axis=0), x)
    filled[:, 5] = 14.62
    result = dpca.reduce(store(x), "out", missing="mean", solver=solver, standardize=True)
    assert_reduces(result, filled, standardize=True)
    assert result.run["constant_columns"] == ["5"]
    assert result.run["missing"]["values"] == np.isnan(x).sum()


def test_no_complete_rows():
    x = rows()
    x[::2, 0] = x[1::2, 1] = np.nan
    refused("0 complete rows.*`missing='mean'`", x, missing="drop")


def test_few_complete_rows_among_many(monkeypatch):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**20)
    x = rows(10**6, 3)
    x[30:, 0] = np.nan
    model = dpca.reduce(x, "out", missing="drop", max_loss=1).model
    assert_fits(model, x[:30])
    assert model.profile_rows == 30
