"""Every export gives the model's own scores, or refuses, on drawn settings and rows."""

import pickle

import faiss
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from drawing import draws
from numpy.testing import assert_allclose

import dpca

pytestmark = pytest.mark.filterwarnings("ignore")


def drawn_settings(draw, width):
    options = {"components": draw.integer(1, 3), "missing": draw.one("error", "drop", "mean")}
    options["dtype"] = draw.one(None, None, "float32", "float16", "int8")
    for name in ("log1p", "whiten"):
        options[name] = draw.chance(0.3)
    if draw.chance(0.3):
        options["normalize_total"] = 50
    if options["missing"] != "mean" and draw.chance(0.3):
        return options | {"cosine": True}
    options |= {"standardize": draw.chance(), "center": draw.chance(0.8)}
    if draw.chance(0.3):
        return options | {"categorical": "kind"}
    if draw.chance(0.3):
        options["feature_weights"] = [draw.one(0.5, 1, 3) for _ in range(width)]
    elif draw.chance(0.3):
        options["mask"] = [at != 1 for at in range(width)]
    return options


def drawn_rows(draw, count, width, dtype, options, *, is_new):
    """New rows include those at the edges: zeros, a sum of zero, a new level, no values at all."""
    x = draw.numbers((count, width), dtype) * (10.0 ** np.linspace(1, -2, width)).astype(dtype)
    x += np.dtype(dtype).type(1 if "normalize_total" in options else options["components"] * 10)
    kinds = [draw.one("a", "b", "c") for _ in range(count)]
    if options["missing"] != "error":
        x[draw.random.random(x.shape) < 0.03] = np.nan
        kinds[5] = draw.one("a", None)
    if is_new:
        x[0], x[1] = 0, np.r_[1, -1, np.zeros(width - 2)]
        kinds[2] = "new"
        x[3], kinds[3] = np.nan, None
        x[4, :-1] = np.nan
        kinds[6] = None
    if "categorical" not in options:
        return x
    return pd.DataFrame(x).add_prefix("x").assign(kind=kinds)


def assert_same(found, scores, model, dtype):
    """To the rounding of the rows' type, or to one step of the scores'."""
    steps = {"int8": 1, "float16": 2e-3 * np.nanmax(np.abs(scores), initial=0)}
    closeness = 1e-4 if "f4" in (dtype, np.dtype(scores.dtype).str[1:]) else 1e-9
    margin = steps.get(model.dtype, closeness * np.nanmax(np.abs(scores), initial=0))
    assert_allclose(found.astype(float), scores.astype(float), rtol=0, atol=margin)


@draws(120)
def test_exports(draw):
    width, dtype = draw.integer(5, 8), draw.one("f8", "f4")
    options = drawn_settings(draw, width)
    model = dpca.fit(drawn_rows(draw, 80, width, dtype, options, is_new=False), **options)
    rows = drawn_rows(draw, 20, width, dtype, options, is_new=True)
    scores = model.transform(rows, missing="mean" if model.missing == "mean" else "drop")
    has_scores = scores[:, 0] != -128 if model.dtype == "int8" else ~np.isnan(scores[:, 0])
    is_table = "categorical" in options

    dpca.export(model, "model.onnx")
    inputs = {"features": rows.iloc[:, :-1].to_numpy() if is_table else rows}
    if is_table:
        inputs["kind"] = rows.kind.fillna("").to_numpy(object)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    assert found.dtype == scores.dtype
    assert_same(found, scores, model, dtype)

    if is_table and model.normalize_total:
        with pytest.raises(dpca.InputError, match="categories beside a mask or a total"):
            model.to_sklearn()
        return
    saved = pickle.dumps(model.to_sklearn())
    pipeline = pickle.loads(saved)
    assert b"dpca" not in saved
    assert_same(pipeline.transform(rows[has_scores]), scores[has_scores], model, dtype)
    for row in np.flatnonzero(~has_scores):
        with pytest.raises(ValueError, match="NaN"):
            pipeline.transform(rows[row : row + 1])

    if is_table or model.log1p or model.normalize_total or model.missing == "mean":
        with pytest.raises(dpca.InputError, match="FAISS only"):
            dpca.export(model, "model.faiss")
        return
    dpca.export(model, "model.faiss")
    found = np.nan_to_num(rows[has_scores]).astype("f4")
    if model.cosine:
        index = faiss.read_index("model.faiss")
        steps = [index.chain.at(at) for at in range(index.chain.size())]
    else:
        steps = [faiss.read_VectorTransform("model.faiss")]
    for step in steps:
        found = step.apply(found)
    found = found.clip(-127, 127) if model.dtype == "int8" else found
    assert_same(found, scores[has_scores], model, "f4")
