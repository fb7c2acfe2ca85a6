"""Which solvers to try, and falling back from one to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from dpca.engine import Machine
from dpca.errors import AccuracyError, InputError
from dpca.monitor import monitor
from dpca.settings import FitSettings
from dpca.solvers.base import VERY_WIDE, WHOLE_SPECTRUM, Shortfall, Solver
from dpca.solvers.table import named
from dpca.sources import Layout

T = TypeVar("T")


class Fallbacks(NamedTuple):
    """What a source has made a fit fall back to. Trying less again would likely waste a pass."""

    float64: bool = False
    solver: str | None = None

    def after(self, first: Solver, last: Solver) -> Fallbacks:
        return Fallbacks(
            self.float64 or (first.float32 and not last.float32),
            self.solver if last.name == first.name else last.name,
        )


def candidates(
    layout: Layout, settings: FitSettings, machine: Machine, needs: Fallbacks
) -> list[Solver]:
    """The solvers to try in turn, cheapest first."""
    layout = replace(layout, is_single=layout.is_single and not needs.float64)
    kinds = [
        kind for kind in named(settings.solver) if settings.solver != "auto" or kind.suits(layout)
    ]
    if settings.selection in WHOLE_SPECTRUM:
        # Recall is measured on the axes themselves, of which gram makes only those that it keeps.
        kinds = [k for k in kinds if (k.is_incremental if settings.recall else k.is_exact)]
    if not kinds:
        raise InputError(
            f"`{settings.selection}` needs all the components, which the {settings.solver} solver "
            "does not find. Leave out `solver`, or give `components`."
        )
    solvers = []
    refusals = {}
    for kind in kinds:
        try:
            solvers.append(kind.planned(layout, settings, machine))
        except InputError as refusal:
            refusals[kind] = refusal
    if not solvers:
        raise refusals[min(kinds, key=lambda kind: kind.is_exact)]  # an iterative one needs least

    # An iterative result is less accurate, so it has to be much cheaper, or the only one that fits.
    handicap = 2 if layout.width > VERY_WIDE else math.inf
    solvers.sort(key=lambda solver: solver.cost() * (1 if solver.is_exact else handicap))
    first = solvers[0]
    rest = [solver for solver in solvers[1:] if solver.is_exact]
    for place, solver in enumerate(rest):
        if solver.name == needs.solver:
            return [replace(solver, reason="the last fit needed it"), *rest[place + 1 :]]
    first = replace(first, reason=_reason(first, bool(rest)))
    return [first.in_float32() if layout.is_single and settings.threshold != 1 else first, *rest]


def _reason(solver: Solver, has_others: bool) -> str:
    if solver.settings.solver != "auto":
        return "it was asked for"
    if solver.is_exact:
        is_wide = solver.shape[0] < solver.shape[1]
        return f"{'with fewer rows than features, ' * is_wide}it is the cheapest exact solver"
    return (
        "an exact solver would take far longer"
        if has_others
        else "no exact solver fits the memory budget"
    )


def falling_back(solvers: Sequence[Solver], attempt: Callable[[Solver, bool], T], label: str) -> T:
    """The first `attempt` without a `Shortfall`. It is told whether its solver is the last."""
    solver, *rest = solvers
    while True:
        try:
            return attempt(solver, not (solver.float32 or rest))
        except Shortfall as error:
            reason = error.reason
            advice = error.advice
            of_float32 = error.of_float32
        if of_float32 and solver.float32:
            solver = replace(solver, float32=False)
            change = "float64"
        elif rest:
            solver = replace(rest.pop(0), reason=reason)
            change = None
        else:
            raise AccuracyError(f"In {label}, {reason}. {advice}")
        monitor().note(f"Falling back to {change or solver.name}: {reason}.")
