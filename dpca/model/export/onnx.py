"""A model as an ONNX graph of standard operators, with all of its preparation."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dpca.errors import InputError, listed
from dpca.linalg import Array, float_dtype
from dpca.model.categories import MISSING_LEVEL
from dpca.model.export.formula import Formula, score_weights
from dpca.model.model import Model
from dpca.model.quantize import LARGEST_INT8, MISSING_INT8
from dpca.model.steps import FillGaps, row_sum
from dpca.version import __version__

_OPERATOR_SET = 20
_ML_OPERATOR_SET = 3
_IR_VERSION = 9
_MOST_BYTES = 2**31 - 2**26

_OPERATORS: dict[Any, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sign: "Sign",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.tanh: "Tanh",
    np.rint: "Round",
    np.minimum: "Min",
    np.maximum: "Max",
    np.isnan: "IsNaN",
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.bitwise_or: "Or",
    np.bitwise_and: "And",
    np.invert: "Not",
    np.where: "Where",
}
"""A step's formula may use these, and the few more that `_Graph._translate` spells out."""
_OVER_EACH_ROW: dict[Any, str] = {np.sum: "ReduceSum", np.max: "ReduceMax"}


class _Graph:
    """This is a graph that is being built, in which each value goes by its name."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *operands: str | float | Array, **attributes: Any) -> str:
        """Add an operator, and name its result. Arrays and numbers become constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"dpca/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: float | Array) -> str:
        keeps_its_type = isinstance(value, np.ndarray) and value.dtype.kind != "f"
        array = np.asarray(value, None if keeps_its_type else self.dtype)
        name = f"dpca/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, values: str, dtype: Any) -> str:
        return self.add("Cast", values, to=_tensor_type(dtype))

    def apply(self, formula: Callable[[Any], Any], values: str) -> str:
        """Add the operators of a `formula` in NumPy's terms, and name its result on `values`."""
        rows = Formula()
        names = {id(rows): values}

        def name_of(node: Any) -> Any:
            if not isinstance(node, Formula):
                return node
            if id(node) not in names:
                names[id(node)] = self._translate(node, [name_of(each) for each in node.operands])
            return names[id(node)]

        return str(name_of(formula(rows)))

    def _translate(self, call: Formula, operands: Sequence[Any]) -> str:
        function = call.function
        if function in _OPERATORS and not call.keywords:
            return self.add(_OPERATORS[function], *operands)
        if function in _OVER_EACH_ROW and call.keywords == {"axis": 1, "keepdims": True}:
            return self.add(_OVER_EACH_ROW[function], *operands, np.array([1]))
        if function is np.take:
            return self.add("Gather", *operands, **call.keywords)
        if function is np.log1p:
            return self.add("Log", self.add("Add", *operands, 1.0))
        if function is np.not_equal and not call.keywords:
            return self.add("Not", self.add("Equal", *operands))
        if function is np.clip and not call.keywords:
            values, low, high = operands
            at_least = self.add("Max", values, -np.inf if low is None else low)
            return self.add("Min", at_least, np.inf if high is None else high)
        name = getattr(function, "__name__", function)
        keywords = f" with the keywords {listed(list(call.keywords))}" if call.keywords else ""
        raise InputError(f"This model needs {name}{keywords}, which dpca cannot express in ONNX.")


def to_bytes(model: Model) -> bytes:
    """Give a graph that takes `features`, and text for each categorical column, to `scores`."""
    if 8 * model.components.size > _MOST_BYTES:
        raise InputError("ONNX files end at 2GB, and this model is larger. Keep fewer components.")
    input_dtype = float_dtype(np.dtype(model.source_dtype))
    score_dtype = np.dtype(model.dtype or input_dtype)
    is_float32_enough = model.precision == "float32" and model.preprocessor.is_linear
    graph = _Graph(np.dtype(np.float32 if is_float32_enough else np.float64))
    scores = _scores(graph, model)
    if model.cosine:
        scores = graph.apply(_to_unit_length, scores)
    if score_dtype == np.int8:
        scores = graph.apply(lambda x: _to_int8_steps(x, model.int8_scale), scores)
    graph.nodes.append(helper.make_node("Identity", [graph.cast(scores, score_dtype)], ["scores"]))

    inputs = [_declared(_input_name(column), TensorProto.STRING) for column in model.categories]
    if len(model.schema.inputs):
        width = len(model.schema.all_inputs)
        inputs.insert(0, _declared("features", _tensor_type(input_dtype), width))
    outputs = [_declared("scores", _tensor_type(score_dtype), model.n_components)]
    operator_sets = [helper.make_opsetid("", _OPERATOR_SET)]
    if model.categories:
        operator_sets.append(helper.make_opsetid("ai.onnx.ml", _ML_OPERATOR_SET))
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "dpca", inputs, outputs, graph.constants),
        opset_imports=operator_sets,
        ir_version=_IR_VERSION,
        producer_name="dpca",
        producer_version=__version__,
    )
    properties = {
        "dpca.model": model.id,
        "dpca.features": json.dumps(model.schema.all_inputs.names),
    }
    if score_dtype == np.int8:
        properties["dpca.int8_scale"] = repr(model.int8_scale)
    helper.set_model_props(whole, properties)
    return bytes(whole.SerializeToString())


def _tensor_type(dtype: Any) -> Any:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, tensor_type: Any, *row_shape: int) -> Any:
    return helper.make_tensor_value_info(name, tensor_type, ["rows", *row_shape])


def _input_name(column: str) -> str:
    return f"{column}_" if column in ("features", "scores") else column


def _scores(graph: _Graph, model: Model) -> str:
    """Add the preparation and the product. A row that dpca would leave out or refuse gives NaN."""
    weights = score_weights(model).T
    width = len(model.schema.inputs)
    origin = np.where(np.arange(model.n_features) < width, model.mean, 0).astype(graph.dtype)
    terms = []
    observed = []  # how many values of its own each row has, by input

    if width:
        values = graph.cast("features", graph.dtype)
        for step in model.preprocessor.steps:
            if isinstance(step, FillGaps):
                observed.append(graph.apply(step.count_observed, values))
            values = graph.apply(step.formula, values)
        centred = graph.add("Sub", values, origin[:width])
        terms.append(graph.add("MatMul", centred, weights[:width]))

    first = width
    for column, levels in model.categories.items():
        term, is_observed = _category(graph, model, column, weights[first : first + len(levels)])
        terms.append(term)
        observed.append(is_observed)
        first += len(levels)

    shift = ((model.mean - origin) + model.mean_residual) @ weights
    scores = graph.add("Sub", graph.add("Sum", *terms), shift)
    if model.missing == "mean":
        has_nothing = graph.add("Equal", graph.add("Sum", *observed), 0.0)
        scores = graph.add("Where", has_nothing, np.nan, scores)
    return scores


def _category(graph: _Graph, model: Model, column: str, weights: Array) -> tuple[str, str]:
    """Name what a categorical column adds to the scores, and a one for each row that has it."""
    levels = model.categories[column]
    # After the weights of its levels come those of any new level, and those of a gap.
    new_code = len(levels)
    gap_code = len(levels) + 1
    if levels[-1] == MISSING_LEVEL:
        of_gap = weights[-1]
    else:
        of_gap = np.full(model.n_components, 0 if model.missing == "mean" else np.nan)
    table = np.vstack([weights, np.zeros(model.n_components), of_gap])
    code_of = {level: code for code, level in enumerate(levels)}
    code_of |= {MISSING_LEVEL: gap_code, "": gap_code}
    codes = graph.add(
        "LabelEncoder",
        _input_name(column),
        domain="ai.onnx.ml",
        keys_strings=list(code_of),
        values_int64s=list(code_of.values()),
        default_int64=new_code,
    )
    is_observed = graph.cast(graph.add("Less", codes, np.array(gap_code)), graph.dtype)
    return graph.add("Gather", table, codes), graph.add("Unsqueeze", is_observed, np.array([1]))


def _to_unit_length(scores: Any) -> Any:
    lengths = np.sqrt(row_sum(scores * scores))
    return scores / np.where(lengths == 0.0, 1.0, lengths)


def _to_int8_steps(scores: Any, scale: float) -> Any:
    steps = np.clip(np.rint(scores / scale), -LARGEST_INT8, LARGEST_INT8)
    return np.where(np.isnan(scores), MISSING_INT8, steps)
