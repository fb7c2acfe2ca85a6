"""A sparse matrix times many vectors. Unlike SciPy's loop, this one is vectorized.

It adds in the same order, so the result is the same with and without Numba.
"""

from numba import njit

from dpca.linalg.products import Array


@njit(nogil=True)  # type: ignore[untyped-decorator]
def add_product(
    data: Array, rows: Array, indptr: Array, by_row: Array, by_column: Array, transposed: bool
) -> None:
    """Add a CSC matrix times `by_column` to `by_row`, or if `transposed`, the reverse."""
    for column in range(len(indptr) - 1):
        for at in range(indptr[column], indptr[column + 1]):
            row = rows[at]
            value = data[at]
            if transposed:
                for vector in range(by_row.shape[1]):
                    by_column[column, vector] += value * by_row[row, vector]
            else:
                for vector in range(by_row.shape[1]):
                    by_row[row, vector] += value * by_column[column, vector]
