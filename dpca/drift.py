"""Comparing new rows with the rows that a model was fitted on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.errors import listed
from dpca.linalg import Array, Counts, chance_distance, quantile_cuts
from dpca.model import Model

FALSE_ALARMS = 0.004
"""The chance allowed for each of the two comparisons: this batch, and all batches since the fit."""
SMALLEST_DRIFT = 0.15
"""The least distance that counts, however many rows show it."""
_MOST_RESPONSIBLE = 5


def profiled(model: Model, sample: Array) -> Model:
    """`model`, with the profile of `sample`, drawn from the rows that it was fitted on."""
    measures = _measures(model, sample)
    cuts = quantile_cuts(measures)
    counts = Counts.of(measures, cuts)
    return replace(model, profile_cuts=cuts, profile_below=counts.below, profile_rows=counts.rows)


def count(model: Model, sample: Array) -> Counts:
    return Counts.of(_measures(model, sample), model.profile_cuts)


def _measures(model: Model, sample: Array) -> Array:
    """Per row: the features and scores in standard deviations, and the share left unexplained."""
    deviation = _deviation(model)
    spread = np.sqrt(model.explained_variance + 1e-12 * model.total_variance)
    measures = []
    for tile in model.centred(sample, model.mean, fill=True):
        tile[:, model.empty] = 0
        scaled = tile / model.scale
        scores = scaled @ model.components.T
        length = np.einsum("ij,ij->i", scaled, scaled) + 1e-12 * model.total_variance
        unexplained = 1 - np.einsum("ij,ij->i", scores, scores) / length
        columns = np.column_stack([tile / deviation, scores / spread, unexplained])
        measures.append(np.clip(columns, -1e30, 1e30).astype(np.float32))
    return np.vstack(measures)


def _deviation(model: Model) -> Array:
    """Each feature's standard deviation, or a stand-in where it had none."""
    stand_in = np.where(model.mean == 0, 1.0, np.abs(model.mean))
    return np.where(model.constant | model.empty, stand_in, np.sqrt(model.feature_variance))


@dataclass(frozen=True)
class Sums:
    """Over complete rows, about the model's mean: sums and sums of squares."""

    rows: int
    score_squares: Array
    feature_sums: Array
    feature_squares: Array

    def merge(self, other: Sums) -> Sums:
        return Sums(
            self.rows + other.rows,
            self.score_squares + other.score_squares,
            self.feature_sums + other.feature_sums,
            self.feature_squares + other.feature_squares,
        )


def judge(model: Model, sums: Sums, batch: Counts, since_fit: Counts) -> dict[str, Any]:
    """The verdict on a batch of new rows, and the figures behind it, as run.json holds them."""
    excess = _excess(model, batch)
    is_sudden = bool(excess.max() > 1)
    if not is_sudden and since_fit.rows > batch.rows:
        excess = np.maximum(excess, _excess(model, since_fit))
    width, deviation = model.n_features, _deviation(model)
    shift = np.where(model.empty, 0, sums.feature_sums / sums.rows)
    spread = np.sqrt(np.maximum(sums.feature_squares / sums.rows - shift**2, 0)) / deviation
    total = np.sum((sums.feature_squares / model.scale**2)[~model.empty])
    worst = np.argsort(-excess[:width], kind="stable")[:_MOST_RESPONSIBLE]
    floor = 1e-12 * model.total_variance
    verdict = {
        "drifted": bool(excess.max() > 1),
        "rows": sums.rows,
        "score": float(excess.max()),
        "retained": float(sums.score_squares.sum() / total) if total else 1.0,
        "retained_at_fit": float(model.cumulative_ratio[-1]),
        "mean_shift": float(np.linalg.norm(shift / model.scale) / np.sqrt(model.total_variance)),
        "variance_ratios": (
            (sums.score_squares / sums.rows + floor) / (model.explained_variance + floor)
        ).tolist(),
        "features": [
            {
                "name": model.features.name(column),
                "score": float(excess[column]),
                "mean_shift": float(shift[column] / deviation[column]),
                "spread_ratio": float(spread[column]),
            }
            for column in worst.tolist()
        ],
    }
    return {"verdict": _in_words(model, verdict, excess, is_sudden), **verdict}


def _excess(model: Model, counts: Counts) -> Array:
    """Each measure's distance from the fit, as a multiple of what chance could explain."""
    distance = counts.distance(model.profile)
    chance = chance_distance(counts.rows, model.profile_rows, FALSE_ALARMS / len(distance))
    limit = np.full(len(distance), max(chance, SMALLEST_DRIFT))
    # Components fit the very rows that they came from better than any others.
    limit[model.n_features :] += _overfit(model)
    excess: Array = distance / limit
    return excess


def _overfit(model: Model) -> float:
    varying = np.sum(~(model.constant | model.empty))
    return float(np.sqrt(varying / model.n_samples * min(model.n_components, 16)))


def _in_words(model: Model, verdict: dict[str, Any], excess: Array, is_sudden: bool) -> str:
    retains = (
        f"The model retains {verdict['retained']:.1%} of the variance of the {verdict['rows']:,} "
        f"new rows, against {verdict['retained_at_fit']:.1%} at its fit."
    )
    if not verdict["drifted"]:
        return f"No drift. {retains}"
    features = [
        f"{model.features.describe(column)} (mean {found['mean_shift']:+.2g} sd, "
        f"spread x{found['spread_ratio']:.3g})"
        for column, found in zip(
            np.argsort(-excess[: model.n_features], kind="stable").tolist(),
            verdict["features"],
            strict=False,
        )
        if found["score"] > 1
    ]
    cause = (
        f"Most changed: {listed(features)}."
        if features
        else "The features now vary together in another way."
    )
    return f"Drift{'' if is_sudden else ', over the batches since the fit'}. {cause} {retains}"


def turning(previous: Model, model: Model) -> dict[str, Any]:
    """How a refit differs from the model before it."""
    shared = min(previous.n_components, model.n_components)
    apart = np.linalg.norm(previous.components[:shared] - model.components[:shared], axis=1)
    degrees = np.degrees(2 * np.arcsin(np.minimum(apart / 2, 1)))
    return {
        "components_before": previous.n_components,
        "components_changed": previous.n_components != model.n_components,
        "degrees_turned": np.minimum(degrees, 180 - degrees).tolist(),
    }
