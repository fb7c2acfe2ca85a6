"""Published values."""

import numpy as np
import pytest
from helpers import store
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_iris

import dpca

pytestmark = pytest.mark.parametrize("solver", ["auto", "covariance", "tsqr"])


def test_five_points(solver):
    x = np.array([(1, 2), (2, 4), (1, 5), (3, 1), (4, 7)])
    result = dpca.reduce(store(x, chunks=(2, 1)), "out", components=2, solver=solver)
    model = result.model
    covariance = model.components.T * model.explained_variance @ model.components
    assert_allclose(covariance, [[1.7, 1.05], [1.05, 5.7]])
    assert_allclose(model.explained_variance, [5.9588714, 1.4411286], atol=1e-7)
    assert_allclose(model.components[0], [0.23937637, 0.97092685], atol=1e-8)
    expected = [-2.03491998, 0.1463101, 0.87786057, -2.52709409, 3.5378434]
    assert_allclose(result.scores[:, 0], expected, atol=1e-7)


def test_ten_points(solver):
    x = [2.5, 0.5, 2.2, 1.9, 3.1, 2.3, 2.0, 1.0, 1.5, 1.1]
    y = [2.4, 0.7, 2.9, 2.2, 3.0, 2.7, 1.6, 1.1, 1.6, 0.9]
    model = dpca.fit([x, y], features_in_rows=True, components=2, solver=solver)
    assert_allclose(model.explained_variance, [1.28402771, 0.0490834], atol=1e-8)
    assert_allclose(model.components[0], [0.6778734, 0.73517866], atol=1e-8)
    assert_allclose(model.transform(np.c_[x, y])[:2, 0], [0.82797019, -1.77758033], atol=1e-8)


@pytest.mark.parametrize(
    ("standardize", "variances", "counts"),
    [
        (False, [179.0069301, 163.71774688, 141.78843909], [13, 21, 29]),
        (True, [7.34068882, 5.83224319], [21, 31, 40]),
    ],
)
def test_digits(solver, standardize, variances, counts, small_blocks):
    x = load_digits().data
    models = [
        dpca.fit(x, threshold=t, standardize=standardize, solver=solver) for t in (0.8, 0.9, 0.95)
    ]
    assert [model.n_components for model in models] == counts
    assert_allclose(models[0].explained_variance[: len(variances)], variances, atol=1e-7)
    assert np.flatnonzero(models[0].constant).tolist() == [0, 32, 39]
    if standardize:
        assert_allclose(models[0].spectrum.sum(), 61)


def test_iris(solver):
    model = dpca.fit(load_iris().data, standardize=True, threshold=1, solver=solver)
    expected = [2.91849782, 0.91403047, 0.14675688, 0.02071484]
    assert_allclose(model.explained_variance, expected, atol=1e-8)
    assert_allclose(model.total_variance, 4)
