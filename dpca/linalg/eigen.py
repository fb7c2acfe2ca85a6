"""All the eigenvalues of a symmetric matrix, and as many eigenvectors as they show to be needed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dpca.linalg.products import Array

Needed = Callable[[Array], int]
"""Given all the values, how many vectors."""

_PARTIAL_SIZES = range(1400, 5000)
"""Below, importing SciPy takes longer than it saves. Above, it would hold the GIL for too long."""


def eigenpairs(matrix: Array, needed: Needed) -> tuple[Array, Array]:
    """Largest first, none negative, and the vectors as rows. It may overwrite `matrix`."""
    if (size := len(matrix)) not in _PARTIAL_SIZES:
        values, vectors = np.linalg.eigh(matrix)
        return np.maximum(values[::-1], 0), vectors.T[::-1]

    from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

    matrix /= (unit := matrix.diagonal().max() or 1)
    reflectors, *tridiagonal, factors, _ = lapack.dsytrd(matrix.T, True, 64 * size, True)
    values = unit * np.maximum(eigvalsh_tridiagonal(*tridiagonal, lapack_driver="sterf")[::-1], 0)
    if (count := min(needed(values), size)) > size // 4:
        vectors = eigh_tridiagonal(*tridiagonal)[1]
    else:
        leading = {"select": "i", "select_range": (size - count, size - 1)}
        vectors = eigh_tridiagonal(*tridiagonal, **leading, lapack_driver="stemr")[1]
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], factors, vectors[1:], 128 * size)[0]
    return values, vectors.T[::-1]
