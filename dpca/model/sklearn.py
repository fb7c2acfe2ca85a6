"""A model in scikit-learn's terms."""

from __future__ import annotations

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
from dpca.model.levels import MISSING_LEVEL, SPELLINGS
from dpca.model.likelihood import noise_variance
from dpca.model.projection import Projection
from dpca.model.rounding import LARGEST_INT8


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
    scaler.n_features_in_, scaler.n_samples_seen_ = model.n_features, model.n_samples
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
    steps: list[Any] = [partial(np.asarray, dtype=float)]
    if model.normalize_total:  # for counts, the sum of the sizes is the sum
        steps += [partial(normalize, norm="l1"), partial(np.multiply, model.normalize_total)]
    steps += [] if model.mask is None else [partial(np.compress, model.mask, axis=1)]
    names = model.inputs.names
    steps += [partial(pd.DataFrame, columns=list(names))] if names and _preparing(model) else []
    return list(map(FunctionTransformer, steps))


def _preparing(model: Projection) -> list[Any]:
    """The steps before the scaler, fitted on one row that holds what fills each gap."""
    numeric = [_signed_log1p(len(model.inputs))] if model.log1p else []
    numeric += [Normalizer()] if model.cosine else []
    fill = model.feature_mean[None, : len(model.inputs)]
    fill = np.sign(fill) * np.expm1(np.abs(fill)) if model.log1p else fill
    names = model.inputs.names
    row = fill if names is None else pd.DataFrame(fill, columns=list(names))
    if model.missing == "mean" and len(model.inputs):
        fill = SimpleImputer().fit(model.feature_mean[None, : len(model.inputs)]).transform
        steps = [partial(np.asarray, dtype=float), fill]  # so wrapped, it has an inverse
        numeric += [FunctionTransformer(step, feature_names_out="one-to-one") for step in steps]
    if not model.categories:
        return [step for _, step in make_pipeline(*numeric).fit(row).steps] if numeric else []

    levels = [np.array(each, object) for each in model.categories.values()]
    first = pd.DataFrame({column: each[:1] for column, each in model.categories.items()})
    missing = MISSING_LEVEL if model.missing == "mean" else np.nan
    as_text = (
        methodcaller("astype", "string"),
        *(methodcaller("replace", *pair, regex=True) for pair in SPELLINGS.items()),
        methodcaller("replace", "", None),
        methodcaller("to_numpy", object, na_value=missing),
        partial(check_array, dtype=object),  # it refuses NaN
    )
    encoder = OneHotEncoder(categories=levels, handle_unknown="ignore", sparse_output=False)
    encoding = make_pipeline(*map(FunctionTransformer, as_text), encoder)
    parts = [
        ("numbers", make_pipeline(*numeric) if numeric else "passthrough", list(names or ())),
        ("levels", encoding, list(model.categories)),
    ]
    as_frame = map(FunctionTransformer, (pd.DataFrame, methodcaller("rename", columns=str)))
    return [*as_frame, ColumnTransformer(parts).fit(pd.concat([row, first], axis=1))]


def _signed_log1p(width: int) -> Any:
    def signed(function: Any) -> Any:
        """sign(x) function(|x|), from NumPy's functions alone: a pickle holds only their names."""
        size = make_pipeline(FunctionTransformer(np.abs), FunctionTransformer(function))
        steps = make_pipeline(
            FunctionTransformer(partial(np.asarray, dtype=float)),
            make_union(FunctionTransformer(np.sign), size),
            FunctionTransformer(methodcaller("reshape", -1, 2, width)),
            FunctionTransformer(partial(np.prod, axis=1)),
        )
        return steps.fit(np.zeros((1, width))).transform

    checks = {"feature_names_out": "one-to-one", "check_inverse": False}
    return FunctionTransformer(signed(np.log1p), signed(np.expm1), **checks)
