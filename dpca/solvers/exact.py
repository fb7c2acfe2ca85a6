"""One pass, then one decomposition: of the covariance, or of a QR's triangle."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Moments, SingleMoments, Spectrum, Triangle, tolerance
from dpca.passes.context import Context
from dpca.passes.summarizing import Statistics
from dpca.planner import Plan
from dpca.settings import FitSettings
from dpca.solvers.common import (
    Shortfall,
    Solution,
    centring_of,
    columns_of,
    past_the_rank,
    require_resolved,
    select,
    summarize,
    summarizing,
)
from dpca.sources import Source


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    kind = Triangle if plan.solver == "tsqr" else SingleMoments if plan.single else Moments
    statistics = summarize(context, plan, kind, fill, plan.summary_bytes)
    solution = decompose(statistics, context.source, settings)
    spectrum = solution.spectrum
    if (
        kind is not Triangle
        and settings.threshold == 1
        and solution.count < len(spectrum.variances)
    ):
        centring = centring_of(context, plan, statistics, spectrum.columns, fill)
        return replace(
            solution, spectrum=past_the_rank(context, plan, centring, spectrum, solution.count)
        )
    return solution


def rehearse(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> None:
    """Raise the `Shortfall` that a sample shows `solve` would raise after a whole pass."""
    source = context.source
    if source.location is None or not plan.sampled_blocks:  # part of a Dask array may cost it all
        return
    work = summarizing(context, plan, SingleMoments if plan.single else Moments, fill)
    try:
        sample = context.over_sample(replace(work, audit_every=1), plan)
        assert isinstance(sample.summary, Moments)
        if sample.summary.count < 4 * len(source.features):
            return  # so few rows are ill conditioned by chance
        expected = sample.summary.extrapolated(source.rows / sample.rows)
        decompose(replace(sample, summary=expected), source, settings)
    except Shortfall as shortfall:
        raise Shortfall(f"judging by a sample, {shortfall.reason}", shortfall.advice) from None
    except InputError:
        pass  # a sample can be constant or empty where the source is not: the pass will tell


def decompose(statistics: Statistics, source: Source, settings: FitSettings) -> Solution:
    summary = statistics.summary
    assert isinstance(summary, Moments | Triangle)
    spectrum = Spectrum.of(summary, columns_of(statistics, source, settings))
    count = select(spectrum, settings)
    if isinstance(summary, SingleMoments):
        _require_single_is_enough(summary, spectrum, count, settings)
    if isinstance(summary, Moments):
        require_resolved(spectrum, count, "covariance")
    return Solution(statistics, spectrum, count)


def _require_single_is_enough(
    summary: SingleMoments, spectrum: Spectrum, count: int, settings: FitSettings
) -> None:
    columns, kept = spectrum.columns, spectrum.variances[:count]
    accuracy = tolerance(columns.dtype, "covariance")
    doubt = summary.doubt(columns.widened(spectrum.axes[:count]) / columns.scale) / columns.divisor
    margins = np.cumsum(kept) / columns.total - settings.share
    is_close_call = settings.components is None and np.abs(margins).min() < 2 * accuracy
    # Half, since standardizing divides by variances that carry the same error.
    if is_close_call or not np.all(doubt <= accuracy / (1 + settings.standardize) * kept):
        raise Shortfall(
            f"float32 products may not give every kept variance within {accuracy:.0e}", ""
        )
