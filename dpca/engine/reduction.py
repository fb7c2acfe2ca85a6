"""A pass over a source: a result per block, merged up the tree, with saved results reused."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from dask.task_spec import DataNode, Task, TaskRef

from dpca.engine.blas import one_blas_thread
from dpca.engine.executor import Executor
from dpca.engine.tree import Node, Tree
from dpca.monitor import monitor
from dpca.planner import Plan
from dpca.sources import Block, Reader, digest

T = TypeVar("T")

WAVE_TASKS = 4000
_LONGEST_SEGMENT_BYTES = 4 * 2**30
_SMALL_BYTES = 64 * 2**20


class Work(Protocol[T]):
    """What to do with the blocks. It is sent to each worker once."""

    def on_block(self, reader: Reader, block: Block) -> T: ...

    def merge(self, first: T, second: T) -> T: ...

    def still_stands(self, saved: T) -> bool:
        """Whether a saved result may be used again."""


class Shelf(Protocol):
    """Where results are saved, by a key that covers all that they depend on."""

    def keys(self) -> set[str]: ...

    def save(self, key: str, value: Any) -> None: ...

    def load(self, key: str) -> Any | None:
        """None if it is not there, or damaged."""


@dataclass(frozen=True)
class Input:
    blocks: Sequence[Block]
    graph: Callable[[Sequence[Block]], tuple[dict[Any, Any], list[Any]]]
    """As `Source.graph`."""
    prepare: Callable[[Sequence[Block]], None]
    """Told which blocks will be read, before any is."""
    unit: str
    unit_bytes: int


@dataclass(frozen=True)
class Saving:
    shelf: Shelf
    key: object
    """Everything but the blocks that decides the results."""
    result_bytes: int
    lasting: bool = False
    """Whether later runs will build on the results, and not only a rerun of this one."""


@dataclass(frozen=True)
class Reduced(Generic[T]):
    value: T
    read: int
    """In the input's unit."""
    keys: set[str]
    """The saved results that describe the source as it is now."""


def reduce_blocks(
    label: str,
    work: Work[T],
    source: Input,
    plan: Plan,
    executor: Executor,
    saving: Saving | None = None,
) -> Reduced[T]:
    tree = Tree(source.blocks, is_chain=plan.is_chain)
    shared = executor.share(plan, (work, saving and saving.shelf))
    saved = _Saved(tree, plan, source.unit_bytes, saving)
    saved.keep_sound(lambda keys: executor.map(plan, _is_sound, shared, keys))
    unsaved = (node for node in tree.walk(saved.has) if not saved.has(node))
    to_read = [tree.blocks[node.low] for node in unsaved if node.high - node.low == 1]
    rows = sum(block.stop - block.start for block in to_read)
    source.prepare(to_read)

    stack: list[Any] = []
    wave_tasks = 2 * plan.workers * plan.lanes if plan.is_chain else WAVE_TASKS
    steps = tree.walk(saved.has)
    with monitor().progress(label, rows, source.unit) as advance:
        # The tree goes to the scheduler a wave at a time, so its size does not follow the data.
        while wave := list(islice(steps, wave_tasks)):
            graph, outputs, weights = _graph(wave, stack, tree, saved, source, plan, shared)
            stack = executor.compute(plan, graph, outputs, weights, advance)
    return Reduced(stack[0], rows, saved.current())


class _Saved:
    """Which nodes are on the shelf, and which are worth putting there."""

    def __init__(self, tree: Tree, plan: Plan, row_bytes: int, saving: Saving | None) -> None:
        self._tree, self._saving = tree, saving
        self._job = digest(saving and saving.key)
        self._shelved = saving.shelf.keys() if saving else set()
        self._row_bytes = row_bytes
        total = tree.rows(tree.root) * self._row_bytes
        self._segment = min(total // (24 * plan.workers * plan.lanes), _LONGEST_SEGMENT_BYTES)

    def key(self, node: Node) -> str:
        return digest(self._job, self._tree.stamp(node)).hex()

    def has(self, node: Node) -> bool:
        return bool(self._shelved) and self.key(node) in self._shelved

    def deserves(self, node: Node) -> bool:
        """Saved results stay small beside the data that they spare reading."""
        if self._saving is None:
            return False
        tree, size = self._tree, self._saving.result_bytes
        covered = tree.rows(node) * self._row_bytes
        if node == tree.root:
            return size <= max(covered // 4, _SMALL_BYTES)
        if self._saving.lasting and node.is_last:
            return 16 * size <= tree.rows(tree.root) * self._row_bytes
        if (
            self._saving.lasting
            and not tree.is_chain
            and tree.is_whole_files(node)
            and covered >= 64 * size
        ):
            return True
        # Of a line of nodes that each add little, one per segment is enough.
        step = max(self._segment, 32 * size)
        inner = max(map(tree.rows, tree.children(node)), default=0) * self._row_bytes
        return covered // step > inner // step

    def keep_sound(self, check: Callable[[list[str]], list[bool]]) -> None:
        """Forget the damaged ones among the results that the pass would use."""
        sound: set[str] = set()
        while self._shelved and (keys := [*self._used() - sound]):
            verdicts = dict(zip(keys, check(keys), strict=True))
            sound |= {key for key in keys if verdicts[key]}
            self._shelved -= {key for key in keys if not verdicts[key]}

    def _used(self) -> set[str]:
        return {self.key(node) for node in self._tree.walk(self.has) if self.has(node)}

    def current(self) -> set[str]:
        return {self.key(node) for node in self._tree.walk(lambda _: False) if self.deserves(node)}


def _graph(
    wave: list[Node],
    stack: list[Any],
    tree: Tree,
    saved: _Saved,
    source: Input,
    plan: Plan,
    shared: Any,
) -> tuple[dict[Any, Any], list[Any], dict[Any, int]]:
    """The tasks of `wave`, the keys of the results left to merge, and the rows each task reads."""
    token = uuid.uuid4().hex
    leaves = [node.low for node in wave if node.high - node.low == 1 and not saved.has(node)]
    blocks = [tree.blocks[index] for index in leaves]
    graph, readers = source.graph(blocks) if blocks else ({}, [])
    reader_of = dict(zip(leaves, readers, strict=True))
    waiting: list[Any] = [(f"carried-{token}", place) for place in range(len(stack))]
    graph |= {key: DataNode(key, value) for key, value in zip(waiting, stack, strict=True)}
    weights = {}
    for place, node in enumerate(wave):
        name = saved.key(node) if saved.deserves(node) else None
        if saved.has(node):
            key = (f"load-{token}", place)
            graph[key] = Task(key, _load, shared, saved.key(node))
        elif node.high - node.low == 1:
            key, block = (f"block-{token}", place), tree.blocks[node.low]
            graph[key] = Task(key, _on_block, shared, name, reader_of[node.low], block)
            weights[key] = tree.rows(node)
        else:
            key, second, first = (f"merge-{token}", place), waiting.pop(), waiting.pop()
            graph[key] = Task(key, _merge, shared, name, TaskRef(first), TaskRef(second))
        waiting.append(key)
    return graph, waiting, weights


Shared = tuple[Work[T], Any]


def _on_block(shared: Shared[T], name: str | None, reader: Reader, block: Block) -> T:
    return _saving(shared, name, partial(shared[0].on_block, reader, block))


def _merge(shared: Shared[T], name: str | None, first: T, second: T) -> T:
    return _saving(shared, name, partial(shared[0].merge, first, second))


def _saving(shared: Shared[T], name: str | None, compute: Callable[[], T]) -> T:
    with one_blas_thread():
        value = compute()
    if name is not None:
        shared[1].save(name, value)
    return value


def _load(shared: Shared[T], name: str) -> Any:
    return shared[1].load(name)


def _is_sound(shared: Shared[T], name: str) -> bool:
    return (value := _load(shared, name)) is not None and shared[0].still_stands(value)
