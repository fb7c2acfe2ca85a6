"""What every pass runs on."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from dpca.engine import Executor, Saving, Work, reduce_blocks
from dpca.planner import Plan, Solver, make_plan
from dpca.settings import ReadSettings
from dpca.sources import Batch, Block, Source, digest
from dpca.store.shelf import Shelf

T = TypeVar("T")


@dataclass
class Context:
    source: Source
    settings: ReadSettings
    executor: Executor
    shelf: Shelf | None = None
    rows_read: Counter[str] = field(default_factory=Counter)
    """By the name of the pass."""
    worth_keeping: set[str] = field(default_factory=set)
    """The saved results that the next run can build on."""

    def plan(self, solver: Solver | None, components: int | None) -> Plan:
        machine = self.executor.machine()
        return make_plan(self.source.layout, solver, components, self.settings, machine)

    def summarize(self, label: str, work: Work[T], plan: Plan, key: object, result_bytes: int) -> T:
        """A pass of the fit. `key` is whatever decides its results, apart from the rows."""
        key = [key, self.source.meaning, plan.batch_rows, plan.tile_rows]
        saving = self.saving(self.shelf, key, result_bytes)
        blocks = self.source.blocks(plan.edges)
        reduced = reduce_blocks(label, work, self.source, blocks, plan, self.executor, saving)
        self.rows_read["fit"] += reduced.rows_read
        self.worth_keeping |= reduced.keys
        return reduced.value

    def saving(self, shelf: Shelf | None, key: object, result_bytes: int) -> Saving | None:
        if shelf is None or self.source.location is None:
            return None
        return Saving(shelf, key, result_bytes)


def seed_of(block: Block, batch: Batch, offset: int = 0) -> int:
    """The same for the same rows, wherever other files put them in the source."""
    return int.from_bytes(digest(block.part, block.index, batch.start - block.start + offset))
