"""The fixed order in which blocks merge.

The tree depends on the blocks alone, so any number of workers gives the same bits. Its shape
around a block depends on that block's file and its position there, not on its row number. So
adding or deleting files leaves most subtrees as they were, and their saved results stay usable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dpca.sources import Block, rank_of


class Node(NamedTuple):
    """This is the result of the blocks low:high."""

    low: int
    high: int
    is_last: bool
    """It or its parent ends the source. These nodes are what an append builds on."""

    @property
    def size(self) -> int:
        return self.high - self.low


class Tree:
    """This is a binary tree over blocks. Each node is cut in two before its strongest block."""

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
        """Yield children before their parent, and nothing below a node that is known."""
        stack = [(top or self.root, False)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready or is_known(node):
                yield node
            else:
                stack.append((node, True))
                stack += [(child, False) for child in reversed(self.children(node))]

    def rows(self, node: Node) -> int:
        return self._ends[node.high] - self._ends[node.low]

    def is_whole_files(self, node: Node) -> bool:
        """Tell whether `node` begins with a file, and ends with one."""
        is_at_the_end = node.high == len(self.blocks)
        return self.blocks[node.low].index == 0 and (
            is_at_the_end or self.blocks[node.high].index == 0
        )

    def stamp(self, node: Node) -> bytes:
        """Give the bytes that change whenever a row of `node` does."""
        return self._stamps[self._stamp_ends[node.low] : self._stamp_ends[node.high]]


def _strength(block: Block) -> int:
    """Rank the cut before `block`. Within a file the tree is binary. Files join as a treap."""
    if block.index:
        return (block.index & -block.index).bit_length()
    return 64 + rank_of(block.part)
