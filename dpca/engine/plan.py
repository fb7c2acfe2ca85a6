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
"""The interpreter and its libraries, on top of the workers' budgets."""
_ARROW_BYTES = 120 * 10**6


@dataclass(frozen=True)
class Machine:
    """Where the workers run: this host, or a whole cluster."""

    cores: int
    memory: int
    process_bytes: int = 0
    """What each worker costs before it has any work, if it is a process of its own."""
    is_shared: bool = False
    """Whether the number of workers is someone else's to choose."""


class Footprint(NamedTuple):
    """The bytes that a job needs beside those for reading."""

    writing: int = 0
    """By a task that writes results."""
    held: int = 0
    """By the client, throughout."""
    result: int = 0
    """By what a block is reduced to."""
    reducing: int = 0
    """By a task that makes or merges results."""
    waiting: int = 0
    """By results that wait their turn to merge."""
    finishing: int = 0
    """By what is done with the last result."""
    fewest_tasks: int = 1


@dataclass(frozen=True)
class Plan:
    layout: Layout
    batch_rows: int
    """Rows decoded at a time. A block of an array is one batch; a block of a table streams."""
    budget: int
    is_chain: bool = False
    """Merge each result into one running total, so that few are alive, instead of up a tree."""
    footprint: Footprint = Footprint()  # noqa: RUF009
    workers: int = 1
    process_bytes: int = 0
    lanes: int = 1
    """Blocks that each worker has in hand, so that one is fetched while another is computed."""

    @cached_property
    def edges(self) -> Sequence[int]:
        return self.layout.edges(self.batch_rows)

    def edges_from(self, row: int, chunk_rows: int) -> Sequence[int]:
        """`edges` from `row` on, moved so that no stored chunk of `chunk_rows` has two writers."""
        later = (edge for edge in self.edges if edge > row)
        moved = (min(-(-edge // chunk_rows) * chunk_rows, self.layout.rows) for edge in later)
        return list(dict.fromkeys([row - row % chunk_rows, *moved]))

    def unchained(self) -> Plan:
        """For a pass whose results are small."""
        return replace(self, is_chain=False)

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def levels(self) -> int:
        """Of the tree, at each of which a result may wait."""
        levels = math.ceil(self.layout.rows / self.batch_rows).bit_length()
        return 0 if self.is_chain else levels * (2 if self.layout.is_table else 1)

    @property
    def rows_at_once(self) -> int:
        return min(self.batch_rows, self.layout.rows)

    @property
    def decodes(self) -> int:
        """How many blocks a stored chunk lies in, at most."""
        chunk_rows = min(self.layout.chunk_rows, self.layout.rows)
        if self.batch_rows % chunk_rows == 0 or self.batch_rows >= self.layout.rows:
            return 1
        straddles = chunk_rows % self.batch_rows != 0 and chunk_rows < self.layout.rows
        return math.ceil(chunk_rows / self.batch_rows) + straddles

    @property
    def restages(self) -> bool:
        """Whether to copy the rows once into shorter chunks, rather than decode them often."""
        return self.layout.restageable and self.decodes > 2

    def piece_rows(self, columns: int) -> int:
        """Rows of results in one stored chunk or file. For an array it divides a block."""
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
        return layout.decode_bytes + self.rows_at_once * (
            layout.row_bytes + (layout.stored or layout.features)
        )

    @property
    def worker_bytes(self) -> int:
        """The predicted peak of one worker, over every stage."""
        needs = self.footprint
        working = max(needs.reducing + needs.waiting, needs.finishing, needs.writing)
        return self.lanes * (self._reading_bytes + working)

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the whole run."""
        needs = self.footprint
        tasks = self.workers * self.lanes
        # Workers share the upper levels of the tree, and only one finishes.
        reducing = tasks * needs.reducing + (tasks + 1) * needs.waiting // 2
        working = max(reducing, needs.finishing, tasks * needs.writing)
        libraries = PROCESS_BYTES + _ARROW_BYTES * self.layout.is_table
        held = tasks * self._reading_bytes + needs.held
        return libraries + self.workers * self.process_bytes + held + working
