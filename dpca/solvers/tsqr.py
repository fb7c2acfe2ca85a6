"""The SVD of the triangle of a tall-skinny QR. It is as accurate as an SVD of all the rows."""

from __future__ import annotations

from dpca.engine import Footprint
from dpca.linalg import Triangle, gram_tile_rows
from dpca.solvers.one_pass import OnePass


class Tsqr(OnePass):
    name = "tsqr"
    summary = Triangle

    def cost(self) -> float:
        n, d = self.shape
        rank = min(n, d)
        return self.read_cost + 8 * n * d * rank + 25 * rank**2 * d

    def footprint(self) -> Footprint:
        n = self.shape[0]
        d = self.summarized_width
        # With fewer rows than columns, all the triangles that wait are together no larger than one.
        waiting = min(self.plan.levels, 1) if n < d else self.plan.levels
        return self.footprint_of(8 * d * min(n, d), tiles=4, copies=8, waiting=waiting)

    @property
    def tile_rows(self) -> int:
        return min(self.plan.batch_rows, gram_tile_rows(self.plan.layout.features, 16))
