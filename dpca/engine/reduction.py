"""A pass over a source: a result per block, merged up the tree, with saved results reused."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from dask.task_spec import DataNode, Task, TaskRef

from dpca.blas import one_blas_thread
from dpca.engine.checkpoints import CheckpointPolicy, SavedNodes
from dpca.engine.executor import Executor
from dpca.engine.plan import Plan
from dpca.engine.threads import helped_map
from dpca.engine.tree import Node, Tree
from dpca.errors import StorageError
from dpca.monitor import monitor
from dpca.sources import Batch, Block, Reader

T = TypeVar("T")

WAVE_TASKS = 4000
_FEW_BLOCKS = 16
_TURNS = 16
"""Tasks grow only while each worker gets this many, so that all finish at about the same time."""


class Reduction(ABC, Generic[T]):
    """What to do with the blocks. It is sent to each worker once."""

    carries: ClassVar[bool] = False
    """Whether it needs the carried columns."""

    def on_block(self, reader: Reader, block: Block) -> T:
        batches = reader.batches(carry=self.carries)
        results = helped_map(partial(self.on_batch, reader, block), batches, reader.batch_count)
        with closing(results):
            return reduce(self.merge, results)

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> T:
        raise NotImplementedError

    @abstractmethod
    def merge(self, first: T, second: T) -> T: ...

    def may_be_saved(self, result: T) -> bool:
        return True

    def restore(self, saved: T) -> bool:
        """Bring back whatever goes with a saved result. False if it cannot be used."""
        return True


@dataclass(frozen=True)
class Input:
    blocks: Sequence[Block]
    graph: Callable[[Sequence[Block]], tuple[dict[Any, Any], list[Any]]]
    """As `Source.graph`."""
    begin: Callable[[Sequence[Block]], None]
    """Told which blocks will be read, before any is."""
    unit: str
    unit_bytes: int
    is_stored: bool
    """Whether a reader fetches its rows itself, so that a task can hold many for nothing."""


@dataclass(frozen=True)
class Reduced(Generic[T]):
    value: T
    read: int
    """In the input's unit."""
    keys: set[str]
    """The saved results that describe the source as it is now."""


def reduce_blocks(
    label: str,
    work: Reduction[T],
    source: Input,
    plan: Plan,
    executor: Executor,
    saving: CheckpointPolicy | None = None,
) -> Reduced[T]:
    tree = Tree(source.blocks, is_chain=plan.is_chain)
    shared = executor.share(plan, (work, saving and saving.checkpoints))
    saved = SavedNodes(tree, plan, source.unit_bytes, saving)
    saved.keep_sound(lambda keys: executor.map(plan, _is_sound, shared, keys))
    unsaved = (node for node in tree.walk(saved.has) if not saved.has(node))
    to_read = [tree.blocks[node.low] for node in unsaved if node.size == 1]
    rows = sum(block.stop - block.start for block in to_read)
    source.begin(to_read)

    slots = plan.workers * plan.lanes
    most = executor.blocks_per_task if source.is_stored else 1
    blocks_per_task = max(1, min(most, len(to_read) // (_TURNS * slots)))
    if executor.is_local and plan.layout.in_memory and len(to_read) <= _FEW_BLOCKS:
        blocks_per_task = _FEW_BLOCKS  # a graph would cost more than it balances
    graphs = _Graphs(tree, saved, source, shared, blocks_per_task, to_read[:1])
    nodes = tree.walk(lambda node: saved.has(node) or graphs.is_one_task(node))
    stack: list[Any] = []
    with monitor().progress(label, rows, source.unit) as advance:
        # The tree goes to the scheduler a wave at a time, so its size does not follow the data.
        while wave := list(islice(nodes, 2 * slots if plan.is_chain else WAVE_TASKS)):
            stack = executor.compute(plan, *graphs.of(wave, stack), advance)
    return Reduced(stack[0], rows, saved.current())


@dataclass(frozen=True)
class _Graphs:
    tree: Tree
    saved: SavedNodes
    source: Input
    shared: Any
    blocks_per_task: int
    first: Sequence[Block]

    def is_one_task(self, node: Node) -> bool:
        """Whether one task reads and merges all the blocks of `node`."""
        is_small = node.size <= self.blocks_per_task
        return is_small and not any(map(self.saved.has, self.tree.walk(top=node)))

    def of(
        self, wave: list[Node], stack: list[Any]
    ) -> tuple[dict[Any, Any], list[Any], dict[Any, int]]:
        """The tasks of `wave`, the keys of the results left to merge, and the rows each reads."""
        tree = self.tree
        saved = self.saved
        shared = self.shared
        token = uuid.uuid4().hex
        reading = dict.fromkeys(filter(self.is_one_task, wave))
        blocks = [block for node in reading for block in tree.blocks[node.low : node.high]]
        graph, every_reader = self.source.graph(blocks) if blocks else ({}, [])
        waiting: list[Any] = [(f"carried-{token}", place) for place in range(len(stack))]
        graph |= {key: DataNode(key, value) for key, value in zip(waiting, stack, strict=True)}
        readers = iter(every_reader)
        weights = {}
        for place, node in enumerate(wave):
            if node in reading:
                key = (f"read-{token}", place)
                graph[key] = Task(
                    key, _read, shared, self._steps(node), *islice(readers, node.size)
                )
                weights[key] = tree.rows(node)
            elif saved.has(node):
                key = (f"load-{token}", place)
                graph[key] = Task(key, _load, shared, saved.key(node))
            else:
                key = (f"merge-{token}", place)
                second = TaskRef(waiting.pop())
                first = TaskRef(waiting.pop())
                graph[key] = Task(key, _merge, shared, saved.name(node), first, second)
            waiting.append(key)
        return graph, waiting, weights

    def _steps(self, top: Node) -> DataNode:
        steps = [
            (self.saved.name(node), self._block(node) if node.size == 1 else None)
            for node in self.tree.walk(top=top)
        ]
        return DataNode(None, steps)

    def _block(self, node: Node) -> Block:
        block = self.tree.blocks[node.low]
        return replace(block, is_first=True) if block in self.first else block


Shared = tuple[Reduction[T], Any]


def _read(shared: Shared[T], steps: list[tuple[str | None, Block | None]], *readers: Reader) -> T:
    """Each step reads its block or, if it has none, merges the last two results."""
    work = shared[0]
    results: list[T] = []
    blocks = zip(readers, (block for _, block in steps if block is not None), strict=True)
    read = helped_map(lambda pair: work.on_block(*pair), blocks, len(readers))
    with one_blas_thread(), closing(read):
        for name, block in steps:
            if block is None:
                results[-2:] = [work.merge(*results[-2:])]
            else:
                results.append(next(read))
            _save(shared, name, results[-1])
    return results[0]


def _merge(shared: Shared[T], name: str | None, first: T, second: T) -> T:
    with one_blas_thread():
        _save(shared, name, value := shared[0].merge(first, second))
    return value


def _save(shared: Shared[T], name: str | None, value: T) -> None:
    if name is not None and shared[0].may_be_saved(value):
        shared[1].save(name, value)


def _load(shared: Shared[T], name: str) -> Any:
    if (value := shared[1].load(name)) is None:
        raise StorageError(
            f"Saved work in {shared[1].folder} was deleted during the run. Run again."
        )
    return value


def _is_sound(shared: Shared[T], name: str) -> bool:
    return (value := shared[1].load(name)) is not None and shared[0].restore(value)
