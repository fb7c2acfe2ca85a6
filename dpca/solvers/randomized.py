"""For very wide data: pass after pass, until the variances are shown to be right."""

from __future__ import annotations

import itertools

import numpy as np

from dpca.linalg import Array, Columns, Spectrum, Subspace, reaching, tolerance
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

    def __call__(self, block: Array) -> Array:
        step = self._plan.vectors_per_pass
        return np.vstack([self._pass(block[i : i + step]) for i in range(0, len(block), step)])

    def _pass(self, block: Array) -> Array:
        if (number := next(self._passes)) > self._most_passes:
            raise Shortfall(
                f"after {self._most_passes} passes the kept variances may still be off by more "
                f"than {tolerance(self._columns.dtype, 'randomized'):.0e}, because they lie so "
                "close to those that follow",
                "Raise --max-passes, or keep fewer components.",
            )
        arguments = (self._context, self._plan, self._centring, self._columns, block)
        return apply_covariance(
            *arguments, f"Pass {number}", np.float32 if self.single else np.float64
        )


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    statistics, columns, centring = survey(context, settings, plan, fill)
    covariance = _Covariance(context, plan, centring, columns, settings.max_passes)
    subspace, count = _iterate(covariance, columns, settings, plan, settings.components)
    if covariance.single and subspace.values[count - 1] < _SINGLE_RESOLVES * subspace.values[0]:
        monitor().note("Starting again in float64: the kept variances span too much for float32.")
        covariance.single = False
        del subspace  # the budget holds only one
        subspace, count = _iterate(covariance, columns, settings, plan, count)

    # Asked for everything, it must also show that what comes next is nothing.
    shown = count + _PROBES * (settings.threshold == 1)
    spectrum = Spectrum(
        columns, subspace.values[:shown], subspace.vectors[:shown], _NOISE * columns.total
    )
    real = min(spectrum.rank, count)
    require_resolved(spectrum, real, "randomized")
    if real < len(spectrum.variances):
        spectrum = past_the_rank(context, plan, centring, spectrum, real)
    return Solution(statistics, spectrum, settings.components or real)


def _iterate(
    covariance: _Covariance, columns: Columns, settings: FitSettings, plan: Plan, guess: int | None
) -> tuple[Subspace, int]:
    """Grow a subspace until it gives the kept variances, about `guess` of them, and count those."""
    width, total = len(columns.varying), columns.total
    accuracy = tolerance(columns.dtype, "randomized") / 2  # the other half is for rounding
    subspace = Subspace(width, total)
    subspace.widen(_block_size(guess or _FIRST_GUESS, plan))
    size = 0
    while True:
        subspace.add(covariance(subspace.block))
        values, size, is_fresh = subspace.values, subspace.size, size < subspace.size
        count = min(settings.components or reaching(values, total, settings.share), width)
        if len(values) == width:
            return subspace, count
        if is_fresh:
            continue  # a random block says too little of what lies outside it

        ceilings, rest = subspace.estimate()
        if count >= size:
            fewest = reaching(ceilings, total, settings.share, rest)
            if fewest >= plan.capacity < width:
                raise too_many(fewest, plan, settings)
            found = count <= len(values)
            subspace.widen(_block_size(count if found else max(fewest, size * 3 // 2), plan))
            continue
        is_beyond_single = covariance.single and ceilings[count - 1] < _SINGLE_RESOLVES * values[0]
        if is_beyond_single or subspace.is_accurate(count, accuracy, _NOISE * total):
            return subspace, count


def _block_size(count: int, plan: Plan) -> int:
    return min(count + max(16, count // 4), plan.capacity)
