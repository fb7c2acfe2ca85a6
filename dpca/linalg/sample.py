"""A seeded, uniform sample of rows that merges like a summary."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpca.linalg.products import Array


@dataclass(frozen=True)
class Sample:
    """Every row draws a random ticket. These are the `size` lowest that are under `cutoff`."""

    size: int
    cutoff: float
    tickets: Array
    values: Array

    @classmethod
    def empty(cls, size: int, rows: int) -> Sample:
        """Ready to sample `rows` rows in all. The cutoff only spares copying hopeless ones."""
        return cls(size, min(1.0, 4 * size / rows), np.zeros(0), np.zeros(0))

    def draw(self, rows: int, seed: int) -> tuple[Array, Array]:
        """The tickets that can matter among `rows` rows, and which rows hold them."""
        random = np.random.default_rng(seed)
        most = min(rows, self.size)
        # The lowest of n uniform numbers, without drawing all n (Renyi).
        steps = random.standard_exponential(most) / np.arange(rows, rows - most, -1)
        tickets = -np.expm1(-np.cumsum(steps))
        under = tickets < self.cutoff
        return tickets[under], random.choice(rows, most, replace=False)[under]

    def holding(self, tickets: Array, values: Array) -> Sample:
        return Sample(self.size, self.cutoff, tickets, values)

    def merge(self, other: Sample) -> Sample:
        cutoff = min(self.cutoff, other.cutoff)
        tickets = np.concatenate([self.tickets, other.tickets])
        lowest = np.argsort(tickets, kind="stable")[: min(self.size, np.sum(tickets < cutoff))]
        values = [sample.values for sample in (self, other) if len(sample.tickets)] or [self.values]
        return Sample(self.size, cutoff, tickets[lowest], np.concatenate(values)[lowest])
