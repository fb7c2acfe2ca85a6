"""Shape, chunks and budget in; block edges, solver and memory out. Integers only, no I/O."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dpca.errors import InputError, byte_size
from dpca.settings import ReadSettings

Solver = Literal["covariance", "tsqr"]

BLOCK_BYTES = 16 * 2**20
PIECE_BYTES = 8 * 2**20
PROCESS_BYTES = 150 * 10**6
"""The interpreter and its libraries, on top of the workers' budgets."""
_TILE_BYTES = 2 * 2**20
_SMALLEST_BATCH_BYTES = 2**16
_MOST_REREADS = 64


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
    """How a source is cut up and what that costs."""

    layout: Layout
    solver: Solver | None
    """None when there is nothing to fit."""
    components: int
    """The most that can be kept."""
    batch_rows: int
    """Rows decoded at a time. A block of an array is one batch; a block of a table streams."""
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

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def decodes(self) -> int:
        """How many times a pass decodes a stored chunk, at most."""
        chunk_rows = min(self.layout.chunk_rows, self.layout.rows)
        if self.batch_rows % chunk_rows == 0 or self.batch_rows >= self.layout.rows:
            return 1
        straddles = chunk_rows % self.batch_rows != 0 and chunk_rows < self.layout.rows
        return math.ceil(chunk_rows / self.batch_rows) + straddles

    @property
    def tile_rows(self) -> int:
        width = self.layout.features
        if self.solver == "tsqr":
            return min(self.batch_rows, max(2048, 16 * width))
        return min(self.batch_rows, max(1024, min(_TILE_BYTES // (8 * width), 8192)))

    def piece_rows(self, components: int) -> int:
        """Rows of scores in one stored chunk or file. For an array it divides a block."""
        most = max(1, PIECE_BYTES // max(8 * components, 64))
        if self.layout.groups is not None or self.batch_rows >= self.layout.rows:
            return min(most, self.batch_rows)
        fewest = math.ceil(self.batch_rows / most)
        pieces = next((n for n in range(fewest, 8 * fewest) if self.batch_rows % n == 0), 1)
        return self.batch_rows // pieces

    def edges_from(self, row: int, chunk_rows: int) -> Sequence[int]:
        """`edges` from `row` on, moved so that no stored chunk of `chunk_rows` has two writers."""
        later = (edge for edge in self.edges if edge > row)
        moved = (min(-(-edge // chunk_rows) * chunk_rows, self.layout.rows) for edge in later)
        return list(dict.fromkeys([row - row % chunk_rows, *moved]))

    @property
    def summary_bytes(self) -> int:
        width = self.layout.features
        return 8 * width * (min(width, self.layout.rows) if self.solver == "tsqr" else width)

    @property
    def worker_bytes(self) -> int:
        """The predicted peak of one worker, over both passes."""
        layout, rows = self.layout, min(self.batch_rows, self.layout.rows)
        reading = layout.decode_bytes + rows * (layout.row_bytes + layout.features)
        tile = 8 * min(self.tile_rows, rows) * layout.features
        piece = 8 * self.piece_rows(self.components) * self.components
        working = tile + 4 * piece + 16 * self.components * layout.features
        if self.solver is not None:
            # One summary waits at each level of the merge tree. A merge, or the final
            # decomposition, works on up to six more.
            batches = math.ceil(layout.rows / self.batch_rows)
            levels = batches.bit_length() * (1 if layout.groups is None else 2)
            if self.solver == "tsqr":
                tile, levels = 4 * tile, min(levels + 2, 2 + layout.rows // layout.features)
            working = max(working, tile + (levels + 6) * self.summary_bytes)
        return self.lanes * (reading + working)

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the whole run."""
        return PROCESS_BYTES + self.workers * (self.worker_bytes + self.process_bytes)


def first_solver(layout: Layout, asked: str) -> tuple[Solver, str]:
    """The solver to try first, and why."""
    if asked == "covariance":
        return "covariance", "it was asked for"
    if asked == "tsqr":
        return "tsqr", "it was asked for"
    if 2 * layout.rows < layout.features:
        return "tsqr", "with so few rows, its factor is smaller than the covariance"
    return "covariance", "it is the cheapest exact solver"


def make_plan(
    layout: Layout,
    solver: Solver | None,
    components: int | None,
    settings: ReadSettings,
    machine: Machine,
) -> Plan:
    """The plan with the largest batches, up to the tuned size, that fit the budget.

    Blocks never depend on the number of workers, and so neither do the bits of the result.
    """
    most = min(layout.features, components or layout.rows)
    candidates = [Plan(layout, solver, most, rows) for rows in _batch_sizes(layout)]
    room = machine.memory * 3 // 4 - PROCESS_BYTES
    # Without a budget, a job too large for one core's share takes fewer workers.
    budgets = (
        [room // machine.cores, room][: 2 - machine.is_shared]
        if settings.memory is None
        else [settings.memory]
    )
    fitting = ((b, plan) for b in budgets for plan in candidates if plan.worker_bytes <= b)
    if (found := next(fitting, None)) is None:
        raise InputError(_too_large(min(candidates, key=lambda p: p.worker_bytes), budgets[-1]))
    budget, plan = found

    affordable = max(1, room // (plan.worker_bytes + machine.process_bytes))
    workers = min(settings.workers or min(machine.cores, affordable), plan.blocks)
    if machine.is_shared:
        workers, affordable = machine.cores, 0
    if workers * plan.worker_bytes > machine.memory:
        raise InputError(
            f"{workers} workers would need {byte_size(workers * plan.worker_bytes)}, and there "
            f"is {byte_size(machine.memory)}. Lower --workers or --memory."
        )
    lanes = min(3, budget // plan.worker_bytes, affordable // workers) if layout.remote else 1
    return replace(plan, workers=workers, process_bytes=machine.process_bytes, lanes=max(1, lanes))


def _batch_sizes(layout: Layout) -> list[int]:
    """Batch lengths from the best to the smallest: whole chunks first, then parts of one."""
    chunk_rows = layout.chunk_rows
    # Enough rows that summarizing them outweighs merging their summary.
    wanted = max(BLOCK_BYTES // layout.row_bytes, 4 * layout.features)
    sizes = [max(1, wanted // chunk_rows) * chunk_rows]
    smallest = max(
        1, _SMALLEST_BATCH_BYTES // layout.row_bytes, min(chunk_rows, layout.rows) // _MOST_REREADS
    )
    while sizes[-1] >= 2 * smallest:
        chunks = sizes[-1] // chunk_rows
        sizes.append(chunks // 2 * chunk_rows if chunks > 1 else math.ceil(sizes[-1] / 2))
    return sizes


def _too_large(plan: Plan, budget: int) -> str:
    layout, need = plan.layout, plan.worker_bytes
    causes = {
        f"the {plan.solver} summaries of {layout.features:,} features": (
            plan.summary_bytes * 6 if plan.solver else 0
        ),
        "decoding the stored chunks": layout.decode_bytes + plan.batch_rows * layout.row_bytes,
    }
    return (
        f"This job needs {byte_size(need)} per worker, mostly for "
        f"{max(causes, key=causes.__getitem__)}, and the budget is {byte_size(budget)}. "
        f"Run it with --memory {byte_size(need * 1.06 + 1000)} where that much is free."
    )
