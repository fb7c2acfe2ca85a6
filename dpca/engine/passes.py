"""The passes of one run over its source, and the count of what they read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from dask.task_spec import DataNode, Task

from dpca.engine.cache import BlockCache, CachingReader
from dpca.engine.checkpoints import CheckpointPolicy, Checkpoints
from dpca.engine.executor import Executor
from dpca.engine.plan import Plan
from dpca.engine.reduction import Input, Reduced, Reduction, reduce_blocks
from dpca.fs import Location
from dpca.fs.temporary import TemporaryFolder
from dpca.monitor import monitor
from dpca.sources import Batch, Block, Reader, Reading, Source, digest

T = TypeVar("T")


@dataclass
class Passes:
    source: Source
    executor: Executor
    summaries: Checkpoints | None = None
    scratch: Location | None = None
    """A folder that the workers share, if there is one."""
    rows_read: Counter[str] = field(default_factory=Counter)
    count: int = 0
    worth_keeping: set[str] = field(default_factory=set)
    """The summaries that the next run can build on."""
    _known: dict[str, Any] = field(default_factory=dict)
    _cache: BlockCache | None = None

    def expect(self, count: int, *, carry: bool) -> None:
        """There will be `count` passes, of which the last may need the carried columns."""
        is_slow = self.source.layout.reading * (count - 1) >= Reading.SLOW
        if is_slow and self.executor.is_local and self._cache is None:
            # It should stay in the page cache, unless the network is slower even than a disk.
            room = self.executor.machine().memory // (4 if self.source.layout.remote else 10)
            self._cache = BlockCache(room, carry=carry)

    def close(self) -> None:
        self.executor.close()
        if self._cache is not None:
            self._cache.close()

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """For a result that every solver of a run would find the same."""
        if name not in self._known:
            self._known[name] = compute()
        known: T = self._known[name]
        return known

    def summarize(
        self,
        label: str,
        work: Reduction[T],
        plan: Plan,
        blocks: Sequence[Block],
        saving: CheckpointPolicy | None,
    ) -> T:
        reduced = self.over_rows(label, work, plan, blocks, saving)
        self.rows_read["fit"] += reduced.read
        return reduced.value

    def over_rows(
        self,
        label: str,
        work: Reduction[T],
        plan: Plan,
        blocks: Sequence[Block],
        saving: CheckpointPolicy | None,
    ) -> Reduced[T]:
        return self._reduce(label, work, self._rows(plan, blocks), plan, saving)

    def over_sample(self, work: Reduction[T], plan: Plan, blocks: Sequence[Block]) -> T:
        """Over a few blocks, which is too little to save or to count as a pass."""
        rows = self._rows(plan, blocks)
        return reduce_blocks("Sampling", work, rows, plan, self.executor).value

    def over_columns(
        self,
        label: str,
        work: Reduction[T],
        plan: Plan,
        of_rows: Sequence[Block],
        columns: range,
        saving: CheckpointPolicy | None,
    ) -> T:
        """A pass whose blocks begin at each of `columns`, and hold all the blocks `of_rows`."""
        rows = sum(block.stop - block.start for block in of_rows)
        spans = enumerate(pairwise([*columns, columns.stop]))
        blocks = [Block(low, high, "", index, digest(low, high)) for index, (low, high) in spans]

        def graph(wanted: Sequence[Block]) -> tuple[dict[Any, Any], list[Any]]:
            self.rows_read["fit"] += len(wanted) * rows
            readers = [self.source.reader(b.start, b.stop, plan.batch_rows) for b in of_rows]
            return {}, [DataNode(None, _EveryRow(readers))] * len(wanted)

        def begin(wanted: Sequence[Block]) -> None:
            self._stage(plan, of_rows if wanted else [])

        ranges = Input(blocks, graph, begin, "columns", 4 * rows, is_stored=True)
        return self._reduce(label, work, ranges, plan, saving).value

    def saving(
        self, checkpoints: Checkpoints | None, key: object, size: int, *, lasting: bool = False
    ) -> CheckpointPolicy | None:
        """Rows in memory are never met again, so nothing is saved of them."""
        if checkpoints is None or self.source.location is None:
            return None
        return CheckpointPolicy(checkpoints, key, size, lasting)

    def _rows(self, plan: Plan, blocks: Sequence[Block]) -> Input:
        def graph(wanted: Sequence[Block]) -> tuple[dict[Any, Any], list[Any]]:
            if (cache := self._cache) is None:
                return self.source.graph(wanted, plan.batch_rows)
            keys = {block: (block.start, block.stamp, plan.batch_rows) for block in wanted}
            unread = [block for block in wanted if keys[block] not in cache.blocks]
            graph, nodes = self.source.graph(unread, plan.batch_rows) if unread else ({}, [])
            readers = dict(zip(unread, nodes, strict=True))
            for block in keys.keys() - readers.keys():
                reader = self.source.reader(block.start, block.stop, plan.batch_rows)
                readers[block] = DataNode(None, reader)
            caching = {block: partial(CachingReader, cache, key) for block, key in keys.items()}
            return graph, [Task(None, caching[block], readers[block]) for block in wanted]

        begin = partial(self._stage, plan)
        is_stored = self.source.location is not None
        return Input(blocks, graph, begin, "rows", 4 * plan.layout.values, is_stored)

    def _reduce(
        self,
        label: str,
        work: Reduction[T],
        blocks: Input,
        plan: Plan,
        saving: CheckpointPolicy | None,
    ) -> Reduced[T]:
        reduced = reduce_blocks(label, work, blocks, plan, self.executor, saving)
        self.count += reduced.read > 0
        self.worth_keeping |= reduced.keys if saving and saving.lasting else set()
        return reduced

    def _stage(self, plan: Plan, blocks: Sequence[Block]) -> None:
        if not (plan.restages and blocks):
            return
        if self.scratch is None:
            self.scratch = self.once("scratch", TemporaryFolder).location
        staged, probe_file, copies = self.source.staged(blocks, plan.batch_rows, self.scratch)
        if copies:
            monitor().note(
                "The chunks are too tall for the budget, so the rows are copied once to "
                f"{self.scratch}."
            )
            self.executor.check_sees(plan, "temporary folder", probe_file)
            self.executor.call_each(plan, copies)
        self.source = staged


@dataclass(frozen=True)
class _EveryRow(Reader):
    readers: Sequence[Reader]

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        for reader in self.readers:
            yield from reader.batches(carry=carry)

    def describe_row(self, row: int) -> str:
        return self.readers[0].describe_row(row)


def seed_of(block: Block, batch: Batch, offset: int = 0) -> int:
    """The same for the same rows, wherever other files put them in the source."""
    return int.from_bytes(digest(block.part, block.index, batch.start - block.start, offset))
