"""Passes that multiply the centred and scaled rows, once a first pass has found how to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.engine import Passes, Reduction
from dpca.linalg import Array, ColumnStats, Mean, Rows, Spectrum, add_outer, rows_of
from dpca.model.preprocess import Preprocessor
from dpca.solvers.base import Solver
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics
from dpca.sources import Batch, Block, Reader, digest

_NULL = 1e-24
"""The share of the variance that leaks into a computed null vector."""


@dataclass(frozen=True)
class CentredRows:
    mean: Mean
    weights: Array
    """(d,) one over the scale, and zero for a column that does not vary."""
    preparation: Preprocessor
    selection: RowFilter
    is_ready: bool
    """Whether the first pass has shown that every row counts as it is, but for filling its gaps."""
    has_gaps: bool
    tile_rows: int

    @classmethod
    def of(
        cls, solver: Solver, passes: Passes, found: Statistics, columns: ColumnStats
    ) -> CentredRows:
        preparation = solver.preparation(passes.source)
        selection = solver.selection
        fill = found.settled[0][: len(found.empty)] if found.filling else preparation.fill
        is_plain = preparation.is_plain and not selection.is_weighted
        return cls(
            columns.origin,
            np.where(columns.constant, 0, 1 / columns.scale),
            replace(preparation, fill=fill, empty=found.empty, levels=found.levels),
            selection,
            is_plain and found.summary.count == passes.source.rows,
            bool(found.gaps.any()),
            solver.tile_rows,
        )

    @property
    def key(self) -> str:
        """A fingerprint of what it does to a row."""
        parts = (self.mean.origin, self.mean.offset, self.weights, self.preparation.fill)
        return digest(*parts, self.preparation.missing, *self.preparation.levels or ()).hex()

    def rows(self, reader: Reader, batch: Batch) -> Rows:
        if self.is_ready:
            return rows_of(batch.values, None, self.preparation.fill if self.has_gaps else None)
        chosen = self.selection.chosen(batch, reader.describe_row)
        return self.preparation.prepare(batch, reader.describe_row, chosen).rows


class SumReduction(Reduction[Array]):
    def merge(self, first: Array, second: Array) -> Array:
        total: Array = first + second
        return total


@dataclass(frozen=True)
class ProductPass(SumReduction):
    """Y' X, (m, d), for the centred rows X, each times the root of its weight.

    Y is X V' for the `vectors` V (m, d), which applies the scatter to them. Or it is `left` (n, m).
    """

    centring: CentredRows
    dtype: Any
    vectors: Array | None = None
    left: Array | None = None

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        centring = self.centring
        mean = self.centring.mean
        origin = mean.origin.astype(self.dtype)
        # What the origin misses of the mean is taken out of the products instead of the rows.
        offset = (mean.origin - origin) + mean.offset
        shift = None if self.vectors is None else self.vectors @ offset.astype(self.dtype)
        total: Any = None
        sums: Any = 0
        for tile in centring.rows(reader, batch).around(origin, centring.tile_rows):
            if self.vectors is None:
                left = np.asarray(self.left)[batch.start :][tile.positions]
            else:
                left = (tile.times(self.vectors.T) - shift).astype(self.dtype)
            if tile.weights is not None:
                weights = np.sqrt(tile.weights) if self.vectors is None else tile.weights
                left = left * weights[:, None]
            product = tile.transposed_times(left.astype(self.dtype, copy=False))
            total = product if total is None else np.add(total, product, out=total)
            sums = sums + left.sum(axis=0, dtype=float)
        if total is None:
            width = (
                len(self.vectors) if self.vectors is not None else np.asarray(self.left).shape[1]
            )
            return np.zeros((width, len(origin)), self.dtype)
        return add_outer(total, -sums.astype(self.dtype), offset.astype(self.dtype))


@dataclass(frozen=True)
class Operator:
    """The covariance of the columns that vary. Applying it costs a pass."""

    solver: Solver
    passes: Passes
    centring: CentredRows
    columns: ColumnStats

    def times(self, vectors: Array, label: str, dtype: type = np.float64) -> Array:
        # A sparse product takes a column of every vector at a time.
        order: Any = "F" if self.solver.plan.layout.is_sparse else "C"
        wide: Array = np.empty((len(vectors), len(self.centring.weights)), dtype, order)
        np.multiply(self.columns.widened(vectors), self.centring.weights, out=wide)
        fingerprint = digest(wide.ravel("K")).hex() if self.passes.summaries else None
        work = ProductPass(self.centring, dtype, wide)
        key = [fingerprint, self.centring.key]
        product = self.solver.reduce(self.passes, label, work, key, vectors.nbytes, keep=False)
        factors = self.centring.weights / self.columns.divisor
        return self.columns.narrowed(np.multiply(product, factors, order="C"))

    def past_the_rank(self, spectrum: Spectrum, first: int) -> Spectrum:
        """`spectrum`, with its variances from `first` on measured and shown to be rounding noise.

        Squaring cannot tell a very small component from none, but projecting onto it can.
        """
        axes = spectrum.axes[first:]
        total = self.columns.total
        measured = np.vecdot(axes, self.times(axes, "Checking the rank"))
        variances = np.concatenate([spectrum.variances[:first], np.maximum(measured, 0)])
        checked = Spectrum(self.columns, variances, spectrum.axes, _NULL * total)
        if checked.rank > first:
            raise self.solver.too_small(first + 1, measured.max() / total)
        return checked
