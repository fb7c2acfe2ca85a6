"""Array mathematics: a block of rows becomes a small summary, and summaries merge."""

from dpca.linalg.profile import Counts, chance_distance, quantile_cuts
from dpca.linalg.rows import Array, Mean, Rows
from dpca.linalg.sample import Sample
from dpca.linalg.spectrum import ROUNDING, Spectrum, orient, tolerance
from dpca.linalg.summaries import SUMMARIES, Moments, Summary, Triangle

__all__ = [
    "ROUNDING",
    "SUMMARIES",
    "Array",
    "Counts",
    "Mean",
    "Moments",
    "Rows",
    "Sample",
    "Spectrum",
    "Summary",
    "Triangle",
    "chance_distance",
    "orient",
    "quantile_cuts",
    "tolerance",
]
