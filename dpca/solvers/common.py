"""What the solvers share: the first pass, the refusals, and the selection."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dpca.errors import InputError, byte_size, counted, listed
from dpca.linalg import AUDIT_EVERY, Array, Columns, Diagonal, Spectrum, Summary, tolerance
from dpca.passes.context import Context
from dpca.passes.multiplying import Centring, Multiplying
from dpca.passes.summarizing import Counting, Statistics, Summarizing
from dpca.planner import Plan
from dpca.settings import FitSettings
from dpca.sources import Source, digest

_SMALLEST = 1e-130
_NULL = 1e-24
"""The share of the variance that leaks into a computed null vector."""


class Shortfall(Exception):
    """This solver cannot keep the promise on these rows. Another may."""

    def __init__(self, reason: str, advice: str) -> None:
        self.reason, self.advice = reason, advice


@dataclass(frozen=True)
class Solution:
    statistics: Statistics
    spectrum: Spectrum
    count: int


def describe_columns(source: Source, mask: Array) -> str:
    names = [source.features.name(column) for column in np.flatnonzero(mask).tolist()]
    return f"column{'s' * (len(names) > 1)} {listed(names)}"


def check_shape(source: Source, settings: FitSettings, rows: int, features: int) -> None:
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


def column_means(context: Context, plan: Plan) -> Array | None:
    """What to fill missing values with, if they are filled."""
    if context.settings.missing != "mean":
        return None
    work, width = Counting(context.source.features), len(context.source.features)
    census = context.summarize("Averaging", work, plan, "census", 16 * width)
    # Zero where nothing is missing: saved summaries then outlive a change of those means.
    return np.where(census.counts < context.source.rows, census.means, 0)


def summarizing(
    context: Context, plan: Plan, kind: type[Summary], fill: Array | None, rows_before: int = 0
) -> Summarizing:
    source = context.source
    return Summarizing(
        kind.empty(len(source.features)),
        context.no_sample(source.rows + rows_before),
        plan.tile_rows,
        max(1, AUDIT_EVERY * plan.tile_rows // plan.batch_rows),
        source.features,
        context.settings.missing,
        fill,
        rows_before,
    )


def summarize(
    context: Context,
    plan: Plan,
    kind: type[Summary],
    fill: Array | None,
    size: int,
    before: Statistics | None = None,
) -> Statistics:
    """The pass that makes a summary of `kind`, which takes `size` bytes, merged into `before`."""
    work = summarizing(context, plan, kind, fill, before.rows if before else 0)
    key = [kind.__name__, work.missing, digest(fill).hex()]
    if fill is not None and fill.any():  # those saved at format 1 count such rows
        key.append("without empty rows")
    statistics = context.summarize("Summarizing", work, plan, key, size + 4096)
    return statistics if before is None else work.merge(before, statistics)


def _check_loss(statistics: Statistics, source: Source, settings: FitSettings) -> None:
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


def columns_of(statistics: Statistics, source: Source, settings: FitSettings) -> Columns:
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


def survey(
    context: Context, settings: FitSettings, plan: Plan, fill: Array | None
) -> tuple[Statistics, Columns, Centring]:
    """The first pass of the wide solvers, which finds how to centre and scale each column."""
    width = len(context.source.features)
    statistics = summarize(context, plan, Diagonal, fill, 32 * width)
    columns = columns_of(statistics, context.source, settings)
    return statistics, columns, centring_of(context, plan, statistics, columns, fill)


def centring_of(
    context: Context, plan: Plan, statistics: Statistics, columns: Columns, fill: Array | None
) -> Centring:
    zeros = np.zeros(len(columns.mean))
    return Centring(
        statistics.summary.mean.moved(zeros),
        np.where(columns.constant, 0, 1 / columns.scale),
        (zeros if fill is None else fill) if statistics.gaps.any() else None,
        ~statistics.empty if statistics.summary.count < context.source.rows else None,
        fill is None,
        plan.tile_rows,
    )


def apply_covariance(
    context: Context,
    plan: Plan,
    centring: Centring,
    columns: Columns,
    vectors: Array,
    label: str,
    dtype: type = np.float64,
) -> Array:
    """A pass that multiplies `vectors`, over the columns that vary, by the covariance."""
    wide: Array = (columns.widened(vectors) * centring.weights).astype(dtype)
    key = [
        digest(wide, centring.mean.origin, centring.mean.offset, centring.fill).hex(),
        context.settings.missing,
    ]
    product = context.summarize(
        label, Multiplying(centring, dtype, wide), plan, key, vectors.nbytes, keep=False
    )
    image: Array = product[:, columns.varying] / columns.divisor
    return image


def past_the_rank(
    context: Context, plan: Plan, centring: Centring, spectrum: Spectrum, first: int
) -> Spectrum:
    """`spectrum`, with its variances from `first` on measured and shown to be rounding noise.

    Squaring cannot tell a very small component from none, but projecting onto it can.
    """
    columns, axes = spectrum.columns, spectrum.axes[first:]
    measured = np.vecdot(
        axes, apply_covariance(context, plan, centring, columns, axes, "Checking the rank")
    )
    variances = np.concatenate([spectrum.variances[:first], np.maximum(measured, 0)])
    checked = Spectrum(columns, variances, spectrum.axes, _NULL * columns.total)
    if checked.rank > first:
        raise too_small(first + 1, measured.max() / columns.total, str(plan.solver))
    return checked


def select(spectrum: Spectrum, settings: FitSettings) -> int:
    return settings.components or spectrum.reaching(settings.share)


def require_resolved(spectrum: Spectrum, count: int, solver: str) -> None:
    """For a solver that squares the rows, and so resolves less than an SVD does."""
    kept = spectrum.variances[:count]
    if spectrum.noise > tolerance(spectrum.columns.dtype, solver) * kept[-1]:
        raise too_small(len(kept), kept[-1] / spectrum.columns.total, solver)


def too_small(number: int, share: float, solver: str) -> Shortfall:
    return Shortfall(
        f"component {number} holds {f'{share:.0e}' if share else 'none'} of the variance, too "
        f"little for the {solver} solver to resolve",
        "Keep fewer components, or use --solver tsqr with the memory that it needs.",
    )


def too_many(count: int, plan: Plan, settings: FitSettings) -> Shortfall:
    need = byte_size(1.05 * (count * 5 // 4 + 16) * plan.budget / plan.capacity)
    return Shortfall(
        f"a threshold of {settings.share:g} takes at least {count:,} "
        f"components, more than the memory budget of {byte_size(plan.budget)} holds",
        f"Lower --threshold, give --components, or raise --memory to at least {need}.",
    )
