"""For few rows and many features: the exact route through the rows' n x n matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dpca.linalg import ROUNDING, Array, Spectrum
from dpca.passes.context import Context
from dpca.passes.multiplying import Multiplying, Pairing
from dpca.planner import Plan
from dpca.settings import FitSettings
from dpca.solvers.common import (
    Solution,
    require_resolved,
    select,
    survey,
    too_many,
)
from dpca.sources import digest


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    source = context.source
    statistics, columns, centring = survey(context, settings, plan, fill)
    key = digest(
        centring.mean.origin, centring.mean.offset, centring.weights, fill, settings.missing
    ).hex()
    squares, left = np.linalg.eigh(
        context.over_panels("Pairing", Pairing(centring, source.rows), plan, key)
    )

    most = min(statistics.summary.count - 1, len(columns.varying))
    squares, left = np.maximum(squares[::-1][:most], 0), left[:, ::-1]
    no_axes = np.zeros((0, len(columns.varying)))
    spectrum = Spectrum(columns, squares / columns.divisor, no_axes, ROUNDING * columns.total)
    count = min(select(spectrum, settings), most)
    # Its vectors past the rank give no components to measure, so everything must be resolved.
    require_resolved(spectrum, most if settings.threshold == 1 else count, "gram")
    if count > plan.capacity:
        raise too_many(count, plan, settings)

    left = left[:, :count] / np.sqrt(squares[:count])
    axes = np.empty((count, len(columns.varying)))
    for first in range(0, count, plan.vectors_per_pass):
        span = slice(first, first + plan.vectors_per_pass)
        work = Multiplying(centring, np.float64, left=np.ascontiguousarray(left[:, span]))
        size = axes[span].nbytes
        axes[span] = context.summarize(
            "Loadings",
            work,
            plan,
            [key, digest(work.left).hex(), source.fingerprint],
            size,
            keep=False,
        )[:, columns.varying]
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    spectrum = replace(spectrum, axes=axes)
    return Solution(statistics, spectrum, select(spectrum, settings))
