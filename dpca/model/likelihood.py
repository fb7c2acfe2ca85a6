"""A model as a normal distribution: probabilistic PCA, after Tipping and Bishop."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array

if TYPE_CHECKING:
    from dpca.model.model import Model


def noise_variance(model: Model) -> float:
    """Give the mean variance of the components that were left out."""
    left_out = min(model.n_samples, model.n_features) - model.n_components
    lost = max(model.total_variance - model.explained_variance.sum(), 0)
    return float(lost / left_out) if left_out > 0 else 0.0


def covariance(model: Model, power: int = 1) -> Array:
    """Give the covariance of the prepared features in their own units, or with -1 its inverse."""
    noise = _noise_of_density(model) if power < 0 else noise_variance(model)
    rest = noise**power if noise else 0.0
    excess = np.maximum(model.explained_variance, noise) ** power - rest
    matrix: Array = (model.components.T * excess) @ model.components
    matrix[np.diag_indices_from(matrix)] += rest
    units = model.finite_scale**power
    return np.asarray(matrix * units * units[:, None])


def log_likelihoods(model: Model, t2: Array, spe: Array) -> Array:
    """Give the log-likelihood of rows with those distances along the components and from them."""
    noise = _noise_of_density(model)
    left_out = model.n_features - model.n_components
    spread = np.log(model.explained_variance).sum() + 2 * np.log(model.scale).sum()
    beyond = spe / noise + left_out * np.log(noise) if left_out else 0
    return np.asarray(-(t2 + beyond + spread + model.n_features * np.log(2 * np.pi)) / 2)


def likeliest(model: Model) -> Model:
    """Cut `model` to the size with the most evidence, by Minka's Laplace approximation (2000)."""
    n = model.n_samples
    d = model.n_features
    varying = int(np.sum(~(model.constant | model.empty)))
    if n < d or len(model.spectrum) < min(n - 1, varying):
        raise InputError(
            'n_components="mle" needs at least as many rows as features, and an exact solver. '
            "Give a count or a fraction."
        )
    # Relative to the largest, so that the floor against rounding has no unit.
    values = np.pad(model.spectrum, (0, d - len(model.spectrum))) / model.spectrum[0]
    evidence = _evidence(np.maximum(values, 1e-15), n, min(model.n_components, d - 1))
    count = int(np.argmax(np.nan_to_num(evidence, nan=-np.inf))) + 1 if evidence else 1
    settings = json.dumps(model.options | {"threshold": None, "components": count})
    return replace(model.leading(count), settings=settings)


def _evidence(values: Array, n: int, most: int) -> list[float]:
    """Give the log evidence for 1 to `most` components, from all d eigenvalues of `n` rows."""
    d = len(values)
    log_products = np.cumsum(np.log(values))
    halves = (d - np.arange(d)) / 2
    log_gammas = np.array([math.lgamma(half) for half in halves])
    priors = np.cumsum(log_gammas - halves * np.log(np.pi) - np.log(2))
    evidence = []
    gaps = 0.0
    within = 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, most + 1):
            kept = values[:k]
            noise = values[k:].mean()
            pairs = d * k - k * (k + 1) / 2
            gaps += np.log(kept[-1] - values[k:]).sum()
            within += np.log(1 / kept[-1] - 1 / kept[:-1]).sum()
            across = (d - k) * np.log(1 / noise - 1 / kept).sum()
            fit = -n / 2 * (log_products[k - 1] + (d - k) * np.log(noise))
            volume = (pairs + k) / 2 * np.log(2 * np.pi / n) - (gaps + within + across) / 2
            evidence.append(priors[k - 1] + fit + volume)
    return evidence


def _noise_of_density(model: Model) -> float:
    """Give the noise variance, or refuse a model whose covariance has no inverse."""
    noise = noise_variance(model)
    keeps_all = model.n_components == model.n_features
    least = model.explained_variance[-1] if keeps_all else noise
    if least <= 1e-14 * model.total_variance or np.any(np.isinf(model.scale) | model.empty):
        raise InputError(
            "The fitted rows do not vary in some directions, so the model has no density. Keep "
            "fewer components, and only features that have values and weight."
        )
    return noise
