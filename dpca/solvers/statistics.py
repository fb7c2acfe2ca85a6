"""The first pass of a fit: rows become a summary, with their gaps and levels accounted for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dpca.engine import FEWEST_SAVED_ROWS, Reduction, seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import (
    Array,
    Diagonal,
    Filling,
    Float32Moments,
    Mean,
    Moments,
    Sample,
    Summary,
    Triangle,
    packed,
)
from dpca.model import categories
from dpca.model.categories import Levels
from dpca.model.gaps import refuse_alternating
from dpca.model.preprocess import LARGEST, Prepared, Preprocessor
from dpca.solvers.row_filter import RowFilter
from dpca.sources import Batch, Block, Reader

stored_as("Mean")(Mean)
stored_as("Sample")(Sample)
stored_as("Moments")(Moments)
stored_as("SingleMoments", rounding="sway")(Float32Moments)
stored_as("Triangle")(Triangle)
stored_as("Diagonal")(Diagonal)
stored_as("Filling")(Filling)


class Settled(NamedTuple):
    """The mean of each feature, and the summary of the features with those means in their gaps."""

    means: Array
    summary: Summary


@stored_as("Statistics")
@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What a fit needs to know of some rows. `summary` and `sample` cover the complete ones.

    A column that is empty in all of them does not count against a row, until a merge shows that
    it has values elsewhere.
    """

    rows: int
    """So many rows were chosen, without those of absent chunks that are dropped."""
    gaps: Array
    """So many of their values are missing in each numeric feature, and then in each category."""
    summary: Summary
    sample: Sample
    start: str
    """If a column is empty, this says where the first row is, for a message."""
    levels: Levels = ()
    filling: Filling | None = None
    """This is there if gaps are to hold the means."""
    passed_over: int = 0
    """So many rows were not chosen."""

    @property
    def empty(self) -> Array:
        """Give a mask of the numeric features that have no values."""
        numbers = len(self.gaps) - len(self.levels)
        return np.asarray(self.gaps[:numbers] == self.rows)

    @property
    def shows_rows(self) -> bool:
        """Tell whether it is of so few rows that they could be worked out from it."""
        return 0 < self.summary.count < FEWEST_SAVED_ROWS

    def by_feature(self, of_inputs: Array) -> Array:
        """Repeat the value of each categorical column for each of its levels."""
        return np.repeat(of_inputs, [1] * len(self.empty) + list(map(len, self.levels)))

    @cached_property
    def settled(self) -> Settled:
        """Fill the gaps, now that the means are known."""
        fill = np.zeros(0)
        summary = self.summary
        if self.filling and summary.count:
            fill, summary = self.filling.settled(summary)
        means = summary.mean.origin + summary.mean.offset
        return Settled(np.append(fill, means[len(fill) :]), summary)

    def aligned(self, levels: Levels, filling: Filling | None) -> Statistics:
        """Give it those `levels` and that `filling`, so that it can merge with others."""
        width = len(self.empty)
        old_levels = np.array(categories.positions_of(levels, self.levels), int)
        old_columns = np.append(np.arange(width), np.where(old_levels < 0, -1, old_levels + width))
        if filling and self.filling:
            summary = self.filling.changed(self.summary, filling, old_columns)
        else:
            summary = self.summary.rearranged(old_columns)

        sample = self.sample
        if levels and levels != self.levels and len(sample.tickets):
            # The last values of a sampled row are the positions of its levels.
            values = sample.values.copy()
            last = slice(-len(levels), None)
            new_positions = np.array(categories.positions_of(self.levels, levels))
            values[:, last] = new_positions[values[:, last].astype(int)]
            sample = sample.holding(sample.tickets, values)
        return replace(self, summary=summary, sample=sample, levels=levels, filling=filling)

    def without_sample(self) -> Statistics:
        return replace(self, sample=self.sample.holding(np.zeros(0), np.zeros(0)))


def around_mean(summary: Summary) -> Summary:
    """Move a summary's origin to its mean. The first origin is of real values, and may be a row."""
    return replace(summary, mean=summary.mean.moved(np.zeros(len(summary.mean.origin))))


@dataclass(frozen=True, kw_only=True)
class SummaryPass(Reduction[Statistics]):
    """This gives the `Statistics` of the rows that a fit is of."""

    nothing: Summary
    """This is the summary of no rows, which knows how to summarize some."""
    no_sample: Sample
    preprocessor: Preprocessor
    row_filter: RowFilter
    tile_rows: int
    seed: int = 0
    audit_spacing: int = 1
    """Float32 products are audited at the start of a pass, and once in about so many rows."""

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Statistics:
        chosen = self.row_filter.chosen(batch, reader.describe_row)
        # Take the rows for clean, unless their summary shows otherwise.
        prepared = self.preprocessor.unchecked(batch, chosen)
        if prepared is not None:
            filling, summary = self._summarize(prepared)
        if prepared is None or not summary.is_within(LARGEST):
            prepared = self.preprocessor.prepare(batch, reader.describe_row, chosen)
            filling, summary = self._summarize(prepared)

        rows = prepared.rows
        seed = seed_of(block, batch, -self.seed)
        is_first_batch = block.is_first and batch.start == block.start
        is_audited = is_first_batch or seed % self.audit_spacing < len(rows)
        if isinstance(summary, Float32Moments) and is_audited:
            summary = summary.audited_on(rows)
        tickets, picks = self.no_sample.draw(len(rows), seed)

        is_chosen = np.ones(len(batch.values), bool) if chosen is None else chosen > 0
        start = ""
        if prepared.present and np.any(prepared.gaps == prepared.present):
            is_present = is_chosen if batch.dropped is None else is_chosen & ~batch.dropped
            start = reader.describe_row(batch.start + int(is_present.argmax()))
        return Statistics(
            rows=prepared.present,
            gaps=prepared.gaps,
            summary=around_mean(summary),
            sample=self.no_sample.holding(tickets, packed(rows, rows.positions[picks])),
            start=start,
            levels=prepared.levels,
            filling=filling,
            passed_over=int(np.sum(~is_chosen)),
        )

    def _summarize(self, prepared: Prepared) -> tuple[Filling | None, Summary]:
        rows = prepared.rows
        if self.preprocessor.missing != "mean":
            return None, self.nothing.of(rows, self.tile_rows)
        width = rows.values.shape[1]
        gaps = np.zeros(width, int)
        if rows.fill is not None:
            left_out = prepared.present - len(rows)  # each of those has a gap in every column
            gaps = prepared.gaps[:width] - left_out
        return Filling.summarized(self.nothing, rows, gaps, self.tile_rows)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        empty = first.empty & second.empty
        rows = first.rows + second.rows
        gaps = first.gaps + second.gaps
        if self.preprocessor.missing == "error" and np.any(first.empty != second.empty):
            refuse_alternating(self.preprocessor.features, rows - gaps[: len(empty)], rows)
        first = self._without_incomplete(first, empty)
        second = self._without_incomplete(second, empty)
        if first.summary.count and second.summary.count and (first.levels or first.filling):
            first, second = self._aligned(first, second)
        return replace(
            first if first.summary.count else second,
            rows=rows,
            gaps=gaps,
            summary=first.summary.merge(second.summary),
            sample=first.sample.merge(second.sample),
            start=first.start if first.rows else second.start,
            passed_over=first.passed_over + second.passed_over,
        )

    def _without_incomplete(self, statistics: Statistics, empty: Array) -> Statistics:
        """Drop or refuse all its rows if they lack a column that is not `empty` after all."""
        lacking = statistics.empty & ~empty
        if self.preprocessor.missing == "mean" or not (statistics.rows and lacking.any()):
            return statistics
        if self.preprocessor.missing == "error":
            raise self.preprocessor.missing_value(statistics.start, int(lacking.argmax()))
        return replace(statistics, summary=self.nothing, sample=self.no_sample)

    def _aligned(self, first: Statistics, second: Statistics) -> tuple[Statistics, Statistics]:
        """Give both the same levels and the same filling."""
        levels = [
            own if own == other else categories.in_order([*own, *other])
            for own, other in zip(first.levels, second.levels, strict=True)
        ]
        categories.check_count(levels, self.preprocessor.categorical, self.preprocessor.most_levels)
        filling = None
        if first.filling and second.filling:
            filling = first.filling.shared(first.summary, second.filling, second.summary)
        return first.aligned(levels, filling), second.aligned(levels, filling)

    def may_be_saved(self, result: Statistics) -> bool:
        return not result.shows_rows
