"""From passes over a source to a model that keeps the accuracy promise, or a `Shortfall`."""

from dpca.solvers.base import Shortfall, Solver
from dpca.solvers.choose import Fallbacks, SolverQueue, candidates, named
from dpca.solvers.finalize import finished_model, point_out, profile_sample_size, with_sample
from dpca.solvers.footprint import plan_projecting
from dpca.solvers.incremental import add_rows
from dpca.solvers.recall import by_recall
from dpca.solvers.refusals import check_shape
from dpca.solvers.row_filter import RowFilter, count_matches, filter_for
from dpca.solvers.statistics import Statistics

__all__ = [
    "Fallbacks",
    "RowFilter",
    "Shortfall",
    "Solver",
    "SolverQueue",
    "Statistics",
    "add_rows",
    "by_recall",
    "candidates",
    "check_shape",
    "count_matches",
    "filter_for",
    "finished_model",
    "named",
    "plan_projecting",
    "point_out",
    "profile_sample_size",
    "with_sample",
]
