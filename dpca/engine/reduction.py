"""Passes over a source: a result for each block, merged up the tree, with saved results reused."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice, pairwise
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from dask.task_spec import DataNode, Task, TaskRef

from dpca.blas import one_blas_thread
from dpca.engine.cache import BlockCache
from dpca.engine.checkpoints import CheckpointPolicy, Checkpoints, SavedNodes
from dpca.engine.executor import Executor
from dpca.engine.guard import SourceGuard
from dpca.engine.meter import Meter
from dpca.engine.plan import Plan
from dpca.engine.threads import helped_map
from dpca.engine.tree import Node, Tree
from dpca.errors import StorageError
from dpca.fs import Location
from dpca.fs.temporary import TemporaryFolder
from dpca.monitor import monitor
from dpca.sources import Batch, Block, Reader, Reading, Source, digest

T = TypeVar("T")
ReaderNodes = tuple[dict[Any, Any], list[Any]]
"""This is a Dask graph, and for each block a node in it that gives the block's `Reader`."""

WAVE_TASKS = 4000
_FEW_BLOCKS = 16
_TURNS = 16
"""Tasks grow only while each worker gets this many, so that all finish at about the same time."""


class Reduction(ABC, Generic[T]):
    """What a pass makes of each batch, and how two results merge. Each worker gets it once."""

    carries: ClassVar[bool] = False
    """Its batches must hold the carried columns."""

    def on_block(self, reader: Reader, block: Block) -> T:
        """Give the result of one block. By default, that merges those of its batches."""
        batches = reader.batches(carry=self.carries)
        results = helped_map(partial(self.on_batch, reader, block), batches, reader.batch_count)
        with closing(results):
            return reduce(self.merge, results)

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> T:
        """Give the result of one batch."""
        raise NotImplementedError

    @abstractmethod
    def merge(self, first: T, second: T) -> T:
        """Give the result of the rows of both."""

    def may_be_saved(self, result: T) -> bool:
        """Tell whether `result` gives no rows away."""
        return True

    def is_usable(self, saved: T) -> bool:
        """Tell whether all that goes with a saved result, such as its files, is still there."""
        return True


def merged(first: Any, second: Any) -> Any:
    """Merge two results, of which either may be None."""
    if first is None or second is None:
        return second if first is None else first
    return first.merge(second)


def seed_of(block: Block, batch: Batch, offset: int = 0) -> int:
    """Give a seed that is the same for the same rows, wherever other files put them."""
    return int.from_bytes(digest(block.part, block.index, batch.start - block.start, offset))


class Passes:
    """This runs the passes of one run over one source, and counts what they read."""

    def __init__(
        self,
        source: Source,
        executor: Executor,
        *,
        meter: Meter | None = None,
        summaries: Checkpoints | None = None,
        scratch: Location | None = None,
        probe_files: dict[str, Location | None] | None = None,
    ) -> None:
        """A fit saves its `summaries`, if there is a folder for them. Workers share `scratch`."""
        self.source = source
        self.executor = executor
        self.meter = meter or Meter()
        self.summaries = summaries
        self.scratch = scratch
        self.lasting_summaries: set[str] = set()
        """The next run can build on the summaries of these keys."""
        self._probe_files = {"source": source.probe_file} if probe_files is None else probe_files
        self.guard = SourceGuard(source, executor, self._probe_files)
        self._readable = source
        """This is the source, or the same rows in a copy with shorter chunks."""
        self._known: dict[str, Any] = {}
        self._cache: BlockCache | None = None

    def reordered(self, source: Source) -> Passes:
        """Give the passes of the same run over the same rows in another order."""
        return Passes(
            source,
            self.executor,
            meter=self.meter,
            scratch=self.scratch,
            probe_files=self._probe_files,
        )

    def aside(self, source: Source) -> Passes:
        """Give passes over another source on the same workers, which the run does not count."""
        return Passes(source, self.executor, scratch=self.scratch)

    def close(self) -> None:
        self.executor.close()
        if self._cache is not None:
            self._cache.close()

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Run and time one stage of the run. In a flow it is a task, which may be retried."""
        with self.meter.timing(name), self.guard.suspecting_writers():
            return monitor().stage(name, work)

    def expect(self, count: int, *, carry: bool) -> None:
        """Get ready for `count` passes, of which the last may need the carried columns."""
        layout = self.source.layout
        is_slow = layout.reading * (count - 1) >= Reading.SLOW
        if is_slow and self.executor.is_local and self._cache is None:
            # It should stay in the page cache, unless the network is slower even than a disk.
            room = self.executor.machine().memory // (4 if layout.remote else 10)
            self._cache = BlockCache(room, carry=carry)

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """Give a result that is the same whenever the run asks, computing it the first time."""
        if name not in self._known:
            self._known[name] = compute()
        known: T = self._known[name]
        return known

    def checkpoint_policy(
        self, checkpoints: Checkpoints | None, key: object, size: int, *, lasting: bool = False
    ) -> CheckpointPolicy | None:
        """Say how a pass saves its results. Rows in memory are never met again, so it does not."""
        if checkpoints is None or self.source.location is None:
            return None
        return CheckpointPolicy(checkpoints, key, size, lasting)

    def over_rows(
        self,
        label: str,
        reduction: Reduction[T],
        plan: Plan,
        blocks: Sequence[Block],
        policy: CheckpointPolicy | None = None,
        *,
        read_for: str = "",
    ) -> T:
        """Make a pass over `blocks`. The meter counts its rows under `read_for`."""
        value, rows = self._reduce(label, reduction, plan, self._rows(plan, blocks), policy)
        if rows:
            self.meter.passes += 1
            self.meter.rows_read[read_for] += rows
        return value

    def over_sample(self, reduction: Reduction[T], plan: Plan, blocks: Sequence[Block]) -> T:
        """Reduce a few blocks, which are too little to save or to count as a pass."""
        value, _ = self._reduce("Sampling", reduction, plan, self._rows(plan, blocks), None)
        return value

    def over_columns(
        self,
        label: str,
        reduction: Reduction[T],
        plan: Plan,
        row_blocks: Sequence[Block],
        columns: range,
        policy: CheckpointPolicy | None,
    ) -> T:
        """Make a pass whose blocks begin at each of `columns`, and hold all the `row_blocks`."""
        rows = sum(block.stop - block.start for block in row_blocks)
        blocks = [
            Block(start, stop, "", index, digest(start, stop))
            for index, (start, stop) in enumerate(pairwise([*columns, columns.stop]))
        ]

        def get_ready(wanted: Sequence[Block]) -> None:
            self._restage(plan, row_blocks if wanted else [])

        def readers(wanted: Sequence[Block]) -> ReaderNodes:
            self.meter.rows_read["fit"] += len(wanted) * rows
            each = [self._readable.reader(b.start, b.stop, plan.batch_rows) for b in row_blocks]
            return {}, [DataNode(None, _EveryRow(each))] * len(wanted)

        leaves = _Leaves(blocks, get_ready, readers, "columns", 4 * rows, is_stored=True)
        value, read = self._reduce(label, reduction, plan, leaves, policy)
        if read:
            self.meter.passes += 1
        return value

    def _rows(self, plan: Plan, blocks: Sequence[Block]) -> _Leaves:
        def readers(wanted: Sequence[Block]) -> ReaderNodes:
            if self._cache is None:
                return self._readable.graph(wanted, plan.batch_rows)
            return self._cache.graph(self._readable, wanted, plan.batch_rows)

        return _Leaves(
            blocks,
            get_ready=partial(self._restage, plan),
            readers=readers,
            unit="rows",
            unit_bytes=4 * plan.layout.values,
            is_stored=self.source.location is not None,
        )

    def _reduce(
        self,
        label: str,
        reduction: Reduction[T],
        plan: Plan,
        leaves: _Leaves,
        policy: CheckpointPolicy | None,
    ) -> tuple[T, int]:
        """Give the result of all the `leaves`, and how much had to be read for it."""
        executor = self.executor
        tree = Tree(leaves.blocks, is_chain=plan.is_chain)
        shared = executor.share(plan, _Shared(reduction, policy and policy.checkpoints))
        saved = SavedNodes(tree, plan, leaves.unit_bytes, policy)
        saved.forget_damaged(lambda keys: executor.map(plan, _is_usable, shared, keys))

        unsaved = (node for node in tree.walk(saved.has) if not saved.has(node))
        to_read = [tree.blocks[node.low] for node in unsaved if node.size == 1]
        amount = sum(block.stop - block.start for block in to_read)
        leaves.get_ready(to_read)

        blocks_per_task = self._blocks_per_task(plan, leaves, len(to_read))
        graphs = _Graphs(tree, saved, leaves, shared, blocks_per_task, to_read[:1])
        nodes = tree.walk(lambda node: saved.has(node) or graphs.is_one_task(node))
        wave_size = 2 * plan.workers * plan.lanes if plan.is_chain else WAVE_TASKS
        unmerged: list[Any] = []
        with monitor().progress(label, amount, leaves.unit) as advance:
            # The tree goes to the scheduler a wave at a time, so its size does not follow the data.
            while wave := list(islice(nodes, wave_size)):
                graph, keys, weights = graphs.of_wave(wave, unmerged)
                unmerged = executor.compute(plan, graph, keys, weights, advance)
        if policy and policy.lasting:
            self.lasting_summaries |= saved.current()
        return unmerged[0], amount

    def _blocks_per_task(self, plan: Plan, leaves: _Leaves, count: int) -> int:
        if self.executor.is_local and plan.layout.in_memory and count <= _FEW_BLOCKS:
            return _FEW_BLOCKS  # a graph would cost more than it balances
        most = self.executor.blocks_per_task if leaves.is_stored else 1
        return max(1, min(most, count // (_TURNS * plan.workers * plan.lanes)))

    def _restage(self, plan: Plan, blocks: Sequence[Block]) -> None:
        """Copy `blocks` into shorter chunks, if the plan calls for that and it is not done."""
        if not (plan.restages and blocks):
            return
        if self.scratch is None:
            self.scratch = self.once("scratch", TemporaryFolder).location
        copy, probe_file, tasks = self._readable.staged(blocks, plan.batch_rows, self.scratch)
        if tasks:
            monitor().note(
                "The chunks are too tall for the budget, so the rows are copied once to "
                f"{self.scratch}."
            )
            self.executor.check_sees(plan, "temporary folder", probe_file)
            self.executor.call_each(plan, tasks)
        self._readable = copy


class _Leaves(NamedTuple):
    """These are the blocks of a pass, and how to read them."""

    blocks: Sequence[Block]
    get_ready: Callable[[Sequence[Block]], None]
    """This is told which blocks will be read, before any is."""
    readers: Callable[[Sequence[Block]], ReaderNodes]
    unit: str
    unit_bytes: int
    is_stored: bool
    """Each reader fetches its rows itself, so a task can hold many for nothing."""


@dataclass(frozen=True)
class _EveryRow(Reader):
    """This reads several blocks in turn."""

    readers: Sequence[Reader]

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        for reader in self.readers:
            yield from reader.batches(carry=carry)

    def describe_row(self, row: int) -> str:
        return self.readers[0].describe_row(row)


@dataclass(frozen=True)
class _Graphs:
    """This turns tree nodes into Dask tasks that read blocks, load a result, or merge two."""

    tree: Tree
    saved: SavedNodes
    leaves: _Leaves
    shared: Any
    blocks_per_task: int
    first_read: Sequence[Block]

    def is_one_task(self, node: Node) -> bool:
        """Tell whether one task reads and merges all the blocks of `node`."""
        is_small = node.size <= self.blocks_per_task
        return is_small and not any(map(self.saved.has, self.tree.walk(top=node)))

    def of_wave(
        self, wave: list[Node], unmerged: list[Any]
    ) -> tuple[dict[Any, Any], list[Any], dict[Any, int]]:
        """Give the tasks of `wave`, the keys of the results left to merge, and what each reads.

        `unmerged` are the results that the waves before have left.
        """
        token = uuid.uuid4().hex
        to_read = dict.fromkeys(filter(self.is_one_task, wave))
        blocks = [block for node in to_read for block in self.tree.blocks[node.low : node.high]]
        graph, reader_nodes = self.leaves.readers(blocks) if blocks else ({}, [])
        readers = iter(reader_nodes)
        stack: list[Any] = [(f"carried-{token}", index) for index in range(len(unmerged))]
        graph |= {key: DataNode(key, value) for key, value in zip(stack, unmerged, strict=True)}
        weights = {}
        for index, node in enumerate(wave):
            if node in to_read:
                key = (f"read-{token}", index)
                own_readers = islice(readers, node.size)
                graph[key] = Task(key, _read, self.shared, self._steps(node), *own_readers)
                weights[key] = self.tree.rows(node)
            elif self.saved.has(node):
                key = (f"load-{token}", index)
                graph[key] = Task(key, _load, self.shared, self.saved.key(node))
            else:
                key = (f"merge-{token}", index)
                second = TaskRef(stack.pop())
                first = TaskRef(stack.pop())
                save_as = self.saved.key_if_worth_saving(node)
                graph[key] = Task(key, _merge, self.shared, save_as, first, second)
            stack.append(key)
        return graph, stack, weights

    def _steps(self, top: Node) -> DataNode:
        steps = [
            (self.saved.key_if_worth_saving(node), self._block(node) if node.size == 1 else None)
            for node in self.tree.walk(top=top)
        ]
        return DataNode(None, steps)

    def _block(self, node: Node) -> Block:
        block = self.tree.blocks[node.low]
        return replace(block, is_first=True) if block in self.first_read else block


# What the workers run.


@dataclass(frozen=True)
class _Shared:
    """What every task of a pass needs."""

    reduction: Reduction[Any]
    checkpoints: Any

    def save(self, key: str | None, value: Any) -> None:
        if key is not None and self.reduction.may_be_saved(value):
            self.checkpoints.save(key, value)


def _read(shared: _Shared, steps: list[tuple[str | None, Block | None]], *readers: Reader) -> Any:
    """Give the result of a subtree. Each step reads its block, or merges the last two results."""
    reduction = shared.reduction
    blocks = [block for _, block in steps if block is not None]
    pairs = zip(readers, blocks, strict=True)
    block_results = helped_map(lambda pair: reduction.on_block(*pair), pairs, len(readers))
    stack: list[Any] = []
    with one_blas_thread(), closing(block_results):
        for save_as, block in steps:
            if block is None:
                stack[-2:] = [reduction.merge(*stack[-2:])]
            else:
                stack.append(next(block_results))
            shared.save(save_as, stack[-1])
    return stack[0]


def _merge(shared: _Shared, save_as: str | None, first: Any, second: Any) -> Any:
    with one_blas_thread():
        value = shared.reduction.merge(first, second)
    shared.save(save_as, value)
    return value


def _load(shared: _Shared, key: str) -> Any:
    if (value := shared.checkpoints.load(key)) is None:
        raise StorageError(
            f"Saved work in {shared.checkpoints.folder} was deleted during the run. Run again."
        )
    return value


def _is_usable(shared: _Shared, key: str) -> bool:
    value = shared.checkpoints.load(key)
    return value is not None and shared.reduction.is_usable(value)
