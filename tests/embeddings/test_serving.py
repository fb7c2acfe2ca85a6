"""The same projection elsewhere: in ONNX Runtime, in FAISS, and in a light process."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faiss
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ocean, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from raw_tables import CATEGORIES, NUMBERS, table

import dpca

onnxruntime.disable_telemetry_events()


def by_onnx(model, **inputs):
    with tempfile.TemporaryDirectory() as folder:
        dpca.export(model, file := f"{folder}/model.onnx")
        onnx.checker.check_model(file, full_check=True)
        return onnxruntime.InferenceSession(file).run(["scores"], inputs)[0]


def assert_same(found, scores):
    assert found.dtype == scores.dtype
    closeness = {
        "i": 1,
        "f": 2e-3 if scores.itemsize == 2 else 1e-5 if scores.itemsize == 4 else 1e-9,
    }
    assert_allclose(
        found, scores, atol=closeness[scores.dtype.kind], rtol=1e-3 * (scores.itemsize == 2)
    )
    assert scores.dtype.kind == "f" or np.mean(found != scores) < 0.01


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "missing": st.sampled_from(["drop", "mean"]),
            "categorical": st.sampled_from([None, CATEGORIES]),
            "dtype": st.sampled_from([None, "int8", "float16", "float64"]),
            "feature_weights": st.sampled_from([None, "f0=0,f1=3"]),
            **{name: st.booleans() for name in ("log1p", "standardize", "whiten", "center")},
        }
    ),
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([0, 0.05]),
)
def test_onnx_has_all_of_the_preparation(options, dtype, gaps):
    model = dpca.fit(table(gaps=gaps, dtype=dtype), columns=NUMBERS, components=2, **options)
    frame = table(seed=1, gaps=0.1, dtype=dtype, countries=("DE", "FR", "KP")).astype({"tier": str})
    frame.loc[3, [*NUMBERS, *CATEGORIES]] = None
    inputs = {name: frame[name].fillna("").to_numpy(object) for name in model.categories}
    assert_same(
        by_onnx(model, features=frame[NUMBERS].to_numpy(), **inputs), model.transform(frame)
    )


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_onnx_by_cosine(dtype):
    x = rows(70_000, 32, "f4", decay=0.9) - 1.5
    model = dpca.fit(x, cosine=True, dtype=dtype, missing="drop", components=8)
    x[5], x[6] = 0, 1e25 * x[6]
    assert_same(by_onnx(model, features=x[:500]), model.transform(x[:500]))


def test_onnx_of_a_field_with_land_far_from_zero():
    model = dpca.fit(data := ocean() + 1e7)
    assert_allclose(by_onnx(model, features=data.sst.values.reshape(60, -1)), model.transform(data))


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_faiss(dtype, cli):
    x = rows(500, 16, "f4", decay=0.9)
    model = dpca.reduce(x, "out", standardize=True, whiten=True, dtype=dtype).model
    assert "faiss.read_VectorTransform('a.faiss')" in cli("export", "out", "a.faiss").out
    closeness = 0.501 if dtype else 1e-5
    assert_allclose(
        faiss.read_VectorTransform("a.faiss").apply(x), model.transform(x), atol=closeness
    )

    model = dpca.fit(x, "model.npz", cosine=True, components=6, dtype=dtype)
    said = cli("export", "model.npz", "a.faiss")
    assert ("faiss.read_index" in said.out, "now a.v1.faiss" in said.err) == (True, True)
    (index := faiss.read_index("a.faiss")).add(x)
    assert_allclose(index.index.reconstruct_n(), model.transform(x), atol=closeness)
    assert_array_equal(index.search(3 * x[:50], 1)[1][:, 0], np.arange(50))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"log1p": True}, "log1p"),
        ({"categorical": "tier"}, "categorical"),
        ({"missing": "mean"}, "missing mean"),
    ],
)
def test_what_faiss_cannot_express_is_named(options, name):
    with pytest.raises(dpca.InputError, match=f"this model's {name}.*onnx"):
        dpca.export(dpca.fit(table(), columns=NUMBERS, **options), "a.faiss")
    assert not Path("a.faiss").exists()


def test_other_exports_that_are_refused(cli):
    dpca.reduce(rows() + 1e6, "out")
    for file, message in (
        ("a.faiss", "dwarf"),
        ("a.pt", "End it in"),
        ("out/v1/a.onnx", "published"),
    ):
        said = cli("export", "out", file)
        assert (said.status, message in said.err) == (2, True)


SERVICE = """
import sys, dpca
scores = dpca.load_model(sys.argv[1]).transform([0.5] * 6)
heavy = {"dask", "pandas", "pyarrow", "pydantic", "zarr", "fsspec", "scipy", "sklearn", "jinja2"}
print(scores.tolist(), heavy & set(sys.modules))
"""


@pytest.mark.parametrize("path", ["out", "out/v1/model.npz"])
def test_a_query_needs_little_but_numpy(path):
    model = dpca.reduce(rows(), "out", cosine=True, dtype="int8", components=3).model
    said = subprocess.check_output([sys.executable, "-c", SERVICE, path], text=True)
    assert said == f"{model.transform(np.full(6, 0.5)).tolist()} set()\n"


def test_threads_share_a_model():
    dpca.fit(x := rows(4000, 32, "f4"), "model.npz", cosine=True, missing="drop")
    x[::40] = 0
    model, batches = dpca.load_model("model.npz"), np.split(x, 200)
    with ThreadPoolExecutor(8) as pool:
        found = np.vstack(list(pool.map(model.transform, batches)))
    assert_allclose(found, model.transform(x), atol=1e-6)
