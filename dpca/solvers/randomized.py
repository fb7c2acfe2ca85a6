"""For very wide data: pass after pass, until the residuals show that the variances are right."""

from __future__ import annotations

import itertools
import math

import numpy as np

from dpca.linalg import Array, Columns, Estimate, Spectrum, Subspace, reaching, tolerance
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.passes.multiplying import Centring
from dpca.planner import Plan
from dpca.settings import FitSettings
from dpca.solvers.common import (
    Shortfall,
    Solution,
    apply_covariance,
    past_the_rank,
    require_resolved,
    survey,
    too_many,
)

_FIRST_GUESS = 24
_PROBES = 4
_NOISE = 1e-14
_SINGLE_RESOLVES = 1e-3
_SINGLE_RANGE = 1e10


class _Covariance:
    """Applies the covariance to vectors, at the cost of a pass."""

    def __init__(
        self, context: Context, plan: Plan, centring: Centring, columns: Columns, most_passes: int
    ) -> None:
        self._context, self._plan, self._centring, self._columns = context, plan, centring, columns
        deviation = np.sqrt(columns.variance[columns.varying])
        self.single = (
            plan.single and 1 / _SINGLE_RANGE < deviation.min() <= deviation.max() < _SINGLE_RANGE
        )
        self._passes, self._most_passes = itertools.count(1), most_passes
        self.doubt = math.inf

    def __call__(self, block: Array) -> Array:
        step = self._plan.vectors_per_pass
        return np.vstack([self._pass(block[i : i + step]) for i in range(0, len(block), step)])

    def _pass(self, block: Array) -> Array:
        if (number := next(self._passes)) > self._most_passes:
            raise Shortfall(
                f"after {self._most_passes} passes the kept variances may still be off by "
                f"{min(self.doubt, 1):.0e}, "
                "because they lie so close together",
                "Raise --max-passes, or keep fewer components.",
            )
        arguments = (self._context, self._plan, self._centring, self._columns, block)
        return apply_covariance(
            *arguments, f"Pass {number}", np.float32 if self.single else np.float64
        )


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    statistics, columns, centring = survey(context, settings, plan, fill)
    covariance = _Covariance(context, plan, centring, columns, settings.max_passes)
    start = np.zeros((0, len(columns.varying)))
    estimate, count = _iterate(covariance, columns, settings, plan, start)
    if covariance.single and estimate.values[count - 1] < _SINGLE_RESOLVES * estimate.values[0]:
        monitor().note("Going on in float64: the kept variances span too much for float32.")
        covariance.single = False
        estimate, count = _iterate(covariance, columns, settings, plan, estimate.vectors[:-1])

    # Asked for everything, it must also show that what comes next is nothing.
    shown = count + _PROBES * (settings.threshold == 1)
    spectrum = Spectrum(
        columns, estimate.values[:shown], estimate.vectors[:shown], _NOISE * columns.total
    )
    real = min(spectrum.rank, count)
    require_resolved(spectrum, real, "randomized")
    if real < len(spectrum.variances):
        spectrum = past_the_rank(context, plan, centring, spectrum, real)
    return Solution(statistics, spectrum, settings.components or real)


def _iterate(
    covariance: _Covariance, columns: Columns, settings: FitSettings, plan: Plan, wishes: Array
) -> tuple[Estimate, int]:
    """Grow a subspace from `wishes` until it gives the kept variances, and count those."""
    width, total = len(columns.varying), columns.total
    accuracy = tolerance(columns.dtype, "randomized") / 2  # `Estimate.rest` is itself an estimate
    subspace = Subspace(width, total)
    size = max(len(wishes), _block_size(settings.components or _FIRST_GUESS, plan))
    for round_number in itertools.count():
        block = subspace.next_block(wishes, size)
        subspace.add(block, covariance(block))
        count = min(settings.components or reaching(subspace.values, total, settings.share), width)
        if subspace.is_whole_space:
            return subspace.estimate(count + _PROBES), count
        estimate = subspace.estimate(size)
        wishes = estimate.residuals[:size]
        if not round_number:
            continue  # a random block says too little of what lies outside it

        if count > len(estimate.ceilings):
            fewest = reaching(estimate.ceilings, total, settings.share, estimate.rest)
            if fewest >= plan.capacity < width:
                raise too_many(fewest, plan, settings)
            found = count <= len(subspace.values)
            size = max(size, _block_size(count if found else max(fewest, size * 3 // 2), plan))
            continue
        kept, ceilings = estimate.values[:count], estimate.ceilings[:count]
        noise = _NOISE * total
        covariance.doubt = float(np.max((ceilings - kept - noise) / np.maximum(kept, noise)))
        is_beyond_single = covariance.single and ceilings[-1] < _SINGLE_RESOLVES * kept[0]
        if covariance.doubt <= accuracy or is_beyond_single:
            break
    return estimate, count


def _block_size(count: int, plan: Plan) -> int:
    return min(count + max(16, count // 4), plan.capacity)
