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
        """Get ready to sample so many `rows` in all.

        The cutoff only spares copying hopeless ones.
        """
        return cls(size, min(1.0, (size + 8 * size**0.5) / rows), np.zeros(0), np.zeros(0))

    def draw(self, rows: int, seed: int) -> tuple[Array, Array]:
        """Give the tickets that can matter among so many `rows`, and which rows hold them."""
        if not self.size:
            return np.zeros(0), np.zeros(0, int)
        random = np.random.default_rng(seed)
        count = random.binomial(rows, min(self.cutoff, 1))
        tickets = min(self.cutoff, 1) * random.random(count)
        picks = np.arange(rows) if count == rows else random.choice(rows, count, replace=False)
        if count <= self.size:
            return tickets, picks
        lowest = np.argpartition(tickets, self.size)[: self.size]
        return tickets[lowest], picks[lowest]

    def holding(self, tickets: Array, values: Array) -> Sample:
        """Give a sample of the same size and cutoff that holds those rows."""
        return Sample(self.size, self.cutoff, tickets, values)

    def merge(self, other: Sample) -> Sample:
        cutoff = min(self.cutoff, other.cutoff)
        tickets = np.concatenate([self.tickets, other.tickets])
        lowest = np.argsort(tickets, kind="stable")[: min(self.size, np.sum(tickets < cutoff))]
        values = [sample.values for sample in (self, other) if len(sample.tickets)] or [self.values]
        return Sample(self.size, cutoff, tickets[lowest], np.concatenate(values)[lowest])
