"""A model in scikit-learn's terms."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn import decomposition
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dpca.errors import InputError
from dpca.model.projection import Projection


def fitted_attributes(model: Projection) -> dict[str, Any]:
    left_out = min(model.n_samples, model.n_features) - model.n_components
    lost = max(model.total_variance - model.explained_variance.sum(), 0)
    return {
        "components_": model.components.copy(),
        "explained_variance_": model.explained_variance.copy(),
        "explained_variance_ratio_": model.explained_variance_ratio.copy(),
        "singular_values_": np.sqrt(model.explained_variance * (model.n_samples - model.ddof)),
        "mean_": model.mean.copy(),
        "noise_variance_": lost / left_out if left_out else 0.0,
        "n_components_": model.n_components,
        "n_samples_": model.n_samples,
        "n_features_in_": model.n_features,
    }


def to_sklearn(model: Projection) -> Any:
    """A fitted pipeline of scikit-learn's own StandardScaler and PCA, which needs no dpca."""
    if model.empty.any():
        raise InputError(
            "Some features had no values, and scikit-learn cannot leave them out. Fit again "
            "without those columns."
        )
    # The scaler centres, since PCA would subtract the mean only after multiplying.
    scaler = StandardScaler()
    scaler.__dict__.update(mean_=model.mean.copy(), scale_=model.scale.copy(), var_=model.scale**2)
    scaler.n_features_in_, scaler.n_samples_seen_ = model.n_features, model.n_samples
    if model.feature_names:
        scaler.feature_names_in_ = np.array(model.feature_names, object)
    pca = decomposition.PCA(model.n_components, whiten=model.whiten)
    pca.__dict__.update(fitted_attributes(model), mean_=model.mean_residual / model.scale)
    return make_pipeline(scaler, pca)
