"""All the eigenvalues of a symmetric matrix, and as many eigenvectors as they show to be needed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dpca.linalg.products import Array

Needed = Callable[[Array], int]
"""Given all the eigenvalues, this says how many vectors are needed."""

_PARTIAL_SIZES = range(1400, 5000)
"""SciPy finds just the needed vectors of a matrix of these sizes.

Below, importing it takes longer than it saves. Above, it would hold the GIL for too long.
"""


def eigenpairs(matrix: Array, needed: Needed) -> tuple[Array, Array]:
    """Give the values, largest first and none negative, and vectors as rows. It spoils `matrix`."""
    size = len(matrix)
    if size not in _PARTIAL_SIZES:
        values, vectors = np.linalg.eigh(matrix)
        return np.maximum(values[::-1], 0), vectors.T[::-1]

    from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

    # Reduce it to a tridiagonal matrix, solve that, and turn only the needed vectors back.
    unit = matrix.diagonal().max() or 1
    matrix /= unit
    reflectors, *tridiagonal, factors, _ = lapack.dsytrd(matrix.T, True, 64 * size, True)
    values = unit * np.maximum(eigvalsh_tridiagonal(*tridiagonal, lapack_driver="sterf")[::-1], 0)
    count = min(needed(values), size)
    if count > size // 4:
        _, vectors = eigh_tridiagonal(*tridiagonal)
    else:
        leading = {"select": "i", "select_range": (size - count, size - 1)}
        _, vectors = eigh_tridiagonal(*tridiagonal, **leading, lapack_driver="stemr")
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], factors, vectors[1:], 128 * size)[0]
    return values, vectors.T[::-1]
