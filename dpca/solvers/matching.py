"""Finding the rows that meet a condition, by reading only its own columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpca.engine import Passes, Reduction
from dpca.errors import InputError, counted, shortened
from dpca.linalg import Array
from dpca.settings import FitSettings, ReadSettings
from dpca.solvers.base import plan_projecting
from dpca.solvers.row_filter import STRATA, RowFilter
from dpca.sources import Block, Condition, Reader


def select(passes: Passes, settings: FitSettings, given: Array | None = None) -> RowFilter:
    source = passes.source
    rows = settings.fit_rows
    if not (rows or source.auxiliary.condition):
        return RowFilter(source.auxiliary, given)
    selection = in_cells(passes, settings, RowFilter(source.auxiliary, given), rows)
    if (count := selection.matching or 0) < 2 and source.auxiliary.condition:
        raise InputError(
            f"{counted(count, 'row')} of the {source.rows:,} of {source.label} meet"
            f'{"s" * (count == 1)} `fit_where` "{shortened(source.auxiliary.condition.text)}". Check '
            "its values, and their letter case."
        )
    if not count:
        raise InputError(f"No row of {source.label} has any weight. Check the weights.")
    return selection.sample(rows) if rows else selection


def in_cells(
    passes: Passes, settings: ReadSettings, selection: RowFilter, sample: int | None
) -> RowFilter:
    """With cells fine enough for a `sample` of so many rows, or for skipping to be worth it."""
    source = passes.source
    edges = np.array(source.layout.cells(sample // STRATA if sample else 4 * len(source.features)))
    counts = np.diff(edges)
    weighted = selection if sample and selection.is_weighted else None
    if source.auxiliary.condition or (weighted and source.auxiliary.weights):
        counts = count_matches(passes, settings, [0, source.rows], edges, weighted)
    elif weighted and selection.given is not None:
        counts = np.add.reduceat(selection.given != 0, edges[:-1], dtype=np.int64)
    return RowFilter(selection.auxiliary, selection.given, edges, counts)


def count_matches(
    passes: Passes,
    settings: ReadSettings,
    runs: Sequence[int],
    edges: Array,
    weighted: RowFilter | None = None,
) -> Array:
    """Among the `runs` of rows, how many meet the source's condition between each two `edges`.

    With `weighted`, they must also weigh something.
    """
    source = passes.source.for_condition()
    counts = np.zeros(len(edges) - 1, np.int64)
    plan = plan_projecting(source.layout, 1, settings, passes.executor.machine())
    if blocks := source.blocks_within(plan.edges, runs):
        own = Passes(source, passes.executor, scratch=passes.scratch)
        work = _Matching(source.auxiliary.condition, weighted, edges)
        np.add.at(counts, *own.over_rows("Filtering", work, plan, blocks, None).value)
    return counts


@dataclass(frozen=True)
class _Matching(Reduction[Array]):
    """Gives (2, any): cells, and counts in them."""

    condition: Condition | None
    weighted: RowFilter | None
    edges: Array

    def on_block(self, reader: Reader, block: Block) -> Array:
        cells = (np.searchsorted(self.edges, rows, "right") - 1 for rows in self._rows(reader))
        found = [np.unique(each, return_counts=True) for each in cells]
        return np.hstack([np.zeros((2, 0), np.int64), *found])

    def _rows(self, reader: Reader) -> Iterator[Array]:
        if self.weighted:
            for batch in reader.batches(carry=False):
                yield batch.start + np.flatnonzero(
                    np.asarray(self.weighted.weights(batch, reader.describe_row))
                )
        elif self.condition:
            yield from reader.matching(self.condition)

    def merge(self, first: Array, second: Array) -> Array:
        return np.hstack([first, second])
