"""A model as a normal distribution: probabilistic PCA, after Tipping and Bishop."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.fitted import Fitted

M = TypeVar("M", bound=Fitted)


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
    noise = _noise(model)
    rest = model.n_features - model.n_components
    spread = np.log(model.explained_variance).sum() + 2 * np.log(model.scale).sum()
    beyond = spe / noise + rest * np.log(noise) if rest else 0
    return np.asarray(-(t2 + beyond + spread + model.n_features * np.log(2 * np.pi)) / 2)


def likeliest(model: M) -> M:
    """Cut to the size with the most evidence, by Minka's Laplace approximation (2000)."""
    n = model.n_samples
    d = model.n_features
    values = model.spectrum
    if n < d or len(values) < min(n - 1, int(np.sum(~(model.constant | model.empty)))):
        raise InputError(
            'n_components="mle" needs at least as many rows as features, and an exact solver. '
            "Give a count or a fraction."
        )
    # Relative to the largest, so that the floor against rounding has no unit.
    values = np.maximum(np.pad(values, (0, d - len(values))) / values[0], 1e-15)
    evidence = []
    logs = np.cumsum(np.log(values))
    gaps = 0.0
    within = 0.0
    halves = (d - np.arange(d)) / 2
    log_gammas = np.array([math.lgamma(half) for half in halves])
    priors = np.cumsum(log_gammas - halves * np.log(np.pi) - np.log(2))
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, min(model.n_components, d - 1) + 1):
            kept = values[:k]
            noise = values[k:].mean()
            pairs = d * k - k * (k + 1) / 2
            gaps += np.log(kept[-1] - values[k:]).sum()
            within += np.log(1 / kept[-1] - 1 / kept[:-1]).sum()
            across = (d - k) * np.log(1 / noise - 1 / kept).sum()
            fit = -n / 2 * (logs[k - 1] + (d - k) * np.log(noise))
            volume = (pairs + k) / 2 * np.log(2 * np.pi / n) - (gaps + within + across) / 2
            evidence.append(priors[k - 1] + fit + volume)
    count = int(np.argmax(np.nan_to_num(evidence, nan=-np.inf))) + 1 if evidence else 1
    settings = json.dumps(model.options | {"threshold": None, "components": count})
    return replace(model.leading(count), settings=settings)


def _noise(model: Fitted) -> float:
    noise = noise_variance(model)
    is_whole = model.n_components == model.n_features
    least = model.explained_variance[-1] if is_whole else noise
    if least <= 1e-14 * model.total_variance or np.any(np.isinf(model.scale) | model.empty):
        raise InputError(
            "The fitted rows do not vary in some directions, so the model has no density. Keep "
            "fewer components, and only features that have values and weight."
        )
    return noise
