"""Fitting with the first solver that keeps the promise."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from dpca import solvers
from dpca.blas import one_blas_thread
from dpca.model import Model
from dpca.monitor import monitor
from dpca.runs.run import Run
from dpca.settings import FitSettings
from dpca.solvers import Needs, Solver, Statistics

T = TypeVar("T")

_THREADS_PAY_FROM_FEATURES = 500
"""In the decomposition, which runs here and not on the workers."""


@dataclass(frozen=True)
class Fit:
    model: Model
    solver: Solver
    statistics: Statistics
    needs: Needs


def solvers_for(run: Run, settings: FitSettings, needs: Needs) -> list[Solver]:
    source = run.opened
    solvers.check_shape(source, settings, source.rows, len(source.features))
    return solvers.candidates(source.layout, settings, run.passes.executor.machine(), needs)


def fit(
    run: Run,
    settings: FitSettings,
    then: Callable[[Fit], T],
    earlier: Model | None = None,
    needs: Needs = Needs(),  # noqa: B008
) -> T:
    """Signs follow `earlier`. `then` goes on with the fit, and may itself find it to fall short."""
    run.passes.source = run.opened
    first, *_ = candidates = solvers_for(run, settings, needs)
    run.begin(first.plan)

    def work(solver: Solver, is_last: bool) -> Fit:
        writes = run.passes.summaries is not None
        run.passes.expect(solver.passes + (settings.missing == "mean") + writes, carry=writes)
        if earlier and solver is first:
            _note_if_all_is_read(run, solver)
        is_small = len(run.source.features) < _THREADS_PAY_FROM_FEATURES
        with one_blas_thread() if is_small else nullcontext():
            if not (is_last or earlier):  # a refit builds on saved summaries instead
                solver.try_on_sample(run.passes)
            solution = solver.solve(run.passes)
            model = solvers.finished_model(solution, solver, run.source, earlier)
        solvers.point_out(model, run.source)
        return Fit(model, solver, solution.statistics, needs.after(first, solver))

    def attempt(solver: Solver, is_last: bool) -> T:
        return then(run.stage("Fit", partial(work, solver, is_last)))

    return solvers.falling_back(candidates, attempt, run.source.label)


def _note_if_all_is_read(run: Run, solver: Solver) -> None:
    if solver.preparation(run.passes).fill.any():
        monitor().note(
            "This refit reads all the rows again, to fill their gaps with the new means."
        )
    elif not solver.is_incremental:
        monitor().note(f"This refit reads all the rows again: {solver.name} keeps no summary.")
