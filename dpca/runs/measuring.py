"""What the scores tell of their fit: its check, its profile, its limits, what a sample cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.dest.write_pass import merged
from dpca.drift import profile
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Marginals, Rows, Sample
from dpca.model import Projection, Scored, anomalies
from dpca.model.anomalies import LIMIT_ROWS, Misfits
from dpca.model.preprocess import RowLocator
from dpca.solvers import RowFilter
from dpca.sources import Batch


@stored_as("Measured")
@dataclass(frozen=True)
class FitEvidence:
    """Of the rows that were fitted."""

    rows: int
    weight: float
    squares: Array
    """(k,) the weighted sums of their squared scores."""
    profile: Marginals | None
    misfits: Sample
    population: Array
    """Of all that a sample was drawn from: how many, then the weighted sums of one, of the squared
    length, of the squared error, and of each feature. Empty if the fit is of no sample."""

    def merge(self, other: FitEvidence) -> FitEvidence:
        return FitEvidence(
            self.rows + other.rows,
            self.weight + other.weight,
            self.squares + other.squares,
            merged(self.profile, other.profile),
            self.misfits.merge(other.misfits),
            self.population + other.population,
        )

    def completed(self, model: Projection) -> Projection:
        model = profile.profiled(model, self.profile)
        return model if model.t2_limit else anomalies.limited(model, self.misfits.values)

    def of_population(self, model: Projection) -> dict[str, Any] | None:
        """The share of its variance, about its own mean, that `model` retains."""
        if not len(self.population):
            return None
        rows, weight, whole, lost = self.population[:4]
        total = self.population[4:] * model.center
        offset = total @ total / weight
        along = np.sum((model.components @ total) ** 2) / weight
        return {"rows": int(rows), "retained": float((whole - lost - along) / (whole - offset))}


class FitObserver:
    """Gathers what is `FitEvidence` of a batch from its tiles."""

    def __init__(
        self, model: Projection, selection: RowFilter, batch: Batch, place: RowLocator
    ) -> None:
        self._model = model
        weights = selection.weights(batch, place)
        self._chosen = selection.among(weights, batch)
        self._population = None
        self._rows = model.n_samples
        if selection.shares is not None:
            self._rows = selection.matching or 1
            self._population = np.ones(len(batch.values)) if weights is None else 1.0 * weights
        self._squares = np.zeros(model.n_components)
        self._total = np.zeros(model.n_features)

    def add(self, scored: Scored) -> None:
        """After `Misfits.add`, which leaves the tile centred and scaled."""
        places = scored.tile.positions
        chosen = self._chosen
        self._squares += (
            scored.squares if chosen is None else chosen[places] @ scored.squared_scores
        )
        if self._population is not None:
            weights = self._population[places, None].astype(scored.scores.dtype)
            self._total += scored.tile.transposed_times(weights)[0]

    def of(self, rows: Rows, misfits: Misfits, seed: int) -> FitEvidence:
        model = self._model
        complete = misfits.complete
        sums = np.zeros(0)
        fitted = complete if self._chosen is None else complete[self._chosen[complete] > 0]
        sampler = profile.Sampler(profile.sample_size(len(model.profiled)) / model.n_samples, True)
        # A sample of a sorted source can miss its tails.
        like = fitted if self._population is None else complete[self._population[complete] > 0]
        nothing = Sample.empty(LIMIT_ROWS, self._rows)
        tickets, picks = nothing.draw(len(like), seed + 1)
        if self._population is not None:
            weights = self._population[complete]
            errors = misfits.values[0][complete]
            squares = weights @ misfits.lengths[complete], weights @ errors
            sums = np.array([np.count_nonzero(weights), weights.sum(), *squares, *self._total])
        misfits.discount_gaps(rows, like[picks])
        sample = nothing.holding(tickets, misfits.values.T[like[picks]])
        weight = len(fitted) if self._chosen is None else float(self._chosen[fitted].sum())
        return FitEvidence(
            len(fitted), weight, self._squares, sampler.of(model, rows, fitted, seed), sample, sums
        )
