"""How a source is cut up, and the memory that this takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dpca.sources import Layout

PIECE_BYTES = 8 * 2**20
PROCESS_BYTES = 180 * 10**6
"""The interpreter and its libraries take this, on top of the workers' budgets."""
_ARROW_BYTES = 120 * 10**6


@dataclass(frozen=True)
class Machine:
    """This is where the workers run: this host, or a whole cluster."""

    cores: int
    memory: int
    process_bytes: int = 0
    """A worker that is a process of its own takes this before it has any work."""
    is_shared: bool = False
    """Someone else chooses the number of workers."""


class Footprint(NamedTuple):
    """A footprint is the bytes that a job needs beside those for reading."""

    writing: int = 0
    """A task that writes results needs this."""
    held: int = 0
    """The client needs this throughout."""
    result: int = 0
    """What a block is reduced to is this large."""
    reducing: int = 0
    """A task that makes or merges results needs this."""
    waiting: int = 0
    """The results that wait their turn to merge need this."""
    finishing: int = 0
    """What is done with the last result needs this."""
    fewest_tasks: int = 1


@dataclass(frozen=True)
class Plan:
    """A plan is the blocks and the workers of a run, within a memory `budget` for each worker."""

    layout: Layout
    batch_rows: int
    """So many rows are decoded at once. A block of a table may have several batches."""
    budget: int
    is_chain: bool = False
    """Each result merges into one running total, so few are alive, and not up a tree."""
    footprint: Footprint = Footprint()  # noqa: RUF009
    workers: int = 1
    process_bytes: int = 0
    lanes: int = 1
    """Each worker has so many blocks in hand, to fetch one while it computes another."""

    @cached_property
    def edges(self) -> Sequence[int]:
        """List the first row of each block, and the end of the last."""
        return self.layout.edges(self.batch_rows)

    def edges_from(self, row: int, chunk_rows: int) -> Sequence[int]:
        """List the `edges` from `row` on, moved so that no stored chunk has two writers."""
        later = (edge for edge in self.edges if edge > row)
        rounded_up = (edge + -edge % chunk_rows for edge in later)
        moved = (min(edge, self.layout.rows) for edge in rounded_up)
        return list(dict.fromkeys([row - row % chunk_rows, *moved]))

    def unchained(self) -> Plan:
        """Give the plan for a pass whose results are small, and so can merge up a tree."""
        return replace(self, is_chain=False)

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def levels(self) -> int:
        """Count the levels of the tree, at each of which a result may wait."""
        levels = math.ceil(self.layout.rows / self.batch_rows).bit_length()
        return 0 if self.is_chain else levels * (2 if self.layout.is_table else 1)

    @property
    def rows_at_once(self) -> int:
        return min(self.batch_rows, self.layout.rows)

    @property
    def decodes(self) -> int:
        """Count the blocks that one stored chunk lies in, at most."""
        chunk_rows = min(self.layout.chunk_rows, self.layout.rows)
        if self.batch_rows % chunk_rows == 0 or self.batch_rows >= self.layout.rows:
            return 1
        straddles = chunk_rows % self.batch_rows != 0 and chunk_rows < self.layout.rows
        blocks = math.ceil(chunk_rows / self.batch_rows)
        return blocks + 1 if straddles else blocks

    @property
    def restages(self) -> bool:
        """Tell whether to copy the rows once into shorter chunks, and not decode them often."""
        return self.layout.restageable and self.decodes > 2

    def piece_rows(self, columns: int) -> int:
        """Give the rows of results in one chunk or file. For an array, that divides a block."""
        most = max(1, PIECE_BYTES // max(8 * columns, 64))
        if self.batch_rows >= self.layout.rows:
            return min(most, self.batch_rows)
        fewest = math.ceil(self.batch_rows / most)
        if self.layout.is_table:
            return math.ceil(self.batch_rows / fewest)
        pieces = next((n for n in range(fewest, 8 * fewest) if self.batch_rows % n == 0), 1)
        return self.batch_rows // pieces

    @property
    def _reading_bytes(self) -> int:
        layout = self.layout
        mask_bytes = layout.stored or layout.features  # one for each value, to mark its gaps
        return layout.decode_bytes + self.rows_at_once * (layout.row_bytes + mask_bytes)

    @property
    def worker_bytes(self) -> int:
        """Predict the peak of one worker, over every stage."""
        needs = self.footprint
        working = max(needs.reducing + needs.waiting, needs.finishing, needs.writing)
        return self.lanes * (self._reading_bytes + working)

    @property
    def peak_bytes(self) -> int:
        """Predict the peak of the whole run."""
        needs = self.footprint
        tasks = self.workers * self.lanes
        # Workers share the upper levels of the tree, and only one finishes.
        reducing = tasks * needs.reducing + (tasks + 1) * needs.waiting // 2
        working = max(reducing, needs.finishing, tasks * needs.writing)
        libraries = PROCESS_BYTES + (_ARROW_BYTES if self.layout.is_table else 0)
        held = tasks * self._reading_bytes + needs.held
        return libraries + self.workers * self.process_bytes + held + working
