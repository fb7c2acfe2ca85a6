"""From passes over a source to a model that keeps the accuracy promise, or a `Shortfall`."""

from dpca.solvers.base import Shortfall, Solver, plan_projecting
from dpca.solvers.choose import Fallbacks, candidates, falling_back
from dpca.solvers.finalize import add_rows, finished_model, point_out, sample_size, with_sample
from dpca.solvers.matching import count_matches, in_cells, select
from dpca.solvers.recall import by_recall
from dpca.solvers.refusals import check_shape
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics, without_rows
from dpca.solvers.table import named

__all__ = [
    "Fallbacks",
    "RowFilter",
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
