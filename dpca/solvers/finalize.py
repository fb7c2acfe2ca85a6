"""The one last step of every solver: from a solution to a model."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np

from dpca.drift import profile
from dpca.errors import InputError
from dpca.linalg import Array, ColumnStats, orient, unpacked
from dpca.model import Model, anomalies
from dpca.model.explain import remarks
from dpca.model.model import ID_VERSION
from dpca.model.scoring import MOST_CANCELLATION
from dpca.monitor import monitor
from dpca.solvers.base import Solution, Solver
from dpca.solvers.refusals import describe_columns
from dpca.solvers.statistics import Statistics
from dpca.sources import Condition, Features, Layout, SourceInfo


def profile_sample_size(layout: Layout) -> int:
    """Count the rows from which a model's drift profile is taken."""
    width = min(layout.width, profile.MOST_PROFILED) if layout.is_sparse else layout.width
    return profile.sample_size(width)


def finished_model(
    solution: Solution, solver: Solver, source: SourceInfo, previous: Model | None
) -> Model:
    """Make the model of a solution, with signs that follow the `previous` model."""
    settings = solver.settings
    statistics = solution.statistics
    spectrum = solution.spectrum
    columns = spectrum.columns
    if settings.whiten and solution.count > spectrum.rank:
        raise InputError(
            f"{source.label} has rank {spectrum.rank}, so whitening {solution.count} components "
            f"would blow rounding noise up into features. Use `components={spectrum.rank}`, or "
            "drop `whiten`."
        )

    features = _with_levels(source, statistics)
    level_count = len(features) - len(source.features)
    means, summary = statistics.settled
    empty = np.append(statistics.empty, np.zeros(level_count, bool))
    variances, components = spectrum.leading(solution.count, spare=columns.constant & ~empty)
    is_float32_enough = solver.float32 and _projects_in_float32(columns, components, variances)
    to_follow = None
    if previous:
        to_follow = previous.schema.over_features_of_refit(previous.components, features)
    profile_features = None
    if replace(source.layout, levels=level_count).is_sparse:
        profile_features = profile.profiled_features(columns.variance / columns.scale**2)

    return Model(
        mean=columns.origin.origin,
        mean_residual=columns.origin.offset,
        scale=columns.scale,
        components=orient(components, to_follow),
        center=settings.is_centred,
        standardize=settings.standardize,
        whiten=settings.whiten,
        precision="float32" if is_float32_enough else "float64",
        explained_variance=variances,
        explained_variance_ratio=variances / columns.total,
        spectrum=spectrum.variances,
        total_variance=columns.total,
        missing=settings.missing,
        log1p=settings.log1p,
        cosine=settings.cosine,
        normalize_total=settings.normalize_total,
        mask=source.mask,
        levels=json.dumps(dict(zip(source.auxiliary.categorical, statistics.levels, strict=True))),
        feature_shape=features.shape,
        feature_names=features.names,
        feature_dims=features.dims,
        feature_coords=features.coords,
        feature_attributes=features.attributes,
        feature_units=source.features.units,
        feature_corners=source.features.corners,
        unmasked=source.unmasked.to_json() if source.unmasked else None,
        n_samples=statistics.summary.count,
        effective_samples=summary.effective_count if summary.weights else None,
        source_dtype=source.dtype.name,
        feature_mean=means,
        feature_variance=np.maximum(summary.squares(), 0) / columns.divisor,
        feature_missing=statistics.by_feature(statistics.gaps) / statistics.rows,
        constant=columns.constant & ~empty & np.isfinite(columns.scale),
        empty=empty,
        profile_cuts=np.zeros(0),
        profile_below=np.zeros(0),
        profile_rows=0,
        profile_features=profile_features,
        dtype=settings.dtype,
        ddof=settings.ddof,
        solver=solver.name,
        solver_reason=solver.reason,
        settings=json.dumps(settings.of_model()),
        recall=solution.recall,
        id_version=ID_VERSION,
    )


def _projects_in_float32(columns: ColumnStats, components: Array, variances: Array) -> bool:
    """Tell whether no score is a small difference of large terms, and no feature out of range."""
    terms = np.einsum("ij,ij,j->i", components, components, columns.variance / columns.scale**2)
    deviations = np.sqrt(columns.variance[columns.varying])
    is_in_range = 1e-15 < deviations.min() <= deviations.max() < 1e15
    return bool(is_in_range and np.all(terms <= MOST_CANCELLATION[np.float32] * variances))


def _with_levels(source: SourceInfo, statistics: Statistics) -> Features:
    """Give the source's features, followed by one for each level."""
    if not statistics.levels:
        return source.features
    columns = zip(source.auxiliary.categorical, statistics.levels, strict=True)
    names = [source.features.name(column) for column in range(len(source.features))]
    names += [f"{column}={level}" for column, levels in columns for level in levels]
    return Features((len(names),), tuple(names))


def with_sample(model: Model, statistics: Statistics) -> Model:
    """Give `model` a drift profile and limits, from the rows that its first pass kept.

    A run that writes scores takes both from those instead.
    """
    sample = statistics.sample
    if not len(sample.tickets):
        return model
    width = len(model.schema.inputs)
    level_count = model.n_features - width
    rows = unpacked(sample.values, model.feature_mean[:width], len(model.categories), level_count)
    model = anomalies.with_limits(model, anomalies.observed_misfits(model, rows))
    few = rows.only(np.argsort(sample.tickets)[: profile.sample_size(len(model.schema.profiled))])
    return profile.with_profile(model, profile.measured(model, few, were_fitted=True))


def point_out(model: Model, condition: Condition | None) -> None:
    """Tell the user what is surprising about a new model."""
    features = model.schema.features
    constant = set(features.names_where(model.constant))
    for column in constant.intersection(condition.columns if condition else ()):
        monitor().warn(
            f"Column {column!r} is a feature, and `fit_where` leaves it one value, so every other "
            "row will look odd by it. Name it in `exclude`."
        )
    if model.empty.any():
        monitor().note(f"No values, so left out: {describe_columns(features, model.empty)}.")
    if model.constant.any():
        columns = describe_columns(features, model.constant)
        monitor().note(f"Constant, so contributing nothing: {columns}.")
    for column, levels in model.categories.items():
        first = {level.casefold(): level for level in reversed(levels)}
        if twin := next((level for level in levels if first[level.casefold()] != level), None):
            monitor().note(
                f"Column {column!r} has both {first[twin.casefold()]!r} and {twin!r}, which count "
                "as two levels."
            )
    for remark in remarks(model):
        monitor().note(remark)
