"""On real embeddings: the recall that is promised, that which FAISS then finds, and the peers'."""

import faiss
import numpy as np
from measure import heading, row
from sentences import MODELS, embeddings
from sklearn.decomposition import PCA

import dpca
from dpca.solvers import recall

QUERIES = 2000
JOBS = [(0.8, "int8"), (0.9, "float16"), (0.95, "float32"), (0.95, "int8")]


def nearest(rows, queries, index=faiss.IndexFlatIP):
    flat = index(rows.shape[1])
    flat.add(rows.astype("f4"))
    return flat.search(queries.astype("f4"), 10)[1]


def share(true, found):
    return np.mean([len({*a} & {*b}) for a, b in zip(true, found, strict=True)]) / 10


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def stored(rows, queries, dtype):
    """Round rows and queries to `dtype`. int8 has one scale for all, as in dpca."""
    if dtype != "int8":
        return rows.astype(dtype), queries.astype(dtype)
    return (np.clip(np.rint(x * (127 / np.abs(rows).max())), -127, 127) for x in (rows, queries))


def peers(x, queries, true, k, dtype):
    """Yield each peer's recall, by inner product after normalizing and by Euclidean distance."""
    matrix = faiss.PCAMatrix(x.shape[1], k)
    matrix.train(x)
    for project in (matrix.apply, PCA(k).fit(x).transform, lambda rows: rows[:, :k]):
        a = project(x)
        b = project(queries)
        by_cosine = share(true, nearest(*stored(unit(a), unit(b), dtype)))
        by_distance = share(true, nearest(*stored(a, b, dtype), faiss.IndexFlatL2))
        yield f"{by_cosine:.3f} / {by_distance:.3f}"


def promised(model):
    curve = dpca.inspect(model)["recall"]["curve"]
    return next(point for point in curve if point["components"] == model.n_components)


heading("Model", "Asked", "k", "Promised", "Found", "FAISS", "scikit-learn", "Truncation")
for name in MODELS:
    queries, x = np.split(embeddings(name), [QUERIES])
    true = nearest(x, queries)
    label = f"{name.partition('/')[2]}, {len(x):,} rows"
    for target, dtype in JOBS:
        try:
            model = dpca.fit(x, cosine=True, recall=target, dtype=dtype)
        except dpca.InputError as refusal:
            row(label, f"{target} as {dtype}", refusal)
            continue
        point = promised(model)
        k = model.n_components
        found = share(true, nearest(model.transform(x), model.transform(queries)))
        figures = f"{point['recall']:.3f} ± {point['uncertainty']:.3f}", f"{found:.3f}"
        row(label, f"{target} as {dtype}", k, *figures, *peers(x, queries, true, k, dtype))

heading("Model", "Sample", "k for 0.9", "In the sample", "Promised", "Found among all")
for name in MODELS:
    queries, x = np.split(embeddings(name), [QUERIES])
    for recall._MOST_ROWS in (1000, 4000, 16_000):
        model = dpca.fit(x, cosine=True, recall=0.9)
        point = promised(model)
        found = share(nearest(x, queries), nearest(model.transform(x), model.transform(queries)))
        figures = (f"{figure:.3f}" for figure in (point["sample_recall"], point["recall"], found))
        row(name.partition("/")[2], recall._MOST_ROWS, model.n_components, *figures)
