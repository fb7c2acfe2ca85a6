"""What a model's components mean, as plain values for the terminal, the report and scripts."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from dpca.linalg import Array, reaching, varimax
from dpca.model.projection import Projection

LEVELS = (0.8, 0.9, 0.95, 0.99)
MOST_FACTORS = 8
_LEADING = 5
_SHOWN_FEATURES = 24
_MOST_ROTATED_FEATURES = 2000
_OTHER_UNITS = 100
_UNIT_LENGTH = 2e-3
_FEWEST_EMBEDDED = 8
_MOST_EMBEDDED = 8192


def explain(model: Projection) -> dict[str, Any]:
    correlations = model.correlations
    needed = [reaching(model.spectrum, model.total_variance, level) for level in LEVELS]
    shares = zip(
        model.explained_variance_ratio.tolist(), model.cumulative_ratio.tolist(), strict=True
    )
    return {
        "rows_fitted": model.n_samples,
        "features": model.n_features,
        "solver": model.solver,
        "solver_reason": model.solver_reason,
        "standardize": model.standardize,
        "whiten": model.whiten,
        "center": model.center,
        "log1p": model.log1p,
        "weights": model.options.get("weights"),
        "fit_where": model.options.get("fit_where"),
        "levels": {column: len(levels) for column, levels in model.categories.items()},
        "limits": model.t2_limit and {"t2": model.t2_limit, "spe": model.spe_limit},
        "cosine": model.cosine,
        "dtype": model.dtype,
        "int8_scale": model.int8_scale,
        "recall": model.recall and json.loads(model.recall),
        "remarks": remarks(model),
        "total_variance": model.total_variance,
        "components": [
            {
                "name": model.component_names[index],
                "variance": float(model.explained_variance[index]),
                "contribution": share,
                "cumulative": so_far,
                "leading": {
                    model.features.title(j): float(correlations[index, j])
                    for j in _largest(np.abs(correlations[index]), _LEADING)
                },
            }
            for index, (share, so_far) in enumerate(shares)
        ],
        # None where the solver stopped short of that share.
        "components_needed": {
            f"{level:.0%}": count if count <= len(model.spectrum) else None
            for level, count in zip(LEVELS, needed, strict=True)
        },
        **_factors(model),
    }


def remarks(model: Projection) -> list[str]:
    """On settings that the rows seem to call for."""
    return list(filter(None, (_on_units(model), _on_length(model))))


def _on_length(model: Projection) -> str | None:
    variance = model.feature_variance.sum() * (1 - model.ddof / model.n_samples)
    is_unit = abs(variance + model.feature_mean @ model.feature_mean - 1) < _UNIT_LENGTH
    if model.cosine or not _FEWEST_EMBEDDED <= model.n_features <= _MOST_EMBEDDED or not is_unit:
        return None
    return (
        "The rows have unit length, as embeddings do, and these scores do not. An index that "
        "searches them by inner product or cosine will find fewer of the true neighbours than it "
        "could: use `cosine=True`, and `recall` to choose the size."
    )


def _on_units(model: Projection) -> str | None:
    """If some features drown the others by their units alone."""
    if (
        model.standardize
        or model.cosine
        or model.options.get("feature_weights")
        or model.n_features < 2
    ):
        return None
    variances = model.feature_variance
    name = model.features.title
    if not variances.any():
        return None
    shares = variances / variances.sum()
    largest = int(variances.argmax())
    advice = "If the features have different units, use `standardize=True`"
    if shares[largest] >= (0.9 if model.n_features > 2 else 0.99):  # of two, one often holds most
        column = model.features.describe(largest).removeprefix("column ")
        return (
            f"Column {column} alone holds {shares[largest]:.1%} of the variance. {advice}; if it "
            "is not a feature, `exclude` it."
        )
    # A rare level varies little, in the same unit as the others.
    order = np.flatnonzero((variances * ~model.constant)[: len(model.inputs)])
    order = order[np.argsort(variances[order])]
    if len(model.feature_shape) > 1 or model.profile_features is not None or not len(order):
        return None
    # Each column of a table was meant to count. Among pixels or items, a few may be nearly dead.
    are_columns = model.feature_dims is None and model.feature_names is not None
    is_column = are_columns and not name(int(order[0])).endswith("]")
    small = int(order[0 if is_column else len(order) // 4])
    least, what = (0.25, "a level") if model.categories else (np.inf, "")
    least, what = min((least, what), (variances[small], name(small)))
    if (ratio := np.sqrt(variances[largest] / least)) < _OTHER_UNITS:
        return None
    return (
        f"The spread of {name(largest)} is {float(f'{ratio:.2g}'):,g} times that of {what}, so the "
        f"components hardly see the smaller features. {advice}."
    )


def _largest(values: Array, count: int) -> list[int]:
    chosen = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return [int(j) for j in sorted(chosen, key=lambda j: (-values[j], j))]


def telling_features(model: Projection, count: int = _SHOWN_FEATURES) -> list[int]:
    """The features that matter most to the first components, some for each."""
    leading = [_largest(np.abs(axis), count) for axis in model.correlations[:MOST_FACTORS]]
    in_turn = (j for rank in zip(*leading, strict=True) for j in rank if not model.empty[j])
    return list(dict.fromkeys(in_turn))[:count]


def factor_rotation(model: Projection, loadings: Array) -> Array:
    """Give the varimax rotation of `loadings` (features, factors), the largest factor first."""
    rotation = varimax(loadings)
    return rotation[:, np.argsort(-factor_variances(model, rotation), kind="stable")]


def factor_variances(model: Projection, rotation: Array) -> Array:
    """A rotation shares out the variance of its components anew."""
    variances: Array = model.explained_variance[: len(rotation)] @ rotation**2
    return variances


def _factors(model: Projection) -> dict[str, Any]:
    shown = telling_features(model)
    correlations = model.correlations
    # Evenly spaced features decide the rotation as well as all of a very wide source do.
    spaced = range(0, model.n_features, -(-model.n_features // _MOST_ROTATED_FEATURES))
    unrotated = correlations[:MOST_FACTORS, list(dict.fromkeys([*shown, *spaced]))].T
    rotation = factor_rotation(model, unrotated)
    rotated = unrotated @ rotation
    rows = [
        {
            "feature": model.features.title(j),
            "loadings": loadings.tolist(),
            "communality": float(np.sum(correlations[:, j] ** 2)),
        }
        for j, loadings in zip(shown, rotated, strict=False)
    ]
    rows.sort(key=lambda row: (np.abs(row["loadings"]).argmax(), -np.abs(row["loadings"]).max()))
    shares = factor_variances(model, rotation) / model.total_variance
    return {"factors": rows, "factor_contributions": shares.tolist()}
