"""From passes over a source to a model that keeps the accuracy promise, or a `Shortfall`."""

from dpca.solvers.choice import Needs, candidates, falling_back
from dpca.solvers.finishing import add_rows, finished_model, point_out, with_profile
from dpca.solvers.refusals import check_shape
from dpca.solvers.solver import Shortfall, Solver, plan_projecting
from dpca.solvers.summarizing import Statistics, without_rows
from dpca.solvers.table import named

__all__ = [
    "Needs",
    "Shortfall",
    "Solver",
    "Statistics",
    "add_rows",
    "candidates",
    "check_shape",
    "falling_back",
    "finished_model",
    "named",
    "plan_projecting",
    "point_out",
    "with_profile",
    "without_rows",
]
