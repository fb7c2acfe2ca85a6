"""Comparing new rows with the rows that a model was fitted on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.errors import listed
from dpca.linalg import Array, Counts, Marginals, Rows, cached_tile_rows, chance_distance
from dpca.model.model import Model

FALSE_ALARMS = 0.004
"""The chance allowed for each of the two comparisons: this batch, and all batches since the fit."""
SMALLEST_DRIFT = 0.15
"""The least distance that counts, however many rows show it."""
_MOST_RESPONSIBLE = 5
_NEGLIGIBLE = 1e-12
_FEWEST_MIXED = 8


def sample_rows(features: int) -> int:
    """How many rows stand for a fit or a batch when their distributions are compared."""
    return min(max(2**21 // features, 128), 2048)


def profiled(model: Model, sample: Marginals | None) -> Model:
    """`model`, with the profile of a sample of the rows that it was fitted on."""
    if sample is None:
        return model
    counts = sample.counts(cuts := sample.quantiles())
    return replace(model, profile_cuts=cuts, profile_below=counts.below, profile_rows=counts.rows)


def measured(model: Model, rows: Array, *, were_fitted: bool) -> Marginals | None:
    if not len(rows):
        return None
    return Marginals.of(_measures(model, rows, 0 if were_fitted else _optimism(model)))


@dataclass(frozen=True)
class Sampler:
    """Measures a `share` of the rows. What it keeps may be saved, since no row is left in it."""

    share: float
    were_fitted: bool

    def of(self, model: Model, values: Array, complete: Array, seed: int) -> Marginals | None:
        random = np.random.default_rng(seed)
        if not (count := random.binomial(len(complete), min(self.share, 1))):
            return None
        # Sorting would not take one row apart, so each column draws its own from several.
        picks = random.choice(complete, min(max(count, _FEWEST_MIXED), len(complete)), False)
        sample = measured(model, values[picks], were_fitted=self.were_fitted)
        assert sample is not None
        if count == len(picks):
            return sample
        return Marginals.of(random.permuted(sample.values, axis=1)[:, :count].T)


def _measures(model: Model, sample: Array, optimism: float) -> Array:
    """Per row: the features and scores in standard deviations, then the share left unexplained,
    then that share less `optimism`."""
    deviation, floor = _deviation(model), _NEGLIGIBLE * model.total_variance
    spread = np.sqrt(model.explained_variance + floor)
    measures = []
    for tile in Rows(sample, fill=model.mean).tiles(model.mean, cached_tile_rows(model.n_features)):
        tile[:, model.empty] = 0
        scaled = tile / model.scale
        scores = scaled @ model.components.T
        unexplained = 1 - np.vecdot(scores, scores) / (np.vecdot(scaled, scaled) + floor)
        columns = [tile / deviation, scores / spread, unexplained, unexplained - optimism]
        measures.append(np.clip(np.column_stack(columns), -1e30, 1e30).astype(np.float32))
    return np.vstack(measures)


def _deviation(model: Model) -> Array:
    """Each feature's standard deviation, or a stand-in where it had none."""
    stand_in = np.where(model.mean == 0, 1.0, np.abs(model.mean))
    return np.where(model.constant | model.empty, stand_in, np.sqrt(model.feature_variance))


def _optimism(model: Model) -> float:
    """The most by which components explain the very rows that they came from better than others.

    A sample's variance overstates a component's by up to twice the root of the later variance
    over n times its own (Marchenko and Pastur).
    """
    shares = model.explained_variance_ratio
    later = np.maximum(1 - model.cumulative_ratio, 0) + shares
    return float(np.sum(np.minimum(shares, 2 * np.sqrt(shares * later / model.n_samples))))


@dataclass(frozen=True)
class Sums:
    """Of some new rows. The sums are over the complete ones, about the model's mean."""

    rows: int
    gaps: Array
    """(d,) missing values."""
    complete: int
    retained: Array
    """(k,) squared scores."""
    features: Array
    squares: Array

    def merge(self, other: Sums) -> Sums:
        return Sums(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def judge(
    model: Model, sums: Sums, batch: Counts | None, since_fit: Counts | None
) -> dict[str, Any]:
    """The verdict on a batch of new rows, and the figures behind it, as run.json holds them."""
    width, deviation, complete = model.n_features, _deviation(model), max(sums.complete, 1)
    excess, missing = _excess(model, batch), sums.gaps / sums.rows
    sampled = min(sums.rows, model.profile_rows)
    excess[:width] = np.maximum(
        excess[:width], np.abs(missing - model.feature_missing) / _limit(model, sampled)
    )
    is_sudden = bool(excess.max() > 1)
    excess = excess if is_sudden else np.maximum(excess, _excess(model, since_fit))

    shift = np.where(model.empty, 0, sums.features / complete)
    spread = np.sqrt(np.maximum(sums.squares / complete - shift**2, 0)) / deviation
    total = np.sum((sums.squares / model.scale**2)[~model.empty])
    floor = _NEGLIGIBLE * model.total_variance
    worst = np.argsort(-excess[:width], kind="stable")[:_MOST_RESPONSIBLE].tolist()
    verdict = {
        "drifted": bool(excess.max() > 1),
        "rows": sums.rows,
        "score": float(excess.max()),
        "retained": float(sums.retained.sum() / total) if total else 0.0,
        "retained_at_fit": float(model.cumulative_ratio[-1]),
        "mean_shift": float(np.linalg.norm(shift / model.scale) / np.sqrt(model.total_variance)),
        "variance_ratios": (
            (sums.retained / complete + floor) / (model.explained_variance + floor)
        ).tolist(),
        "features": [
            {
                "name": model.features.name(column),
                "score": float(excess[column]),
                "mean_shift": float(shift[column] / deviation[column]),
                "spread_ratio": float(spread[column]),
                "missing": float(missing[column]),
                "missing_at_fit": float(model.feature_missing[column]),
            }
            for column in worst
        ],
    }
    return {
        "verdict": _in_words(verdict, list(map(model.features.describe, worst)), is_sudden),
        **verdict,
    }


def _limit(model: Model, rows: int) -> float:
    chance = FALSE_ALARMS / len(model.profile_cuts)
    return max(chance_distance(rows, model.profile_rows, chance), SMALLEST_DRIFT)


def _excess(model: Model, counts: Counts | None) -> Array:
    """Each measure's distance from the fit, as a multiple of what chance could explain."""
    if counts is None:
        return np.zeros(len(model.profile_cuts))
    distance = counts.distance(model.profile)
    limit = np.full(len(distance), _limit(model, counts.rows))
    # Scores are distributed differently in the rows that were fitted, the more so the fewer.
    varying = np.sum(~(model.constant | model.empty))
    limit[model.n_features : -1] += np.sqrt(varying / model.n_samples * min(model.n_components, 16))
    # The last measure has allowed for that already, so it counts only if it has risen.
    distance[-1] = np.max(
        model.profile_below[-1] / model.profile_rows - counts.below[-1] / counts.rows
    )
    excess: Array = distance / limit
    return excess


def _in_words(verdict: dict[str, Any], columns: list[str], is_sudden: bool) -> str:
    retains = (
        f"The model retains {verdict['retained']:.1%} of the variance of the {verdict['rows']:,} "
        f"new rows, against {verdict['retained_at_fit']:.1%} at its fit."
    )
    if not verdict["drifted"]:
        return f"No drift. {retains}"
    changed = [
        f"{column} ({_change(found)})"
        for column, found in zip(columns, verdict["features"], strict=True)
        if found["score"] > 1
    ]
    cause = (
        f"Most changed: {listed(changed)}."
        if changed
        else "The features now vary together in another way."
    )
    return f"Drift{'' if is_sudden else ', over the batches since the fit'}. {cause} {retains}"


def _change(feature: dict[str, float]) -> str:
    if abs(feature["missing"] - feature["missing_at_fit"]) > SMALLEST_DRIFT:
        return (
            f"missing in {feature['missing']:.0%} of rows, against {feature['missing_at_fit']:.0%}"
        )
    return f"mean {feature['mean_shift']:+.2g} sd, spread x{feature['spread_ratio']:.3g}"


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
