"""A model as the transforms that FAISS puts in front of an index."""

from __future__ import annotations

from typing import Any

import faiss
import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.export.formula import score_weights
from dpca.model.model import Model
from dpca.model.steps import Mask, UnitLength
from dpca.monitor import monitor

_MOST_CANCELLATION = 1e6
"""This leaves float32 four digits of a score."""


def to_bytes(model: Model) -> bytes:
    """Give one linear transform. Under `cosine` more follow, so those are stored with an index."""
    weights = score_weights(model)
    _refuse_what_is_not_linear(model, weights)
    shift = weights @ model.mean + weights @ model.mean_residual
    weights = model.schema.over_all_inputs(weights, 0)
    unit = model.int8_scale if model.dtype == "int8" else 1
    if model.dtype in ("int8", "float16"):
        monitor().note(f"FAISS will give the scores before they are rounded to {model.dtype}.")
    writer = faiss.VectorIOWriter()
    if model.cosine:
        count = model.n_components
        transforms = [_linear(weights), faiss.NormalizationTransform(count)]
        if unit != 1:
            transforms.append(_linear(np.eye(count) / unit))
        index = faiss.IndexPreTransform(faiss.IndexFlatIP(count))
        for transform in reversed(transforms):
            index.prepend_transform(transform)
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


def _refuse_what_is_not_linear(model: Model, weights: Array) -> None:
    # A mask becomes zero weights, and the length of a row does not change its direction.
    steps = model.preprocessor.steps
    obstacles = [step.title for step in steps if not isinstance(step, Mask | UnitLength)]
    if model.categories:
        obstacles.append("categorical columns")
    terms = np.square(weights * model.mean).sum(axis=1) * model.score_scale**2
    if np.any(terms > _MOST_CANCELLATION * model.explained_variance):
        obstacles.append("means that dwarf the spread")
    if obstacles:
        raise InputError(
            f"FAISS only multiplies and adds, in float32, and so cannot express this model's "
            f"{obstacles[0]}. Export it as .onnx."
        )
