"""Comparing new rows with the rows that a model was fitted on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.linalg import Array, Counts, Marginals, Rows, Sparse, chance_distance, kuiper
from dpca.model import Model, messages
from dpca.model.anomalies import misfits_of
from dpca.model.preprocess import Prepared
from dpca.model.scoring import Observer, ScoredTile

FALSE_ALARMS = 0.003
"""Each comparison may err with this chance: of a batch, its segments, all since the fit."""
SMALLEST_DRIFT = 0.15
"""A smaller distance does not count, however many rows show it."""
GROSS_DRIFT = 0.75
"""This replaces it for one segment, where nothing shows how much segments usually differ."""
_MOST_RESPONSIBLE = 5
_MOST_NAMED = 100
_NEGLIGIBLE = 1e-12
_FEWEST_MIXED = 8
MOST_PROFILED = 1024


def profiled_features(variances: Array) -> Array | None:
    """Choose the features of sparse rows that vary most. A sample misses the others."""
    if len(variances) <= MOST_PROFILED:
        return None
    return np.sort(np.argsort(-variances, kind="stable")[:MOST_PROFILED])


def sample_size(features: int) -> int:
    """Count the rows that stand for a fit or a batch when their distributions are compared."""
    return min(max(2**21 // features, 128), 2048)


def segment_sample_size(features: int) -> int:
    """Count the rows that stand for one file or partition of a batch."""
    return min(max(2**16 // features, 64), 256)


def most_segments(model: Model) -> int:
    """Count the segments whose counts together take at most 32 MB."""
    return min(2**18 // (model.n_features + model.n_components) + 1, 512)


def with_profile(model: Model, sample: Marginals | None) -> Model:
    """Give `model` the profile of a sample of the rows that it was fitted on."""
    if sample is None:
        return model
    cuts = sample.quantiles()
    counts = sample.counts(cuts)
    return replace(model, profile_cuts=cuts, profile_below=counts.below, profile_rows=counts.rows)


def measured(model: Model, rows: Rows, *, were_fitted: bool) -> Marginals | None:
    """Give the distribution of each of the `_measures` over `rows`, if there are any."""
    if not len(rows):
        return None
    return Marginals.of(_measures(model, rows, 0 if were_fitted else _optimism(model)))


@dataclass(frozen=True)
class Sampler:
    """This measures a `share` of the rows.

    What it keeps may be saved, since no row is left in it.
    """

    share: float
    were_fitted: bool

    def of(self, model: Model, rows: Rows, complete: Array, seed: int) -> Marginals | None:
        random = np.random.default_rng(seed)
        if not (count := random.binomial(len(complete), min(self.share, 1))):
            return None
        # Sorting would not take one row apart, so each column draws its own from several.
        picks = random.choice(complete, min(max(count, _FEWEST_MIXED), len(complete)), False)
        sample = measured(model, rows.only(picks), were_fitted=self.were_fitted)
        assert sample is not None
        if count == len(picks):
            return sample
        return Marginals.of(random.permuted(sample.values, axis=1)[:, :count].T)


def _measures(model: Model, rows: Rows, optimism: float) -> Array:
    """Give, for each row, what drift is judged by.

    Those are the profiled features and the scores in standard deviations, then the share that is
    left unexplained, then that share less `optimism`.
    """
    which = model.schema.profiled
    floor = _NEGLIGIBLE * model.total_variance
    misfits, scores = misfits_of(model, rows)
    unexplained = 1 - np.vecdot(scores, scores) / (misfits.lengths + floor)
    features = next(rows.columns(which).centred_arrays(model.feature_mean[which], len(rows)))
    features[:, model.empty[which]] = 0
    features /= _deviation(model)[which]
    measures = np.empty((len(rows), len(which) + model.n_components + 2), np.float32)
    rest = [scores / np.sqrt(model.explained_variance + floor), unexplained, unexplained - optimism]
    np.clip(features, -1e30, 1e30, out=measures[:, : len(which)])
    np.clip(np.column_stack(rest), -1e30, 1e30, out=measures[:, len(which) :])
    return measures


def _deviation(model: Model) -> Array:
    """Give each feature's standard deviation, or a stand-in where it had none."""
    stand_in = np.where(model.feature_mean == 0, 1.0, np.abs(model.feature_mean))
    is_flat = model.constant | model.empty | (model.feature_variance == 0)
    return np.where(is_flat, stand_in, np.sqrt(model.feature_variance))


def _optimism(model: Model) -> float:
    """Bound how much better components explain the very rows that they came from than others.

    A sample's variance overstates a component's by up to twice the root of the later variance
    over n times its own (Marchenko and Pastur).
    """
    shares = model.explained_variance_ratio
    later = np.maximum(1 - model.cumulative_ratio, 0) + shares
    return float(np.sum(np.minimum(shares, 2 * np.sqrt(shares * later / model.n_samples))))


@dataclass(frozen=True)
class Sums:
    """These are sums over some new rows.

    They are over the complete ones, about the model's mean.
    """

    rows: int
    gaps: Array
    """These (d,) count the gaps. A level has its column's, and those that the fit did not see."""
    complete: int
    retained: Array
    """These (k,) are the sums of the squared scores."""
    features: Array
    squares: Array
    zeros: int = 0
    """So many rows hold nothing but zeros."""
    uniform: int = 0
    """So many rows hold one other value throughout."""

    def merge(self, other: Sums) -> Sums:
        return Sums(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class SumsObserver(Observer):
    """This gathers the `Sums` of a batch from its tiles."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._complete = 0
        self._retained = np.zeros(model.n_components)
        self._features, self._squares = np.zeros((2, model.n_features))

    def add(self, scored: ScoredTile) -> None:
        count = len(scored.squared_scores)
        offset = scored.offset
        total, squares = scored.tile.column_sums()
        self._complete += count
        self._retained += scored.squares
        self._features += total - count * offset
        self._squares += squares - offset * (2 * total - count * offset)

    def of(self, prepared: Prepared) -> Sums:
        values = prepared.rows.values
        gaps = prepared.gaps.copy()
        gaps[values.shape[1] :] += np.array(prepared.unseen, int)
        gaps = gaps[self._model.schema.input_of]
        if isinstance(values, Sparse):
            uniform = np.zeros(
                np.sum((values.row_sums(values.data != 0) == 0) & ~values.absent_rows)
            )
        elif values.shape[1] > 1:
            likely = values[values[:, 0] == values[:, -1]]
            uniform = likely[(likely == likely[:, :1]).all(axis=1), 0]
        else:
            uniform = np.zeros(0)
        zeros = int(np.sum(uniform == 0))
        moments = self._retained, self._features, self._squares
        return Sums(len(values), gaps, self._complete, *moments, zeros, len(uniform) - zeros)


@dataclass(frozen=True)
class Observed:
    """These are some new rows: the sums of all of them, and the counts of a sample."""

    sums: Sums
    counts: Counts | None

    def merge(self, other: Observed) -> Observed:
        both = self.counts and other.counts and self.counts.merge(other.counts)
        return Observed(self.sums.merge(other.sums), both or self.counts or other.counts)

    @classmethod
    def of(cls, model: Model, sums: Sums, sample: Marginals | None) -> Observed:
        return cls(sums, sample.counts(model.profile_cuts) if sample else None)

    @property
    def missing(self) -> Array:
        return self.sums.gaps / self.sums.rows


def has_drifted(
    model: Model,
    seen: Observed,
    *,
    among: int = 1,
    usual: Sequence[Observed] = (),
    least: float = SMALLEST_DRIFT,
) -> bool:
    """Tell whether rows have drifted, in one of `among` comparisons.

    What lies between the fit and the `usual` rows is no drift.
    """
    return bool(_excess(model, seen, among, usual, least).max() > 1)


def judge(
    model: Model,
    batch: Observed,
    since_fit: Counts | None,
    at_fault: Observed | None = None,
    places: Sequence[str] = (),
) -> dict[str, Any]:
    """Give the verdict on a batch of new rows, and the figures behind it, as run.json holds them.

    `at_fault` are those of them that have drifted, which lie in `places`.
    """
    sums = batch.sums
    blamed = at_fault or batch
    excess = _excess(model, blamed)
    if not at_fault:  # what the batch seems to show may have been explained
        excess = np.maximum(np.minimum(excess, 1), _distances(model, since_fit))
    shift, spread = _mean_and_spread(model, blamed.sums)
    total = np.sum((sums.squares / model.scale**2)[~model.empty])
    floor = _NEGLIGIBLE * model.total_variance
    deviation = _deviation(model)
    scores = np.zeros(model.n_features)
    scores[model.schema.profiled] = excess[: len(model.schema.profiled)]
    worst = np.argsort(-scores, kind="stable")
    # One level speaks for its column.
    worst = worst[np.sort(np.unique(model.schema.input_of[worst], True)[1])][
        :_MOST_RESPONSIBLE
    ].tolist()
    moved = np.linalg.norm(_mean_and_spread(model, sums)[0] / model.scale)
    verdict = {
        "drifted": bool(at_fault or excess.max() > 1),
        "sudden": bool(at_fault),
        "places": list(places[:_MOST_NAMED]),
        "rows": sums.rows,
        "score": float(excess.max()),
        "retained": float(sums.retained.sum() / total) if total else 0.0,
        "retained_at_fit": float(model.cumulative_ratio[-1]),
        "mean_shift": float(moved / np.sqrt(model.total_variance)),
        "variance_ratios": (
            (sums.retained / max(sums.complete, 1) + floor) / (model.explained_variance + floor)
        ).tolist(),
        "features": [
            {
                "name": model.schema.features.name(column),
                "score": float(scores[column]),
                "mean_shift": float(shift[column] / deviation[column]),
                "spread_ratio": float(spread[column] / deviation[column]),
                "missing": float(blamed.missing[column]),
                "missing_at_fit": float(model.feature_missing[column]),
            }
            for column in worst
        ],
    }
    columns = [(model.schema.features.describe(at), at >= len(model.schema.inputs)) for at in worst]
    return {"verdict": messages.of_drift(verdict, columns, vars(blamed.sums)), **verdict}


def _mean_and_spread(model: Model, sums: Sums) -> tuple[Array, Array]:
    complete = max(sums.complete, 1)
    shift = np.where(model.empty, 0, sums.features / complete)
    return shift - model.uncentred, np.sqrt(np.maximum(sums.squares / complete - shift**2, 0))


def _excess(
    model: Model,
    seen: Observed,
    among: int = 1,
    usual: Sequence[Observed] = (),
    least: float = SMALLEST_DRIFT,
) -> Array:
    """Give each measure's distance from the fit, as a multiple of what chance could explain."""
    sums = seen.sums
    width = len(model.schema.profiled)
    excess = _distances(model, seen.counts, among, [r.counts for r in usual if r.counts], least)
    rows = min(sums.rows, model.profile_rows)
    missing = _beyond(seen.missing, [model.feature_missing, *(r.missing for r in usual)])
    excess[:width] = np.maximum(
        excess[:width], np.abs(missing[model.schema.profiled]) / _limit(model, rows, among, least)
    )
    if sums.zeros:  # the commonest fault, and they are counted exactly
        known = max([_zeros_at_fit(model), *(r.sums.zeros / r.sums.rows for r in usual)])
        more = sums.zeros / sums.rows - known
        excess[-1] = max(excess[-1], more / _limit(model, rows, among, least / 3))
    return excess


def _limit(model: Model, rows: int, among: int, least: float) -> float:
    chance = FALSE_ALARMS / len(model.profile_cuts) / among
    return max(chance_distance(rows, model.profile_rows, chance), least)


def _distances(
    model: Model,
    counts: Counts | None,
    among: int = 1,
    usual: Sequence[Counts] = (),
    least: float = SMALLEST_DRIFT,
) -> Array:
    if counts is None:
        return np.zeros(len(model.profile_cuts))
    gap = _beyond(counts.shares, [known.shares for known in (_fitted_counts(model), *usual)])
    distance = kuiper(gap)
    limits = np.full(len(gap), _limit(model, counts.rows, among, least))
    # Scores are distributed differently in the rows that were fitted, the more so the fewer.
    varying = np.sum(~(model.constant | model.empty))
    if model.profile_features is not None:  # most features are too rare to matter
        variances = model.feature_variance / model.scale**2
        varying = variances.sum() ** 2 / (variances @ variances)
    limits[len(model.schema.profiled) : -1] += np.sqrt(
        varying / model.n_samples * min(model.n_components, 16)
    )
    # The last measure has allowed for that already, so it counts only if it has risen.
    distance[-1] = np.max(-gap[-1])
    excess: Array = distance / limits
    return excess


def _zeros_at_fit(model: Model) -> float:
    """Bound the share of fitted rows that were all zeros. Those lie between two cuts."""
    zero = Marginals.of(_measures(model, Rows(np.zeros((1, model.n_features))), 0))
    is_below = zero.counts(model.profile_cuts).below > 0
    shares = _fitted_counts(model).shares
    between = np.where(is_below, shares, 1).min(axis=1) - np.where(is_below, 0, shares).max(axis=1)
    return float(
        between[
            : np.sum(model.schema.profiled < len(model.schema.inputs)) if model.categories else -2
        ].min(initial=1)
    )


def _fitted_counts(model: Model) -> Counts:
    return Counts(model.profile_rows, model.profile_below)


def _beyond(values: Array, known: Sequence[Array]) -> Array:
    """Give how far `values` lie outside the range of the `known` ones."""
    gap: Array = values - np.clip(values, np.min(known, axis=0), np.max(known, axis=0))
    return gap


def turning(previous: Model, model: Model) -> dict[str, Any]:
    """Measure how a refit differs from the model before it."""
    shared = min(previous.n_components, model.n_components)
    before = previous.schema.over_features_of_refit(previous.components, model.schema.features)
    before = before[:shared]
    # What lay along levels that are gone has turned away altogether.
    lost = np.maximum(1 - np.vecdot(before, before), 0) if previous.categories else 0
    apart = np.sqrt(np.sum((before - model.components[:shared]) ** 2, axis=1) + lost)
    degrees = np.degrees(2 * np.arcsin(np.minimum(apart / 2, 1)))
    return {
        "components_before": previous.n_components,
        "components_changed": previous.n_components != model.n_components,
        "degrees_turned": np.minimum(degrees, 180 - degrees).tolist(),
    }
