"""Fitting with the first solver that reaches the promised accuracy."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dpca import solvers
from dpca.blas import one_blas_thread
from dpca.dest.destination import check_apart
from dpca.engine import Passes
from dpca.errors import InputError
from dpca.fs import Location
from dpca.linalg import Array
from dpca.model import Model, categories, files
from dpca.monitor import monitor
from dpca.runs.job import reading
from dpca.settings import FitSettings
from dpca.solvers import Fallbacks, Shortfall, Solver, SolverQueue, Statistics
from dpca.solvers.feature_weights import input_weights
from dpca.sources import Layout, Source, open_source

_PROBED_ROWS = 8192
_DISTINCT = 0.9
_FEWEST_IDS = 500
_THREADS_PAY_FROM_FEATURES = 500
"""This is about the decomposition, which runs here and not on the workers."""


@dataclass(frozen=True)
class Fit:
    """This is a new model, and how it was found."""

    model: Model
    solver: Solver
    statistics: Statistics
    fallbacks: Fallbacks


class Fitter:
    """This fits a source with the cheapest solver, and falls back to others as far as it must."""

    def __init__(
        self,
        passes: Passes,
        settings: FitSettings,
        *,
        previous: Model | None = None,
        fallbacks: Fallbacks = Fallbacks(),  # noqa: B008
        weights: Array | None = None,
        sample_factor: int = 0,
    ) -> None:
        """Plan the fit, and take the source's snapshot.

        Args:
            previous: The signs of the components follow this model's.
            fallbacks: The last fit needed these, so this one begins with them.
            weights: Each row has this weight, in place of a column.
            samples: Keep so many times the rows that a drift profile needs. A fit whose summaries
                may be saved must keep none.
        """
        self._passes = passes
        self._settings = settings
        self._previous = previous
        self._fallbacks = fallbacks
        self._weights = weights
        self._sample_factor = sample_factor
        self._queue = self._planned()
        passes.guard.begin(self._queue.first.plan)

    def _planned(self, least_levels: int = 0) -> SolverQueue:
        candidates = solvers_for(self._passes, self._settings, self._fallbacks, least_levels)
        return SolverQueue(candidates, self._passes.source.label)

    def fit(self) -> Fit:
        """Give the fit of the first solver that is accurate enough, or raise an `AccuracyError`."""
        while True:
            try:
                outcome = self._passes.stage("Fit", self._try_current_solver)
            except categories.TooManyLevels as error:
                if error.count > categories.MOST_LEVELS:
                    raise
                monitor().note(
                    f"There are {error.count:,} levels or more, so the fit is planned anew."
                )
                self._queue = self._planned(least_levels=2 * error.count)
                continue
            if isinstance(outcome, Fit):
                return outcome
            self._queue.fall_back(outcome)

    def distrust_float32(self) -> None:
        """Have the next `fit` multiply in float64, since the last one has failed its check."""
        reason = "the scores did not bear out the float32 products"
        self._queue.fall_back(Shortfall(reason, of_float32=True))

    def _try_current_solver(self) -> Fit | Shortfall:
        """Give the fit, or the shortfall. To whoever watches the stage, that is no failure."""
        passes = self._passes
        settings = self._settings
        solver = self._ready_solver()
        is_small = solver.shape[1] < _THREADS_PAY_FROM_FEATURES
        with one_blas_thread() if is_small else nullcontext():
            try:
                # A refit builds on saved summaries, so a sample would spare it nothing.
                if not (self._queue.is_at_the_last or self._previous):
                    solver.try_on_sample(passes)
                solution = solver.solve(passes)
                if settings.recall:
                    solution = solvers.by_recall(passes, solver, solution)
                solution = solver.verified(solution, passes)
            except Shortfall as shortfall:
                return shortfall.with_traceback(None)  # its frames would keep the summaries alive
            model = solvers.finished_model(solution, solver, passes.source, self._previous)
        solvers.point_out(model, passes.source.auxiliary.condition)
        fallbacks = self._fallbacks.after(self._queue.first, solver)
        return Fit(model, solver, solution.statistics, fallbacks)

    def _ready_solver(self) -> Solver:
        """Give the solver whose turn it is, with the rows that it is to fit."""
        passes = self._passes
        solver = self._queue.current
        if self._previous and solver is self._queue.first and not solver.is_incremental:
            monitor().note(f"This refit reads all the rows again: {solver.name} keeps no summary.")
        find_rows = partial(solvers.filter_for, passes, self._settings, self._weights)
        row_filter = passes.once("row filter", find_rows)
        writes_scores = passes.summaries is not None
        passes.expect(solver.passes + writes_scores, carry=writes_scores)
        sample_size = self._sample_factor * solvers.profile_sample_size(solver.plan.layout)
        return replace(solver, row_filter=row_filter, sample_size=sample_size)


def solvers_for(
    passes: Passes, settings: FitSettings, fallbacks: Fallbacks, least_levels: int = 0
) -> list[Solver]:
    """Refuse what cannot be fitted, and list the solvers to try, each with its plan."""
    source = passes.source
    has_categories = bool(source.auxiliary.categorical)
    width = math.inf if has_categories else len(source.features)
    solvers.check_shape(source, settings, source.rows, width)
    if settings.feature_weights:
        input_weights(settings.feature_weights, source)  # refuses wrong ones before any pass
    layout = _with_levels(source, settings, least_levels) if has_categories else source.layout
    return solvers.candidates(layout, settings, passes.executor.machine(), fallbacks)


def _with_levels(source: Source, settings: FitSettings, least: int) -> Layout:
    """Give the layout with as many levels as the first rows have, and refuse a column of ids."""
    auxiliary = source.auxiliary
    rows = min(_PROBED_ROWS, source.rows, 2**24 // source.layout.row_bytes + 1)
    first = next(source.reader(0, rows, rows).batches(carry=False)).auxiliary
    assert first is not None
    chosen = auxiliary.condition.holds(first) if auxiliary.condition else slice(None)
    total = 0
    for name in auxiliary.categorical:
        count = len(categories.Coded.of(first[name]).used(chosen))
        if count > max(_DISTINCT * rows, _FEWEST_IDS):
            raise InputError(
                f"Column {name!r} has {count:,} levels in its first {rows:,} rows, as an id "
                "would. Leave it out of `categorical`, or group its rare levels."
            )
        total += count
    for_the_components = (settings.components or 1) - len(source.features)
    return replace(source.layout, levels=max(total, for_the_components, least))


def fit_and_save(data: Any, file: Location | None, settings: FitSettings) -> Model:
    """Fit without a DEST, and save the model if there is a `file` for it."""
    with reading(partial(open_source, data, settings), settings) as passes:
        if file is not None:
            check_apart(passes.source.location, file)
            files.replaceable_model(file)
        fit = Fitter(passes, settings, sample_factor=4).fit()
        model = solvers.with_sample(fit.model, fit.statistics)
        passes.stage("Check", passes.guard.check)
        if file is None:
            return model
        if backup := passes.stage("Save", partial(files.save, model, file)):
            monitor().note(f"The model that was at {file} is now {backup}.")
        return model
