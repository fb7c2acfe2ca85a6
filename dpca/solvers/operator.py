"""Passes that multiply the centred and scaled rows, once a first pass has found how to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.engine import Passes, Reduction
from dpca.linalg import Array, ColumnStats, Mean, Rows, Spectrum, Tile, add_outer, rows_of
from dpca.model.preprocess import Preprocessor
from dpca.solvers.base import Solver
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics
from dpca.sources import Batch, Block, Reader, digest

_NULL = 1e-24
"""This share of the variance leaks into a computed null vector."""


@dataclass(frozen=True, kw_only=True)
class Centring:
    """How each row is prepared, centred and scaled, as the first pass has found."""

    mean: Mean
    weights: Array
    """These (d,) are one over the scale, and zero for a column that does not vary."""
    preprocessor: Preprocessor
    row_filter: RowFilter
    is_ready: bool
    """The first pass has shown that every row counts as it is, but for filling its gaps."""
    has_gaps: bool
    tile_rows: int

    @property
    def key(self) -> str:
        """Give a fingerprint of what it does to a row."""
        preprocessor = self.preprocessor
        arrays = (self.mean.origin, self.mean.offset, self.weights, preprocessor.fill)
        return digest(*arrays, preprocessor.missing, *preprocessor.levels or ()).hex()

    def rows(self, reader: Reader, batch: Batch) -> Rows:
        """Give the prepared rows of `batch` that the fit is of."""
        if self.is_ready:
            return rows_of(batch.values, None, self.preprocessor.fill if self.has_gaps else None)
        chosen = self.row_filter.chosen(batch, reader.describe_row)
        return self.preprocessor.prepare(batch, reader.describe_row, chosen).rows


class SumReduction(Reduction[Array]):
    """This is a pass whose results add up."""

    def merge(self, first: Array, second: Array) -> Array:
        return np.asarray(first + second)


@dataclass(frozen=True)
class ProductPass(SumReduction):
    """This gives Y' X, (m, d), for the centred rows X, each times the root of its weight.

    Y is X V' for the `vectors` V (m, d), which applies the scatter to them. Or it is `left` (n, m).
    """

    centring: Centring
    dtype: Any
    vectors: Array | None = None
    left: Array | None = None

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        mean = self.centring.mean
        origin = mean.origin.astype(self.dtype)
        # What the origin misses of the mean is taken out of the products instead of the rows.
        offset = ((mean.origin - origin) + mean.offset).astype(self.dtype)
        shift = None if self.vectors is None else self.vectors @ offset
        total: Any = None
        sums: Any = 0
        for tile in self.centring.rows(reader, batch).tiles(origin, self.centring.tile_rows):
            left = self._left_of(tile, batch.start, shift)
            product = tile.transposed_times(left.astype(self.dtype, copy=False))
            total = product if total is None else np.add(total, product, out=total)
            sums = sums + left.sum(axis=0, dtype=float)
        if total is None:
            m = np.shape(self.left)[1] if self.vectors is None else len(self.vectors)  # type: ignore[arg-type]
            return np.zeros((m, len(origin)), self.dtype)
        return add_outer(total, -sums.astype(self.dtype), offset)

    def _left_of(self, tile: Tile, start: int, shift: Array | None) -> Array:
        """Give the rows of Y that go with `tile`, with all the weight that Y' X needs."""
        if self.vectors is None:
            left = np.asarray(self.left)[start:][tile.positions]
            weights = None if tile.weights is None else np.sqrt(tile.weights)
        else:
            left = (tile.times(self.vectors.T) - shift).astype(self.dtype)
            weights = tile.weights
        return left if weights is None else left * weights[:, None]


@dataclass(frozen=True)
class Operator:
    """This is the covariance of the columns that vary. Applying it costs a pass."""

    solver: Solver
    passes: Passes
    centring: Centring
    columns: ColumnStats

    @classmethod
    def of(
        cls, solver: Solver, passes: Passes, statistics: Statistics, columns: ColumnStats
    ) -> Operator:
        """Give the operator of the rows that a first pass has found `statistics` of."""
        preprocessor = solver.preprocessor(passes.source)
        fill = preprocessor.fill
        if statistics.filling:
            fill = statistics.settled.means[: len(fill)]
        is_plain = preprocessor.is_plain and not solver.row_filter.is_weighted
        centring = Centring(
            mean=columns.origin,
            weights=np.where(columns.constant, 0, 1 / columns.scale),
            preprocessor=replace(
                preprocessor, fill=fill, empty=statistics.empty, levels=statistics.levels
            ),
            row_filter=solver.row_filter,
            is_ready=is_plain and statistics.summary.count == passes.source.rows,
            has_gaps=bool(statistics.gaps.any()),
            tile_rows=solver.tile_rows,
        )
        return cls(solver, passes, centring, columns)

    def run(self, label: str, reduction: ProductPass, key: object, size: int) -> Array:
        """Make one pass, whose results take `size` bytes and are saved under `key`."""
        policy = self.solver.checkpoint_policy(self.passes, key, size)
        blocks = self.solver.blocks(self.passes)
        return self.passes.over_rows(
            label, reduction, self.solver.plan, blocks, policy, read_for="fit"
        )

    def times(self, vectors: Array, label: str, dtype: type = np.float64) -> Array:
        """Give `vectors` (m, varying) times the covariance."""
        # A sparse product takes a column of every vector at a time.
        order: Any = "F" if self.solver.plan.layout.is_sparse else "C"
        weights = self.centring.weights
        wide: Array = np.empty((len(vectors), len(weights)), dtype, order)
        np.multiply(self.columns.widened(vectors), weights, out=wide)
        fingerprint = digest(wide.ravel("K")).hex() if self.passes.summaries else None
        key = [fingerprint, self.centring.key]
        product = self.run(label, ProductPass(self.centring, dtype, wide), key, vectors.nbytes)
        factors = weights / self.columns.divisor
        return self.columns.narrowed(np.multiply(product, factors, order="C"))

    def past_the_rank(self, spectrum: Spectrum, first: int) -> Spectrum:
        """Measure the variances of `spectrum` from `first` on, which must be rounding noise.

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
