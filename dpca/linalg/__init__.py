"""Array mathematics: a block of rows becomes a small summary, and summaries merge."""

from dpca.linalg.eigen import eigenpairs
from dpca.linalg.factors import varimax
from dpca.linalg.filling import Filling
from dpca.linalg.float32 import AUDIT_EVERY, AUDITED_ROWS, Float32Moments
from dpca.linalg.krylov import Estimate, Subspace
from dpca.linalg.neighbours import NEAREST, Search
from dpca.linalg.products import Array, add_outer
from dpca.linalg.profile import Counts, Marginals, chance_distance, kuiper
from dpca.linalg.rows import Mean, Rows, Tile, cached_tile_rows, gram_tile_rows
from dpca.linalg.sample import Sample
from dpca.linalg.sparse import (
    MANY_LEVELS,
    SPARSE_COST,
    Sparse,
    csr,
    packed,
    row_sums,
    rows_of,
    unpacked,
)
from dpca.linalg.spectrum import (
    ROUNDING,
    ColumnStats,
    Spectrum,
    float_dtype,
    is_single,
    orient,
    reaching,
    svd_rounding,
    tolerance,
)
from dpca.linalg.summaries import Diagonal, Moments, Summary, Triangle

__all__ = [
    "AUDITED_ROWS",
    "AUDIT_EVERY",
    "MANY_LEVELS",
    "NEAREST",
    "ROUNDING",
    "SPARSE_COST",
    "Array",
    "ColumnStats",
    "Counts",
    "Diagonal",
    "Estimate",
    "Filling",
    "Float32Moments",
    "Marginals",
    "Mean",
    "Moments",
    "Rows",
    "Sample",
    "Search",
    "Sparse",
    "Spectrum",
    "Subspace",
    "Summary",
    "Tile",
    "Triangle",
    "add_outer",
    "cached_tile_rows",
    "chance_distance",
    "csr",
    "eigenpairs",
    "float_dtype",
    "gram_tile_rows",
    "is_single",
    "kuiper",
    "orient",
    "packed",
    "reaching",
    "row_sums",
    "rows_of",
    "svd_rounding",
    "tolerance",
    "unpacked",
    "varimax",
]
