"""A fit that takes its rows a batch at a time, as `partial_fit` gives them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dpca.engine import Passes
from dpca.errors import AccuracyError, InputError
from dpca.linalg import Array, Triangle
from dpca.model import Model
from dpca.settings import FitSettings
from dpca.solvers.base import Shortfall
from dpca.solvers.covariance import Covariance
from dpca.solvers.finalize import finished_model, profile_sample_size
from dpca.solvers.one_pass import OnePass
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics
from dpca.solvers.tsqr import Tsqr
from dpca.sources import SourceInfo

_PLANNED_LEVELS = 2000
"""Twice as many may come in later batches."""


def add_rows(
    passes: Passes, settings: FitSettings, before: Statistics | None, weights: Array | None
) -> tuple[Statistics, Callable[[], Model | None]]:
    """Add the source's rows to `before`, and give a function that makes the model of them all."""
    source = passes.source
    summary_type = Triangle if before is None else type(before.summary)
    able = [kind for kind in (Tsqr, Covariance) if issubclass(summary_type, kind.summary)]
    if not able or settings.fit_rows or settings.recall:
        raise InputError(
            "Rows cannot be added to a fit with fit_rows, recall or a wide solver. Leave those out "
            'and use solver="tsqr", or fit all the rows at once.'
        )
    layout = replace(source.layout, levels=_PLANNED_LEVELS if source.auxiliary.categorical else 0)
    solver = replace(
        able[0].planned(layout, settings, passes.executor.machine()),
        reason="it adds rows exactly",
        row_filter=RowFilter(source.auxiliary, weights),
        sample_size=profile_sample_size(source.layout),
    )
    reduction = solver.summary_pass(source, summary_type, before.rows if before else 0)
    statistics = solver.summarize(passes, reduction, 0)
    if before:
        statistics = reduction.merge(before, statistics)
    all_batches = SourceInfo(
        label=source.label,
        features=source.features,
        dtype=source.dtype,
        layout=replace(source.layout, rows=statistics.rows + statistics.passed_over),
        auxiliary=source.auxiliary,
        mask=source.mask,
        unmasked=source.unmasked,
    )
    return statistics, partial(_model_so_far, solver, statistics, all_batches)


def _model_so_far(solver: OnePass, statistics: Statistics, source: SourceInfo) -> Model | None:
    """Give the model, or None while the rows are too few for one."""
    summary = statistics.summary
    settings = solver.settings
    fewest = max((settings.components or 1) + settings.is_centred, settings.ddof + 1, 2)
    if summary.count < fewest or (settings.is_centred and not summary.squares().any()):
        return None
    try:
        solution = solver.decompose(statistics, source)
        solver.require_accuracy(solution, source)
    except Shortfall as shortfall:
        raise AccuracyError(
            f'{shortfall.reason.capitalize()}. Start again with solver="tsqr".'
        ) from None
    if settings.whiten and solution.count > solution.spectrum.rank:
        return None
    return finished_model(solution, solver, source, None)
