"""The one last step of every solver: from a solution to a model."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dpca.drift import profile
from dpca.engine import Passes
from dpca.errors import AccuracyError, InputError
from dpca.linalg import Array, Triangle, orient, unpacked
from dpca.model import Projection, anomalies
from dpca.model.explain import remarks
from dpca.model.fitted import ID_VERSION
from dpca.model.projection import MOST_CANCELLATION
from dpca.monitor import monitor
from dpca.settings import FitSettings
from dpca.solvers.base import Shortfall, Solution, Solver
from dpca.solvers.covariance import Covariance, OnePass, Tsqr
from dpca.solvers.refusals import describe_columns
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics
from dpca.sources import Condition, Features, Layout, SourceInfo

_ADDED_LEVELS = 2000
"""Twice as many may come in later batches."""


def sample_size(layout: Layout) -> int:
    """Of the rows from which a model's drift profile is taken."""
    return profile.sample_size(
        min(layout.width, profile.MOST_PROFILED) if layout.is_sparse else layout.width
    )


def add_rows(
    passes: Passes, settings: FitSettings, before: Statistics | None, weights: Array | None
) -> tuple[Statistics, Callable[[], Projection | None]]:
    """Add the source's rows to `before`. The decomposition waits until the model is asked for."""
    source = passes.source
    kind = Triangle if before is None else type(before.summary)
    able = next((each for each in (Tsqr, Covariance) if issubclass(kind, each.summary)), None)
    if able is None or settings.fit_rows or settings.recall:
        raise InputError(
            "Rows cannot be added to a fit with fit_rows, recall or a wide solver. Leave those out "
            'and use solver="tsqr", or fit all the rows at once.'
        )
    solver = replace(
        able.planned(
            replace(source.layout, levels=_ADDED_LEVELS * bool(source.auxiliary.categorical)),
            settings,
            passes.executor.machine(),
        ),
        reason="it adds rows exactly",
        selection=RowFilter(source.auxiliary, weights),
        sample_size=sample_size(source.layout),
    )
    work = solver.summarizing(passes, kind, before.rows if before else 0)
    statistics = solver.summarize(passes, work, 0)
    statistics = work.merge(before, statistics) if before else statistics
    layout = replace(source.layout, rows=statistics.rows + statistics.passed_over)
    seen = SourceInfo(
        source.label,
        source.features,
        source.dtype,
        layout,
        source.auxiliary,
        source.mask,
        source.unmasked,
    )
    return statistics, partial(_model_so_far, solver, statistics, seen)


def _model_so_far(solver: OnePass, statistics: Statistics, seen: SourceInfo) -> Projection | None:
    """None while the rows are too few for one."""
    summary = statistics.summary
    settings = solver.settings
    fewest = max((settings.components or 1) + settings.is_centred, settings.ddof + 1, 2)
    if summary.count < fewest or (settings.is_centred and not summary.squares().any()):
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
    solution: Solution, solver: Solver, source: SourceInfo, previous: Projection | None
) -> Projection:
    """Its signs follow `previous`."""
    statistics = solution.statistics
    spectrum = solution.spectrum
    count = solution.count
    settings = solver.settings
    if settings.whiten and count > (rank := spectrum.rank):
        raise InputError(
            f"{source.label} has rank {rank}, so whitening {count} components would blow "
            f"rounding noise up into features. Use `components={rank}`, or drop `whiten`."
        )
    columns = spectrum.columns
    features = _with_levels(source, statistics)
    means, summary = statistics.settled
    mean = columns.origin
    levels = statistics.levels
    empty = np.append(statistics.empty, np.zeros(len(features) - len(source.features), bool))
    gaps = statistics.by_feature(statistics.gaps)
    variances, components = spectrum.leading(count, spare=columns.constant & ~empty)
    # A score that is a small difference of large terms would lose too much in float32.
    terms = np.einsum("ij,ij,j->i", components, components, columns.variance / columns.scale**2)
    deviation = np.sqrt(columns.variance[columns.varying])
    single = (
        solver.float32
        and np.all(terms <= MOST_CANCELLATION[np.float32] * variances)
        and 1e-15 < deviation.min() <= deviation.max() < 1e15
    )
    is_sparse = replace(source.layout, levels=len(features) - len(source.features)).is_sparse
    return Projection(
        mean=mean.origin,
        mean_residual=mean.offset,
        scale=columns.scale,
        components=orient(components, previous.components_over(features) if previous else None),
        explained_variance=variances,
        explained_variance_ratio=variances / columns.total,
        spectrum=spectrum.variances,
        total_variance=columns.total,
        feature_mean=means,
        feature_variance=np.maximum(summary.squares(), 0) / columns.divisor,
        feature_missing=gaps / statistics.rows,
        constant=columns.constant & ~empty & np.isfinite(columns.scale),
        empty=empty,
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
        feature_units=source.features.units,
        feature_corners=source.features.corners,
        id_version=ID_VERSION,
        settings=json.dumps(settings.of_model()),
        profile_cuts=np.zeros(0),
        profile_below=np.zeros(0),
        profile_rows=0,
        missing=settings.missing,
        log1p=settings.log1p,
        center=settings.is_centred,
        cosine=settings.cosine,
        dtype=settings.dtype,
        source_dtype=source.dtype.name,
        recall=solution.recall,
        profile_features=profile.profiled_features(columns.variance / columns.scale**2)
        if is_sparse
        else None,
        normalize_total=settings.normalize_total,
        mask=source.mask,
        unmasked=source.unmasked.to_json() if source.unmasked else None,
        levels=json.dumps(dict(zip(source.auxiliary.categorical, levels, strict=True))),
        effective_samples=summary.effective_count if summary.weights else None,
    )


def _with_levels(source: SourceInfo, statistics: Statistics) -> Features:
    if not statistics.levels:
        return source.features
    columns = zip(source.auxiliary.categorical, statistics.levels, strict=True)
    names = [source.features.name(column) for column in range(len(source.features))]
    names += [f"{column}={level}" for column, levels in columns for level in levels]
    return Features((len(names),), tuple(names))


def with_sample(model: Projection, statistics: Statistics) -> Projection:
    """With a drift profile and limits. A run that writes scores takes them from those instead."""
    sample = statistics.sample
    if not len(sample.tickets):
        return model
    width = len(model.inputs)
    categories = len(model.categories)
    rows = unpacked(sample.values, model.feature_mean[:width], categories, model.n_features - width)
    few = rows.only(np.argsort(sample.tickets)[: profile.sample_size(len(model.profiled))])
    model = anomalies.limited(model, anomalies.observed_misfits(model, rows))
    return profile.profiled(model, profile.measured(model, few, were_fitted=True))


def point_out(model: Projection, condition: Condition | None) -> None:
    constant = set(model.features.names_where(model.constant))
    for column in constant.intersection(condition.columns if condition else ()):
        monitor().warn(
            f"Column {column!r} is a feature, and `fit_where` leaves it one value, so every other "
            "row will look odd by it. Name it in `exclude`."
        )
    for mask, fact in (
        (model.empty, "No values, so left out"),
        (model.constant, "Constant, so contributing nothing"),
    ):
        if mask.any():
            monitor().note(f"{fact}: {describe_columns(model.features, mask)}.")
    for column, levels in model.categories.items():
        first = {level.casefold(): level for level in reversed(levels)}
        if twin := next((level for level in levels if first[level.casefold()] != level), None):
            monitor().note(
                f"Column {column!r} has both {first[twin.casefold()]!r} and {twin!r}, which count "
                "as two levels."
            )
    for remark in remarks(model):
        monitor().note(remark)
