"""What the solvers for many features share: they hold vectors of d values, never d x d."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial

from dpca.engine import Passes
from dpca.errors import byte_size
from dpca.linalg import Diagonal, cached_tile_rows
from dpca.model.categories import MOST_LEVELS
from dpca.solvers.base import Shortfall, Solution, Solver
from dpca.solvers.footprint import rows_to_multiply
from dpca.solvers.operator import Operator
from dpca.solvers.refusals import column_stats
from dpca.solvers.statistics import Statistics
from dpca.sources import Layout

SUBSPACE_COPIES = 12
_STORED_PER_COLUMN = 64


class WideSolver(Solver):
    """A first pass finds how to centre and scale each column. Later ones multiply by vectors."""

    @classmethod
    def enough_rows(cls, layout: Layout) -> int:
        if layout.stored:  # a result has dozens of values for each column
            return max(_STORED_PER_COLUMN * layout.features // layout.stored, 512)
        return rows_to_multiply(layout)

    @property
    def tile_rows(self) -> int:
        return min(self.plan.batch_rows, max(128, cached_tile_rows(self.shape[1])))

    @property
    def most_levels(self) -> int:
        return MOST_LEVELS

    @property
    def capacity(self) -> int:
        """Count the most vectors that it can work on within the budget."""
        return min(self.plan.budget // (SUBSPACE_COPIES * 8 * self.shape[1]), self.shape[1])

    @property
    def most_components(self) -> int:
        return min(super().most_components, self.capacity)

    @property
    def vectors_per_pass(self) -> int:
        return max(1, min(self.capacity // 2, 512))

    def block_size(self, count: int) -> int:
        """Count the vectors to iterate with, in order to find `count` components."""
        size = count + max(16, count // 4)
        if self.plan.layout.is_sparse and size > 64:
            size += -size % 32  # sparse products take 32 vectors at a time
        return min(size, self.capacity)

    @property
    def product_bytes(self) -> int:
        """Give the size of what a pass makes of its vectors."""
        return 8 * self.shape[1] * min(self.vectors_per_pass, self.block_size(self.most_components))

    def solve(self, passes: Passes) -> Solution:
        reduction = self.summary_pass(passes.source, Diagonal)
        survey = partial(self.summarize, passes, reduction, 32 * self.shape[1])
        statistics = passes.once("survey", survey)  # a solver that takes over needs the same
        columns = column_stats(statistics, passes.source, self.settings)
        operator = Operator.of(self, passes, statistics, columns)

        # Only now is it known how many levels there are.
        layout = replace(self.plan.layout, levels=len(columns.scale) - len(statistics.empty))
        solver = replace(self, plan=replace(self.plan, layout=layout))
        return solver.solve_surveyed(statistics, replace(operator, solver=solver))

    @abstractmethod
    def solve_surveyed(self, statistics: Statistics, operator: Operator) -> Solution:
        """Find the components, once the first pass has given `statistics`."""

    def too_many(self, count: int) -> Shortfall:
        """Explain that the threshold takes `count` components, too many for the budget."""
        need = byte_size(1.05 * (count * 5 // 4 + 16) * self.plan.budget / self.capacity)
        return Shortfall(
            f"a threshold of {self.settings.share:g} takes at least {count:,} components, more "
            f"than the memory budget of {byte_size(self.plan.budget)} holds",
            f"Lower `threshold`, give `components`, or raise `memory` to at least {need}.",
        )
