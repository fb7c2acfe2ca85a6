"""From a source to a model, stepping up to a costlier solver when accuracy demands it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpca import drift
from dpca.errors import AccuracyError, InputError
from dpca.linalg import Moments, SingleMoments, Triangle, orient
from dpca.model import Model
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.passes.summarizing import Statistics
from dpca.planner import Plan, Solver, make_plan
from dpca.settings import FitSettings
from dpca.solvers import SOLVERS, Shortfall, Solution, column_means, describe_columns
from dpca.solvers.common import summarize
from dpca.solvers.exact import decompose, rehearse
from dpca.sources import Source

_MOST_CANCELLATION = 256


@dataclass(frozen=True)
class Fit:
    model: Model
    plan: Plan
    statistics: Statistics
    first_tried: Plan


def fit_model(
    context: Context, settings: FitSettings, ladder: Sequence[Plan], previous: Model | None
) -> Fit:
    """Fit with the first plan that keeps the promise. Signs follow `previous`."""
    source, fill, reason = context.source, column_means(context, ladder[0]), ladder[0].reason
    if previous and fill is not None and fill.any():
        monitor().note(
            "This refit reads all the rows again, to fill their gaps with the new means."
        )
    elif previous and ladder[0].solver in ("gram", "randomized"):
        monitor().note(f"This refit reads all the rows again: {ladder[0].solver} keeps no summary.")
    for plan, following in zip(ladder, [*ladder[1:], None], strict=True):
        assert plan.solver is not None
        try:
            if following and previous is None:  # a refit builds on saved summaries instead
                rehearse(context, settings, plan, fill)
            solution = SOLVERS[plan.solver](context, settings, plan, fill)
            break
        except Shortfall as shortfall:
            if following is None:
                raise AccuracyError(
                    f"In {source.label}, {shortfall.reason}. {shortfall.advice}"
                ) from None
            is_same = following.solver == plan.solver
            reason = reason if is_same else shortfall.reason
            monitor().note(
                f"Changing to {'float64' if is_same else following.solver}: {shortfall.reason}."
            )
    model = finished_model(solution, source, settings, replace(plan, reason=reason), previous)
    _point_out(model, source)
    return Fit(model, plan, solution.statistics, ladder[0])


def fit_further(
    context: Context, settings: FitSettings, before: Statistics | None
) -> tuple[Statistics, Model | None]:
    """Add the source's rows to `before`. The model is None while they are too few for one."""
    source, kind = context.source, Triangle if before is None else type(before.summary)
    if kind not in (Moments, SingleMoments, Triangle) or settings.missing == "mean":
        raise InputError(
            "Rows cannot be added to a fit that fills missing values or used a wide solver. "
            'Use missing="drop" and solver="tsqr", or fit all the rows at once.'
        )
    solver: Solver = "tsqr" if kind is Triangle else "covariance"
    plan = make_plan(source.layout, solver, 1, settings, context.executor.machine())
    statistics = summarize(context, plan, kind, None, plan.summary_bytes, before)
    summary = statistics.summary
    if summary.count <= max(settings.components or 1, settings.ddof) or not summary.squares().any():
        return statistics, None
    seen = copy.copy(source)
    seen.layout = replace(source.layout, rows=statistics.rows)
    try:
        solution = decompose(statistics, seen, settings)
    except Shortfall as shortfall:
        raise AccuracyError(
            f'{shortfall.reason.capitalize()}. Start again with solver="tsqr".'
        ) from None
    if settings.whiten and solution.count > solution.spectrum.rank:
        return statistics, None
    return statistics, finished_model(
        solution, seen, settings, replace(plan, reason="it adds rows exactly"), None
    )


def finished_model(
    solution: Solution, source: Source, settings: FitSettings, plan: Plan, previous: Model | None
) -> Model:
    statistics, spectrum, count = solution.statistics, solution.spectrum, solution.count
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
        plan.single
        and np.all(terms <= _MOST_CANCELLATION * variances)
        and 1e-15 < deviation.min() <= deviation.max() < 1e15
    )
    model = Model(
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
        solver=str(plan.solver),
        solver_reason=plan.reason,
        precision="float32" if single else "float64",
        feature_shape=features.shape,
        feature_names=features.names,
        feature_dims=features.dims,
        feature_coords=features.coords,
        feature_attributes=features.attributes,
        profile_cuts=np.zeros(0),
        profile_below=np.zeros(0),
        profile_rows=0,
    )
    return drift.profiled(model, drift.measured(model, statistics.sample.values, were_fitted=True))


def _point_out(model: Model, source: Source) -> None:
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
