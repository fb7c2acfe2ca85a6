"""From passes over a source to a spectrum that keeps the accuracy promise, or a `Shortfall`."""

from dpca.solvers import exact, gram, randomized
from dpca.solvers.common import Shortfall, Solution, check_shape, column_means, describe_columns

SOLVERS = {
    "covariance": exact.solve,
    "tsqr": exact.solve,
    "gram": gram.solve,
    "randomized": randomized.solve,
}

__all__ = ["SOLVERS", "Shortfall", "Solution", "check_shape", "column_means", "describe_columns"]
