"""A model in scikit-learn's terms."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn import decomposition
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler
from sklearn.utils import check_array

from dpca.errors import InputError
from dpca.model.categories import MISSING_LEVEL, SPELLINGS
from dpca.model.export.formula import Formula
from dpca.model.likelihood import noise_variance
from dpca.model.quantize import LARGEST_INT8
from dpca.model.steps import Mask, Step, row_sum

if TYPE_CHECKING:
    from dpca.model.model import Model

Function = Callable[[Any], Any]


def fitted_attributes(model: Model) -> dict[str, Any]:
    """Give the attributes that scikit-learn's PCA has after a fit."""
    return {
        "components_": model.components.copy(),
        "explained_variance_": model.explained_variance.copy(),
        "explained_variance_ratio_": model.explained_variance_ratio.copy(),
        "singular_values_": np.sqrt(model.explained_variance * (model.n_samples - model.ddof)),
        "mean_": model.mean.copy(),
        "noise_variance_": noise_variance(model),
        "n_components_": model.n_components,
        "n_samples_": model.n_samples,
        "n_features_in_": model.n_features,
    }


def to_sklearn(model: Model) -> Any:
    """Give a fitted pipeline of scikit-learn's own transformers, which needs no dpca.

    The preparation leaves NaN in a row that has no scores, which scikit-learn's PCA then refuses.
    """
    if model.empty.any():
        raise InputError(
            "Some features had no values, and scikit-learn cannot leave them out. Fit again "
            "without those columns."
        )
    preparation = _with_categories(model) if model.categories else _numeric_steps(model)

    # The scaler centres, since PCA would subtract the mean only after multiplying.
    scaler = StandardScaler()
    vars(scaler).update(
        mean_=model.mean.copy(),
        scale_=model.scale.copy(),
        var_=model.scale**2,
        n_features_in_=model.n_features,
        n_samples_seen_=model.n_samples,
    )
    if model.feature_names and not preparation:
        scaler.feature_names_in_ = np.array(model.feature_names, object)
    pca = decomposition.PCA(model.n_components, whiten=model.whiten)
    vars(pca).update(fitted_attributes(model), mean_=model.mean_residual / model.scale)
    return make_pipeline(*preparation, scaler, pca, *_finishing(model))


def _takes_positions(model: Model) -> bool:
    """Tell whether the pipeline takes dense rows of all the features, in their first order."""
    return model.mask is not None or bool(model.normalize_total)


def _example_row(model: Model) -> Any:
    """Give a row to fit the transformers on, so that they know the width and the names."""
    features = model.schema.all_inputs
    if features.names is None or _takes_positions(model):
        return np.ones((1, len(features)))
    return pd.DataFrame(1.0, [0], list(features.names))


def _numeric_steps(model: Model) -> list[Any]:
    """Give a fitted transformer for each of the model's steps."""
    transformers = [_transformer(step) for step in model.preprocessor.steps]
    if transformers and len(model.schema.inputs):
        make_pipeline(*transformers).fit(_example_row(model))
    return transformers


def _transformer(step: Step) -> Any:
    return FunctionTransformer(
        _picklable(step.formula),
        _picklable(step.undo),
        feature_names_out=None if isinstance(step, Mask) else "one-to-one",
        check_inverse=False,
    )


def _with_categories(model: Model) -> list[Any]:
    """Give the transformers from a frame to its prepared numbers and its levels."""
    if _takes_positions(model):
        raise InputError("scikit-learn cannot be given categories beside a mask or a total.")
    numbers = list(model.schema.inputs.names or ())
    columns = list(model.categories)
    steps = _numeric_steps(model)
    as_text = _spelling(MISSING_LEVEL if model.missing == "mean" else np.nan)
    encoder = OneHotEncoder(
        categories=[np.array(levels, object) for levels in model.categories.values()],
        handle_unknown="ignore",
        sparse_output=False,
    )
    parts = [
        ("numbers", make_pipeline(*steps) if steps else "passthrough", numbers),
        ("levels", make_pipeline(FunctionTransformer(as_text), encoder), columns),
    ]
    last = []
    if filling := model.preprocessor.filling:
        # More columns count what each row has of its own. A last transformer takes them off.
        has_level = _chain(as_text, partial(np.not_equal, MISSING_LEVEL))
        count_numbers = _picklable(filling.count_observed)
        parts.append(("observed levels", FunctionTransformer(has_level), columns))
        parts.append(("observed numbers", FunctionTransformer(count_numbers), numbers))
        counters = len(columns) + (1 if numbers else 0)
        require = partial(_require_observed, width=model.n_features, counters=counters)
        last.append(FunctionTransformer(_picklable(require)))

    first_levels = pd.DataFrame({name: levels[:1] for name, levels in model.categories.items()})
    example = pd.concat([pd.DataFrame(1.0, [0], numbers), first_levels], axis=1)
    as_frame = FunctionTransformer(pd.DataFrame)
    with_text_names = FunctionTransformer(methodcaller("rename", columns=str))
    return [as_frame, with_text_names, ColumnTransformer(parts).fit(example), *last]


def _spelling(missing: Any) -> Function:
    """Give the function that spells the cells of categorical columns as the levels are spelled."""
    return _chain(
        methodcaller("astype", "string"),
        *(methodcaller("replace", *pair, regex=True) for pair in SPELLINGS.items()),
        methodcaller("replace", "", None),
        methodcaller("to_numpy", object, na_value=missing),
        partial(check_array, dtype=object),  # it refuses NaN
    )


def _require_observed(x: Any, width: int, counters: int) -> Any:
    """Give the first `width` columns, with NaN in a row whose `counters` after them are zeros."""
    observed = row_sum(np.take(x, np.arange(width, width + counters), axis=1))
    return np.where(observed == 0.0, np.nan, np.take(x, np.arange(width), axis=1))


def _finishing(model: Model) -> list[Any]:
    """Give the transformers that bring the scores to unit length and to the model's type."""
    transformers = []
    if model.cosine:
        transformers.append(Normalizer().fit(model.components[:, :1].T))
    if model.dtype == "int8":
        to_steps = partial(np.multiply, model.int8_scale**-1)
        from_steps = partial(np.multiply, model.int8_scale)
        clip = partial(np.clip, a_min=-LARGEST_INT8, a_max=LARGEST_INT8)
        transformers.append(FunctionTransformer(to_steps, from_steps))
        transformers += [FunctionTransformer(np.rint), FunctionTransformer(clip)]
    if model.dtype:
        transformers.append(FunctionTransformer(methodcaller("astype", model.dtype)))
    return transformers


# A pickle holds only the names of functions, and must load where there is no dpca. So a formula is
# rebuilt from functions of NumPy, scikit-learn and the standard library alone.


def _picklable(formula: Function) -> Function:
    """Give a function that does what `formula` does, and that refers to nothing of dpca's."""
    return _chain(partial(np.asarray, dtype=float), _rebuilt(formula(Formula())))


def _rebuilt(node: Any) -> Function:
    """Give the function from the rows to the value of one node of a formula."""
    if not isinstance(node, Formula):
        return partial({"constant": node}.get, "constant")  # the rows are its unused default
    if node.function is None:
        return np.asarray
    operands = [_rebuilt(operand) for operand in node.operands]
    call = partial(node.function, **node.keywords)
    if len(operands) == 1:
        return _chain(operands[0], call)
    # This spells `lambda rows: call(*(operand(rows) for operand in operands))`.
    evaluate_each = [itertools.repeat, partial(map, operator.call, operands), tuple]
    call_with_them = [itertools.repeat, partial(itertools.starmap, call), next]
    return _chain(*evaluate_each, *call_with_them)


def _chain(*functions: Any) -> Function:
    """Give the function that applies each of these in turn."""
    chained: Function = make_pipeline(*map(FunctionTransformer, functions)).transform
    return chained
