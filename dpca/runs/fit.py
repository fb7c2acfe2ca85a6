"""Fitting with the first solver that keeps the promise."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from dpca import solvers
from dpca.blas import one_blas_thread
from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model import Projection, categories
from dpca.monitor import monitor
from dpca.runs.job import Run
from dpca.settings import FitSettings
from dpca.solvers import Fallbacks, RowFilter, Solver, Statistics
from dpca.solvers.feature_weights import input_weights
from dpca.sources import Layout, Source

T = TypeVar("T")

_PROBED_ROWS = 8192
_DISTINCT = 0.9
_FEWEST_IDS = 500
_THREADS_PAY_FROM_FEATURES = 500
"""In the decomposition, which runs here and not on the workers."""


@dataclass(frozen=True)
class Fit:
    model: Projection
    solver: Solver
    statistics: Statistics
    needs: Fallbacks


def solvers_for(run: Run, settings: FitSettings, needs: Fallbacks, found: int = 0) -> list[Solver]:
    """`found` are the levels that a pass has already met."""
    source = run.opened
    width = len(run.opened.features)
    solvers.check_shape(
        source, settings, source.rows, math.inf if source.auxiliary.categorical else width
    )
    if settings.feature_weights:
        input_weights(settings.feature_weights, source)
    layout = (
        _with_levels(source, settings, found) if source.auxiliary.categorical else source.layout
    )
    return solvers.candidates(layout, settings, run.passes.executor.machine(), needs)


def _with_levels(source: Source, settings: FitSettings, least: int) -> Layout:
    """As many as its first rows have. A column of ids is refused here."""
    auxiliary = source.auxiliary
    width = len(source.features)
    rows = min(_PROBED_ROWS, source.rows, 2**24 // source.layout.row_bytes + 1)
    first = next(source.reader(0, rows, rows).batches(carry=False)).auxiliary
    assert first is not None
    chosen = auxiliary.condition.holds(first) if auxiliary.condition else slice(None)
    found = [
        list(categories.Coded.of(first[name]).used(chosen).values())
        for name in auxiliary.categorical
    ]
    for name, own in zip(auxiliary.categorical, found, strict=True):
        if len(own) > max(_DISTINCT * rows, _FEWEST_IDS):
            raise InputError(
                f"Column {name!r} has {len(own):,} levels in its first {rows:,} rows, as an id "
                "would. Leave it out of `categorical`, or group its rare levels."
            )
    count = max(categories.count(found), (settings.components or 1) - width, least)
    return replace(source.layout, levels=count)


def fit(
    run: Run,
    settings: FitSettings,
    then: Callable[[Fit], T],
    earlier: Projection | None = None,
    needs: Fallbacks = Fallbacks(),  # noqa: B008
    *,
    weights: Array | None = None,
    samples: int = 0,
) -> T:
    """Signs follow `earlier`. `then` goes on with the fit, and may itself find it to fall short.

    It keeps so many drift `samples` of rows. A summary that may be saved must keep none.
    """
    run.passes.source = run.opened
    first, *_ = candidates = solvers_for(run, settings, needs)
    run.begin(first.plan)

    def work(solver: Solver, is_last: bool) -> Fit:
        passes = run.passes
        writes = run.passes.summaries is not None
        if earlier and solver is first and not solver.is_incremental:
            monitor().note(f"This refit reads all the rows again: {solver.name} keeps no summary.")
        selection: RowFilter = passes.once(
            "selection", lambda: solvers.select(passes, settings, weights)
        )
        size = samples * solvers.sample_size(solver.plan.layout)
        solver = replace(solver, selection=selection, sample_size=size)
        if settings.recall:
            solver = replace(solver, choose=partial(solvers.by_recall, passes, solver))
        passes.expect(solver.passes + writes, carry=writes)
        is_small = solver.shape[1] < _THREADS_PAY_FROM_FEATURES
        with one_blas_thread() if is_small else nullcontext():
            if not (is_last or earlier):  # a refit builds on saved summaries instead
                solver.try_on_sample(run.passes)
            solution = solver.solve(run.passes)
            model = solvers.finished_model(solution, solver, run.source, earlier)
        solvers.point_out(model, run.source.auxiliary.condition)
        return Fit(model, solver, solution.statistics, needs.after(first, solver))

    def attempt(solver: Solver, is_last: bool) -> T:
        return then(run.stage("Fit", partial(work, solver, is_last)))

    while True:
        try:
            return solvers.falling_back(candidates, attempt, run.source.label)
        except categories.TooManyLevels as error:
            if error.count > categories.MOST_LEVELS:
                raise
            monitor().note(f"There are {error.count:,} levels or more, so the fit is planned anew.")
            first, *_ = candidates = solvers_for(run, settings, needs, 2 * error.count)
