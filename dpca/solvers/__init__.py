"""From passes over a source to a model that keeps the accuracy promise, or a `Shortfall`."""

from dpca.solvers.choice import Needs, candidates, falling_back
from dpca.solvers.finishing import add_rows, finished_model, point_out, sample_size, with_sample
from dpca.solvers.matching import count_matches, in_cells, select
from dpca.solvers.recall import by_recall
from dpca.solvers.refusals import check_shape
from dpca.solvers.selection import Selection
from dpca.solvers.solver import Shortfall, Solver, plan_projecting
from dpca.solvers.summarizing import Statistics, without_rows
from dpca.solvers.table import named

__all__ = [
    "Needs",
    "Selection",
    "Shortfall",
    "Solver",
    "Statistics",
    "add_rows",
    "by_recall",
    "candidates",
    "check_shape",
    "count_matches",
    "falling_back",
    "finished_model",
    "in_cells",
    "named",
    "plan_projecting",
    "point_out",
    "sample_size",
    "select",
    "with_sample",
    "without_rows",
]
