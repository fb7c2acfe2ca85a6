import pickle
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_fits, columns, rows, store
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_set_output_transform_pandas,
    check_transformer_get_feature_names_out_pandas,
    parametrize_with_checks,
)

import dpca


@parametrize_with_checks([dpca.PCA(), dpca.PCA(1, standardize=True, whiten=True, ddof=0)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        check_dataframe_column_names_consistency,
        check_set_output_transform_pandas,
        check_transformer_get_feature_names_out_pandas,
    ],
)
def test_scikit_learns_checks_of_data_frames(check):
    check("PCA", dpca.PCA())


@pytest.mark.parametrize("n_components", [2, 0.95, None])
def test_the_usual_attributes(n_components):
    x = rows()
    ours = dpca.PCA(n_components, whiten=True).fit(x)
    theirs = decomposition.PCA(n_components, whiten=True, svd_solver="full").fit(x)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-12, err_msg=name)
    assert_allclose(ours.transform(x), theirs.transform(x), atol=1e-11)


@pytest.mark.parametrize("begin_with_fit", [False, True])
def test_partial_fit_is_exact_for_batches_of_any_size(begin_with_fit):
    x, pca = rows() + 1e6, dpca.PCA(4, standardize=True)
    edges = [40, 41, 300] if begin_with_fit else [0, 1, 2, 3, 9, 200, 201, 300]
    if begin_with_fit:
        pca.fit(x[:40])
    for start, stop in pairwise(edges):
        pca = pickle.loads(pickle.dumps(pca.partial_fit(x[start:stop])))
        if stop > 4:
            assert_fits(pca.model_, x[:stop], standardize=True)
    assert pca.n_samples_seen_ == 300


def test_out_of_core_input_stays_lazy():
    x = rows()
    expected = dpca.PCA(3).fit_transform(x)
    for source in (da.from_array(x, (70, 4)), zarr.open_array(store(x)), "x.zarr"):
        pca = dpca.PCA(3)
        scores = pca.fit_transform(source)
        assert isinstance(scores, da.Array)
        assert_allclose(scores, expected, atol=1e-12)
        assert isinstance(pca.inverse_transform(scores), da.Array)
    assert pca.transform(da.zeros((10**12, 6), chunks=(10**10, 6))).shape == (10**12, 3)


def test_a_model_becomes_a_plain_transformer():
    frame = pd.DataFrame(columns(rows() * [1, 10, 100, 1, 1, 1] + 1e9))
    model = dpca.fit(frame, standardize=True, whiten=True)
    saved = pickle.dumps(model.to_sklearn())
    assert b"dpca" not in saved
    scores = pickle.loads(saved).transform(frame)
    assert_allclose(scores, model.transform(frame), atol=1e-11)
    assert_allclose(pickle.loads(saved).inverse_transform(scores), model.inverse_transform(scores))


def test_names_masks_and_long_integers_are_honoured():
    x = rows(200, 3)
    frame = pd.DataFrame(columns(x))
    frame[:100].to_parquet("a.parquet")
    frame[100:].iloc[:, ::-1].to_parquet("b.parquet")
    pca = dpca.PCA(2).partial_fit("a.parquet").partial_fit("b.parquet")
    assert_fits(pca.model_, x)
    with pytest.raises(ValueError, match="same order"):
        pca.transform(frame.iloc[:, ::-1])

    x[:, 0] = np.arange(200)
    assert_fits(dpca.PCA(3).fit(frame.assign(f0=np.int64(1.7e18) + np.arange(200))).model_, x)
    x[7, 1] = 1e9
    assert_fits(
        dpca.PCA(None, missing="drop").fit(np.ma.masked_equal(x, 1e9)).model_, np.delete(x, 7, 0)
    )


def test_whitening_waits_for_enough_rank():
    x = np.vstack([rows(2)] * 5 + [rows(90, seed=1)])
    assert_fits(dpca.PCA(3, whiten=True).partial_fit(x[:10]).partial_fit(x[10:]).model_, x)


def test_partial_fit_ends_with_the_signs_of_fit():
    for seed in range(10):
        x, pca = np.random.default_rng(seed).normal(size=(200, 5)), dpca.PCA(4)
        for batch in np.split(x, 10):
            pca.partial_fit(batch)
        assert_allclose(pca.components_, dpca.PCA(4).fit(x).components_, atol=1e-9)


def test_a_pickle_is_as_small_as_its_model():
    pca = dpca.PCA(3).fit(rows(2000, 400))
    assert len(pickle.dumps(pca)) < 1.2 * len(pickle.dumps(pca.model_))
