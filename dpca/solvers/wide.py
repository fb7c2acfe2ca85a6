"""What the solvers for many features share: they hold vectors of d values, never d x d."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial

from dpca.engine import Passes
from dpca.errors import byte_size
from dpca.linalg import Diagonal, cached_tile_rows
from dpca.model.categories import MOST_LEVELS
from dpca.solvers.base import Shortfall, Solution, Solver, rows_to_multiply
from dpca.solvers.operator import CentredRows, Operator
from dpca.solvers.refusals import columns_of
from dpca.solvers.statistics import Statistics
from dpca.sources import Layout

SUBSPACE_COPIES = 12
_STORED_PER_COLUMN = 64


class WideSolver(Solver):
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
        """The most vectors that it can work on within the budget."""
        return min(self.plan.budget // (SUBSPACE_COPIES * 8 * self.shape[1]), self.shape[1])

    @property
    def most_components(self) -> int:
        return min(super().most_components, self.capacity)

    @property
    def vectors_per_pass(self) -> int:
        return max(1, min(self.capacity // 2, 512))

    def block_size(self, count: int) -> int:
        size = count + max(16, count // 4)
        is_sparse = self.plan.layout.is_sparse and size > 64  # its products take 32 at a time
        return min(size + -size % 32 * is_sparse, self.capacity)

    @property
    def product_bytes(self) -> int:
        """Of what a pass makes of its vectors."""
        return 8 * self.shape[1] * min(self.vectors_per_pass, self.block_size(self.most_components))

    def survey(self, passes: Passes) -> tuple[Statistics, Operator]:
        """The first pass, which finds how to centre and scale each column."""
        work = self.summarizing(passes, Diagonal)
        found = passes.once("survey", partial(self.summarize, passes, work, 32 * self.shape[1]))
        columns = columns_of(found, passes.source, self.settings)
        layout = replace(self.plan.layout, levels=len(columns.scale) - len(found.empty))
        solver = replace(self, plan=replace(self.plan, layout=layout))
        return found, Operator(
            solver, passes, CentredRows.of(self, passes, found, columns), columns
        )

    def solve(self, passes: Passes) -> Solution:
        statistics, operator = self.survey(passes)
        assert isinstance(operator.solver, WideSolver)  # itself, now that it knows the levels
        return operator.solver.solve_surveyed(statistics, operator)

    @abstractmethod
    def solve_surveyed(self, statistics: Statistics, operator: Operator) -> Solution: ...

    def too_many(self, count: int) -> Shortfall:
        need = byte_size(1.05 * (count * 5 // 4 + 16) * self.plan.budget / self.capacity)
        return Shortfall(
            f"a threshold of {self.settings.share:g} takes at least {count:,} components, more "
            f"than the memory budget of {byte_size(self.plan.budget)} holds",
            f"Lower `threshold`, give `components`, or raise `memory` to at least {need}.",
        )
