"""From a source to a model: summarize, solve, select, and step up when accuracy demands it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca import drift
from dpca.errors import AccuracyError, InputError, counted, listed
from dpca.linalg import SUMMARIES, Array, Sample, Spectrum, orient, tolerance
from dpca.model import Model
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.passes.summarizing import Counting, Statistics, Summarizing
from dpca.planner import Plan, Solver, first_solver
from dpca.settings import DEFAULT_THRESHOLD, FitSettings
from dpca.sources import Source, digest

_SMALLEST = 1e-130


@dataclass(frozen=True)
class Fit:
    model: Model
    plan: Plan


def check_shape(source: Source, settings: FitSettings, rows: int, features: int) -> None:
    """Refuse what cannot be fitted on `rows` rows of `features` features."""
    has = f"{source.label} has {counted(rows, 'row' if rows == source.rows else 'complete row')}"
    if rows < max(2, settings.ddof + 1):
        advice = "Give it more."
        if rows < source.rows:
            advice = "Fill the gaps with --missing mean, or leave out the sparse columns."
        elif features > 1 and not source.is_table:
            advice = "Give it more, or --features-in-rows if the samples are its columns."
        raise InputError(f"{has}, and PCA needs at least {max(2, settings.ddof + 1)}. {advice}")
    if settings.components is not None and settings.components > (most := min(rows - 1, features)):
        raise InputError(
            f"--components is {settings.components}, but {has} of {counted(features, 'feature')}, "
            f"which give at most {most}. Ask for {most} or fewer."
        )


def fit_model(context: Context, settings: FitSettings, previous: Model | None = None) -> Fit:
    """Fit with the cheapest solver that keeps the promise. Signs follow `previous`."""
    source, accuracy = context.source, tolerance(context.source.dtype)
    solver, reason = first_solver(source.layout, settings.solver)
    fill = _column_means(context, context.plan(solver, settings.components))
    while True:
        plan = context.plan(solver, settings.components)
        statistics = _summarize(context, plan, solver, fill)
        spectrum = _decompose(statistics, source, settings)
        count = settings.components or spectrum.reaching(settings.threshold or DEFAULT_THRESHOLD)
        # Asked for everything, the covariance cannot tell its own noise from a small component.
        needed = (
            len(spectrum.variances)
            if settings.threshold == 1 and settings.solver == "auto"
            else count
        )
        if spectrum.resolves(needed, accuracy):
            break
        share = spectrum.variances[:needed][-1] / spectrum.total
        shortfall = (
            f"component {min(needed, len(spectrum.variances))} holds {f'{share:.0e}' if share else 'none'} "
            f"of the variance, too little for the covariance to give it within {accuracy:.0e}"
        )
        if settings.solver != "auto":
            raise AccuracyError(
                f"In {source.label}, {shortfall}. Use --solver auto, or keep fewer components."
            )
        solver, reason = "tsqr", shortfall
        monitor().note(f"Changing to tsqr: {shortfall}.")
        del statistics, spectrum

    if settings.whiten and count > spectrum.rank:
        raise InputError(
            f"{source.label} has rank {spectrum.rank}, so whitening {count} components would blow "
            f"rounding noise up into features. Use --components {spectrum.rank}, or drop --whiten."
        )
    model = _model(statistics, spectrum, count, source, settings, solver, reason, previous)
    for mask, fact in (
        (model.empty, "No values, so left out"),
        (model.constant, "Constant, so contributing nothing"),
    ):
        if mask.any():
            monitor().note(f"{fact}: {_columns(source, mask)}.")
    _note_dominance(model)
    return Fit(drift.profiled(model, statistics.sample.values), plan)


def _column_means(context: Context, plan: Plan) -> Array | None:
    if context.settings.missing != "mean":
        return None
    work, width = Counting(context.source.features), len(context.source.features)
    census = context.summarize("Averaging", work, plan, "census", 16 * width)
    # Zero where nothing is missing: saved summaries then outlive a change of those means.
    return np.where(census.counts < context.source.rows, census.means, 0)


def _summarize(context: Context, plan: Plan, solver: Solver, fill: Array | None) -> Statistics:
    source, missing = context.source, context.settings.missing
    width = len(source.features)
    no_sample = Sample.empty(drift.sample_rows(width), source.rows)
    work = Summarizing(
        SUMMARIES[solver].empty(width), no_sample, plan.tile_rows, source.features, missing, fill
    )
    key = [solver, missing, digest(fill).hex()]
    return context.summarize("Summarizing", work, plan, key, plan.summary_bytes + 4096)


def _decompose(statistics: Statistics, source: Source, settings: FitSettings) -> Spectrum:
    summary, empty = statistics.summary, statistics.empty
    if empty.all():
        raise InputError(
            f"{source.label} has no values: all are missing. Check the job that writes it."
        )
    check_shape(source, settings, summary.count, int(np.sum(~empty)))
    mean = np.abs(summary.mean.origin) + np.abs(summary.mean.offset)
    vanishing = (summary.squares() < _SMALLEST**2) & (mean > 0) & (mean < _SMALLEST)
    if vanishing.any() and (settings.standardize or summary.squares().max() < _SMALLEST):
        raise InputError(
            f"In {source.label}, the values of {_columns(source, vanishing)} are below "
            f"{_SMALLEST:.0e}, too small to square. Rescale them."
        )
    spectrum = Spectrum.of(
        summary, source.dtype, standardize=settings.standardize, ddof=settings.ddof
    )
    if not spectrum.rank:
        raise InputError(
            f"Every feature of {source.label} is constant, so it has no components. Check the "
            "job that writes it."
        )
    return spectrum


def _model(
    statistics: Statistics,
    spectrum: Spectrum,
    count: int,
    source: Source,
    settings: FitSettings,
    solver: Solver,
    reason: str,
    previous: Model | None,
) -> Model:
    summary, features = statistics.summary, source.features
    mean = summary.mean.moved(np.zeros(len(features)))
    variances, components = spectrum.leading(count, spare=spectrum.constant & ~statistics.empty)
    no_profile: dict[str, Any] = {
        "profile_cuts": np.zeros(0),
        "profile_below": np.zeros(0),
        "profile_rows": 0,
    }
    return Model(
        mean=mean.origin,
        mean_residual=mean.offset,
        scale=spectrum.scale,
        components=orient(components, previous.components if previous else None),
        explained_variance=variances,
        explained_variance_ratio=variances / spectrum.total,
        spectrum=spectrum.variances,
        total_variance=spectrum.total,
        feature_variance=np.maximum(summary.squares(), 0) / (summary.count - settings.ddof),
        constant=spectrum.constant & ~statistics.empty,
        empty=statistics.empty,
        n_samples=summary.count,
        ddof=settings.ddof,
        standardize=settings.standardize,
        whiten=settings.whiten,
        solver=solver,
        solver_reason=reason,
        feature_shape=features.shape,
        feature_names=features.names,
        feature_dims=features.dims,
        **no_profile,
    )


def _columns(source: Source, mask: Array) -> str:
    names = [source.features.name(column) for column in np.flatnonzero(mask).tolist()]
    return f"column{'s' * (len(names) > 1)} {listed(names)}"


def _note_dominance(model: Model) -> None:
    shares = model.feature_variance / model.feature_variance.sum()
    if not model.standardize and model.n_features > 2 and shares.max() >= 0.9:
        monitor().note(
            f"{model.features.describe(int(shares.argmax())).replace('c', 'C', 1)} alone holds "
            f"{shares.max():.1%} of the variance. If the features have different units, use "
            "--standardize; if it is not a feature, --keep it."
        )
