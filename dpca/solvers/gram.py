"""For few rows and many features: the exact route through the rows' n x n matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dpca.engine import Footprint
from dpca.linalg import ROUNDING, Array, Spectrum, eigenpairs
from dpca.solvers.base import WIDE, Solution
from dpca.solvers.operator import CentredRows, Operator, ProductPass, SumReduction
from dpca.solvers.statistics import Statistics
from dpca.solvers.wide import WideSolver
from dpca.sources import Block, Layout, Reader, digest

_RANGE_BYTES = 256 * 2**20


class Gram(WideSolver):
    name = "gram"

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        return WIDE <= layout.width > layout.rows

    @property
    def _step(self) -> int:
        """How many columns a task holds, over all the rows."""
        n, d = self.shape
        ranges = max(math.ceil(8 * n * d / min(_RANGE_BYTES, self.plan.budget // 3)), n // 600)
        return math.ceil(d / (ranges + ranges % 2 * (ranges > 1)))

    @property
    def passes(self) -> int:
        return 2 + math.ceil(self.shape[1] / self._step)

    def cost(self) -> float:
        n, d = self.shape
        return self.passes * self.read_cost + n * n * d + 10 * n**3

    def footprint(self) -> Footprint | None:
        if self.capacity < (self.settings.components or 1):
            return None
        n = self.shape[0]
        levels = math.ceil(self.shape[0] / self.plan.batch_rows).bit_length()
        working = max(8 * n * (self._step + 4 * n), (levels + 3) * self.product_bytes)
        return self.projecting()._replace(
            result=8 * n * n,
            reducing=self.tile_bytes + working,
            finishing=48 * n * n,
            fewest_tasks=2,
        )

    def solve_surveyed(self, statistics: Statistics, operator: Operator) -> Solution:
        passes = operator.passes
        centring = operator.centring
        columns = operator.columns
        source = passes.source
        key = [centring.key, source.fingerprint, *self.selection.key(source)]
        saving = passes.saving(passes.summaries, key, self.plan.footprint.result, lasting=True)
        pairing = _Pairing(centring, source.rows)
        blocks = self.blocks(passes)
        firsts = range(0, len(columns.scale), self._step)
        products = passes.over_columns("Pairing", pairing, self.plan, blocks, firsts, saving)
        whole = columns.total * columns.divisor
        squares, left = eigenpairs(products, lambda squares: self.axes_needed(squares / whole))

        most = min(statistics.summary.count - columns.is_centred, len(columns.varying))
        squares = squares[:most]
        left = left.T
        no_axes = np.zeros((0, len(columns.varying)))
        spectrum = Spectrum(columns, squares / columns.divisor, no_axes, ROUNDING * columns.total)
        count = min(self.select(spectrum), most)
        # Its vectors past the rank give no components to measure, so everything must be resolved.
        self.require_resolved(spectrum, most if self.settings.threshold == 1 else count, source)
        if count > self.capacity:
            raise self.too_many(count)

        left = left[:, :count] / np.sqrt(squares[:count])
        axes = np.empty((count, len(columns.varying)))
        for first in range(0, count, self.vectors_per_pass):
            span = slice(first, first + self.vectors_per_pass)
            work = ProductPass(centring, np.float64, left=np.ascontiguousarray(left[:, span]))
            own = [key, digest(work.left).hex()]
            size = axes[span].nbytes
            product = self.reduce(passes, "Loadings", work, own, size, keep=False)
            axes[span] = columns.narrowed(product * centring.weights)
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        spectrum = replace(spectrum, axes=axes)
        return Solution(statistics, spectrum, self.select(spectrum))


@dataclass(frozen=True)
class _Pairing(SumReduction):
    """X X', (n, n), summed over ranges of columns: a block's start and stop are columns here."""

    centring: CentredRows
    rows: int

    def on_block(self, reader: Reader, block: Block) -> Array:
        mean = self.centring.mean
        span = slice(block.start, block.stop)
        scaled = np.zeros((self.rows, block.stop - block.start))
        for batch in reader.batches(carry=False):
            rows = self.centring.rows(reader, batch).columns(np.arange(block.start, block.stop))
            for positions, tile, weights in rows.dense_tiles(mean.origin[span], len(batch.values)):
                tile -= mean.offset[span]
                tile *= self.centring.weights[span]
                scaled[batch.start :][positions] = (
                    tile if weights is None else tile * weights[:, None] ** 0.5
                )
        product: Array = scaled @ scaled.T
        return product
