"""One pass, then one decomposition: of the covariance, or of a QR's triangle."""

from __future__ import annotations

import numpy as np

from dpca.linalg import Array, Moments, SingleMoments, Spectrum, Triangle, tolerance
from dpca.passes.context import Context
from dpca.passes.summarizing import Statistics
from dpca.planner import Plan
from dpca.settings import DEFAULT_THRESHOLD, FitSettings
from dpca.solvers.common import Shortfall, Solution, columns_of, require_resolved, select, summarize
from dpca.sources import Source


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    kind = Triangle if plan.solver == "tsqr" else SingleMoments if plan.single else Moments
    return decompose(
        summarize(context, plan, kind, fill, plan.summary_bytes), context.source, settings
    )


def decompose(statistics: Statistics, source: Source, settings: FitSettings) -> Solution:
    summary = statistics.summary
    assert isinstance(summary, Moments | Triangle)
    spectrum = Spectrum.of(summary, columns_of(statistics, source, settings))
    count = select(spectrum, settings)
    if isinstance(summary, SingleMoments):
        _require_single_is_enough(summary, spectrum, count, settings)
    if isinstance(summary, Moments):
        require_resolved(spectrum, count, settings, "covariance")
    return Solution(statistics, spectrum, count)


def _require_single_is_enough(
    summary: SingleMoments, spectrum: Spectrum, count: int, settings: FitSettings
) -> None:
    columns, kept = spectrum.columns, spectrum.variances[:count]
    accuracy = tolerance(columns.dtype, "covariance")
    doubt = summary.doubt(columns.widened(spectrum.axes[:count]) / columns.scale) / columns.divisor
    margins = np.cumsum(kept) / columns.total - (settings.threshold or DEFAULT_THRESHOLD)
    is_close_call = settings.components is None and np.abs(margins).min() < 2 * accuracy
    # Half, since standardizing divides by variances that carry the same error.
    if is_close_call or not np.all(doubt <= accuracy / (1 + settings.standardize) * kept):
        raise Shortfall(
            f"float32 products may not give every kept variance within {accuracy:.0e}", ""
        )
