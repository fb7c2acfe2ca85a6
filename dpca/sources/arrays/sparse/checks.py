"""SciPy follows an index without looking at it, so each is checked before it gets there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Sparse, csr, float_dtype

BAND = 1024
"""The number of values is averaged over so many rows, which also share a fingerprint."""


def broken(label: str, fault: str) -> InputError:
    return InputError(f"{label} is not a valid sparse matrix: {fault}. Write it again.")


def check_ends(label: str, ends: Array, first: int, count: int, line: str) -> None:
    """Check `ends`, which are indptr from the row or column `first` on, against `count` values."""
    wrong = (ends[1:] < ends[:-1]) | (ends[1:] > count) | (ends[:-1] < 0)
    wrong[:1] |= first == 0 and ends[0] != 0
    if wrong.any():
        at = int(wrong.argmax())
        fault = f"gives {line} {first + at} the values {ends[at]} to {ends[at + 1]} of {count}"
        raise broken(label, f"its indptr {fault}")


def check_indices(label: str, lines: Sparse, first: int, line: str) -> None:
    indices = lines.indices
    if len(indices) and indices.view(indices.dtype.str.replace("i", "u")).max() >= lines.width:
        at = np.argmax((indices < 0) | (indices >= lines.width))
        where = f"{line} {first + lines.row_of(np.array(at))}"
        raise broken(label, f"{where} has the index {indices[at]}, outside 0 to {lines.width - 1}")


def as_csr(matrix: Any, label: str) -> Any:
    """Convert any of SciPy's formats to CSR, and check it."""
    if matrix.ndim != 2:
        raise InputError(f"{label} is sparse with the shape {matrix.shape}. Make it a matrix.")
    if matrix.format in ("csr", "csc"):
        is_csr = matrix.format == "csr"
        line = "row" if is_csr else "column"
        lines, width = matrix.shape if is_csr else matrix.shape[::-1]
        if len(matrix.indptr) != lines + 1:
            raise broken(label, f"its indptr has {len(matrix.indptr)} entries for {lines} {line}s")
        check_ends(label, matrix.indptr, 0, min(len(matrix.data), len(matrix.indices)), line)
        check_indices(label, replace(Sparse.of(matrix), width=width)[:], 0, line)
        return matrix.tocsr()
    try:
        if matrix.format == "bsr":
            matrix = matrix.copy()
            matrix.check_format()
        matrix = matrix.tocoo() if matrix.format != "coo" else matrix
        # Repeats add up, which short integers cannot hold.
        kind = bool if matrix.dtype == bool else float_dtype(matrix.dtype)
        return csr((matrix.data.astype(kind, copy=False), matrix.coords), shape=matrix.shape)
    except ValueError as error:
        raise broken(label, str(error)) from None


def pieces_of(slab: Any) -> Iterator[Sparse]:
    """Give a slab as sparse matrices, whatever it came as."""
    if isinstance(slab, np.ndarray):
        slab = csr(slab.astype(float_dtype(slab.dtype), copy=False))
    for piece in slab if isinstance(slab, Iterator) else [Sparse.of(slab.tocsr())[:]]:
        yield replace(piece, data=piece.data.astype(float_dtype(piece.dtype), copy=False))
