"""Saved results of finished subtrees: what resuming and appending both build on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dpca.engine.plan import Plan
from dpca.engine.tree import Node, Tree
from dpca.errors import InputError
from dpca.fs import Location
from dpca.fs.packing import FORMAT, pack, unpack
from dpca.sources import digest

_SUFFIX = f".v{FORMAT}.npz"
"""The name holds the format, so that a listing shows which files are of an earlier one."""
_LONGEST_SPACING_BYTES = 4 * 2**30
_SMALL_BYTES = 64 * 2**20
FEWEST_SAVED_ROWS = 4
"""A result of fewer rows would give them away."""


@dataclass(frozen=True)
class Checkpoints:
    """This is a folder of results, each named by a key that covers all that it depends on."""

    folder: Location

    def keys(self) -> set[str]:
        names = (entry.name for entry in self.folder.children())
        return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}

    def save(self, key: str, value: Any) -> None:
        (self.folder / f"{key}{_SUFFIX}").write(pack([key, value]))

    def load(self, key: str) -> Any | None:
        """Give the result of that key, or None if it is not there, or damaged."""
        stored_key, value = _read(self.folder / f"{key}{_SUFFIX}")
        return value if stored_key == key else None

    def keep_only(self, keys: Collection[str]) -> None:
        entries = self.folder.children()
        self.folder.remove_each(e for e in entries if e.name.removesuffix(_SUFFIX) not in keys)

    def upgrade(self, convert: Callable[[Any], Any | None]) -> None:
        """Replace each file of an earlier format by what `convert` makes of it, if anything."""
        for file in (self.folder / entry.name for entry in self.folder.children()):
            if not file.name.endswith(_SUFFIX):
                key, value = _read(file)
                if key is not None and (converted := convert(value)) is not None:
                    self.save(key, converted)
                file.remove()


def _read(file: Location) -> tuple[Any, Any]:
    data = file.read()
    with suppress(InputError, TypeError, ValueError):
        key, value = unpack(data, file)
        return key, value
    return None, None


@dataclass(frozen=True)
class CheckpointPolicy:
    """This is where a pass saves its results, and what decides which are worth it."""

    checkpoints: Checkpoints
    key: object
    """This holds everything but the blocks that decides the results."""
    result_bytes: int
    lasting: bool = False
    """Later runs will build on the results, and not only a rerun of this one."""


class SavedNodes:
    """This knows which nodes of a pass's tree are saved already, and which are worth saving."""

    def __init__(
        self, tree: Tree, plan: Plan, row_bytes: int, policy: CheckpointPolicy | None
    ) -> None:
        self._tree = tree
        self._policy = policy
        self._job = digest(policy and policy.key)
        self._stored = policy.checkpoints.keys() if policy else set()
        self._row_bytes = row_bytes
        total = tree.rows(tree.root) * self._row_bytes
        turns = 6 if policy and policy.checkpoints.folder.is_remote else 24  # each is a request
        self._spacing = min(total // (turns * plan.workers), _LONGEST_SPACING_BYTES)

    def key(self, node: Node) -> str:
        return digest(self._job, self._tree.stamp(node)).hex()

    def has(self, node: Node) -> bool:
        return bool(self._stored) and self.key(node) in self._stored

    def key_if_worth_saving(self, node: Node) -> str | None:
        """Give the key to save `node` under, or None."""
        return self.key(node) if self._deserves(node) else None

    def _deserves(self, node: Node) -> bool:
        """Tell whether to save `node`. What is saved stays small beside the data that it spares."""
        if self._policy is None:
            return False
        tree = self._tree
        size = self._policy.result_bytes
        covered = tree.rows(node) * self._row_bytes
        if node == tree.root:
            return size <= max(covered // 4, _SMALL_BYTES)
        if self._policy.lasting:
            if node.is_last:
                return 16 * size <= tree.rows(tree.root) * self._row_bytes
            if not tree.is_chain and tree.is_whole_files(node) and covered >= 64 * size:
                return True
        # Of a line of nodes that each add little, one every so often is enough.
        step = max(self._spacing, 32 * size)
        covered_by_a_child = max(map(tree.rows, tree.children(node)), default=0) * self._row_bytes
        return covered // step > covered_by_a_child // step

    def forget_damaged(self, check: Callable[[list[str]], list[bool]]) -> None:
        """Forget the damaged ones among the results that the pass would use."""
        sound: set[str] = set()
        while self._stored and (keys := [*self._used() - sound]):
            verdicts = dict(zip(keys, check(keys), strict=True))
            sound |= {key for key in keys if verdicts[key]}
            self._stored -= {key for key in keys if not verdicts[key]}

    def _used(self) -> set[str]:
        """Give the keys of the saved results that the pass would build on."""
        return {self.key(node) for node in self._tree.walk(self.has) if self.has(node)}

    def current(self) -> set[str]:
        """Give the keys of the results worth saving for the source as it is now."""
        return set(filter(None, map(self.key_if_worth_saving, self._tree.walk())))
