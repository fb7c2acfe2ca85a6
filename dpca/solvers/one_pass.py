"""What the solvers share that make one summary of the rows, and then decompose it."""

from __future__ import annotations

from typing import ClassVar

from dpca.engine import Footprint, Passes
from dpca.linalg import Moments, Spectrum, Triangle
from dpca.solvers.base import Solution, Solver
from dpca.solvers.refusals import column_stats
from dpca.solvers.statistics import Statistics
from dpca.sources import SourceInfo


class OnePass(Solver):
    """A subclass names its `summary`, and says what that costs."""

    is_incremental = True
    summary: ClassVar[type[Moments] | type[Triangle]]

    @property
    def summary_type(self) -> type[Moments] | type[Triangle]:
        """Give the type of summary that this solver makes, in its arithmetic."""
        return self.summary

    def solve(self, passes: Passes) -> Solution:
        reduction = self.summary_pass(passes.source, self.summary_type)
        statistics = self.summarize(passes, reduction, self.plan.footprint.result)
        return self.decompose(statistics, passes.source)

    def decompose(self, statistics: Statistics, source: SourceInfo) -> Solution:
        """Find the components of the rows that `statistics` are of."""
        columns = column_stats(statistics, source, self.settings)
        summary = statistics.settled.summary
        assert isinstance(summary, Moments | Triangle)
        spectrum = Spectrum.of(summary, columns, self.axes_needed)
        return Solution(statistics, spectrum, self.count_to_keep(spectrum))

    def require_accuracy(self, solution: Solution, source: SourceInfo) -> None:
        """Raise a `Shortfall` unless the summary gives each kept variance within `accuracy`."""

    def footprint_of(self, size: int, *, tiles: float, copies: int, waiting: int) -> Footprint:
        """Predict the memory for summaries of `size` bytes.

        A task holds so many `tiles` and so many `copies` of a summary, while others are `waiting`.
        """
        return self.projecting()._replace(
            result=size,
            reducing=int(tiles * self.tile_bytes + copies * size),
            waiting=waiting * size,
            finishing=6 * size,
        )
