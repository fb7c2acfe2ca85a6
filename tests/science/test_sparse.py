"""Sparse rows, against the SVD of the same rows made dense."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
from helpers import assert_fits, assert_reduces, parquet, refused
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import dpca
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.sparse.compressed import Compressed


def sparse(n=400, d=30, density=0.15, seed=0):
    random = np.random.default_rng(seed)
    x = (random.random((n, d)) < density) * random.gamma(2, 0.9 ** np.arange(d) + 0.01, (n, d))
    x[::17] = 0
    return x


X = sparse()


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok"])
def test_every_format_in_memory_and_saved(form):
    matrix = sp.csr_array(X).asformat(form)
    model = dpca.fit(matrix, components=5)
    assert_fits(model, X)
    assert_allclose(model.transform(sp.csr_matrix(X)), model.transform(X), atol=1e-12)
    if form not in ("lil", "dok"):
        sp.save_npz("x.npz", matrix, compressed=form != "csc")
        assert_reduces(dpca.reduce("x.npz", "out", components=5), X)
        assert not dpca.reduce("x.npz", "out", components=5).is_new
        assert_fits(dpca.fit("x.npz", components=5, features_in_rows=True), X.T)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "randomized"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}])
@pytest.mark.parametrize("density", [0.01, 0.3])
def test_every_solver_with_a_dense_column_far_from_zero(solver, options, density):
    x = sparse(300, 120, density)
    x[:, 3] = 1e9 + np.random.default_rng(1).normal(size=300)
    result = dpca.reduce(sp.csr_array(x), "out", components=3, solver=solver, **options)
    if solver == "randomized":
        assert_fits(result.model, x, rtol=1e-4, **options)
    else:
        assert_reduces(result, x, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"center": False},
        {"log1p": True, "normalize_total": 100, "mask": [True, False, True] * 10},
        {"cosine": True, "missing": "drop"},
        {"missing": "mean", "standardize": True},
        {"missing": "drop", "anomaly": True},
        {"weights": "7", "exclude": "2"},
        {"fit_where": '"4" = 0'},
        {"feature_weights": list(range(30)), "whiten": True},
    ],
)
def test_options_mean_the_same_as_for_dense_rows(options):
    x = X.copy()
    if "missing" in options:
        x[5::40, 1] = np.nan
    dense, thin = (
        dpca.reduce(v, name, threshold=0.8, **options)
        for name, v in (("a", x), ("b", sp.csr_array(x)))
    )
    columns = [*dense.model.component_names, *["t2", "spe"] * ("anomaly" in options)]
    assert_allclose(thin.to_pandas()[columns], dense.to_pandas()[columns], atol=1e-9)
    assert dpca.reconstruct("b", "back", "b").reconstructed.shape[0] == len(x)


def test_unsorted_and_repeated_indices_and_stored_zeros():
    whole = sp.csr_array(np.hstack([X[:, ::-1] / 4, X * 3 / 4]))
    columns = np.r_[29:-1:-1, 0:30][whole.indices]
    messy = sp.csr_array((whole.data.copy(), columns, whole.indptr), shape=X.shape)
    messy.data[::50] = 0
    truth, before = np.log1p(messy.toarray()), messy.indices.copy()
    sp.save_npz("x.npz", messy)
    for source in (messy, "x.npz"):
        assert_fits(dpca.fit(source, log1p=True), truth)
    assert np.array_equal(messy.indices, before)


@pytest.mark.parametrize(
    ("part", "at", "value", "message"),
    [
        ("indices", 0, 30, "row 1 has the index 30, outside 0 to 29"),
        ("indices", 0, -1, "row 1 has the index -1"),
        ("indptr", 9, 10**6, "indptr gives row 8 the values"),
        ("indptr", 9, 0, "indptr gives row 8 the values"),
    ],
)
def test_a_broken_matrix(part, at, value, message):
    getattr(matrix := sp.csr_array(X), part)[at] = value
    sp.save_npz("x.npz", matrix)
    for source in (matrix, "x.npz"):
        refused(message, source)


def test_more_values_than_an_int32_counts():
    def repeated(value):
        return InMemory(np.broadcast_to(value, 2**31 + 5), "part")

    parts = {"data": repeated(0.5), "indices": repeated(np.int32(2))}
    parts["indptr"] = InMemory(np.array([0, 2**31, 2**31 + 5]), "indptr")
    (piece,) = Compressed("x", (2, 3), 0, parts).slab(0, 1, 2)()
    assert piece.matrix().toarray().tolist() == [[0, 0, 2.5]]


def test_columns_are_turned_into_rows_once(small_blocks, monkeypatch):
    monkeypatch.setattr("dpca.sources.arrays.sparse.compressed._PIECE_VALUES", 500)
    sp.save_npz("x.npz", sp.csc_array(x := sparse(60_000, 12)), compressed=False)
    assert_reduces(dpca.reduce("x.npz", "out", memory="12MB"), x)


def test_a_new_file_is_an_append(small_blocks):
    x = sparse(3000)
    sp.save_npz("part-1.npz", sp.csr_array(x[:2500]))
    first = dpca.reduce("part-*.npz", "out", components=4)
    sp.save_npz("part-2.npz", sp.csc_array(x[2500:]))
    grown = dpca.reduce("part-*.npz", "out", components=4, refit="never")
    assert (grown.run["action"], grown.drift["drifted"]) == ("append", False)
    assert_allclose(grown.scores, first.model.transform(x), atol=1e-12)
    assert_reduces(dpca.reduce("part-*.npz", "out", components=4, scheduler="processes"), x)


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.coo_array])
def test_dask_chunks(kind):
    chunks = da.from_array(X, (90, 20)).map_blocks(kind)
    assert_reduces(result := dpca.reduce(chunks, "out", components=5), X)
    assert_allclose(result.model.transform(chunks).compute(), result.scores, atol=1e-12)


def test_spark_vectors():
    def vector(row):
        (at,) = row.nonzero()
        if row[0]:
            return {"type": 1, "size": None, "indices": None, "values": row}
        return {"type": 0, "size": len(row), "indices": at, "values": row[at]}

    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    kind, x = pa.struct(fields | {"values": pa.list_(pa.float64())}), sparse(200, 3000, 0.005)
    source = parquet("x.parquet", {"features": pa.array(list(map(vector, x)), kind)})
    assert_reduces(dpca.reduce(source, "out", components=3, solver="gram"), x)


def test_a_category_of_many_levels():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=1500), "shop": random.zipf(1.15, 1500) % 900})
    result = dpca.reduce(frame, "out", categorical="shop", components=4)
    assert result.model.n_features > 513
    assert_reduces(result, pd.get_dummies(frame, columns=["shop"]).to_numpy(float))


@pytest.mark.parametrize("kinds", [(sp.csr_array, np.array), (np.array, sp.csr_array)])
def test_sparse_and_dense_batches(kinds):
    pca = dpca.PCA(3).partial_fit(kinds[0](X[:200])).partial_fit(kinds[1](X[200:]))
    assert_fits(pca.model_, X)


def test_numba_gives_the_same_bits(monkeypatch):
    matrix, options = sp.csr_array(sparse(300, 120)), {"solver": "randomized", "components": 3}
    plain = dpca.fit(matrix, **options)
    for name in ("_COMPILED_WIDTH", "_COMPILED_WORK"):
        monkeypatch.setattr(f"dpca.linalg.sparse.{name}", 0)
    assert dpca.fit(matrix, **options).id == plain.id


def test_behind_a_vectorizer_nothing_is_made_dense():
    random = np.random.default_rng(0)
    words = random.zipf(1.1, (4000, 30)) % 10**5 + np.arange(4000)[:, None] % 3 * 7
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    tracemalloc.start()
    scores = (steps := make_pipeline(TfidfVectorizer(), dpca.PCA(2))).fit_transform(texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    matrix = steps[0].transform(texts)
    assert peak < 8 * np.prod(matrix.shape) / 5
    assert_allclose(scores.var(axis=0, ddof=1), PCA(2).fit(matrix).explained_variance_, rtol=1e-4)
