"""Whether a matrix of cells still holds counts, which scaling to a total and logging need."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Sparse
from dpca.sources.arrays.sparse.checks import pieces_of
from dpca.sources.arrays.sparse.compressed import Compressed
from dpca.sources.arrays.stored import StoredArray

_SAMPLED_LINES = 32
_FEWEST_TOTALS = 8
_LARGEST_LOGARITHM = 20
"""No count is so large that its logarithm, to any usual base, is beyond this."""


def require_counts(
    name: str, matrices: Mapping[str, Callable[[], StoredArray]], *, is_marked_logged: bool
) -> None:
    """Refuse the matrix `name` if it was logged or scaled before, and name one that was not.

    `is_marked_logged` is scanpy's note that it has logged some matrix of these cells. That is X,
    unless the name of a layer says otherwise.
    """
    matrix = matrices[name]()
    is_meant = not name.startswith("layers/") or "log" in name.lower()
    finding = _not_counts(_first_lines(matrix), is_marked_logged and is_meant)
    if not finding:
        return
    others = (other for other in matrices if other != name and not other.startswith("obsm/"))
    counts = next((other for other in others if _are_whole(_first_lines(matrices[other]()))), None)
    advice = "Give the counts, or fit without `normalize_total` and `log1p`"
    if counts:
        advice = f"Take the counts with `variable={counts.removeprefix('layers/')!r}`, or fit "
        advice += "without `normalize_total` and `log1p`"
    raise InputError(f"{matrix.label} is not counts: {finding}. {advice}.")


def _first_lines(matrix: StoredArray) -> Sparse:
    """Read the first cells, or the first genes of a matrix that is stored by those."""
    axis = matrix.major_axis if isinstance(matrix, Compressed) else 0
    lines = matrix.slab(axis, 0, min(matrix.shape[axis], _SAMPLED_LINES))()
    return Sparse.joined(list(pieces_of(lines)))


def _are_whole(lines: Sparse) -> bool:
    values = lines.data[np.isfinite(lines.data)]
    return bool(np.all((values >= 0) & (values == np.rint(values))))


def _not_counts(lines: Sparse, is_marked_logged: bool) -> str:
    """Say what shows that these are not counts. Fractions alone do not: some tools estimate."""
    if np.any(lines.data < 0):
        return "it has negative values, as a matrix has that was scaled already"
    if _are_whole(lines) or np.nanmax(lines.data) > _LARGEST_LOGARITHM:
        return ""
    if is_marked_logged:
        return "uns['log1p'] says that it is logged already"
    totals = lines.row_sums(np.expm1(lines.data.astype(float)))
    totals = totals[totals > 0]
    if len(totals) >= _FEWEST_TOTALS and np.allclose(totals, totals[0], rtol=1e-4):
        return f"it is logged already, after each cell was scaled to {totals[0]:,.0f}"
    return ""
