"""One pass, then one decomposition: of the covariance, or of a QR's triangle."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from dpca.engine import Footprint, Passes
from dpca.errors import InputError
from dpca.linalg import (
    SPARSE_COST,
    Array,
    Float32Moments,
    Moments,
    Spectrum,
    Triangle,
    gram_tile_rows,
)
from dpca.solvers.base import VERY_WIDE, Shortfall, Solution, Solver
from dpca.solvers.operator import CentredRows, Operator
from dpca.solvers.refusals import columns_of
from dpca.solvers.statistics import Statistics
from dpca.sources import Layout, SourceInfo

FLOAT32_FROM_VALUES = 2**25
"""Below this many values, float32 would save too little beside reading them."""
_FLOAT32_ROUNDOFF = 2.0**-24
_SIGMAS = 4
_BLOCKS_PER_SAMPLED = 64
_FEWEST_SAMPLED = 4
_MOST_SAMPLED = 16


class OnePass(Solver):
    is_incremental = True
    summary: ClassVar[type[Moments] | type[Triangle]]

    @property
    def kind(self) -> type[Moments] | type[Triangle]:
        return self.summary

    def solve(self, passes: Passes) -> Solution:
        work = self.summarizing(passes, self.kind)
        return self.decompose(
            self.summarize(passes, work, self.plan.footprint.result), passes.source
        )

    def decompose(self, statistics: Statistics, source: SourceInfo) -> Solution:
        columns = columns_of(statistics, source, self.settings)
        summary = statistics.settled[1]
        assert isinstance(summary, Moments | Triangle)
        spectrum = Spectrum.of(summary, columns, self.axes_needed)
        solution = Solution(statistics, spectrum, self.select(spectrum))
        return self.choose(solution) if self.choose else solution

    def footprint_of(self, size: int, tiles: float, copies: int, levels: int) -> Footprint:
        """For summaries of `size` bytes, of which a task holds `copies` and `levels` wait."""
        reducing = int(tiles * self.tile_bytes + copies * size)
        return self.projecting()._replace(
            result=size, reducing=reducing, waiting=levels * size, finishing=6 * size
        )


class Tsqr(OnePass):
    name = "tsqr"
    summary = Triangle

    def cost(self) -> float:
        n, d = self.shape
        small = min(self.shape)
        return self.read_cost + 8 * n * d * small + 25 * small**2 * d

    def footprint(self) -> Footprint:
        n = self.shape[0]
        d = self.summarized_width
        levels = self.plan.levels
        return self.footprint_of(8 * d * min(n, d), 4, 8, min(levels, 1) if n < d else levels)

    @property
    def tile_rows(self) -> int:
        return min(self.plan.batch_rows, gram_tile_rows(self.plan.layout.features, 16))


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
        more = 1.5 if self.float32 else 1
        size = int(8 * self.summarized_width**2 * more)
        is_aligned = self.summarized_width > self.plan.layout.features
        return self.footprint_of(size, more, 7 if is_aligned else 4, self.plan.levels)

    @property
    def kind(self) -> type[Moments]:
        return Float32Moments if self.float32 else Moments

    def in_float32(self) -> Self:
        n, d = self.shape
        plan = replace(self.plan, footprint=replace(self, float32=True).footprint())
        least = FLOAT32_FROM_VALUES // (16 if plan.layout.in_memory else 1)
        is_plain = not (self.settings.weights or self.settings.categorical)
        pays = is_plain and n * d >= least and plan.worker_bytes <= plan.budget
        return replace(self, plan=plan, float32=True) if pays else self

    def solve(self, passes: Passes) -> Solution:
        solution = super().solve(passes)
        spectrum = solution.spectrum
        count = solution.count
        if self.settings.threshold != 1 or count == len(spectrum.variances):
            return solution
        centring = CentredRows.of(self, passes, solution.statistics, spectrum.columns)
        operator = Operator(self, passes, centring, spectrum.columns)
        return replace(solution, spectrum=operator.past_the_rank(spectrum, count))

    def decompose(self, statistics: Statistics, source: SourceInfo) -> Solution:
        solution = super().decompose(statistics, source)
        if isinstance(summary := statistics.settled[1], Float32Moments):
            self._require_float32_is_enough(summary, solution, self.accuracy(source))
        self.require_resolved(solution.spectrum, solution.count, source)
        return solution

    def _require_float32_is_enough(
        self, summary: Float32Moments, solution: Solution, accuracy: float
    ) -> None:
        spectrum = solution.spectrum
        count = solution.count
        settings = self.settings
        columns = spectrum.columns
        kept = spectrum.variances[:count]
        directions = columns.widened(spectrum.axes[:count]) / columns.scale
        error_bound = summary.error_bound(directions) / columns.divisor
        if settings.cosine:
            error_bound += _doubt_of_unit_rows(directions, columns.variance, kept, summary.count)
        margins = {
            "threshold": np.cumsum(kept) / columns.total - settings.share,
            "min_eigenvalue": spectrum.variances / (settings.min_eigenvalue or 1) - 1,
        }
        is_close_call = np.abs(margins.get(settings.selection, 1)).min() < 2 * accuracy
        # Half, since standardizing divides by variances that carry the same error.
        if is_close_call or not np.all(error_bound <= accuracy / (1 + settings.standardize) * kept):
            reason = f"float32 products may not give every kept variance within {accuracy:.0e}"
            raise Shortfall(reason, of_float32=True)

    def try_on_sample(self, passes: Passes) -> None:
        source = passes.source
        blocks = self.blocks(passes) if self.plan.blocks >= _BLOCKS_PER_SAMPLED else []
        count = min(len(blocks) // _BLOCKS_PER_SAMPLED, _MOST_SAMPLED)
        # Part of a Dask array may cost as much as all of it.
        is_cheap = source.location and self.shape[1] <= VERY_WIDE and not self.plan.restages
        if count < _FEWEST_SAMPLED or not is_cheap or self.choose:
            return
        work = replace(self.summarizing(passes, self.kind), audit_spacing=1)
        spread = [blocks[(2 * place + 1) * len(blocks) // (2 * count)] for place in range(count)]
        try:
            sample = passes.over_sample(work, self.plan, spread)
            assert isinstance(sample.summary, Moments)
            if sample.summary.count >= 4 * self.shape[1]:  # fewer are ill conditioned by chance
                rows = sum(block.stop - block.start for block in blocks)
                expected = sample.summary.extrapolated(rows / (sample.rows + sample.passed_over))
                others = source.rows - expected.count
                self.decompose(replace(sample, summary=expected, passed_over=others), source)
        except Shortfall as shortfall:
            shortfall.reason = f"judging by a sample, {shortfall.reason}"
            raise
        except InputError:
            pass  # a sample can be constant or empty where the source is not: the pass will tell


def _doubt_of_unit_rows(directions: Array, squares: Array, variances: Array, rows: int) -> Array:
    """Bound what the rounding of unit rows to float32 adds to the variance along `directions`."""
    noise = _FLOAT32_ROUNDOFF * np.sqrt(directions**2 @ squares)
    return np.asarray(noise**2 + 2 * _SIGMAS * noise * np.sqrt(variances / rows))
