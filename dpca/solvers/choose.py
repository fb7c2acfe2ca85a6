"""Which solvers there are, which to try, and falling back from one to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dpca.engine import Machine
from dpca.errors import AccuracyError, InputError, suggestion
from dpca.monitor import monitor
from dpca.settings import FitSettings
from dpca.solvers.base import WHOLE_SPECTRUM, Shortfall, Solver
from dpca.solvers.covariance import Covariance
from dpca.solvers.footprint import VERY_WIDE
from dpca.solvers.gram import Gram
from dpca.solvers.randomized import Randomized
from dpca.solvers.tsqr import Tsqr
from dpca.sources import Layout

SOLVERS: list[type[Solver]] = [Gram, Covariance, Tsqr, Randomized]


def named(name: str) -> list[type[Solver]]:
    """List the solvers that a `solver` setting allows."""
    if allowed := [solver for solver in SOLVERS if name in ("auto", solver.name)]:
        return allowed
    names = ["auto", *(solver.name for solver in SOLVERS)]
    raise InputError(
        f"Setting solver is {name!r}: should be one of {', '.join(map(repr, names))}."
        f"{suggestion(name, names)}"
    )


class Fallbacks(NamedTuple):
    """What a source has made a fit fall back to. Trying less again would likely waste a pass."""

    float64: bool = False
    solver: str | None = None

    def after(self, first: Solver, last: Solver) -> Fallbacks:
        """Add what a fit needed that began with the solver `first`, and ended with `last`."""
        return Fallbacks(
            float64=self.float64 or (first.float32 and not last.float32),
            solver=self.solver if last.name == first.name else last.name,
        )


def candidates(
    layout: Layout, settings: FitSettings, machine: Machine, fallbacks: Fallbacks
) -> list[Solver]:
    """List the solvers to try in turn, cheapest first."""
    if fallbacks.float64:
        layout = replace(layout, is_single=False)
    solvers = _planned(_able(layout, settings), layout, settings, machine)

    # An iterative result is less accurate, so it has to be much cheaper, or the only one that fits.
    handicap = 2 if layout.width > VERY_WIDE else math.inf
    solvers.sort(key=lambda solver: solver.cost() * (1 if solver.is_exact else handicap))
    first = solvers[0]
    rest = [solver for solver in solvers[1:] if solver.is_exact]
    for index, solver in enumerate(rest):
        if solver.name == fallbacks.solver:
            return [replace(solver, reason="the last fit needed it"), *rest[index + 1 :]]
    first = replace(first, reason=_reason(first, has_others=bool(rest)))
    if layout.is_single and settings.threshold != 1:
        first = first.in_float32()
    return [first, *rest]


def _able(layout: Layout, settings: FitSettings) -> list[type[Solver]]:
    """List the solvers that can find what the settings ask for."""
    kinds = named(settings.solver)
    if settings.solver == "auto":
        kinds = [kind for kind in kinds if kind.suits(layout)]
    if settings.recall:
        # Recall is measured on the axes themselves, of which gram makes only those that it keeps.
        kinds = [kind for kind in kinds if kind.is_incremental]
    elif settings.selection in WHOLE_SPECTRUM:
        kinds = [kind for kind in kinds if kind.is_exact]
    if not kinds:
        raise InputError(
            f"`{settings.selection}` needs all the components, which the {settings.solver} solver "
            "does not find. Leave out `solver`, or give `components`."
        )
    return kinds


def _planned(
    kinds: Sequence[type[Solver]], layout: Layout, settings: FitSettings, machine: Machine
) -> list[Solver]:
    """Plan each of those solvers that fits the memory budget."""
    solvers = []
    refusals = {}
    for kind in kinds:
        try:
            solvers.append(kind.planned(layout, settings, machine))
        except InputError as refusal:
            refusals[kind] = refusal
    if not solvers:
        raise refusals[min(kinds, key=lambda kind: kind.is_exact)]  # an iterative one needs least
    return solvers


def _reason(solver: Solver, *, has_others: bool) -> str:
    n, d = solver.shape
    if solver.settings.solver != "auto":
        return "it was asked for"
    if solver.is_exact and n < d:
        return "with fewer rows than features, it is the cheapest exact solver"
    if solver.is_exact:
        return "it is the cheapest exact solver"
    if has_others:
        return "an exact solver would take far longer"
    return "no exact solver fits the memory budget"


class SolverQueue:
    """This is the solver whose turn it is, and those that are left to fall back on."""

    def __init__(self, solvers: Sequence[Solver], source_label: str) -> None:
        self.first, *self._rest = solvers
        self.current = self.first
        self._source_label = source_label

    @property
    def is_at_the_last(self) -> bool:
        return not (self.current.float32 or self._rest)

    def fall_back(self, shortfall: Shortfall) -> None:
        """Go on to float64 or to the next solver, or fail if neither is left."""
        if shortfall.of_float32 and self.current.float32:
            self.current = replace(self.current, float32=False)
            change = "float64"
        elif self._rest:
            self.current = replace(self._rest.pop(0), reason=shortfall.reason)
            change = self.current.name
        else:
            raise AccuracyError(f"In {self._source_label}, {shortfall.reason}. {shortfall.advice}")
        monitor().note(f"Falling back to {change}: {shortfall.reason}.")
