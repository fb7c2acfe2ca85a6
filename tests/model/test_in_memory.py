"""The short way for arrays in memory gives what the long way does."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_fits, oracle, rows
from numpy.testing import assert_allclose

import dpca
from dpca.linalg import Triangle


@pytest.fixture(params=["one thread", "all threads"], autouse=True)
def threads(request, monkeypatch):
    monkeypatch.setattr("dpca.solvers.covariance.FLOAT32_FROM_VALUES", 0)
    if request.param == "all threads":
        monkeypatch.setattr("dpca.model.scoring._ONE_THREAD_VALUES", 10)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f4", 1e4), ("f8", 0), ("f8", 1e11)])
def test_scores_and_their_inverse(dtype, offset, whiten):
    x = (rows(9000, 8, decay=0.9) + offset).astype(dtype)
    model = dpca.fit(x, components=5, whiten=whiten, standardize=whiten)
    centred = (x.astype(float) - model.mean - model.mean_residual) / model.scale
    exact, error = (
        centred @ model.components.T / (np.sqrt(model.explained_variance) ** model.whiten),
        1e4 * np.finfo(dtype).eps,
    )
    for given in (x, np.asfortranarray(x), x[:1]):
        scores = model.transform(given)
        assert scores.dtype == dtype
        assert_allclose(scores, exact[: len(given)], atol=error / 50)
    assert_allclose(model.transform(x[7]), exact[7], atol=error / 50)
    back = (
        exact * (np.sqrt(model.explained_variance) ** model.whiten) @ model.components * model.scale
        + model.mean
    )
    assert_allclose(model.inverse_transform(exact.astype(dtype)), back, error / 1e3, error / 50)


def test_a_gap_takes_the_long_way():
    x = rows(9000, 8)
    pca = dpca.PCA(3).fit(x)
    x[8000, 5] = np.nan
    with pytest.raises(ValueError, match="missing .* row 8000 of the array, column 5"):
        pca.transform(x)
    assert np.isnan(pca.model_.transform(x, missing="drop")[:, 0]).nonzero()[0].tolist() == [8000]
    with pytest.raises(dpca.InputError, match="missing"):
        pca.model_.transform(x[:5], missing="skip")
    x[:, 5] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        dpca.PCA(3).fit(x)


def test_batches_are_decomposed_once_and_only_when_asked(monkeypatch):
    calls, decompose = [], Triangle.decompose
    monkeypatch.setattr(Triangle, "decompose", lambda *a: calls.append(1) or decompose(*a))
    x, pca = rows(900, 8), dpca.PCA(3)
    for batch in np.split(x[:600], 6):
        pca.partial_fit(batch)
    assert not calls
    assert_allclose(pca.explained_variance_, oracle(x[:600]).variances[:3])
    assert pca.model_.profile_rows == 600
    assert len(calls) == 1
    assert_fits(pickle.loads(pickle.dumps(pca.partial_fit(x[600:]))).model_, x)


def test_threads_may_be_the_first_to_ask():
    x = rows(600, 100, decay=0.98)
    pca = dpca.PCA(3).partial_fit(x)
    with ThreadPoolExecutor(8) as pool:
        scores = np.vstack(list(pool.map(pca.transform, np.split(x, 40))))
    assert_allclose(scores, oracle(x).scores[:, :3], atol=1e-9)
