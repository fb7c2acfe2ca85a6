"""The one last step of every solver: from a solution to a model."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dpca.engine import Passes
from dpca.errors import AccuracyError, InputError
from dpca.linalg import Triangle, orient
from dpca.model import Model, drift
from dpca.model.projection import MOST_CANCELLATION
from dpca.monitor import monitor
from dpca.settings import FitSettings
from dpca.solvers.exact import Covariance, OnePass, Tsqr
from dpca.solvers.refusals import describe_columns
from dpca.solvers.solver import Shortfall, Solution, Solver
from dpca.solvers.summarizing import Statistics
from dpca.sources import Described, Source


def add_rows(
    passes: Passes, settings: FitSettings, before: Statistics | None
) -> tuple[Statistics, Callable[[], Model | None]]:
    """Add the source's rows to `before`. The decomposition waits until the model is asked for."""
    source, kind = passes.source, Triangle if before is None else type(before.summary)
    able = next((each for each in (Tsqr, Covariance) if issubclass(kind, each.summary)), None)
    if able is None or settings.missing == "mean":
        raise InputError(
            "Rows cannot be added to a fit that fills missing values or used a wide solver. "
            'Use missing="drop" and solver="tsqr", or fit all the rows at once.'
        )
    solver = replace(
        able.planned(source.layout, settings, passes.executor.machine()),
        reason="it adds rows exactly",
    )
    work = solver.summarizing(passes, kind, before.rows if before else 0)
    statistics = solver.summarize(passes, work, 0)
    statistics = work.merge(before, statistics) if before else statistics
    layout = replace(source.layout, rows=statistics.rows)
    seen = Described(source.label, source.features, source.dtype, layout)
    return statistics, partial(_model_so_far, solver, statistics, seen)


def _model_so_far(solver: OnePass, statistics: Statistics, seen: Described) -> Model | None:
    """None while the rows are too few for one."""
    summary, settings = statistics.summary, solver.settings
    if summary.count <= max(settings.components or 1, settings.ddof) or not summary.squares().any():
        return None
    try:
        solution = solver.decompose(statistics, seen)
    except Shortfall as shortfall:
        raise AccuracyError(
            f'{shortfall.reason.capitalize()}. Start again with solver="tsqr".'
        ) from None
    if settings.whiten and solution.count > solution.spectrum.rank:
        return None
    return finished_model(solution, solver, seen, None)


def finished_model(
    solution: Solution, solver: Solver, source: Described, previous: Model | None
) -> Model:
    """Its signs follow `previous`."""
    statistics, spectrum, count = solution.statistics, solution.spectrum, solution.count
    settings = solver.settings
    if settings.whiten and count > (rank := spectrum.rank):
        raise InputError(
            f"{source.label} has rank {rank}, so whitening {count} components would blow "
            f"rounding noise up into features. Use --components {rank}, or drop --whiten."
        )
    columns, features = spectrum.columns, source.features
    mean = statistics.summary.mean.moved(np.zeros(len(features)))
    constant = columns.constant & ~statistics.empty
    variances, components = spectrum.leading(count, spare=constant)
    # A score that is a small difference of large terms would lose too much in float32.
    terms = np.einsum("ij,ij,j->i", components, components, columns.variance / columns.scale**2)
    deviation = np.sqrt(columns.variance[columns.varying])
    single = (
        solver.float32
        and np.all(terms <= MOST_CANCELLATION[np.float32] * variances)
        and 1e-15 < deviation.min() <= deviation.max() < 1e15
    )
    return Model(
        mean=mean.origin,
        mean_residual=mean.offset,
        scale=columns.scale,
        components=orient(components, previous.components if previous else None),
        explained_variance=variances,
        explained_variance_ratio=variances / columns.total,
        spectrum=spectrum.variances,
        total_variance=columns.total,
        feature_variance=columns.variance,
        feature_missing=statistics.gaps / statistics.rows,
        constant=constant,
        empty=statistics.empty,
        n_samples=statistics.summary.count,
        ddof=settings.ddof,
        standardize=settings.standardize,
        whiten=settings.whiten,
        solver=solver.name,
        solver_reason=solver.reason,
        precision="float32" if single else "float64",
        feature_shape=features.shape,
        feature_names=features.names,
        feature_dims=features.dims,
        feature_coords=features.coords,
        feature_attributes=features.attributes,
        settings=json.dumps(settings.of_model()),
        profile_cuts=np.zeros(0),
        profile_below=np.zeros(0),
        profile_rows=0,
    )


def with_profile(model: Model, statistics: Statistics) -> Model:
    """For judging drift. A run that writes scores takes it from those instead."""
    return drift.profiled(model, drift.measured(model, statistics.sample.values, were_fitted=True))


def point_out(model: Model, source: Source) -> None:
    for mask, fact in (
        (model.empty, "No values, so left out"),
        (model.constant, "Constant, so contributing nothing"),
    ):
        if mask.any():
            monitor().note(f"{fact}: {describe_columns(source, mask)}.")
    shares = model.feature_variance / model.feature_variance.sum()
    # Of two columns, one often holds most.
    if (
        not model.standardize
        and model.n_features > 1
        and shares.max() >= (0.9 if model.n_features > 2 else 0.99)
    ):
        name = model.features.describe(int(shares.argmax())).removeprefix("column ")
        monitor().note(
            f"Column {name} alone holds {shares.max():.1%} of the variance. If the features have "
            "different units, use --standardize; if it is not a feature, --exclude it."
        )
