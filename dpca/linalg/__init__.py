"""Array mathematics: a block of rows becomes a small summary, and summaries merge."""

from dpca.linalg.factors import varimax
from dpca.linalg.krylov import Estimate, Subspace
from dpca.linalg.products import add_outer
from dpca.linalg.profile import Counts, Marginals, chance_distance
from dpca.linalg.rows import Array, Mean, Rows
from dpca.linalg.sample import Sample
from dpca.linalg.single import AUDIT_EVERY, SingleMoments
from dpca.linalg.spectrum import (
    ROUNDING,
    Columns,
    Spectrum,
    is_single,
    orient,
    reaching,
    svd_rounding,
    tolerance,
)
from dpca.linalg.summaries import Diagonal, Moments, Summary, Triangle

__all__ = [
    "AUDIT_EVERY",
    "ROUNDING",
    "Array",
    "Columns",
    "Counts",
    "Diagonal",
    "Estimate",
    "Marginals",
    "Mean",
    "Moments",
    "Rows",
    "Sample",
    "SingleMoments",
    "Spectrum",
    "Subspace",
    "Summary",
    "Triangle",
    "add_outer",
    "chance_distance",
    "is_single",
    "orient",
    "reaching",
    "svd_rounding",
    "tolerance",
    "varimax",
]
