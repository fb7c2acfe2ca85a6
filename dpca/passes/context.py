"""What every pass runs on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from dask.task_spec import DataNode

from dpca.engine import Executor, Input, Reduced, Saving, Work, reduce_blocks
from dpca.linalg import Sample
from dpca.monitor import monitor
from dpca.passes.multiplying import WholeSource
from dpca.planner import Plan, make_plan
from dpca.planner.plan import sample_rows
from dpca.settings import ReadSettings
from dpca.sources import Batch, Block, Source, digest
from dpca.storage import Location
from dpca.storage.temporary import TemporaryFolder
from dpca.store.shelf import Shelf

T = TypeVar("T")


@dataclass
class Context:
    source: Source
    settings: ReadSettings
    executor: Executor
    shelf: Shelf | None = None
    scratch: Location | None = None
    """A folder that the workers share, if there is one."""
    rows_read: Counter[str] = field(default_factory=Counter)
    passes: int = 0
    worth_keeping: set[str] = field(default_factory=set)
    """The saved results that the next run can build on."""

    def plan_writing(self, columns: int) -> Plan:
        return make_plan(self.source.layout, None, columns, self.settings, self.executor.machine())

    def no_sample(self, rows: int) -> Sample:
        """Ready to sample among `rows` rows, of which few may be complete if any are dropped.

        Summaries that may be saved take no sample: the scoring pass of such a run does.
        """
        if self.shelf is not None:
            return Sample.empty(0, 1)
        drops = "drop" in (self.settings.missing, self.settings.absent_chunks)
        return Sample.empty(sample_rows(len(self.source.features)), 1 if drops else max(rows, 1))

    def over_rows(
        self, label: str, work: Work[T], plan: Plan, edges: Sequence[int], saving: Saving | None
    ) -> Reduced[T]:
        return self._reduce(label, work, self._rows(plan, self.source.blocks(edges)), plan, saving)

    def over_sample(self, work: Work[T], plan: Plan) -> T:
        """Over the plan's sampled blocks, which is too little to save or to count as a pass."""
        blocks = self.source.blocks(plan.edges)
        rows = self._rows(plan, [blocks[index] for index in plan.sampled_blocks])
        return reduce_blocks("Sampling", work, rows, plan, self.executor).value

    def _rows(self, plan: Plan, blocks: Sequence[Block]) -> Input:
        graph = partial(self.source.graph, batch_rows=plan.batch_rows)
        prepare, is_stored = partial(self._restage, plan), self.source.location is not None
        return Input(blocks, graph, prepare, "rows", 4 * plan.layout.features, is_stored)

    def summarize(
        self, label: str, work: Work[T], plan: Plan, key: object, size: int, *, keep: bool = True
    ) -> T:
        """A pass of the fit. `key` is whatever decides its results, apart from the rows."""
        key = [key, self.source.meaning, plan.batch_rows, plan.tile_rows, plan.is_chain]
        reduced = self.over_rows(
            label, work, plan, plan.edges, self.saving(self.shelf, key, size, lasting=keep)
        )
        self.rows_read["fit"] += reduced.read
        self.worth_keeping |= reduced.keys if keep else set()
        return reduced.value

    def over_panels(self, label: str, work: Work[T], plan: Plan, key: object) -> T:
        """A pass of the fit whose blocks are ranges of columns, each over all the rows."""
        source, width = self.source, plan.layout.features
        spans = enumerate(pairwise([*range(0, width, plan.panel_columns), width]))
        blocks = [
            Block(start, stop, "", index, digest(start, stop)) for index, (start, stop) in spans
        ]

        def graph(wanted: Sequence[Block]) -> tuple[dict[Any, Any], list[Any]]:
            self.rows_read["fit"] += len(wanted) * source.rows
            whole = WholeSource(
                [source.reader(*span, plan.batch_rows) for span in pairwise(plan.edges)]
            )
            return {}, [DataNode(None, whole)] * len(wanted)

        def prepare(wanted: Sequence[Block]) -> None:
            self._restage(plan, source.blocks(plan.edges) if wanted else [])

        saving = self.saving(self.shelf, [key, source.fingerprint], plan.summary_bytes)
        panels = Input(blocks, graph, prepare, "columns", 4 * source.rows, is_stored=True)
        reduced = self._reduce(label, work, panels, plan, saving)
        self.worth_keeping |= reduced.keys
        return reduced.value

    def _reduce(
        self, label: str, work: Work[T], blocks: Input, plan: Plan, saving: Saving | None
    ) -> Reduced[T]:
        reduced = reduce_blocks(label, work, blocks, plan, self.executor, saving)
        self.passes += reduced.read > 0
        return reduced

    def saving(
        self, shelf: Shelf | None, key: object, result_bytes: int, *, lasting: bool = False
    ) -> Saving | None:
        return (
            None
            if shelf is None or self.source.location is None
            else Saving(shelf, key, result_bytes, lasting)
        )

    def _restage(self, plan: Plan, blocks: Sequence[Block]) -> None:
        if not (plan.restages and blocks):
            return
        if self.scratch is None:
            self._temporary = TemporaryFolder()
            self.scratch = self._temporary.location
        witness, copies = self.source.restage(blocks, plan.batch_rows, self.scratch)
        if copies:
            monitor().note(
                "The chunks are too tall for the budget, so the rows are copied once to "
                f"{self.scratch}."
            )
            self.executor.check_sees(plan, "temporary folder", witness)
            self.executor.call_each(plan, copies)
            self.source.restaged(blocks)


def seed_of(block: Block, batch: Batch, offset: int = 0) -> int:
    """The same for the same rows, wherever other files put them in the source."""
    return int.from_bytes(digest(block.part, block.index, batch.start - block.start, offset))
