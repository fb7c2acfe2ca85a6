"""The eigenvectors of the covariance. It is the fastest, but squaring resolves less than an SVD."""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np

from dpca.engine import Footprint, Passes
from dpca.errors import InputError
from dpca.linalg import SPARSE_COST, Array, Float32Moments, Moments
from dpca.solvers.base import Shortfall, Solution
from dpca.solvers.footprint import VERY_WIDE
from dpca.solvers.one_pass import OnePass
from dpca.solvers.operator import Operator
from dpca.sources import Layout, SourceInfo

FLOAT32_FROM_VALUES = 2**25
"""Below this many values, float32 would save too little beside reading them."""
_FLOAT32_ROUNDOFF = 2.0**-24
_SIGMAS = 4
_BLOCKS_PER_SAMPLED = 64
_FEWEST_SAMPLED = 4
_MOST_SAMPLED = 16


class Covariance(OnePass):
    name = "covariance"
    summary = Moments

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        return 2 * layout.rows >= layout.width

    def cost(self) -> float:
        n, d = self.shape
        layout = self.plan.layout
        products = min(d * d, SPARSE_COST * layout.values**2) if layout.is_sparse else d * d
        return self.read_cost + n * products + 10 * d**3

    def footprint(self) -> Footprint:
        with_audit = 1.5 if self.float32 else 1
        size = int(8 * self.summarized_width**2 * with_audit)
        # Summaries with levels or marked gaps are copied into one order before they merge.
        is_rearranged = self.summarized_width > self.plan.layout.features
        copies = 7 if is_rearranged else 4
        return self.footprint_of(size, tiles=with_audit, copies=copies, waiting=self.plan.levels)

    @property
    def summary_type(self) -> type[Moments]:
        return Float32Moments if self.float32 else Moments

    def in_float32(self) -> Self:
        n, d = self.shape
        plan = replace(self.plan, footprint=replace(self, float32=True).footprint())
        fewest = FLOAT32_FROM_VALUES // (16 if plan.layout.in_memory else 1)
        is_plain = not (self.settings.weights or self.settings.categorical)
        pays = is_plain and n * d >= fewest and plan.worker_bytes <= plan.budget
        return replace(self, plan=plan, float32=True) if pays else self

    def verified(self, solution: Solution, passes: Passes) -> Solution:
        self.require_accuracy(solution, passes.source)
        spectrum = solution.spectrum
        if self.settings.threshold != 1 or solution.count == len(spectrum.variances):
            return solution
        # Asked for everything, it must also show that what it leaves out is nothing.
        operator = Operator.of(self, passes, solution.statistics, spectrum.columns)
        return replace(solution, spectrum=operator.past_the_rank(spectrum, solution.count))

    def require_accuracy(self, solution: Solution, source: SourceInfo) -> None:
        summary = solution.statistics.settled.summary
        if isinstance(summary, Float32Moments):
            self._require_float32_is_enough(summary, solution, self.accuracy(source))
        self.require_resolved(solution.spectrum, solution.count, source)

    def _require_float32_is_enough(
        self, summary: Float32Moments, solution: Solution, accuracy: float
    ) -> None:
        settings = self.settings
        spectrum = solution.spectrum
        columns = spectrum.columns
        kept = spectrum.variances[: solution.count]
        directions = columns.widened(spectrum.axes[: solution.count]) / columns.scale
        errors = summary.error_bound(directions) / columns.divisor
        if settings.cosine:
            errors += _error_of_unit_rows(directions, columns.variance, kept, summary.count)
        # Standardizing divides by variances that carry the same error.
        allowed = accuracy / 2 if settings.standardize else accuracy

        margins = {
            "threshold": np.cumsum(kept) / columns.total - settings.share,
            "min_eigenvalue": spectrum.variances / (settings.min_eigenvalue or 1) - 1,
        }
        is_count_a_close_call = np.abs(margins.get(settings.selection, 1)).min() < 2 * accuracy
        if is_count_a_close_call or not np.all(errors <= allowed * kept):
            reason = f"float32 products may not give every kept variance within {accuracy:.0e}"
            raise Shortfall(reason, of_float32=True)

    def try_on_sample(self, passes: Passes) -> None:
        source = passes.source
        blocks = self.blocks(passes) if self.plan.blocks >= _BLOCKS_PER_SAMPLED else []
        count = min(len(blocks) // _BLOCKS_PER_SAMPLED, _MOST_SAMPLED)
        # Part of a Dask array may cost as much as all of it.
        is_cheap = source.location and self.shape[1] <= VERY_WIDE and not self.plan.restages
        if count < _FEWEST_SAMPLED or not is_cheap or self.settings.recall:
            return
        reduction = replace(self.summary_pass(source, self.summary_type), audit_spacing=1)
        sampled = [blocks[(2 * index + 1) * len(blocks) // (2 * count)] for index in range(count)]
        try:
            sample = passes.over_sample(reduction, self.plan, sampled)
            assert isinstance(sample.summary, Moments)
            if sample.summary.count < 4 * self.shape[1]:  # so few are ill conditioned by chance
                return
            rows = sum(block.stop - block.start for block in blocks)
            summary = sample.summary.extrapolated(rows / (sample.rows + sample.passed_over))
            expected = replace(sample, summary=summary, passed_over=source.rows - summary.count)
            self.require_accuracy(self.decompose(expected, source), source)
        except Shortfall as shortfall:
            shortfall.reason = f"judging by a sample, {shortfall.reason}"
            raise
        except InputError:
            pass  # a sample can be constant or empty where the source is not: the pass will tell


def _error_of_unit_rows(directions: Array, squares: Array, variances: Array, rows: int) -> Array:
    """Bound what the rounding of unit rows to float32 adds to the variance along `directions`."""
    noise = _FLOAT32_ROUNDOFF * np.sqrt(directions**2 @ squares)
    return np.asarray(noise**2 + 2 * _SIGMAS * noise * np.sqrt(variances / rows))
