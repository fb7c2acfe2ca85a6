"""For very wide data: pass after pass, until the variances are shown to be right."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from dpca.engine import Footprint
from dpca.linalg import Array, Spectrum, Subspace, reaching
from dpca.solvers.base import Shortfall, Solution
from dpca.solvers.footprint import WIDE
from dpca.solvers.operator import Operator
from dpca.solvers.statistics import Statistics
from dpca.solvers.wide import SUBSPACE_COPIES, WideSolver
from dpca.sources import Layout, SourceInfo

_ACCURACY = 1e-4
_FIRST_GUESS = 24
_PROBES = 4
_SPARSE_TIMES = 12
"""Multiplying a stored value by vectors takes so many times as long as a dense one."""
_NOISE = 1e-14
_FLOAT32_RESOLVES = 1e-3
_FLOAT32_RANGE = 1e10


class Randomized(WideSolver):
    name = "randomized"
    is_exact = False

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        return layout.width >= WIDE

    @property
    def passes(self) -> int:
        return 8

    def accuracy(self, source: SourceInfo) -> float:
        return _ACCURACY

    def cost(self) -> float:
        n, d = self.shape
        count = self.settings.components
        vectors = count + 16 if count else 128
        passes = 7 if count else 12
        layout = self.plan.layout
        values = n * layout.values * _SPARSE_TIMES + 10 * d * vectors if layout.is_sparse else n * d
        products = (2 if layout.is_single else 4) * values * vectors
        return self.read_cost + passes * (self.read_cost + products)

    def footprint(self) -> Footprint | None:
        count = self.settings.components or 1
        width = self.shape[1]
        size = self.product_bytes
        if self.capacity < count + min(8, width - count):
            return None
        base = self.projecting()
        subspace = SUBSPACE_COPIES * self.block_size(self.most_components)
        return base._replace(
            held=max(base.held, 8 * width * subspace),
            result=size,
            reducing=self.tile_bytes + 3 * size,
            waiting=self.plan.levels * size,
        )

    def in_float32(self) -> Self:
        return self if self.settings.weights else replace(self, float32=True)

    def solve_surveyed(self, statistics: Statistics, operator: Operator) -> Solution:
        columns = operator.columns
        deviation = np.sqrt(columns.variance[columns.varying])
        is_in_range = 1 / _FLOAT32_RANGE < deviation.min() <= deviation.max() < _FLOAT32_RANGE
        if self.float32 and not is_in_range:
            raise Shortfall("some features are too large or small for float32", of_float32=True)
        subspace, count = self._iterate(operator)
        if self.float32 and subspace.values[count - 1] < _FLOAT32_RESOLVES * subspace.values[0]:
            raise Shortfall("the kept variances span too much for float32", of_float32=True)

        # Asked for everything, it must also show that what comes next is nothing.
        shown = count + _PROBES if self.settings.threshold == 1 else count
        noise = _NOISE * columns.total
        spectrum = Spectrum(columns, subspace.values[:shown], subspace.vectors[:shown], noise)
        real = min(spectrum.rank, count)
        self.require_resolved(spectrum, real, operator.passes.source)
        if real < len(spectrum.variances):
            spectrum = operator.past_the_rank(spectrum, real)
        return Solution(statistics, spectrum, self.settings.components or real)

    def _iterate(self, operator: Operator) -> tuple[Subspace, int]:
        """Grow a subspace until it gives the kept variances, and count those."""
        settings = self.settings
        pass_numbers = itertools.count(1)
        width = len(operator.columns.varying)
        total = operator.columns.total
        subspace = Subspace(width, total)
        subspace.widen(self.block_size(settings.components or _FIRST_GUESS))
        size = 0
        while True:
            subspace.add(self._image(operator, subspace.block, pass_numbers))
            values = subspace.values
            was_widened = size < subspace.size
            size = subspace.size
            count = min(settings.components or reaching(values, total, settings.share), width)
            if len(values) == width:
                return subspace, count
            if was_widened:
                continue  # a random block says too little of what lies outside it

            ceilings, rest = subspace.estimate()
            if count >= size:
                fewest = reaching(ceilings, total, settings.share, rest)
                if fewest >= self.capacity and self.capacity < width:
                    raise self.too_many(fewest)
                is_found = count <= len(values)
                subspace.widen(self.block_size(count if is_found else max(fewest, size * 3 // 2)))
                continue
            is_beyond_float32 = self.float32 and ceilings[count - 1] < _FLOAT32_RESOLVES * values[0]
            # The other half of the accuracy is for rounding.
            if is_beyond_float32 or subspace.is_accurate(count, _ACCURACY / 2, _NOISE * total):
                return subspace, count

    def _image(self, operator: Operator, block: Array, pass_numbers: Iterator[int]) -> Array:
        """Give the vectors of `block` times the covariance, in as many passes as that takes."""
        dtype = np.float32 if self.float32 else np.float64
        images = []
        for first in range(0, len(block), self.vectors_per_pass):
            number = next(pass_numbers)
            if number > self.settings.max_passes:
                raise Shortfall(
                    f"after {number - 1} passes the kept variances may still be off by more than "
                    f"{_ACCURACY:.0e}, because they lie so close to those that follow",
                    "Raise `max_passes`, or keep fewer components.",
                )
            vectors = block[first : first + self.vectors_per_pass]
            images.append(operator.times(vectors, f"Pass {number}", dtype))
        return images[0] if len(images) == 1 else np.vstack(images)
