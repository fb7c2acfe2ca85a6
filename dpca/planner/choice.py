"""Which solver to use, and the largest blocks that fit the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dpca.errors import InputError, byte_size
from dpca.planner.plan import PROCESS_BYTES, VERY_WIDE, Layout, Machine, Plan, Solver
from dpca.settings import FitSettings, ReadSettings

BLOCK_BYTES = 16 * 2**20
SINGLE_FROM_VALUES = 2**25
"""Below this many values, float32 products would save too little to matter."""
_LARGEST_DEFAULT_BATCH_BYTES = 512 * 2**20
_SMALLEST_BATCH_BYTES = 2**16
_MOST_REREADS = 64
_WIDE = 1000
_READ_COST = 60
"""Decoding and centring one value takes about as long as this many multiplications."""


@dataclass(frozen=True)
class Needs:
    """The steps up that a source has needed. Trying less again would likely waste a pass."""

    float64: bool = False
    solver: Solver | None = None

    def after(self, tried: Plan, sufficient: Plan) -> Needs:
        return Needs(
            self.float64 or (tried.single and not sufficient.single),
            self.solver if sufficient.solver == tried.solver else sufficient.solver,
        )


def ladder(layout: Layout, settings: FitSettings, machine: Machine, needs: Needs) -> list[Plan]:
    """The plans to try in turn until one keeps the accuracy promise, cheapest first."""
    layout = replace(layout, is_single=layout.is_single and not needs.float64)
    exact: list[Solver] = ["covariance", "tsqr"]
    if 2 * layout.rows < layout.features:
        exact = ["tsqr"]
    if _WIDE <= layout.features > layout.rows:
        exact = ["gram", *exact]
    solvers = exact + ["randomized"] * (layout.features >= _WIDE)
    plans, refusals = [], []
    for solver in solvers if settings.solver == "auto" else [settings.solver]:
        try:
            plans.append(make_plan(layout, solver, settings.components, settings, machine))
        except InputError as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[-1 if layout.features >= _WIDE else 0]

    # An iterative result is less accurate, so it has to be much cheaper, or the only one that fits.
    handicap = 2 if layout.features > VERY_WIDE else math.inf
    plans.sort(
        key=lambda plan: _cost(plan, settings) * (handicap if plan.solver == "randomized" else 1)
    )
    plans = [plan for plan in plans if plan is plans[0] or plan.solver != "randomized"]
    for place, plan in enumerate(plans[1:], 1):
        if plan.solver == needs.solver:
            return [replace(plan, reason="the last fit needed it"), *plans[place + 1 :]]
    first = replace(plans[0], reason=_reason(plans, settings))
    may_be_single = layout.is_single and settings.threshold != 1
    is_large = layout.rows * layout.features >= SINGLE_FROM_VALUES
    if may_be_single and is_large and first.solver == "covariance":
        single = replace(first, single=True)
        if single.worker_bytes <= first.budget:
            return [single, first, *plans[1:]]
    return [replace(first, single=may_be_single and first.solver == "randomized"), *plans[1:]]


def _reason(plans: list[Plan], settings: FitSettings) -> str:
    if settings.solver != "auto":
        return "it was asked for"
    if plans[0].solver == "randomized":
        return (
            "an exact solver would take far longer"
            if plans[1:]
            else "no exact solver fits the memory budget"
        )
    if plans[0].solver == "covariance":
        return "it is the cheapest exact solver"
    return "with fewer rows than features, it is the cheapest exact solver"


def _cost(plan: Plan, settings: FitSettings) -> float:
    """Of the fit, in multiplications at the speed of a matrix product."""
    n, d = plan.layout.rows, plan.layout.features
    read, small = _READ_COST * n * d, min(n, d)
    if plan.solver == "covariance":
        return read + n * d * d + 10 * d**3
    if plan.solver == "tsqr":
        return read + 8 * n * d * small + 25 * small**2 * d
    if plan.solver == "gram":
        return (2 + math.ceil(d / plan.panel_columns)) * read + n * n * d + 10 * n**3
    vectors, passes = (settings.components + 16, 7) if settings.components else (128, 12)
    return read + passes * (read + (2 if plan.layout.is_single else 4) * n * d * vectors)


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
    room = machine.memory * 3 // 4 - PROCESS_BYTES
    budgets = [settings.memory or room // machine.cores]
    if settings.memory is None and not machine.is_shared:
        budgets.append(room)  # a job too large for one core's share takes fewer workers
    fitting = (_fitting(layout, solver, components, settings, budget) for budget in budgets)
    if (plan := next(filter(None, fitting), None)) is None:
        raise InputError(_too_large(layout, solver, components, settings, budgets[-1]))

    affordable = max(1, room // (plan.worker_bytes + machine.process_bytes))
    workers = min(
        settings.workers or min(machine.cores, affordable), max(plan.blocks, 2 * (solver == "gram"))
    )
    if machine.is_shared:
        workers, affordable = machine.cores, 0
    if workers * plan.worker_bytes > machine.memory:
        raise InputError(
            f"{workers} workers would need {byte_size(workers * plan.worker_bytes)}, and there is "
            f"{byte_size(machine.memory)}. Lower --workers or --memory."
        )
    lanes = min(3, plan.budget // plan.worker_bytes, affordable // workers) if layout.remote else 1
    return replace(plan, workers=workers, process_bytes=machine.process_bytes, lanes=max(1, lanes))


def _fitting(
    layout: Layout,
    solver: Solver | None,
    components: int | None,
    settings: ReadSettings,
    budget: int,
) -> Plan | None:
    for rows in _batch_sizes(layout, solver, settings):
        for is_chain in (False, True):
            plan = Plan(
                layout,
                solver,
                components or min(layout.features, layout.rows),
                rows,
                budget,
                is_chain,
            )
            if solver in ("gram", "randomized"):
                spare = min(8, layout.features - (components or 1)) * (solver == "randomized")
                if plan.capacity < (components or 1) + spare:
                    return None
                plan = replace(plan, components=min(plan.components, plan.capacity))
            # Smaller blocks that merge up a tree beat a chain, unless the summaries are large.
            is_usable = not is_chain or plan.summary_bytes > BLOCK_BYTES
            if is_usable and plan.worker_bytes <= budget:
                return plan
    return None


def _batch_sizes(layout: Layout, solver: Solver | None, settings: ReadSettings) -> Iterator[int]:
    """Batch lengths from the best to the smallest: whole chunks first, then parts of one."""
    chunk_rows = layout.chunk_rows
    # Enough rows that summarizing them outweighs merging their summary.
    wanted = BLOCK_BYTES * (1 if layout.groups is None else 3)  # a table row is held three times
    is_thin = layout.features > VERY_WIDE and solver not in ("covariance", "tsqr")
    enough = 512 if is_thin else min(4 * layout.features, 8192)
    size = max(1, max(wanted // layout.row_bytes, enough) // chunk_rows) * chunk_rows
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


def _too_large(
    layout: Layout,
    solver: Solver | None,
    components: int | None,
    settings: ReadSettings,
    budget: int,
) -> str:
    need = max(budget, 1000)
    while (plan := _fitting(layout, solver, components, settings, need)) is None:
        need = need * 11 // 10
    cause = "decoding the stored chunks"
    if solver and 2 * (layout.decode_bytes + plan.batch_rows * layout.row_bytes) < need:
        cause = f"the {solver} solver on {layout.features:,} features"
    return (
        f"This job needs {byte_size(need)} per worker, mostly for {cause}, and the budget is "
        f"{byte_size(budget)}. Run it with --memory {byte_size(need * 1.06 + 1000)} where that "
        "much is free."
    )
