"""Rows and columns that have no components, whatever the solver."""

from __future__ import annotations

import math

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.linalg import Array, Columns
from dpca.settings import FitSettings
from dpca.solvers.summarizing import Statistics
from dpca.sources import Described

_SMALLEST = 1e-130


def describe_columns(source: Described, mask: Array) -> str:
    names = [source.features.name(column) for column in np.flatnonzero(mask).tolist()]
    return f"column{'s' * (len(names) > 1)} {listed(names)}"


def check_shape(source: Described, settings: FitSettings, rows: int, features: int) -> None:
    """Refuse what cannot be fitted on `rows` rows of `features` features."""
    has = f"{source.label} has {counted(rows, 'complete row' if rows < source.rows else 'row')}"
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


def _check_loss(statistics: Statistics, source: Described, settings: FitSettings) -> None:
    lost = source.rows - statistics.summary.count
    if lost / source.rows <= settings.max_loss or statistics.summary.count < 2:
        return
    gaps = np.where(statistics.empty, 0, statistics.gaps)
    advice = "Check the job that writes it"
    if settings.missing == "drop" and gaps.any():
        worst = int(gaps.argmax())
        advice = (
            f"The emptiest is {source.features.describe(worst)}, with {gaps[worst]:,} gaps. Fill "
            "the gaps with --missing mean, name sparse columns in --exclude"
        )
    raise InputError(
        f"Leaving out rows with missing values would lose {lost:,} of the {source.rows:,} rows of "
        f"{source.label}, which is more than {settings.max_loss:.0%}. {advice}, or accept the loss "
        f"with --max-loss {math.ceil(100 * lost / source.rows) / 100:g}."
    )


def columns_of(statistics: Statistics, source: Described, settings: FitSettings) -> Columns:
    """The columns, unless they can have no components."""
    summary, empty = statistics.summary, statistics.empty
    if empty.all():
        raise InputError(
            f"{source.label} has no values: all are missing. Check the job that writes it."
        )
    _check_loss(statistics, source, settings)
    check_shape(source, settings, summary.count, int(np.sum(~empty)))
    mean = np.abs(summary.mean.origin) + np.abs(summary.mean.offset)
    vanishing = (summary.squares() < _SMALLEST**2) & (mean > 0) & (mean < _SMALLEST)
    if vanishing.any() and (settings.standardize or summary.squares().max() < _SMALLEST):
        raise InputError(
            f"In {source.label}, the values of {describe_columns(source, vanishing)} are below "
            f"{_SMALLEST:.0e}, too small to square. Rescale them."
        )
    columns = Columns.of(
        summary, source.dtype, standardize=settings.standardize, ddof=settings.ddof
    )
    if columns.constant.all():
        raise InputError(
            f"Every feature of {source.label} is constant, so it has no components. Check the "
            "job that writes it."
        )
    return columns
