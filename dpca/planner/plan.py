"""How a source is cut up, and the memory that this takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Solver = Literal["covariance", "tsqr", "gram", "randomized"]

VERY_WIDE = 4096
PIECE_BYTES = 8 * 2**20
PROCESS_BYTES = 180 * 10**6
"""The interpreter and its libraries, on top of the workers' budgets."""
_ARROW_BYTES = 120 * 10**6
_TILE_BYTES = 2**20
_PANEL_BYTES = 256 * 2**20
_SUBSPACE_COPIES = 12
_BLOCKS_PER_SAMPLED, _FEWEST_SAMPLED, _MOST_SAMPLED = 64, 4, 16


def projection_tile_rows(features: int) -> int:
    return min(max(_TILE_BYTES // (4 * features), 64), 4096)


def sample_rows(features: int) -> int:
    """How many rows stand for a fit or a batch when their distributions are compared."""
    return min(max(2**21 // features, 128), 2048)


@dataclass(frozen=True)
class Layout:
    """What the planner needs to know of a source."""

    rows: int
    features: int
    row_bytes: int
    """Of one row while it is being worked on, copies and carried columns included."""
    chunk_rows: int = 1
    """Rows that can only be decoded together."""
    decode_bytes: int = 0
    """What a read needs whatever its length."""
    groups: Sequence[Sequence[int]] | None = None
    """For a source that streams: the edges of each file's row groups, as rows of the source."""
    remote: bool = False
    is_single: bool = False
    """Whether float32 products may be tried."""
    restageable: bool = False
    """Whether it can be copied into shorter chunks."""


@dataclass(frozen=True)
class Machine:
    """Where the workers run: this host, or a whole cluster."""

    cores: int
    memory: int
    process_bytes: int = 0
    """What each worker costs before it has any work, if it is a process of its own."""
    is_shared: bool = False
    """Whether the number of workers is someone else's to choose."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    solver: Solver | None
    """None when there is nothing to fit."""
    components: int
    """The most that can be kept."""
    batch_rows: int
    """Rows decoded at a time. A block of an array is one batch; a block of a table streams."""
    budget: int
    is_chain: bool = False
    """Merge each summary into one running total, so that few are alive, instead of up a tree."""
    single: bool = False
    """Multiply in float32."""
    reason: str = ""
    workers: int = 1
    process_bytes: int = 0
    lanes: int = 1
    """Blocks that each worker has in hand, so that one is fetched while another is computed."""

    @property
    def edges(self) -> Sequence[int]:
        """Block i is rows edges[i]:edges[i + 1]."""
        if self.layout.groups is None:
            return [*range(0, self.layout.rows, self.batch_rows), self.layout.rows]
        edges = [0]
        for file in self.layout.groups:
            for edge in file[1:]:
                if edge - edges[-1] >= self.batch_rows or edges[-1] < edge == file[-1]:
                    edges.append(edge)
        return edges

    def edges_from(self, row: int, chunk_rows: int) -> Sequence[int]:
        """`edges` from `row` on, moved so that no stored chunk of `chunk_rows` has two writers."""
        later = (edge for edge in self.edges if edge > row)
        moved = (min(-(-edge // chunk_rows) * chunk_rows, self.layout.rows) for edge in later)
        return list(dict.fromkeys([row - row % chunk_rows, *moved]))

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def sampled_blocks(self) -> Sequence[int]:
        """Blocks from across the source, on which to try this plan before a pass that may fail.

        There are none unless that costs little beside the pass.
        """
        blocks = self.blocks
        count = min(blocks // _BLOCKS_PER_SAMPLED, _MOST_SAMPLED)
        is_cheap = self.layout.features <= VERY_WIDE and not self.restages
        if self.solver != "covariance" or count < _FEWEST_SAMPLED or not is_cheap:
            return []
        return [(2 * place + 1) * blocks // (2 * count) for place in range(count)]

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

    @property
    def tile_rows(self) -> int:
        """Rows centred and multiplied at a time: enough to outweigh adding up the product."""
        width = self.layout.features
        if self.solver in ("gram", "randomized"):
            return min(self.batch_rows, max(128, projection_tile_rows(width)))
        per_feature = 16 if self.solver == "tsqr" else 4
        return min(self.batch_rows, max(2048, min(per_feature * width, 8192)))

    def piece_rows(self, columns: int) -> int:
        """Rows of results in one stored chunk or file. For an array it divides a block."""
        most = max(1, PIECE_BYTES // max(8 * columns, 64))
        if self.layout.groups is not None or self.batch_rows >= self.layout.rows:
            return min(most, self.batch_rows)
        fewest = math.ceil(self.batch_rows / most)
        pieces = next((n for n in range(fewest, 8 * fewest) if self.batch_rows % n == 0), 1)
        return self.batch_rows // pieces

    @property
    def capacity(self) -> int:
        """The most vectors of d values that a wide solver can work on within the budget."""
        return min(
            self.budget // (_SUBSPACE_COPIES * 8 * self.layout.features), self.layout.features
        )

    @property
    def vectors_per_pass(self) -> int:
        return max(1, min(self.capacity // 2, 512))

    @property
    def panel_columns(self) -> int:
        """For the Gram matrix: how many columns a task holds, over all the rows."""
        rows, width = self.layout.rows, self.layout.features
        fewest = math.ceil(8 * rows * width / min(_PANEL_BYTES, self.budget // 3))
        panels = max(fewest, rows // 600)
        return math.ceil(width / (panels + panels % 2 * (panels > 1)))

    @property
    def passes(self) -> int:
        """Over the rows, the last to project. For the randomized solver, the usual number."""
        if self.solver == "gram":
            return 3 + math.ceil(self.layout.features / self.panel_columns)
        return 9 if self.solver == "randomized" else 2

    @property
    def summary_bytes(self) -> int:
        rows, width = self.layout.rows, self.layout.features
        if self.solver == "gram":
            return 8 * rows * rows
        if self.solver == "randomized":
            return 8 * width * min(self.vectors_per_pass, self._vectors)
        size = 8 * width * (min(width, rows) if self.solver == "tsqr" else width)
        return size * 3 // 2 if self.single else size

    @property
    def _vectors(self) -> int:
        return min(self.components + max(16, self.components // 4), self.capacity)

    @property
    def _rows(self) -> int:
        return min(self.batch_rows, self.layout.rows)

    @property
    def _reading_bytes(self) -> int:
        layout = self.layout
        return layout.decode_bytes + self._rows * (layout.row_bytes + layout.features)

    @property
    def _writing_bytes(self) -> int:
        piece = 8 * self.piece_rows(self.components) * self.components
        width = self.layout.features
        return 3 * piece + 16 * width * min(projection_tile_rows(width), self._rows)

    @property
    def _waiting_bytes(self) -> int:
        """Summaries that wait their turn to merge: one at each level of the tree."""
        layout = self.layout
        if self.is_chain or self.solver in (None, "gram"):
            return 0
        levels = math.ceil(layout.rows / self.batch_rows).bit_length()
        levels *= 1 if layout.groups is None else 2
        return self.summary_bytes * (
            1 if self.solver == "tsqr" and layout.rows < layout.features else levels
        )

    @property
    def _summarizing_bytes(self) -> int:
        layout, size = self.layout, self.summary_bytes
        tile = 8 * min(self.tile_rows, self._rows) * layout.features
        if self.solver == "gram":
            loadings = 8 * layout.features * min(self.vectors_per_pass, self._vectors)
            levels = math.ceil(layout.rows / self.batch_rows).bit_length()
            return tile + max(
                8 * layout.rows * self.panel_columns + 4 * size, (levels + 3) * loadings
            )
        tiles, summaries = {
            None: (0, 0),
            "randomized": (1, 3),
            "tsqr": (4, 8),
            "covariance": (1.5 if self.single else 1, 4),
        }[self.solver]
        return int(tiles * tile + summaries * size)

    @property
    def _decomposing_bytes(self) -> int:
        return 0 if self.solver in (None, "randomized") else 6 * self.summary_bytes

    @property
    def worker_bytes(self) -> int:
        """The predicted peak of one worker, over every stage."""
        fitting = max(self._summarizing_bytes + self._waiting_bytes, self._decomposing_bytes)
        return self.lanes * (self._reading_bytes + max(fitting, self._writing_bytes))

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the whole run."""
        layout, tasks = self.layout, self.workers * self.lanes
        # Workers share the upper levels of the tree, and only one decomposes.
        summarizing = tasks * self._summarizing_bytes + (tasks + 1) * self._waiting_bytes // 2
        working = max(summarizing, self._decomposing_bytes, tasks * self._writing_bytes)
        vectors = (
            _SUBSPACE_COPIES * self._vectors if self.solver == "randomized" else 6 * self.components
        )
        sampled = 3 * min(sample_rows(layout.features), layout.rows) // 2
        libraries = PROCESS_BYTES + _ARROW_BYTES * (layout.groups is not None)
        held = tasks * self._reading_bytes + 8 * layout.features * max(vectors, sampled)
        return libraries + self.workers * self.process_bytes + held + working
