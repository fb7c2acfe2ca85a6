"""Scores for a search: of unit length, in few bytes, and as many as a recall takes."""

from pathlib import Path

import dask.array as da
import faiss
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from helpers import append, lists, parquet, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

import dpca


def unit(x):
    x = np.asarray(x, float)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def embeddings(n=2000, d=48, seed=0):
    return unit(rows(n, d, seed=seed, decay=0.92) - 1.4).astype("f4")


def by_svd(x, k):
    _, singular, axes = np.linalg.svd(unit(x), full_matrices=False)
    axes *= np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]
    return singular[:k] ** 2 / (len(x) - 1), unit(unit(x) @ axes[:k].T)


def stored_vectors(dest="out"):
    return pq.read_table(f"{dest}/latest/scores.parquet")["scores"]


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "randomized"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_unit_rows_in_and_unit_scores_out(solver, dtype):
    lengths = np.random.default_rng(0).uniform(20, 200, (300, 1))
    x = (embeddings(300, 12) * lengths / 2).astype(dtype)
    result = dpca.reduce(store(x), "out", cosine=True, components=5, solver=solver)
    variances, scores = by_svd(x, 5)
    assert_allclose(result.model.explained_variance, variances, rtol=1e-6)
    for found in (result.scores, result.model.transform(x), result.model.to_sklearn().transform(x)):
        assert_allclose(found, scores, atol=1e-5 if dtype != "f2" else 2e-3)
    assert_allclose(result.model.transform(x[7].tolist()), scores[7], atol=1e-5)


def test_lengths_at_the_ends_of_float32():
    x = embeddings(70_000)
    x[::1000] *= np.float32(1e30)
    x[1::1000] *= np.float32(1e-30)
    result, (variances, scores) = dpca.reduce(x, "out", cosine=True, components=9), by_svd(x, 9)
    assert result.model.precision == "float32"
    assert_allclose(result.model.explained_variance, variances, rtol=1e-6)
    assert_allclose(result.scores, scores, atol=1e-4)
    assert_allclose(result.model.transform(x), scores, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("form", ["parquet", "delta", "zarr"])
def test_a_row_of_zeros_is_missing(dtype, form):
    x = embeddings(200, 12)
    x[77] = 0
    source = parquet("t.parquet", {"id": np.arange(200), "embedding": lists(x)})
    refused("zero or missing at row 77.*`missing='drop'`", source, cosine=True)
    options = {"missing": "drop", "dtype": dtype, "format": form, "threshold": 1}
    result = dpca.reduce(source, "out", cosine=True, **options)
    assert result.scores.dtype == (np.float32 if (form, dtype) == ("delta", "float16") else dtype)
    assert_allclose(result.scores, result.model.transform(x), atol=1e-6)
    assert list(np.flatnonzero(result.to_pandas().pc1.isna())) == [77]
    assert form != "parquet" or stored_vectors().null_count == 1
    x[77] = np.nan
    closeness = {"float32": 1e-6, "float16": 1e-3, "int8": 2e-2}[dtype]
    assert_allclose(dpca.reconstruct("out", "back", "out").reconstructed, x, atol=closeness)
    assert_allclose(result.model.inverse_transform(result.scores), x, atol=closeness)


def test_int8_keeps_inner_products_by_one_scale(cli):
    x = embeddings()
    source = parquet("t.parquet", {"id": np.arange(len(x)), "embedding": lists(x)})
    said = cli("reduce", source, "out", "--cosine", "--components", 16, "--dtype", "INT8").out
    model, stored = dpca.load_model("out"), np.stack(stored_vectors().to_numpy())
    assert (stored.dtype, f"stands for {model.int8_scale:.6g}" in said) == (np.int8, True)
    assert_allclose(stored * model.int8_scale, by_svd(x, 16)[1], atol=0.501 * model.int8_scale)
    assert np.abs(stored).max() > 100
    assert dpca.open("out").run["checks"]["variance_error"] < 1e-6
    for queries in (x, da.from_array(x, 500), source):
        assert np.mean(np.asarray(model.transform(queries)) != stored) < 1e-3
    assert np.mean(model.to_sklearn().transform(x) != stored) < 1e-3
    assert model.transform(x[0], dtype="float32").dtype == np.float32


def test_clipping_is_counted_and_overflow_is_an_error(cli):
    dpca.fit(x := rows(), "model.npz", components=2, dtype=np.int8)
    model = dpca.load_model("model.npz")
    x[[5, 9]] += 1e5 * model.components[0]
    assert "int8: 2 values" in cli("transform", store(x), "out", "--model", "model.npz").out
    assert list(dpca.open("out").scores[[5, 9], 0].compute()) == [127, 127]
    with pytest.warns(UserWarning, match="2 values"):
        model.transform(x)
    with pytest.raises(dpca.InputError, match="pc1 of row 5 of x.zarr is 1e.05.*65,504"):
        dpca.transform("x.zarr", "half", model, dtype="float16")
    refused("float16 has few digits", 1e-7 * rows(), "small", dtype="float16")


def test_the_type_is_handed_on_and_changes_without_a_refit():
    first = dpca.reduce(store(x := rows()), "out", dtype="int8")
    append("x.zarr", x[:20])
    appended = dpca.reduce("x.zarr", "out", refit="never")
    assert (appended.version, appended.scores.dtype) == ("v1", np.int8)
    assert_array_equal(appended.scores[300:], first.scores[:20])
    wider = dpca.reduce("x.zarr", "out", refit="never", dtype="float16")
    assert (wider.version, wider.model.transform(x).dtype) == ("v2", np.float16)
    store(x[:100], overwrite=True)
    with pytest.raises(dpca.InputError, match="shrunk"):
        dpca.reduce("x.zarr", "out", refit="never")


def test_unit_rows_without_cosine_are_told_what_they_lose(cli):
    assert "use --cosine" in cli("reduce", store(embeddings()), "out").err
    assert "use <code>cosine=True</code>" in Path("out/v1/report.html").read_text()
    assert "--cosine" not in cli("reduce", "x.zarr", "out", "--cosine").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"standardize": True}, "`standardize` would change the cosines"),
        ({"center": True}, "`center` would change"),
        ({"missing": "mean"}, "`missing='mean'` would change"),
        ({"recall": 0.9, "components": 3}, "either `components` or `recall`"),
        ({"recall": 95}, "write 0.95"),
        ({"recall": 0.9, "solver": "randomized"}, "needs all the components"),
        (
            {"recall": 0.999, "dtype": "int8"},
            r"out of reach as int8. The best is 0.9\d\d, with \d+",
        ),
    ],
)
def test_what_cannot_be(options, message):
    refused(message, embeddings(), cosine=True, **options)


def found_by_faiss(index, x, queries, project):
    def nearest(rows, queries):
        (flat := index(rows.shape[1])).add(rows.astype("f4"))
        return flat.search(queries.astype("f4"), 10)[1]

    pairs = zip(nearest(x, queries), nearest(project(x), project(queries)), strict=True)
    return np.mean([len({*true} & {*found}) for true, found in pairs]) / 10


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"cosine": True}, 0.95),
        ({"cosine": True, "dtype": "int8"}, 0.85),
        ({"dtype": "float16"}, 0.8),
    ],
)
def test_faiss_finds_the_recall_that_was_promised(options, target, cli):
    x, queries = embeddings(8000), embeddings(1000, seed=1)
    result = dpca.reduce(store(x, chunks=(1000, 48)), "out", recall=target, **options)
    model, facts = result.model, dpca.inspect("out")["recall"]
    curve = {point["components"]: point for point in facts["curve"]}
    kept = curve[model.n_components]
    assert kept["recall"] >= target > curve[model.n_components - 1]["recall"]
    assert kept["bytes"] == result.scores[0].nbytes
    index = faiss.IndexFlatIP if model.cosine else faiss.IndexFlatL2
    assert found_by_faiss(index, x, queries, model.transform) == pytest.approx(
        kept["recall"], abs=0.015
    )
    sentence = f"Recall: {kept['recall']:.3f} ± {kept['uncertainty']:.3f}"
    assert sentence in cli("inspect", "out").out
    assert sentence in Path("out/v1/report.html").read_text()
    assert not dpca.reduce("x.zarr", "out", recall=target, **options).is_new


def test_a_source_far_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr("dpca.solvers.recall._MOST_ROWS", 4000)
    x, queries = embeddings(120_000), embeddings(500, seed=1)
    model = dpca.fit(x, cosine=True, recall=0.8)
    facts = dpca.inspect(model)["recall"]
    kept = next(point for point in facts["curve"] if point["components"] == model.n_components)
    assert facts["sample"] < 4500
    found = found_by_faiss(faiss.IndexFlatIP, x, queries, model.transform)
    assert found == pytest.approx(kept["recall"], abs=0.03)
    assert found < kept["sample_recall"] - 0.03


def test_copies_of_a_query_are_held_out_with_it():
    x = embeddings(1000)
    plain, copied = (dpca.fit(np.repeat(x, n, axis=0), cosine=True, recall=0.9) for n in (1, 12))
    assert copied.n_components == plain.n_components
    refused("100 distinct rows", np.repeat(x[:100], 12, axis=0), cosine=True, recall=0.9)
    refused("fitted rows, and `recall` needs 240", x, cosine=True, recall=0.9, fit_rows=100)


@pytest.mark.parametrize("apart", [1e2, 1e4])
def test_recall_among_rows_far_from_the_origin(apart):
    x = rows(4300, 30, decay=0.9)
    x = (x + np.outer(np.arange(4300) % 2, np.eye(30)[0]) * apart * x.std()).astype("f4")
    scores = dpca.fit(x[:4000], recall=0.9).transform(x)
    true, found = (KDTree(each[:4000]).query(each[4000:], 10)[1] for each in (x, scores))
    assert 0.88 < np.mean([np.isin(*pair) for pair in zip(true, found, strict=True)]) < 0.94


@pytest.mark.parametrize("cosine", [False, True])
def test_int8_scores_in_any_type(cosine):
    x = embeddings(300)
    x[7] = np.nan
    source = parquet("x.parquet", {"e": lists(x)})
    result = dpca.reduce(source, "out", components=5, dtype="int8", missing="drop", cosine=cosine)
    model, frame = result.model, pd.read_parquet("out/latest/scores.parquet")
    want = model.inverse_transform(scores := model.transform(x))
    assert_allclose(want, model.inverse_transform(model.transform(x, dtype="float32")), atol=0.01)
    for given in (frame, result.to_pandas(), scores.tolist(), scores.astype("f4")):
        assert_allclose(model.inverse_transform(given), want, atol=1e-6)
    frame.to_parquet("copy.parquet")
    back = dpca.reconstruct("copy.parquet", "back", model=model)
    assert_allclose(back.reconstructed, want, atol=1e-6)


def test_a_dead_feature_correlates_with_nothing():
    x = embeddings()
    x[:, 5] *= 1e-30
    assert np.abs(dpca.fit(x, components=40).loadings().to_numpy().T).max() <= 1


def test_the_estimator():
    pca = dpca.PCA(cosine=True, recall=0.9, dtype="float16").fit(x := embeddings())
    assert_allclose(pca.transform(x), by_svd(x, pca.n_components_)[1], atol=1e-3)
    assert pca.n_components_ == dpca.fit(x, cosine=True, recall=0.9).n_components


def test_a_vector_column_of_another_name(cli):
    x = embeddings(100, 12)
    model = dpca.fit(pd.DataFrame({"embedding": list(x)}), "model.npz", cosine=True)
    source = parquet("q.parquet", {"id": np.arange(100), "query_vector": lists(x)})
    said = cli("transform", source, "out", "--model", "model.npz").err
    assert "'query_vector' stands for the model's 'embedding'" in said
    assert_allclose(dpca.open("out").scores, model.transform(x), atol=1e-6)
    two = pd.DataFrame({"a": list(-x), "b": list(x), "short": list(x[:, :5])})
    assert_allclose(model.transform(two, columns="b"), model.transform(x), atol=1e-6)
    for columns, message in ((None, "`columns`: a, b, short"), ("short", "holds 5 values")):
        with pytest.raises(dpca.InputError, match=message):
            model.transform(two, columns=columns)


def test_float32_rows_in_a_narrow_cone():
    x = (np.random.default_rng(0).normal(size=(300, 64)) + 1e4).astype("f4")
    unit = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    expected = np.linalg.svd(unit, compute_uv=False)[:5] ** 2 / 299
    assert_allclose(dpca.fit(x, cosine=True, components=5).explained_variance, expected, 1e-6)


@pytest.mark.parametrize("stored_as", [np.asarray, scipy.sparse.csr_matrix])
def test_zeros_beside_an_empty_column_have_no_direction(stored_as):
    x = rows(100, 4)
    x[:40], x[:, 3] = 0, np.nan
    result = dpca.reduce(stored_as(x), "out", cosine=True, missing="drop", components=2)
    unit = x[40:, :3] / np.linalg.norm(x[40:, :3], axis=1, keepdims=True)
    assert_allclose(result.model.explained_variance, np.linalg.svd(unit)[1][:2] ** 2 / 59)
    assert np.isnan(result.scores[:40].compute()).all()


def test_without_centring_recall_is_by_inner_product():
    random = np.random.default_rng(0)
    x = (rows(3200, 48, decay=0.93) - 1.3) * random.lognormal(0, 0.5, (3200, 1))
    documents, queries = x[:3000], x[3000:]
    model = dpca.fit(documents, center=False, recall=0.9)
    true = np.argsort(-queries @ documents.T)[:, :10]
    found = np.argsort(-model.transform(queries) @ model.transform(documents).T)[:, :10]
    recall = np.mean([np.isin(*pair).mean() for pair in zip(true, found, strict=True)])
    assert 0.87 < recall < 0.94
