"""A model as the transforms that FAISS puts in front of an index."""

from __future__ import annotations

from typing import Any

import faiss
import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.export import score_weights
from dpca.model.projection import Projection
from dpca.monitor import monitor

_MOST_CANCELLATION = 1e6
"""It leaves float32 four digits of a score."""


def to_bytes(model: Projection) -> bytes:
    """One linear transform. Under `cosine` more follow, which FAISS stores only with an index."""
    weights = score_weights(model)
    _refuse_the_rest(model, weights)
    shift = weights @ model.mean + weights @ model.mean_residual
    weights = model.over_all_inputs(weights, 0)
    unit = model.int8_scale if model.dtype == "int8" else 1
    if model.dtype in ("int8", "float16"):
        monitor().note(f"FAISS will give the scores before they are rounded to {model.dtype}.")
    writer = faiss.VectorIOWriter()
    if model.cosine:
        count = model.n_components
        index = faiss.IndexPreTransform(faiss.IndexFlatIP(count))
        scaling = [_linear(np.eye(count) / unit)] if unit != 1 else []
        for step in [*scaling, faiss.NormalizationTransform(count), _linear(weights)]:
            index.prepend_transform(step)
        faiss.write_index(index, writer)
    else:
        faiss.write_VectorTransform(_linear(weights / unit, -shift / unit), writer)
    return bytes(faiss.vector_to_array(writer.data))


def _linear(matrix: Array, bias: Array | None = None) -> Any:
    transform = faiss.LinearTransform(matrix.shape[1], len(matrix), bias is not None)
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), transform.A)
    if bias is not None:
        faiss.copy_array_to_vector(bias.astype(np.float32), transform.b)
    transform.is_trained = True
    transform.set_is_orthonormal()
    return transform


def _refuse_the_rest(model: Projection, weights: Array) -> None:
    terms = np.square(weights * model.mean).sum(axis=1) * model.score_scale**2
    for what, is_there in {
        "normalize_total": model.normalize_total,
        "log1p": model.log1p,
        "categorical columns": model.categories,
        "missing mean": model.missing == "mean",
        "features without values": model.empty.any(),
        "means that dwarf the spread": np.any(
            terms > _MOST_CANCELLATION * model.explained_variance
        ),
    }.items():
        if is_there:
            raise InputError(
                f"FAISS only multiplies and adds, in float32, and so cannot express this model's "
                f"{what}. Export it as .onnx."
            )
