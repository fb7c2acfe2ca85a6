"""For few rows and many features: the exact route through the rows' n x n matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dpca.engine import Footprint
from dpca.linalg import ROUNDING, Array, Spectrum, eigenpairs
from dpca.solvers.base import Solution
from dpca.solvers.footprint import WIDE
from dpca.solvers.operator import Centring, Operator, ProductPass, SumReduction
from dpca.solvers.statistics import Statistics
from dpca.solvers.wide import WideSolver
from dpca.sources import Block, Layout, Reader, digest

_RANGE_BYTES = 256 * 2**20


class Gram(WideSolver):
    name = "gram"

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        return layout.width >= WIDE and layout.width > layout.rows

    @property
    def _columns_per_task(self) -> int:
        """Count the columns that a task holds, over all the rows."""
        n, d = self.shape
        tasks = max(math.ceil(8 * n * d / min(_RANGE_BYTES, self.plan.budget // 3)), n // 600)
        if tasks > 1:
            tasks += tasks % 2  # so that two workers finish together
        return math.ceil(d / tasks)

    @property
    def passes(self) -> int:
        return 2 + math.ceil(self.shape[1] / self._columns_per_task)

    def cost(self) -> float:
        n, d = self.shape
        return self.passes * self.read_cost + n * n * d + 10 * n**3

    def footprint(self) -> Footprint | None:
        if self.capacity < (self.settings.components or 1):
            return None
        n = self.shape[0]
        levels = math.ceil(n / self.plan.batch_rows).bit_length()
        for_pairing = 8 * n * (self._columns_per_task + 4 * n)
        for_loadings = (levels + 3) * self.product_bytes
        return self.projecting()._replace(
            result=8 * n * n,
            reducing=self.tile_bytes + max(for_pairing, for_loadings),
            finishing=48 * n * n,
            fewest_tasks=2,
        )

    def solve_surveyed(self, statistics: Statistics, operator: Operator) -> Solution:
        columns = operator.columns
        source = operator.passes.source
        key = [operator.centring.key, source.fingerprint, *self.row_filter.key(source)]
        sum_of_squares = columns.total * columns.divisor
        squares, left = eigenpairs(
            self._row_products(operator, key),
            lambda squares: self.axes_needed(squares / sum_of_squares),
        )

        rank = min(statistics.summary.count - columns.is_centred, len(columns.varying))
        variances = squares[:rank] / columns.divisor
        no_axes = np.zeros((0, len(columns.varying)))
        spectrum = Spectrum(columns, variances, no_axes, ROUNDING * columns.total)
        count = min(self.count_to_keep(spectrum), rank)
        # Its vectors past the rank give no components to measure, so everything must be resolved.
        self.require_resolved(spectrum, rank if self.settings.threshold == 1 else count, source)
        if count > self.capacity:
            raise self.too_many(count)

        axes = self._axes(operator, left.T[:, :count] / np.sqrt(squares[:count]), key)
        spectrum = replace(spectrum, axes=axes)
        return Solution(statistics, spectrum, self.count_to_keep(spectrum))

    def _row_products(self, operator: Operator, key: object) -> Array:
        """Give X X', (n, n)."""
        passes = operator.passes
        policy = passes.checkpoint_policy(
            passes.summaries, key, self.plan.footprint.result, lasting=True
        )
        reduction = _PairingPass(operator.centring, passes.source.rows)
        columns = range(0, len(operator.columns.scale), self._columns_per_task)
        blocks = self.blocks(passes)
        return passes.over_columns("Pairing", reduction, self.plan, blocks, columns, policy)

    def _axes(self, operator: Operator, left: Array, key: object) -> Array:
        """Give the components (k, varying) that go with the left singular vectors (n, k)."""
        axes = np.empty((left.shape[1], len(operator.columns.varying)))
        for first in range(0, len(axes), self.vectors_per_pass):
            some = slice(first, first + self.vectors_per_pass)
            vectors = np.ascontiguousarray(left[:, some])
            reduction = ProductPass(operator.centring, np.float64, left=vectors)
            own_key = [key, digest(vectors).hex()]
            product = operator.run("Loadings", reduction, own_key, axes[some].nbytes)
            axes[some] = operator.columns.narrowed(product * operator.centring.weights)
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        return axes


@dataclass(frozen=True)
class _PairingPass(SumReduction):
    """This gives X X', summed over ranges of columns. A block's start and stop are columns here."""

    centring: Centring
    rows: int

    def on_block(self, reader: Reader, block: Block) -> Array:
        mean = self.centring.mean
        columns = np.arange(block.start, block.stop)
        scaled = np.zeros((self.rows, len(columns)))
        for batch in reader.batches(carry=False):
            rows = self.centring.rows(reader, batch).columns(columns)
            tiles = rows.dense_tiles(mean.origin[columns], len(batch.values))
            for positions, tile, weights in tiles:
                tile -= mean.offset[columns]
                tile *= self.centring.weights[columns]
                if weights is not None:
                    tile *= np.sqrt(weights)[:, None]
                scaled[batch.start :][positions] = tile
        return np.asarray(scaled @ scaled.T)
