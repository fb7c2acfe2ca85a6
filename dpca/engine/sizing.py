"""Choosing the largest blocks that fit the budget. Nothing here reads or writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dpca.engine.plan import PROCESS_BYTES, Footprint, Machine, Plan
from dpca.errors import InputError, byte_size
from dpca.settings import ReadSettings
from dpca.sources import Layout

BLOCK_BYTES = 16 * 2**20
_LARGEST_DEFAULT_BATCH_BYTES = 512 * 2**20
_SMALLEST_BATCH_BYTES = 2**16
_MOST_REREADS = 64


class Demand(NamedTuple):
    """This is what a job asks of a plan."""

    footprint: Callable[[Plan], Footprint | None]
    """This gives None if the job cannot run within that plan's budget at all."""
    rows: int
    """With so many rows in a batch, reducing them outweighs merging the result."""
    purpose: str


def make_plan(layout: Layout, demand: Demand, settings: ReadSettings, machine: Machine) -> Plan:
    """Give the plan with the largest batches, up to the tuned size, that fit the budget.

    Blocks never depend on the number of workers, and so neither do the bits of the result.
    """
    room = machine.memory * 3 // 4 - PROCESS_BYTES
    budgets = [settings.memory or room // machine.cores]
    if settings.memory is None and not machine.is_shared:
        budgets.append(room)  # a job too large for one core's share takes fewer workers
    fitting = (_fitting(layout, demand, settings, budget) for budget in budgets)
    if (plan := next(filter(None, fitting), None)) is None:
        raise _too_large(layout, demand, settings, budgets[-1])

    affordable = max(1, room // (plan.worker_bytes + machine.process_bytes))
    # Threads share the batches of a block, and processes do not.
    batches = 0 if machine.process_bytes else layout.rows // plan.batch_rows
    tasks = max(plan.blocks, batches, plan.footprint.fewest_tasks)
    workers = min(settings.workers or min(machine.cores, affordable), tasks)
    if machine.is_shared:
        workers = machine.cores
        affordable = 0
    if workers * plan.worker_bytes > machine.memory:
        raise InputError(
            f"{workers} workers would need {byte_size(workers * plan.worker_bytes)}, and there is "
            f"{byte_size(machine.memory)}. Lower `workers` or `memory`."
        )
    lanes = min(2, plan.budget // plan.worker_bytes, affordable // workers) if layout.remote else 1
    return replace(plan, workers=workers, process_bytes=machine.process_bytes, lanes=max(1, lanes))


def _fitting(layout: Layout, demand: Demand, settings: ReadSettings, budget: int) -> Plan | None:
    """Give the best plan for one worker within `budget`, or None."""
    for rows in _batch_sizes(layout, demand.rows, settings):
        for is_chain in (False, True):
            plan = Plan(layout, rows, budget, is_chain)
            if (footprint := demand.footprint(plan)) is None:
                return None
            # Smaller blocks that merge up a tree beat a chain, unless the results are large.
            is_usable = not is_chain or footprint.result > BLOCK_BYTES
            plan = replace(plan, footprint=footprint)
            if is_usable and plan.worker_bytes <= budget:
                return plan
    return None


def _batch_sizes(layout: Layout, enough: int, settings: ReadSettings) -> Iterator[int]:
    """Yield batch lengths from the best to the smallest: whole chunks, then parts of one."""
    chunk_rows = layout.chunk_rows
    wanted = BLOCK_BYTES * (3 if layout.is_table else 1)  # a table row is held three times
    if layout.in_memory:
        wanted *= 4  # a batch is only a view
    size = max(1, max(wanted // layout.row_bytes, enough) // chunk_rows) * chunk_rows
    if layout.in_memory and layout.rows * layout.row_bytes > BLOCK_BYTES // 8:
        size = math.ceil(layout.rows / (2 * math.ceil(layout.rows / size / 2)))  # in equal pairs
    smallest = max(1, _SMALLEST_BATCH_BYTES // layout.row_bytes)
    if not layout.restageable:
        smallest = max(smallest, min(chunk_rows, layout.rows) // _MOST_REREADS)
    largest = max(settings.memory or 0, _LARGEST_DEFAULT_BATCH_BYTES, 2 * layout.decode_bytes)
    while True:
        if min(size, layout.rows) * layout.row_bytes <= largest or size < 2 * smallest:
            yield size
        if size < 2 * smallest:
            return
        chunks = size // chunk_rows
        size = chunks // 2 * chunk_rows if chunks > 1 else math.ceil(size / 2)


def _too_large(layout: Layout, demand: Demand, settings: ReadSettings, budget: int) -> InputError:
    """Explain what budget the job needs, and what for."""
    need = max(budget, 1000)
    while (plan := _fitting(layout, demand, settings, need)) is None:
        need = need * 11 // 10
    is_reading = 2 * (layout.decode_bytes + plan.batch_rows * layout.row_bytes) >= need
    return InputError(
        f"This job needs {byte_size(need)} per worker, mostly for "
        f"{'decoding the stored chunks' if is_reading else demand.purpose}, and the budget is "
        f"{byte_size(budget)}. Run it with `memory={byte_size(need * 1.06 + 1000)!r}` where that "
        "much is free."
    )
