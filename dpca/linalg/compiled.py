"""A sparse matrix times many vectors. Unlike SciPy's loop, this one is vectorized.

It adds in the same order, so the result is the same with and without Numba.
"""

from numba import njit

from dpca.linalg.products import Array


@njit(nogil=True)  # type: ignore[untyped-decorator]
def add_product(
    data: Array, indices: Array, indptr: Array, given: Array, out: Array, transposed: bool
) -> None:
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            column, value = indices[at], data[at]
            source, target = (
                given[row if transposed else column],
                out[column if transposed else row],
            )
            for vector in range(len(target)):
                target[vector] += value * source[vector]
