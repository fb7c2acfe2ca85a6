"""What someone who knows scikit-learn looks for."""

import inspect

import numpy as np
import pytest
from helpers import oracle, rows
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score

import dpca

X = rows(200, 6)


def test_help_shows_the_keywords():
    parameters = inspect.signature(dpca.fit).parameters
    assert list(parameters)[:4] == ["source", "model", "threshold", "components"]
    assert (parameters["ddof"].annotation, parameters["ddof"].default) == (int, 1)
    assert "whiten: Give the scores unit variance." in dpca.fit.__doc__
    assert "whiten" not in inspect.signature(dpca.transform).parameters


@pytest.mark.parametrize("count", [2, 6])
def test_the_likelihood_is_that_of_scikit_learn(count):
    ours, theirs = dpca.PCA(count, random_state=0).fit(X), PCA(count).fit(X)
    assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-12)
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-9)
    assert_allclose(cross_val_score(ours, X), cross_val_score(theirs, X))


def test_the_likelihood_is_in_the_units_of_the_rows():
    pca = dpca.PCA(3, standardize=True, whiten=True).fit(x := X * np.arange(1, 7))
    assert_allclose(
        pca.score_samples(x), multivariate_normal(pca.mean_, pca.get_covariance()).logpdf(x)
    )
    assert_allclose(pca.get_covariance() @ pca.get_precision(), np.eye(6), atol=1e-10)
    with pytest.raises(dpca.InputError, match="no density"):
        dpca.PCA(6).fit(twice := np.hstack([X, X])).score(twice)


def test_the_whole_table_and_too_many_factors():
    model = dpca.fit(X, components=2)
    assert_allclose(model.contribution_table(whole=True).variance, oracle(X).variances)
    with pytest.raises(dpca.InputError, match="cannot give 3 factors"):
        model.factors(3)
