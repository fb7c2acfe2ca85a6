"""What a model's components mean, as plain values for the terminal, the report and scripts."""

from __future__ import annotations

import json
import math
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array, reaching, varimax
from dpca.model.messages import two_digits

if TYPE_CHECKING:
    from dpca.model.model import Model

LEVELS = (0.8, 0.9, 0.95, 0.99)
MOST_FACTORS = 8
_LEADING = 5
_SHOWN_FEATURES = 24
_MOST_ROTATED_FEATURES = 2000
_OTHER_UNITS = 100
_UNIT_LENGTH = 2e-3
_FEWEST_EMBEDDED = 8
_MOST_EMBEDDED = 8192
_LEVEL_VARIANCE = 0.25


def numbered(stem: str, count: int) -> list[str]:
    """List names such as pc1, pc2 and pc3."""
    return [f"{stem}{number}" for number in range(1, count + 1)]


def correlations(model: Model) -> Array:
    """Give the correlation (k, d) of each component with each feature, or zero for a flat one."""
    rows = model.effective_samples or model.n_samples
    squares = model.feature_variance + model.uncentred**2 * rows / (rows - model.ddof)
    is_flat = model.constant | model.empty | (squares == 0)
    deviations = np.where(is_flat, np.inf, np.sqrt(squares))
    loadings = model.components * np.sqrt(model.explained_variance)[:, None]
    found = loadings * (model.finite_scale / deviations)
    # Of a feature that is lost in the rounding of the others, the loadings are noise.
    return np.where(np.hypot.reduce(found) > 1.01, 0.0, found)


def explain(model: Model) -> dict[str, Any]:
    """Give all that `dpca inspect` shows of a model."""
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
        "steps": [step.title for step in model.preprocessor.explicit_steps],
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
                    model.schema.features.title(j): float(correlations[index, j])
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


def remarks(model: Model) -> list[str]:
    """List remarks on settings that the rows seem to call for."""
    return list(filter(None, (_on_units(model), _on_length(model))))


def _on_length(model: Model) -> str | None:
    """Advise `cosine` if the rows look like embeddings."""
    variance = model.feature_variance.sum() * (1 - model.ddof / model.n_samples)
    mean_square_length = variance + model.feature_mean @ model.feature_mean
    is_unit = abs(mean_square_length - 1) < _UNIT_LENGTH
    if model.cosine or not _FEWEST_EMBEDDED <= model.n_features <= _MOST_EMBEDDED or not is_unit:
        return None
    return (
        "The rows have unit length, as embeddings do, and these scores do not. An index that "
        "searches them by inner product or cosine will find fewer of the true neighbours than it "
        "could: use `cosine=True`, and `recall` to choose the size."
    )


def _on_units(model: Model) -> str | None:
    """Advise `standardize` if some features drown the others by their units alone."""
    variances = model.feature_variance
    is_scaled = model.standardize or model.cosine or model.options.get("feature_weights")
    if is_scaled or model.n_features < 2 or not variances.any():
        return None
    features = model.schema.features
    largest = int(variances.argmax())
    share = variances[largest] / variances.sum()
    advice = "If the features have different units, use `standardize=True`"
    if share >= (0.9 if model.n_features > 2 else 0.99):  # of two, one often holds most
        column = features.describe(largest).removeprefix("column ")
        return (
            f"Column {column} alone holds {share:.1%} of the variance. {advice}; if it "
            "is not a feature, `exclude` it."
        )
    if (small := _small_feature(model)) is None:
        return None
    least, name = small
    ratio = np.sqrt(variances[largest] / least)
    if ratio < _OTHER_UNITS:
        return None
    return (
        f"The spread of {features.title(largest)} is {two_digits(ratio)} times that of {name}, so "
        f"the components hardly see the smaller features. {advice}."
    )


def _small_feature(model: Model) -> tuple[float, str] | None:
    """Give the variance and the name of a feature that varies little, and was meant to count."""
    variances = model.feature_variance
    title = model.schema.features.title
    order = np.flatnonzero((variances * ~model.constant)[: len(model.schema.inputs)])
    order = order[np.argsort(variances[order])]
    if len(model.feature_shape) > 1 or model.profile_features is not None or not len(order):
        return None
    # Each column of a table was meant to count. Among pixels or items, a few may be nearly dead.
    are_columns = model.feature_dims is None and model.feature_names is not None
    is_column = are_columns and not title(int(order[0])).endswith("]")
    small = int(order[0 if is_column else len(order) // 4])
    # A rare level varies little, but in the same unit as a common one, whose variance is this.
    if model.categories and variances[small] > _LEVEL_VARIANCE:
        return _LEVEL_VARIANCE, "a level"
    return variances[small], title(small)


def _largest(values: Array, count: int) -> list[int]:
    """Give the positions of the `count` largest values, the largest first."""
    chosen = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return [int(j) for j in sorted(chosen, key=lambda j: (-values[j], j))]


def telling_features(model: Model, count: int = _SHOWN_FEATURES) -> list[int]:
    """List the features that matter most to the first components, some for each."""
    leading = [_largest(np.abs(axis), count) for axis in model.correlations[:MOST_FACTORS]]
    in_turn = (j for rank in zip(*leading, strict=True) for j in rank if not model.empty[j])
    return list(dict.fromkeys(in_turn))[:count]


def factor_rotation(model: Model, loadings: Array) -> Array:
    """Give the varimax rotation of `loadings` (features, factors), the largest factor first."""
    rotation = varimax(loadings)
    return rotation[:, np.argsort(-factor_variances(model, rotation), kind="stable")]


def factor_variances(model: Model, rotation: Array) -> Array:
    """Give the variance of each factor. A rotation shares out that of its components anew."""
    return np.asarray(model.explained_variance[: len(rotation)] @ rotation**2)


def rotation_of_first(model: Model, count: int | None) -> Array:
    """Give the varimax rotation of the first `count` components, or of all."""
    if count is not None and not (isinstance(count, Integral) and 0 < count <= model.n_components):
        raise InputError(
            f"The model has {counted(model.n_components, 'component')}, which cannot give "
            f"{count} factors. Ask for 1 to {model.n_components}, or fit more components."
        )
    return factor_rotation(model, model.correlations[:count].T)


def factor_weights(model: Model, count: int | None) -> Array:
    """Give the matrix (k, factors) from scores to factor scores of unit variance."""
    rotation = rotation_of_first(model, count)
    deviations = np.sqrt(model.explained_variance[: len(rotation)])
    if not model.center or deviations[-1] <= 1e-12 * deviations[0]:
        raise InputError(
            "Factor scores need centred components that vary. Ask for fewer factors, or fit "
            "without `cosine` and `center=False`."
        )
    weights = np.zeros((model.n_components, len(rotation)))
    weights[: len(rotation)] = (model.score_scale[:count] / deviations)[:, None] * rotation
    return weights


def _factors(model: Model) -> dict[str, Any]:
    """Give the rotated loadings of the telling features, and each factor's contribution."""
    shown = telling_features(model)
    correlations = model.correlations
    # Evenly spaced features decide the rotation as well as all of a very wide source do.
    spaced = range(0, model.n_features, math.ceil(model.n_features / _MOST_ROTATED_FEATURES))
    unrotated = correlations[:MOST_FACTORS, list(dict.fromkeys([*shown, *spaced]))].T
    rotation = factor_rotation(model, unrotated)
    rotated = unrotated @ rotation
    rows = [
        {
            "feature": model.schema.features.title(j),
            "loadings": loadings.tolist(),
            "communality": float(np.sum(correlations[:, j] ** 2)),
        }
        for j, loadings in zip(shown, rotated, strict=False)
    ]
    rows.sort(key=lambda row: (np.abs(row["loadings"]).argmax(), -np.abs(row["loadings"]).max()))
    shares = factor_variances(model, rotation) / model.total_variance
    return {"factors": rows, "factor_contributions": shares.tolist()}
