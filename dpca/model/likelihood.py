"""A model as a normal distribution: probabilistic PCA, after Tipping and Bishop."""

from __future__ import annotations

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.fitted import Fitted


def noise_variance(model: Fitted) -> float:
    """The mean variance of the components that were left out."""
    left_out = min(model.n_samples, model.n_features) - model.n_components
    lost = max(model.total_variance - model.explained_variance.sum(), 0)
    return float(lost / left_out) if left_out > 0 else 0.0


def covariance(model: Fitted, power: int = 1) -> Array:
    """Of the prepared features, in their own units. A `power` of -1 gives its inverse."""
    noise = _noise(model) if power < 0 else noise_variance(model)
    rest = noise**power if noise else 0.0
    excess = np.maximum(model.explained_variance, noise) ** power - rest
    matrix: Array = (model.components.T * excess) @ model.components
    matrix[np.diag_indices_from(matrix)] += rest
    units = model.finite_scale**power
    return np.asarray(matrix * units * units[:, None])


def log_likelihoods(model: Fitted, t2: Array, spe: Array) -> Array:
    """Of rows with those distances along the components and from them."""
    noise, rest = _noise(model), model.n_features - model.n_components
    spread = np.log(model.explained_variance).sum() + 2 * np.log(model.scale).sum()
    beyond = spe / noise + rest * np.log(noise) if rest else 0
    return np.asarray(-(t2 + beyond + spread + model.n_features * np.log(2 * np.pi)) / 2)


def _noise(model: Fitted) -> float:
    noise, is_whole = noise_variance(model), model.n_components == model.n_features
    least = model.explained_variance[-1] if is_whole else noise
    if least <= 1e-14 * model.total_variance or np.any(np.isinf(model.scale) | model.empty):
        raise InputError(
            "The fitted rows do not vary in some directions, so the model has no density. Keep "
            "fewer components, and only features that have values and weight."
        )
    return noise
