"""Which rows a fit is of, and how much each weighs.

A source is cut into *strata*: runs of rows that can be read alone. Those in which no row meets the
condition are skipped, and a sample is drawn from only some of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dpca.engine import Passes, Plan, Reduction
from dpca.errors import InputError, counted, shortened
from dpca.linalg import Array
from dpca.model.preprocess import RowLocator
from dpca.settings import FitSettings, ReadSettings
from dpca.solvers.footprint import plan_projecting
from dpca.sources import AuxiliaryColumns, Batch, Block, Condition, Reader, RowRanges, Source

_HEAVIEST = 1e15
_MOST_READ = 1.5
"""To spread a sample over more strata, up to so many times its rows are read."""
_MOST_STRATA = 64
_FEWEST_STRATA = 16


@dataclass(frozen=True)
class RowFilter:
    """This chooses and weighs the rows of each batch."""

    auxiliary: AuxiliaryColumns = AuxiliaryColumns()  # noqa: RUF009
    given_weights: Array | None = None
    """This has a weight for each row of the source, in place of a column."""
    edges: Array | None = None
    """The strata lie between these rows."""
    counts: Array | None = None
    """In each stratum, so many rows meet the condition."""
    shares: Array | None = None
    """If there is a sample, such a row has this chance in each stratum to be in it."""

    @property
    def is_weighted(self) -> bool:
        return self.auxiliary.weights is not None or self.given_weights is not None

    @property
    def matching(self) -> int | None:
        """Count the rows that meet the condition, if they have been counted."""
        return None if self.counts is None else int(self.counts.sum())

    def key(self, source: Source) -> list[object]:
        """List what saved results depend on. That is nothing if all rows count alike."""
        auxiliary = self.auxiliary
        if auxiliary.condition is None and auxiliary.weights is None and self.shares is None:
            return []
        condition = auxiliary.condition and auxiliary.condition.identity
        sample = None if self.shares is None else [self.shares.sum(), source.fingerprint]
        return [condition, auxiliary.weights, str(auxiliary.schema), sample]

    def chosen(self, batch: Batch, describe_row: RowLocator) -> Array | None:
        """Give the `weights` of a batch, with zero for a row that is not in the sample."""
        return self.in_sample(self.weights(batch, describe_row), batch)

    def weights(self, batch: Batch, describe_row: RowLocator) -> Array | None:
        """Give each row's weight (n,), which is zero outside the condition.

        Without weights it is a mask, and without a condition too it is None.
        """
        condition = self.auxiliary.condition
        meets = condition.holds(batch.auxiliary) if condition else None
        if not self.is_weighted:
            return meets
        if self.given_weights is None:
            weights = self._stored_weights(batch)
        else:
            weights = self.given_weights[batch.start :][: len(batch.values)]
        weights = np.where(True if meets is None else meets, weights, 0.0)
        is_wrong = ~((weights >= 0) & (weights <= _HEAVIEST))
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise self._wrong_weight(weights[row], describe_row(batch.start + row))
        return weights

    def _stored_weights(self, batch: Batch) -> Array:
        from dpca.sources.arrow import is_valid, to_numpy

        assert batch.auxiliary is not None
        cells = batch.auxiliary[self.auxiliary.weights].combine_chunks()
        return np.where(is_valid(cells), to_numpy(cells).astype(float), np.nan)

    def _wrong_weight(self, weight: float, where: str) -> InputError:
        if self.given_weights is None:
            where += f", column {self.auxiliary.weights!r},"
        return InputError(
            f"The weight at {where} is {'missing' if np.isnan(weight) else weight}. "
            f"Give a number from 0, which leaves the row out of the fit, to {_HEAVIEST:.0e}."
        )

    def in_sample(self, weights: Array | None, batch: Batch) -> Array | None:
        """Give those `weights` of a batch, with zero for a row that is not in the sample."""
        if self.shares is None or self.edges is None:
            return weights
        rows = np.arange(batch.start, batch.start + len(batch.values))
        is_drawn = _tickets(rows) < self.shares[_stratum_of(rows, self.edges)]
        return np.asarray(is_drawn if weights is None else weights * is_drawn)

    def blocks(self, source: Source, plan: Plan) -> list[Block]:
        """List the blocks that may hold a chosen row."""
        if self.edges is None or self.counts is None:
            return source.blocks(plan.edges)
        is_read = (self.counts if self.shares is None else self.shares) > 0
        starts = self.edges[:-1][is_read].tolist()
        stops = self.edges[1:][is_read].tolist()
        return source.blocks_within(plan.edges, RowRanges.of(zip(starts, stops, strict=True)))

    def with_strata(self, passes: Passes, settings: ReadSettings, sample: int | None) -> RowFilter:
        """Cut the source finely enough for a `sample` of so many rows, and count the matches."""
        source = passes.source
        rows = sample // _MOST_STRATA if sample else 4 * len(source.features)
        edges = np.array(source.layout.readable_ranges(rows))
        counts = np.diff(edges)
        weighted = self if sample and self.is_weighted else None
        if source.auxiliary.condition or (weighted and source.auxiliary.weights):
            counts = count_matches(passes, settings, source.all_rows, edges, weighted)
        elif weighted and self.given_weights is not None:
            counts = np.add.reduceat(self.given_weights != 0, edges[:-1], dtype=np.int64)
        return replace(self, edges=edges, counts=counts, shares=None)

    def sample(self, rows: int, fewest_strata: int = _FEWEST_STRATA) -> RowFilter:
        """Narrow it to about so many `rows`, each of which has the same chance."""
        assert self.counts is not None
        counts = self.counts
        total = counts.sum()
        share = rows / total
        if share >= 1:
            return replace(self, shares=None)
        strata_needed = share * total / np.average(counts, weights=counts)
        strata = np.clip(_MOST_READ * strata_needed, fewest_strata, _MOST_STRATA)
        chances = np.where(counts > 0, np.clip(counts * strata / total, share, 1), 0)

        # Every so many in turn, but for a local shuffle: partitions come round in a cycle.
        random = np.random.default_rng(0)
        candidates = np.flatnonzero(counts)
        jitter = 2 * len(candidates) / chances.sum() * random.random(len(candidates))
        candidates = candidates[np.argsort(np.arange(len(candidates)) + jitter)]
        points = np.floor(np.cumsum(np.append(random.random(), chances[candidates])))
        taken = candidates[np.diff(points) > 0]
        shares = np.zeros(len(counts))
        shares[taken] = share / chances[taken]
        return replace(self, shares=shares)


def filter_for(passes: Passes, settings: FitSettings, weights: Array | None = None) -> RowFilter:
    """Give the filter that the settings ask for. A condition costs a pass over its own columns."""
    source = passes.source
    condition = source.auxiliary.condition
    row_filter = RowFilter(source.auxiliary, weights)
    if not (settings.fit_rows or condition):
        return row_filter
    row_filter = row_filter.with_strata(passes, settings, settings.fit_rows)
    count = row_filter.matching or 0
    if count < 2 and condition:
        verb = "meets" if count == 1 else "meet"
        raise InputError(
            f"{counted(count, 'row')} of the {source.rows:,} of {source.label} {verb} `fit_where` "
            f'"{shortened(condition.text)}". Check its values, and their letter case.'
        )
    if not count:
        raise InputError(f"No row of {source.label} has any weight. Check the weights.")
    return row_filter.sample(settings.fit_rows) if settings.fit_rows else row_filter


def count_matches(
    passes: Passes,
    settings: ReadSettings,
    rows: RowRanges,
    edges: Array,
    weighted: RowFilter | None = None,
) -> Array:
    """Count, between each two `edges`, those of the `rows` that meet the source's condition.

    With `weighted`, they must also weigh something.
    """
    source = passes.source.for_condition()
    plan = plan_projecting(source.layout, 1, settings, passes.executor.machine())
    counts = np.zeros(len(edges) - 1, np.int64)
    if blocks := source.blocks_within(plan.edges, rows):
        reduction = _MatchingPass(source.auxiliary.condition, weighted, edges)
        strata, found = passes.aside(source).over_rows("Filtering", reduction, plan, blocks)
        np.add.at(counts, strata, found)
    return counts


@dataclass(frozen=True)
class _MatchingPass(Reduction[Array]):
    """This gives an array (2, any) of strata, and of the matches in them."""

    condition: Condition | None
    weighted: RowFilter | None
    edges: Array

    def on_block(self, reader: Reader, block: Block) -> Array:
        strata = (_stratum_of(rows, self.edges) for rows in self._matching_rows(reader))
        found = [np.unique(each, return_counts=True) for each in strata]
        return np.hstack([np.zeros((2, 0), np.int64), *found])

    def _matching_rows(self, reader: Reader) -> Iterator[Array]:
        if self.weighted:
            for batch in reader.batches(carry=False):
                weights = self.weighted.weights(batch, reader.describe_row)
                yield batch.start + np.flatnonzero(np.asarray(weights))
        elif self.condition:
            yield from reader.matching(self.condition)

    def merge(self, first: Array, second: Array) -> Array:
        return np.hstack([first, second])


def _stratum_of(rows: Array, edges: Array) -> Array:
    return np.searchsorted(edges, rows, "right") - 1


def _tickets(rows: Array) -> Array:
    """Give each row a number in [0, 1) that is the same in any pass, by SplitMix64."""
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray((mixed >> np.uint64(11)) * 2.0**-53)
