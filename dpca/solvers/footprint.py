"""The memory that projecting takes. Every solver's plan includes it."""

from __future__ import annotations

from functools import partial

from dpca.drift.profile import sample_size
from dpca.engine import Demand, Footprint, Machine, Plan, make_plan
from dpca.linalg import cached_tile_rows
from dpca.settings import ReadSettings
from dpca.sources import Layout

WIDE = 1000
VERY_WIDE = 4096


def rows_to_summarize(layout: Layout) -> int:
    """Give the rows of a batch at which multiplying it by itself outweighs merging the result."""
    return min(4 * layout.features, 8192)


def rows_to_multiply(layout: Layout) -> int:
    """Give enough rows for a batch that is multiplied by vectors, and not by itself."""
    return 512 if layout.features > VERY_WIDE else rows_to_summarize(layout)


def plan_projecting(layout: Layout, columns: int, settings: ReadSettings, machine: Machine) -> Plan:
    """Plan a run that fits nothing, and writes so many `columns` of results."""
    footprint = partial(projecting_footprint, columns=columns)
    demand = Demand(footprint, rows_to_multiply(layout), "the results")
    return make_plan(layout, demand, settings, machine)


def projecting_footprint(plan: Plan, columns: int) -> Footprint:
    """Predict the memory for writing so many `columns` of results."""
    width = max(plan.layout.width, 1)
    tile_values = width * min(cached_tile_rows(width), plan.rows_at_once)
    sampled_rows = 3 * min(sample_size(width), plan.layout.rows) // 2
    if plan.layout.is_sparse:
        tile_values = 8 * width
        sampled_rows = min(sampled_rows, 2**22 // width)
    return Footprint(
        writing=24 * plan.piece_rows(columns) * columns + 16 * tile_values,
        held=8 * width * max(6 * columns, sampled_rows),
    )
