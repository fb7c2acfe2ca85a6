"""The fixed order in which blocks merge.

The tree depends on the blocks alone, so any number of workers gives the same bits. Its shape
around a block depends on that block's file and place, not on its row number, so adding or
deleting files leaves most subtrees as they were, and their saved results stay usable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dpca.sources import Block, rank_of


class Node(NamedTuple):
    """Blocks low:high, merged."""

    low: int
    high: int
    is_last: bool
    """Whether it, or its parent, ends the source: these are what an append builds on."""

    @property
    def size(self) -> int:
        return self.high - self.low


class Tree:
    def __init__(self, blocks: Sequence[Block], *, is_chain: bool = False) -> None:
        self.blocks = blocks
        self.is_chain = is_chain
        self.root = Node(0, len(blocks), True)
        self._strength = np.fromiter(
            range(len(blocks)) if is_chain else map(_strength, blocks), np.int64, len(blocks)
        )
        self._ends = [0, *accumulate(block.stop - block.start for block in blocks)]
        self._stamps = b"".join(block.stamp for block in blocks)
        self._stamp_ends = [0, *accumulate(len(block.stamp) for block in blocks)]

    def children(self, node: Node) -> tuple[Node, ...]:
        if node.size == 1:
            return ()
        cut = node.low + 1 + int(self._strength[node.low + 1 : node.high].argmax())
        is_last = node.high == len(self.blocks)
        return Node(node.low, cut, is_last), Node(cut, node.high, is_last)

    def walk(
        self, is_known: Callable[[Node], bool] = lambda _: False, top: Node | None = None
    ) -> Iterator[Node]:
        """Children before their parent, and nothing below a node that is known."""
        stack = [(top or self.root, False)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready or is_known(node):
                yield node
            else:
                stack += [(node, True), *((child, False) for child in self.children(node)[::-1])]

    def rows(self, node: Node) -> int:
        return self._ends[node.high] - self._ends[node.low]

    def is_whole_files(self, node: Node) -> bool:
        edges = self.blocks[node.low : node.low + 1], self.blocks[node.high : node.high + 1]
        return all(block.index == 0 for edge in edges for block in edge)

    def stamp(self, node: Node) -> bytes:
        return self._stamps[self._stamp_ends[node.low] : self._stamp_ends[node.high]]


def _strength(block: Block) -> int:
    """Of the cut before `block`. Within a file the tree is binary; files join as a treap."""
    if block.index:
        return (block.index & -block.index).bit_length()
    return 64 + rank_of(block.part)
