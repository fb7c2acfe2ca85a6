"""A SciPy matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dpca.linalg import Sparse
from dpca.sources.arrays.sparse.checks import BAND, as_csr
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.layout import stored_per_row


class SparseInMemory(StoredArray):
    def __init__(self, matrix: Any, label: str) -> None:
        self.label = label
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        self.chunks = (1, 1)
        self._matrix = as_csr(matrix, label)
        self._rows: dict[int, Sparse] = {}

    def _along(self, axis: int) -> Sparse:
        if axis not in self._rows:
            self._rows[axis] = Sparse.of(self._matrix.T.tocsr() if axis else self._matrix)
        return self._rows[axis]

    def stored(self, axis: int) -> int:
        ends = self._along(axis).indptr
        return stored_per_row(np.diff(ends[::BAND], append=ends[-1]) / min(BAND, len(ends)))

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        return partial(iter, [self._along(axis)[start:stop]])
