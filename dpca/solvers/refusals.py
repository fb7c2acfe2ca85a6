"""Rows and columns that have no components, whatever the solver."""

from __future__ import annotations

import math

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.linalg import Array, ColumnStats, Summary
from dpca.model import categories
from dpca.model.gaps import refuse_alternating
from dpca.settings import FitSettings
from dpca.solvers.feature_weights import input_weights
from dpca.solvers.statistics import Statistics
from dpca.sources import Features, SourceInfo

_SMALLEST = 1e-130
_LIGHTEST = 1e-30


def describe_columns(features: Features, mask: Array) -> str:
    """Name the columns that `mask` marks, for a message."""
    names = features.names_where(mask)
    noun = "columns" if len(names) > 1 else "column"
    return f"{noun} {listed(names)}"


def check_shape(
    source: SourceInfo, settings: FitSettings, rows: int, features: float, chosen: int | None = None
) -> None:
    """Refuse what cannot be fitted on `rows` rows of so many `features`, out of those `chosen`."""
    chosen = source.rows if chosen is None else chosen
    has = f"{source.label} has {counted(rows, 'complete row' if rows < chosen else 'row')}"
    if chosen < source.rows:
        has += " to fit on"
    fewest = max(2, settings.ddof + 1)
    if rows < fewest:
        advice = "Give it more."
        if rows < chosen:
            advice = "Fill the gaps with `missing='mean'`, or leave out the sparse columns."
        elif chosen < source.rows:
            advice = "Check the weights, `fit_where` and `fit_rows`."
        elif features > 1 and not source.is_table:
            advice = "Give it more, or `features_in_rows=True` if the samples are its columns."
        raise InputError(f"{has}, and PCA needs at least {fewest}. {advice}")
    most = min(rows - settings.is_centred, features)
    if settings.components is not None and settings.components > most:
        if features < math.inf:
            has += f" of {counted(int(features), 'feature')}"
        raise InputError(
            f"`components` is {settings.components}, but {has}, which give at most {most}. Ask "
            f"for {most} or fewer."
        )


def _check_loss(statistics: Statistics, source: SourceInfo, settings: FitSettings) -> None:
    """Refuse a fit that has left out more rows for their gaps than `max_loss` allows."""
    rows = source.rows - statistics.passed_over
    lost = rows - statistics.summary.count
    if statistics.summary.count < 2 or lost / rows <= settings.max_loss:
        return
    gaps = statistics.gaps.copy()
    width = len(source.features)
    gaps[:width][statistics.empty] = 0
    advice = "Check the job that writes it"
    if settings.missing == "drop" and gaps.any():
        worst = int(gaps.argmax())
        if worst < width:
            name = source.features.describe(worst)
        else:
            name = f"column {source.auxiliary.categorical[worst - width]!r}"
        advice = (
            f"The emptiest is {name}, with {gaps[worst]:,} gaps. Fill "
            "the gaps with `missing='mean'`, name sparse columns in `exclude`"
        )
    raise InputError(
        f"Leaving out rows with missing values would lose {lost:,} of the {rows:,} rows of "
        f"{source.label}, which is more than {settings.max_loss:.0%}. {advice}, or accept the loss "
        f"with `max_loss={math.ceil(100 * lost / rows) / 100:g}`."
    )


def _check_weights(summary: Summary, source: SourceInfo, ddof: int) -> None:
    """Refuse weights that are too small, or that leave too few rows for a variance."""
    if summary.weight < _LIGHTEST:
        raise InputError(
            f"The weights of {source.label} add up to {summary.weight:.0e}, which is too little to "
            "compute with. Multiply them all by one number."
        )
    if summary.weights and summary.divisor(ddof) < 1e-3 * summary.weight:
        raise InputError(
            f"So much of the weight of {source.label} lies on one row or few that they count as "
            f"{summary.effective_count:.3f} in all, too few for a variance. Check the weights."
        )


def column_stats(statistics: Statistics, source: SourceInfo, settings: FitSettings) -> ColumnStats:
    """Work out how to centre and scale each column, or refuse rows with no components."""
    summary = statistics.settled.summary
    empty = statistics.empty
    chosen = source.rows - statistics.passed_over
    level_count = categories.count(statistics.levels)
    if empty.all() and chosen and not statistics.levels:
        raise InputError(
            f"{source.label} has no values: all are missing. Check the job that writes it."
        )
    present = statistics.rows - statistics.gaps[: len(empty)]
    refuse_alternating(source.features, present, statistics.rows)
    _check_loss(statistics, source, settings)
    check_shape(source, settings, summary.count, int(np.sum(~empty)) + level_count, chosen)
    _check_weights(summary, source, settings.ddof)
    mean = np.abs(summary.mean.origin) + np.abs(summary.mean.offset)
    vanishing = (summary.squares() < _SMALLEST**2) & (mean > 0) & (mean < _SMALLEST)
    if vanishing.any() and (settings.standardize or summary.squares().max() < _SMALLEST):
        raise InputError(
            f"In {source.label}, the values of {describe_columns(source.features, vanishing)} are "
            f"below {_SMALLEST:.0e}, too small to square. Rescale them."
        )
    weights = None
    if settings.feature_weights:
        weights = statistics.by_feature(input_weights(settings.feature_weights, source))
    columns = ColumnStats.of(
        summary,
        np.dtype(float) if settings.log1p else source.dtype,
        standardize=settings.standardize,
        ddof=settings.ddof,
        center=settings.is_centred,
        levels=level_count,
        weights=weights,
    )
    if columns.constant.all():
        raise InputError(
            f"Every feature of {source.label} is constant, so it has no components. Check the "
            "job that writes it."
        )
    return columns
