"""A model as an ONNX graph of standard operators, with all of its preparation."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dpca.errors import InputError
from dpca.linalg import Array, float_dtype
from dpca.model.categories import MISSING_LEVEL
from dpca.model.export import score_weights
from dpca.model.projection import Projection
from dpca.model.quantize import LARGEST_INT8, MISSING_INT8
from dpca.version import __version__

_OPERATORS = 20
_ML_OPERATORS = 3
_IR_VERSION = 9
_MOST_BYTES = 2**31 - 2**26


class _Graph:
    """Each call adds an operator and names its result. Arrays and numbers become constants."""

    def __init__(self, kind: np.dtype[Any]) -> None:
        self.kind = kind
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *operands: str | float | Array, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"dpca/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: float | Array) -> str:
        is_exact = isinstance(value, np.ndarray) and value.dtype.kind != "f"
        array = np.asarray(value, None if is_exact else self.kind)
        name = f"dpca/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, values: str, dtype: Any) -> str:
        return self("Cast", values, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def by_row(self, operator: str, values: str) -> str:
        return self(operator, values, np.array([1]))

    def length(self, rows: str) -> str:
        return self("Sqrt", self.by_row("ReduceSum", self("Mul", rows, rows)))


def to_bytes(model: Projection) -> bytes:
    """It takes `features`, and text for each categorical column, and gives `scores`."""
    if 8 * model.components.size > _MOST_BYTES:
        raise InputError("ONNX files end at 2GB, and this model is larger. Keep fewer components.")
    given = float_dtype(np.dtype(model.source_dtype))
    is_enough = model.precision == "float32" and not (model.log1p or model.normalize_total)
    graph = _Graph(np.dtype(np.float32 if is_enough else float))
    stored = model.dtype or given
    scores = _stored(graph, model, _scores(graph, model), np.dtype(stored))
    graph.nodes.append(helper.make_node("Identity", [scores], ["scores"]))

    def tensor(name: str, dtype: Any, *shape: int) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) if dtype else TensorProto.STRING
        return helper.make_tensor_value_info(name, kind, ["rows", *shape])

    inputs = [tensor("features", given, len(model.all_inputs))] if len(model.inputs) else []
    inputs += [tensor(_input(column), None) for column in model.categories]
    outputs = [tensor("scores", stored, model.n_components)]
    operators = [
        helper.make_opsetid("", _OPERATORS),
        helper.make_opsetid("ai.onnx.ml", _ML_OPERATORS),
    ]
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "dpca", inputs, outputs, graph.constants),
        opset_imports=operators[: 1 + bool(model.categories)],
        ir_version=_IR_VERSION,
        producer_name="dpca",
        producer_version=__version__,
    )
    about = {"model": model.id, "features": json.dumps(model.all_inputs.names)}
    about |= {"int8_scale": repr(model.int8_scale)} if stored == "int8" else {}
    helper.set_model_props(whole, {f"dpca.{key}": value for key, value in about.items()})
    return bytes(whole.SerializeToString())


def _input(column: str) -> str:
    return f"{column}_" if column in ("features", "scores") else column


def _scores(graph: _Graph, model: Projection) -> str:
    """NaN for a row that dpca would leave out or refuse."""
    weights = score_weights(model).T
    first = len(model.inputs)
    origin = np.where(np.arange(model.n_features) < first, model.mean, 0).astype(graph.kind)
    terms = []
    known = []
    if first:
        values, present, is_faint = _numbers(graph, model)
        terms = [graph("MatMul", graph("Sub", values, origin[:first]), weights[:first])]
        known = [present]
    for column, levels in model.categories.items():
        own = weights[first : first + len(levels)]
        first = first + len(levels)
        texts = list(dict.fromkeys([*levels, MISSING_LEVEL]))
        # After its levels come one for any that is new, and one for a missing value.
        gap = own[-1] if levels[-1] == MISSING_LEVEL else 0 if model.missing == "mean" else np.nan
        table = np.vstack([own, np.zeros(model.n_components), gap * np.ones(model.n_components)])
        positions = [*range(len(texts) - 1), len(levels) + 1, len(levels) + 1]
        keys = {
            "keys_strings": [*texts, ""],
            "values_int64s": positions,
            "default_int64": len(levels),
        }
        codes = graph("LabelEncoder", _input(column), domain="ai.onnx.ml", **keys)
        terms.append(graph("Gather", table, codes))
        present = graph.cast(graph("Less", codes, np.array(len(levels) + 1)), graph.kind)
        known.append(graph("Unsqueeze", present, np.array([1])))
    shift = ((model.mean - origin) + model.mean_residual) @ weights
    scores = graph("Sub", graph("Sum", *terms), shift)
    if model.missing == "mean":
        scores = graph("Where", graph("Equal", graph("Sum", *known), 0.0), np.nan, scores)
        if len(model.inputs):
            scores = graph("Where", is_faint, np.nan, scores)
    if model.cosine:
        length = graph.length(scores)
        scores = graph("Div", scores, graph("Where", graph("Equal", length, 0.0), 1.0, length))
    return scores


def _numbers(graph: _Graph, model: Projection) -> tuple[str, str, str]:
    """Give the prepared numbers, how many each row had, and whether those say too little."""
    values = graph.cast("features", graph.kind)
    numbers = slice(len(model.inputs))
    if total := model.normalize_total:
        sums = graph.by_row("ReduceSum", graph("Where", graph("IsNaN", values), 0.0, values))
        values = graph(
            "Mul",
            values,
            graph("Div", total, graph("Where", graph("Equal", sums, 0.0), total, sums)),
        )
    if model.mask is not None:
        values = graph("Gather", values, np.flatnonzero(model.mask), axis=1)
    if model.log1p:
        logs = graph("Log", graph("Add", graph("Abs", values), 1.0))
        values = graph("Mul", graph("Sign", values), logs)
    absent = graph("Or", graph("IsNaN", values), model.empty[numbers])
    present = is_faint = ""
    if model.missing == "mean":
        present = graph.by_row("ReduceSum", graph.cast(graph("Not", absent), graph.kind))
        lost = graph("MatMul", graph.cast(absent, graph.kind), model.leverage[numbers, None])
        is_faint = graph("GreaterOrEqual", lost, model.leverage.sum() - model.least_leverage)
        values = graph("Where", absent, model.feature_mean[numbers], values)
    elif model.empty.any():
        values = graph("Where", model.empty[numbers], 0.0, values)
    if model.cosine:  # the scores get their length later. This keeps them in range, or makes NaN
        values = graph("Div", values, graph.by_row("ReduceMax", graph("Abs", values)))
    return values, present, is_faint


def _stored(graph: _Graph, model: Projection, scores: str, dtype: np.dtype[Any]) -> str:
    if dtype == np.int8:
        steps = graph("Round", graph("Div", scores, model.int8_scale))
        clipped = graph("Min", graph("Max", steps, -LARGEST_INT8), LARGEST_INT8)
        scores = graph("Where", graph("IsNaN", scores), MISSING_INT8, clipped)
    return graph.cast(scores, dtype)
