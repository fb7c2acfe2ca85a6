"""Which rows a fit is of, and how much each weighs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dpca.engine import Plan
from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.preprocess import RowLocator
from dpca.sources import AuxiliaryColumns, Batch, Block, Source

_HEAVIEST = 1e15
_MOST_READ = 1.5
"""Times the sample, for the sake of spreading it over `STRATA`."""
STRATA = 64
FEWEST_STRATA = 16


@dataclass(frozen=True)
class RowFilter:
    auxiliary: AuxiliaryColumns = AuxiliaryColumns()  # noqa: RUF009
    given: Array | None = None
    """A weight for each row of the source, instead of a column."""
    edges: Array | None = None
    """Of cells: runs of rows that can be read alone."""
    counts: Array | None = None
    """How many rows of each meet the condition."""
    shares: Array | None = None
    """For a sample: the chance that one of those is taken."""

    @property
    def is_weighted(self) -> bool:
        return self.auxiliary.weights is not None or self.given is not None

    @property
    def matching(self) -> int | None:
        return None if self.counts is None else int(self.counts.sum())

    def key(self, source: Source) -> list[object]:
        """What saved results depend on. Nothing, if all rows count alike."""
        auxiliary = self.auxiliary
        sample = None if self.shares is None else self.shares.sum()
        if auxiliary.condition is None and auxiliary.weights is None and sample is None:
            return []
        condition = auxiliary.condition and auxiliary.condition.identity
        return [
            condition,
            auxiliary.weights,
            str(auxiliary.schema),
            sample and [sample, source.fingerprint],
        ]

    def weights(self, batch: Batch, place: RowLocator) -> Array | None:
        """(n,) zero outside the condition. A mask if there are no weights, or None for all."""
        meets = (
            self.auxiliary.condition.holds(batch.auxiliary) if self.auxiliary.condition else None
        )
        if not self.is_weighted:
            return meets
        weights = self._stored(batch) if self.given is None else self.given[batch.start :]
        weights = np.where(True if meets is None else meets, weights[: len(batch.values)], 0.0)
        if len(wrong := np.flatnonzero(~((weights >= 0) & (weights <= _HEAVIEST)))):
            weight = weights[wrong[0]]
            where = place(batch.start + int(wrong[0]))
            column = f", column {self.auxiliary.weights!r}," * (self.given is None)
            raise InputError(
                f"The weight at {where}{column} is {'missing' if np.isnan(weight) else weight}. "
                f"Give a number from 0, which leaves the row out of the fit, to {_HEAVIEST:.0e}."
            )
        return weights

    def _stored(self, batch: Batch) -> Array:
        from dpca.sources.arrow import is_valid, to_numpy

        assert batch.auxiliary is not None
        cells = batch.auxiliary[self.auxiliary.weights].combine_chunks()
        return np.where(is_valid(cells), to_numpy(cells).astype(float), np.nan)

    def among(self, weights: Array | None, batch: Batch) -> Array | None:
        """Those `weights`, with zero for a row that is not in the sample."""
        if self.shares is None or self.edges is None:
            return weights
        rows = np.arange(batch.start, batch.start + len(batch.values))
        is_drawn = _tickets(rows) < self.shares[np.searchsorted(self.edges, rows, "right") - 1]
        drawn: Array = is_drawn if weights is None else weights * is_drawn
        return drawn

    def chosen(self, batch: Batch, place: RowLocator) -> Array | None:
        return self.among(self.weights(batch, place), batch)

    def blocks(self, source: Source, plan: Plan) -> list[Block]:
        """Those that may hold a chosen row."""
        if self.edges is None or self.counts is None:
            return source.blocks(plan.edges)
        is_read = (self.counts if self.shares is None else self.shares) > 0
        runs = self.edges[np.flatnonzero(np.diff(is_read, prepend=False, append=False))]
        return source.blocks_within(plan.edges, runs.tolist())

    def sample(self, rows: int, fewest: int = FEWEST_STRATA) -> RowFilter:
        """About so many rows, each with the same chance, from at least so many cells."""
        assert self.counts is not None
        counts = self.counts
        total = self.counts.sum()
        if (share := rows / total) >= 1:
            return replace(self, shares=None)
        needed = share * total / np.average(counts, weights=counts)
        strata = np.clip(_MOST_READ * needed, fewest, STRATA)
        chances = np.clip(counts * strata / total, share, 1) * (counts > 0)
        # Every so many in turn, but for a local shuffle: partitions come round in a cycle.
        random = np.random.default_rng(0)
        cells = np.flatnonzero(counts)
        jitter = 2 * len(cells) / chances.sum() * random.random(len(cells))
        cells = cells[np.argsort(np.arange(len(cells)) + jitter)]
        points = np.floor(np.cumsum(np.append(random.random(), chances[cells])))
        shares = np.zeros(len(counts))
        taken = cells[np.diff(points) > 0]
        shares[taken] = share / chances[taken]
        return replace(self, shares=shares)


def _tickets(rows: Array) -> Array:
    """A number in [0, 1) for each row, the same in any pass (SplitMix64)."""
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    tickets: Array = (mixed >> np.uint64(11)) * 2.0**-53
    return tickets
