"""What someone who knows scikit-learn or FactoMineR looks for."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import columns, oracle, refused, rows, store
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score

import dpca

X = rows(200, 6)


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


@pytest.mark.parametrize("seed", range(12))
def test_minkas_estimate_is_that_of_scikit_learn(seed):
    random = np.random.default_rng(seed)
    n, d, rank = random.integers([30, 2, 1], [300, 25, 9])
    x = random.normal(size=(n, rank)) @ random.normal(size=(rank, d))
    x += random.normal(size=(n, d)) * random.choice([0.1, 1, 3])
    count = PCA("mle").fit(x).n_components_
    assert dpca.PCA("mle").fit(x * 1e-9).n_components_ == count
    assert dpca.PCA("mle").partial_fit(x[:9]).partial_fit(x[9:]).transform(x).shape == (n, count)


@pytest.mark.parametrize("count", [None, 5])
def test_as_many_components_as_rows(count):
    pca = dpca.PCA(count).fit(x := rows(5, 9))
    assert_allclose(pca.explained_variance_, oracle(x).variances, atol=1e-14)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(5), atol=1e-14)
    assert_allclose(pca.inverse_transform(pca.transform(x)), x)
    with pytest.raises(dpca.InputError, match="`n_components` is 6"):
        dpca.PCA(6).fit(x)
    pca.model_.save("model.npz")
    assert_allclose(dpca.load_model("model.npz").transform(x), pca.transform(x), atol=1e-14)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram"])
def test_eigenvalues_above_one(solver):
    wine = load_wine().data
    expected = np.linalg.eigvalsh(np.corrcoef(wine.T))[::-1]
    model = dpca.fit(wine, standardize=True, min_eigenvalue=1, solver=solver)
    assert_allclose(model.explained_variance, expected[expected > 1])


def test_the_least_eigenvalue_is_a_setting_like_the_others():
    assert dpca.reduce(store(X), "out", min_eigenvalue=0.2).model.n_components == 3
    assert not dpca.reduce("x.zarr", "out", refit="never").is_new
    assert dpca.reduce(X, "out", min_eigenvalue=0.4).model.n_components == 2
    assert dpca.PCA(min_eigenvalue=0.2).fit(X).n_components_ == 3
    refused("No component has a variance above 9", X, "none", min_eigenvalue=9)
    refused("needs all the components", X, "none", min_eigenvalue=1, solver="randomized")
    refused("not both", X, "none", min_eigenvalue=1, threshold=0.5)


@pytest.mark.parametrize("options", [{"standardize": True}, {"whiten": True}, {"dtype": "int8"}])
def test_factor_scores_have_the_rotated_loadings(options):
    model = dpca.fit(x := X * np.arange(1, 7), components=4, **options)
    scores, loadings = model.factor_scores(x, 3), model.factors(3).drop(columns="communality")
    assert_allclose(np.cov(scores.T), np.eye(3), atol=1e-12)
    assert_allclose(np.corrcoef(x.T, scores.T)[:6, 6:], loadings, atol=1e-12)
    explained = np.sum(np.cov((x / model.scale).T, scores.T)[:6, 6:] ** 2, axis=0)
    assert_allclose(model.factor_table(3).variance, explained)
    assert list(model.factor_scores(x, 2, labelled=True)) == ["factor1", "factor2"]


def test_scores_and_loadings_for_a_spreadsheet(cli):
    texts = ["=1+1", "+2", "-3", "@a", " =x", "a;=b", "naïve, plain", None]
    frame = pd.DataFrame(columns(X[:8], name=texts, id=range(-4, 4))).rename(columns={"f0": "=A1"})
    frame["@kind"] = pd.Categorical(["=c", "d"] * 4)
    result = dpca.reduce(frame.set_axis([f"-r{i}" for i in range(8)]), "out", components=2)
    assert "Exported the scores" in cli("export", "out", "s.csv").out
    with Path("s.csv").open(encoding="utf-8-sig") as file:
        cells = list(csv.DictReader(file))
    quoted = ["'=1+1", "'+2", "'-3", "'@a", "' =x", "a;'=b", "naïve, plain", ""]
    assert [row["name"] for row in cells] == quoted
    assert [cells[0][name] for name in ("index", "id", "'@kind")] == ["'-r0", "-4", "'=c"]
    assert_allclose(pd.read_csv("s.csv")[["pc1", "pc2"]], result.scores, rtol=1e-12)

    assert dpca.export("out", "Loadings.CSV") == dpca.export(result.model, "m.csv") == "loadings"
    loadings = pd.read_csv("m.csv", index_col="feature")
    assert loadings.index[0] == "'=A1"
    assert_allclose(loadings, np.corrcoef(X[:8].T, result.scores.T)[:6, 6:])
    assert cli("export", "out", "s.csv", "--table", "loadings").status == 0
    assert "naïve" in Path("s.v1.csv").read_text()
    with pytest.raises(dpca.InputError, match="holds no scores"):
        dpca.export(result.model, "scores.csv")


def test_too_many_rows_for_a_spreadsheet():
    result = dpca.reduce(rows(2**20, 2, "f4"), "out")
    with pytest.raises(dpca.InputError, match="1,048,576 rows"):
        dpca.export(result, "s.csv")


def test_factors_of_unstandardized_data_are_in_order_of_variance():
    for seed in range(5):
        x = rows(200, 8, seed=seed, decay=0.9) * np.random.default_rng(seed).lognormal(0, 1, 8)
        variances = list(dpca.fit(x, components=4).factor_table(4).iloc[:, 0])
        assert variances == sorted(variances, reverse=True)
