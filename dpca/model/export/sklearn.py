"""A model in scikit-learn's terms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from sklearn import decomposition
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
    normalize,
)
from sklearn.utils import check_array

from dpca.errors import InputError
from dpca.model.categories import MISSING_LEVEL, SPELLINGS
from dpca.model.likelihood import noise_variance
from dpca.model.projection import Projection
from dpca.model.quantize import LARGEST_INT8

Function = Callable[[Any], Any]

_AS_FLOATS = partial(np.asarray, dtype=float)
_ONE_OR_NAN = partial(np.take, [np.nan, 1.0])
"""For true and for false. A row that is multiplied by NaN is refused by the next step."""


def fitted_attributes(model: Projection) -> dict[str, Any]:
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


def to_sklearn(model: Projection) -> Any:
    """A fitted pipeline of scikit-learn's own transformers, which needs no dpca."""
    if model.empty.any():
        raise InputError(
            "Some features had no values, and scikit-learn cannot leave them out. Fit again "
            "without those columns."
        )
    # The scaler centres, since PCA would subtract the mean only after multiplying.
    scaler = StandardScaler()
    scaler.__dict__.update(mean_=model.mean.copy(), scale_=model.scale.copy(), var_=model.scale**2)
    scaler.n_features_in_ = model.n_features
    scaler.n_samples_seen_ = model.n_samples
    first = [*_masking(model), *_preparing(model)]
    if model.feature_names and not first:
        scaler.feature_names_in_ = np.array(model.feature_names, object)
    pca = decomposition.PCA(model.n_components, whiten=model.whiten)
    pca.__dict__.update(fitted_attributes(model), mean_=model.mean_residual / model.scale)
    unit = [Normalizer().fit(model.components[:, :1].T)] if model.cosine else []
    return make_pipeline(*first, scaler, pca, *unit, *_rounding(model))


def _rounding(model: Projection) -> list[Any]:
    steps = [FunctionTransformer(methodcaller("astype", model.dtype))] if model.dtype else []
    if model.dtype != "int8":
        return steps
    there, back = (partial(np.multiply, model.int8_scale**power) for power in (-1, 1))
    clip = partial(np.clip, a_min=-LARGEST_INT8, a_max=LARGEST_INT8)
    return [FunctionTransformer(there, back), *map(FunctionTransformer, (np.rint, clip)), *steps]


def _masking(model: Projection) -> list[Any]:
    """With a total or a mask, it takes dense rows of all the features, in their first order."""
    if model.mask is None and not model.normalize_total:
        return []
    if model.categories:
        raise InputError("scikit-learn cannot be given categories beside a mask or a total.")
    steps: list[Any] = [_AS_FLOATS]
    if model.normalize_total:
        steps.append(_to_total(model.normalize_total, len(model.all_inputs)))
    steps += [] if model.mask is None else [partial(np.compress, model.mask, axis=1)]
    names = model.inputs.names
    steps += [partial(pd.DataFrame, columns=list(names))] if names and _preparing(model) else []
    return list(map(FunctionTransformer, steps))


def _preparing(model: Projection) -> list[Any]:
    """Give the steps before the scaler. They leave NaN in a row that has no scores."""
    width = len(model.inputs)
    names = model.inputs.names
    row = np.ones((1, width)) if names is None else pd.DataFrame(1.0, [0], list(names))
    numeric = []
    if model.log1p:
        numeric.append(_step(_signed(np.log1p, width), _signed(np.expm1, width)))
    if model.cosine:
        numeric.append(_step(_to_unit_length(width)))
    if not model.categories:
        numeric += [_step(_filling(model))] if model.missing == "mean" else []
        return [step for _, step in make_pipeline(*numeric).fit(row).steps] if numeric else []

    levels = [np.array(each, object) for each in model.categories.values()]
    first = pd.DataFrame({column: each[:1] for column, each in model.categories.items()})
    missing = MISSING_LEVEL if model.missing == "mean" else np.nan
    as_text = _chain(
        methodcaller("astype", "string"),
        *(methodcaller("replace", *pair, regex=True) for pair in SPELLINGS.items()),
        methodcaller("replace", "", None),
        methodcaller("to_numpy", object, na_value=missing),
        partial(check_array, dtype=object),  # it refuses NaN
    )
    encoder = OneHotEncoder(categories=levels, handle_unknown="ignore", sparse_output=False)
    parts = [
        ("numbers", make_pipeline(*numeric) if numeric else "passthrough", list(names or ())),
        ("levels", make_pipeline(FunctionTransformer(as_text), encoder), list(model.categories)),
    ]
    filling = []
    if model.missing == "mean":
        is_known = _chain(as_text, partial(np.not_equal, MISSING_LEVEL), _ONE_OR_NAN)
        parts.append(("known", FunctionTransformer(is_known), list(model.categories)))
        filling.append(FunctionTransformer(_filling(model)))
    as_frame = map(FunctionTransformer, (pd.DataFrame, methodcaller("rename", columns=str)))
    columns = ColumnTransformer(parts).fit(pd.concat([row, first], axis=1))
    return [*as_frame, columns, *filling]


def _to_total(total: float, width: int) -> Function:
    """Scale each row to that sum. One whose sum is zero stays as it is."""
    sums = partial(np.nansum, axis=1, keepdims=True)
    instead_of_zero = _chain(sums, partial(np.equal, 0), partial(np.multiply, total))
    divisors = _combined(np.add, sums, instead_of_zero, 1)
    return _combined(np.divide, partial(np.multiply, total), _repeated(divisors, width), width)


def _signed(function: Function, width: int) -> Function:
    """Give sign(x) function(|x|)."""
    return _chain(_AS_FLOATS, _combined(np.multiply, np.sign, _chain(np.abs, function), width))


def _to_unit_length(width: int) -> Function:
    has_direction = partial(np.any, axis=1, keepdims=True)
    guard = _repeated(_chain(has_direction, _ONE_OR_NAN), width)
    return _chain(_AS_FLOATS, _combined(np.multiply, normalize, guard, width))


def _filling(model: Projection) -> Function:
    """Fill the gaps among the features, which a column for each category may follow."""
    width = model.n_features
    more = len(model.categories)
    imputer = SimpleImputer().fit(np.append(model.feature_mean, np.ones(more))[None])
    filled = _chain(imputer.transform, partial(np.take, indices=np.arange(width), axis=1))
    # A row needs enough of what the components use, and some value of its own.
    is_input = np.append(np.arange(width) < len(model.inputs), np.ones(more))
    worth = np.column_stack([np.append(model.leverage, np.zeros(more)), is_input])
    has_scores = _chain(
        np.isfinite,
        partial(np.dot, b=worth),
        partial(np.less, [model.least_leverage, 0]),
        partial(np.all, axis=1, keepdims=True),
    )
    guard = _repeated(_chain(has_scores, _ONE_OR_NAN), width)
    return _chain(_AS_FLOATS, _combined(np.multiply, filled, guard, width))


# A pickle holds only the names of functions, so these are all NumPy's and scikit-learn's.


def _step(function: Function, inverse: Function | None = None) -> Any:
    return FunctionTransformer(
        function, inverse, feature_names_out="one-to-one", check_inverse=False
    )


def _chain(*functions: Function) -> Function:
    """Give the function that applies each of these in turn."""
    chained: Function = make_pipeline(*map(FunctionTransformer, functions)).transform
    return chained


def _combined(operator: np.ufunc, left: Function, right: Function, width: int) -> Function:
    """Give operator(left(x), right(x)), where each of the two has `width` columns."""
    side_by_side = make_union(FunctionTransformer(left), FunctionTransformer(right)).transform
    pairs = methodcaller("reshape", -1, 2, width)
    return _chain(side_by_side, pairs, partial(operator.reduce, axis=1))


def _repeated(column: Function, width: int) -> Function:
    return _chain(column, partial(np.repeat, repeats=width, axis=1))
