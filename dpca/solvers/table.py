"""Every solver, by name."""

from dpca.errors import InputError, suggestion
from dpca.solvers.base import Solver
from dpca.solvers.covariance import Covariance, Tsqr
from dpca.solvers.gram import Gram
from dpca.solvers.randomized import Randomized

SOLVERS: list[type[Solver]] = [Gram, Covariance, Tsqr, Randomized]


def named(name: str) -> list[type[Solver]]:
    """Those that a `solver` setting allows."""
    if found := [solver for solver in SOLVERS if name in ("auto", solver.name)]:
        return found
    names = ["auto", *(solver.name for solver in SOLVERS)]
    raise InputError(
        f"Setting solver is {name!r}: should be one of {', '.join(map(repr, names))}."
        f"{suggestion(name, names)}"
    )
