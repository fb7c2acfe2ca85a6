"""For very wide data: pass after pass, until the residuals show that the variances are right."""

from __future__ import annotations

import itertools
import math

import numpy as np

from dpca.linalg import (
    THRESHOLD_SLACK,
    Array,
    Columns,
    Estimate,
    Spectrum,
    Subspace,
    tolerance,
)
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.passes.multiplying import Centring, Multiplying
from dpca.planner import Plan
from dpca.settings import DEFAULT_THRESHOLD, FitSettings
from dpca.solvers.common import Shortfall, Solution, survey, too_many
from dpca.sources import digest

_FIRST_GUESS = 24
_ZERO = 1e-13
"""Below this share of the total, a variance is rounding noise: the rank has been passed."""
_RESOLVED = 1e-10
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
        dtype, centring = np.float32 if self.single else np.float64, self._centring
        vectors = (self._columns.widened(block) * centring.weights).astype(dtype)
        key = [
            digest(vectors, centring.mean.origin, centring.mean.offset, centring.fill).hex(),
            self._context.settings.missing,
        ]
        work = Multiplying(centring, dtype, vectors)
        product = self._context.summarize(
            f"Pass {number}", work, self._plan, key, block.nbytes, keep=False
        )
        image: Array = product[:, self._columns.varying] / self._columns.divisor
        return image


def solve(context: Context, settings: FitSettings, plan: Plan, fill: Array | None) -> Solution:
    statistics, columns, centring = survey(context, settings, plan, fill)
    covariance = _Covariance(context, plan, centring, columns, settings.max_passes)
    estimate, count = _iterate(covariance, columns, settings, plan)

    values = np.where(estimate.values[:count] > _ZERO * columns.total, estimate.values[:count], 0)
    if (smallest := values[values > 0][-1] / columns.total) < _RESOLVED:
        raise Shortfall(
            f"a kept component holds only {smallest:.0e} of the variance, too little for the "
            "randomized solver",
            "Use --solver tsqr, or keep fewer components.",
        )
    spectrum = Spectrum(columns, values, estimate.vectors[:count], _ZERO * columns.total)
    return Solution(
        statistics,
        spectrum,
        spectrum.rank if settings.threshold == 1 else settings.components or count,
    )


def _iterate(
    covariance: _Covariance, columns: Columns, settings: FitSettings, plan: Plan
) -> tuple[Estimate, int]:
    width, total = len(columns.varying), columns.total
    accuracy = tolerance(columns.dtype, "randomized") / 2  # `Estimate.rest` is itself an estimate
    threshold = settings.threshold or DEFAULT_THRESHOLD
    goal = (threshold - THRESHOLD_SLACK) * total
    covariance.single &= threshold < 1
    subspace, wishes, rounds = Subspace(width, total), np.zeros((0, width)), 0
    size = _block_size(settings.components or _FIRST_GUESS, plan)
    while True:
        block = subspace.next_block(wishes, size)
        subspace.add(block, covariance(block))
        rounds += 1
        count = min(settings.components or _reaching(subspace.values, goal), width)
        estimate = subspace.estimate(size)
        wishes = estimate.residuals[:size]
        if rounds == 1 and not subspace.is_whole_space:
            continue  # a random block says too little of what lies outside it

        if count > len(estimate.ceilings):
            fewest = _reaching(estimate.ceilings, goal, estimate.rest)
            if fewest >= plan.capacity < width:
                raise too_many(fewest, plan, settings)
            found = count <= len(subspace.values)
            size = max(size, _block_size(count if found else max(fewest, size * 3 // 2), plan))
            continue
        kept, ceilings = estimate.values[:count], estimate.ceilings[:count]
        if (
            covariance.single
            and kept[-1] < _SINGLE_RESOLVES * kept[0]
            and ceilings[-1] < 2 * _SINGLE_RESOLVES * kept[0]
        ):
            monitor().note("Going on in float64: the kept variances span too much for float32.")
            covariance.single, subspace, wishes, rounds = (
                False,
                Subspace(width, total),
                estimate.vectors[:size],
                0,
            )
            continue
        covariance.doubt = float(
            np.max((ceilings - kept - _ZERO * total) / np.maximum(kept, _ZERO * total))
        )
        if covariance.doubt <= accuracy:
            return estimate, count


def _block_size(count: int, plan: Plan) -> int:
    return min(count + max(16, count // 4), plan.capacity)


def _reaching(values: Array, goal: float, rest: float = 0.0) -> int:
    """How many of `values`, followed by any number of size `rest`, add up to `goal`."""
    cumulative = np.cumsum(values)
    if (count := int(np.searchsorted(cumulative, goal)) + 1) <= len(values) or not rest:
        return count
    return len(values) + math.ceil((goal - float(cumulative[-1])) / rest)
