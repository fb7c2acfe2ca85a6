"""What the scores tell of their fit: its check, its profile, its limits, and what a sample cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.drift import profile
from dpca.engine import merged
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Marginals, Rows, Sample
from dpca.model import Model, anomalies
from dpca.model.anomalies import LIMIT_ROWS, Misfits
from dpca.model.preprocess import RowLocator
from dpca.model.scoring import Observer, ScoredTile
from dpca.solvers import RowFilter
from dpca.sources import Batch


@stored_as("Measured")
@dataclass(frozen=True, kw_only=True)
class FitEvidence:
    """What scoring has measured of some of the rows that were fitted."""

    rows: int
    weight: float
    squares: Array
    """These (k,) are the weighted sums of their squared scores."""
    profile: Marginals | None
    misfits: Sample
    population: Array
    """If the fit is of a sample, this is of all the rows that the sample was drawn from.

    It holds their count, and then the weighted sums of one, of the squared length, of the squared
    error, and of each centred and scaled feature. Otherwise it is empty.
    """

    def merge(self, other: FitEvidence) -> FitEvidence:
        return FitEvidence(
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            squares=self.squares + other.squares,
            profile=merged(self.profile, other.profile),
            misfits=self.misfits.merge(other.misfits),
            population=self.population + other.population,
        )

    def added_to(self, model: Model) -> Model:
        """Give `model` its drift profile and, unless it has them, its limits."""
        model = profile.with_profile(model, self.profile)
        return model if model.t2_limit else anomalies.with_limits(model, self.misfits.values)

    def of_population(self, model: Model) -> dict[str, Any] | None:
        """Give the share of the population's variance, about its own mean, that `model` retains."""
        if not len(self.population):
            return None
        rows, weight, squares, lost = self.population[:4]
        sums = self.population[4:] if model.center else np.zeros(model.n_features)
        # The population's mean is not the sample's, and the difference is no variance.
        offset = sums @ sums / weight
        offset_retained = np.sum((model.components @ sums) ** 2) / weight
        retained = (squares - lost - offset_retained) / (squares - offset)
        return {"rows": int(rows), "retained": float(retained)}


class FitObserver(Observer):
    """This gathers the `FitEvidence` of a batch."""

    def __init__(
        self, model: Model, row_filter: RowFilter, batch: Batch, describe_row: RowLocator
    ) -> None:
        self._model = model
        weights = row_filter.weights(batch, describe_row)
        self._fitted_weights = row_filter.in_sample(weights, batch)
        self._population_weights: Array | None = None
        self._population_rows = model.n_samples
        if row_filter.shares is not None:
            self._population_rows = row_filter.matching or 1
            ones = np.ones(len(batch.values))
            self._population_weights = ones if weights is None else ones * weights
        self._squares = np.zeros(model.n_components)
        self._centred_sums = np.zeros(model.n_features)

    def add(self, scored: ScoredTile) -> None:
        positions = scored.tile.positions
        if self._fitted_weights is None:
            self._squares += scored.squares
        else:
            self._squares += self._fitted_weights[positions] @ scored.squared_scores
        if self._population_weights is not None:
            weights = self._population_weights[positions, None].astype(scored.scores.dtype)
            self._centred_sums += scored.tile.transposed_times(weights)[0]
            self._centred_sums -= weights.sum(dtype=float) * scored.offset

    def evidence(self, rows: Rows, misfits: Misfits, seed: int) -> FitEvidence:
        """Sum up the batch, once all its tiles are scored."""
        model = self._model
        complete = misfits.complete
        fitted = _with_weight(complete, self._fitted_weights)
        weight: float = len(fitted)
        if self._fitted_weights is not None:
            weight = float(self._fitted_weights[fitted].sum())
        population = self._population(misfits)

        # A sample of a sorted source can miss its tails, so the limits come from the population.
        for_limits = fitted
        if self._population_weights is not None:
            for_limits = _with_weight(complete, self._population_weights)
        no_misfits = Sample.empty(LIMIT_ROWS, self._population_rows)
        tickets, picks = no_misfits.draw(len(for_limits), seed + 1)
        misfits.discount_gaps(rows, for_limits[picks])

        share = profile.sample_size(len(model.schema.profiled)) / model.n_samples
        return FitEvidence(
            rows=len(fitted),
            weight=weight,
            squares=self._squares,
            profile=profile.Sampler(share, were_fitted=True).of(model, rows, fitted, seed),
            misfits=no_misfits.holding(tickets, misfits.values.T[for_limits[picks]]),
            population=population,
        )

    def _population(self, misfits: Misfits) -> Array:
        if self._population_weights is None:
            return np.zeros(0)
        complete = misfits.complete
        weights = self._population_weights[complete]
        squares = weights @ misfits.lengths[complete]
        lost = weights @ misfits.values[0][complete]
        sums = self._centred_sums * ~self._model.empty / self._model.scale
        return np.array([np.count_nonzero(weights), weights.sum(), squares, lost, *sums])


def _with_weight(positions: Array, weights: Array | None) -> Array:
    """Keep those `positions` whose rows weigh something."""
    return positions if weights is None else positions[weights[positions] > 0]
