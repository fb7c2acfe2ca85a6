"""The first pass of a fit: rows become a summary, with their gaps and levels accounted for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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


@stored_as("Statistics")
@dataclass(frozen=True)
class Statistics:
    """Of some rows, of which `summary` and `sample` cover those that are complete.

    A column that is empty in all of them does not count against a row, until a merge shows that
    it has values elsewhere.
    """

    rows: int
    """Those that were chosen, but for those of absent chunks that are dropped."""
    gaps: Array
    """As in `Prepared`."""
    summary: Summary
    sample: Sample
    start: str
    """Where the first row is, if a column is empty."""
    levels: Levels = ()
    filling: Filling | None = None
    """If gaps are to hold the means."""
    passed_over: int = 0
    """The rows that were not chosen."""

    @property
    def empty(self) -> Array:
        """A mask of the numeric features that have no values."""
        empty: Array = self.gaps[: len(self.gaps) - len(self.levels)] == self.rows
        return empty

    def by_feature(self, of_inputs: Array) -> Array:
        """Given a value for each number and categorical column: one for each number and level."""
        return np.repeat(of_inputs, [1] * len(self.empty) + list(map(len, self.levels)))

    @cached_property
    def settled(self) -> tuple[Array, Summary]:
        """The mean of each feature, and the summary of the features alone."""
        fill = np.zeros(0)
        summary = self.summary
        if self.filling and summary.count:
            fill, summary = self.filling.settled(summary)
        return np.append(fill, (summary.mean.origin + summary.mean.offset)[len(fill) :]), summary

    def aligned(self, wanted: Levels, filling: Filling | None) -> Statistics:
        """With those levels and that filling, so that it can merge with others that have them."""
        width = len(self.empty)
        positions = np.array(categories.places_of(wanted, self.levels), int)
        positions = np.append(np.arange(width), np.where(positions < 0, -1, positions + width))
        sample = self.sample
        if wanted and wanted != self.levels and len(sample.tickets):
            values = sample.values.copy()
            ones = slice(-len(wanted), None)
            moved = np.array(categories.places_of(self.levels, wanted))
            values[:, ones] = moved[values[:, ones].astype(int)]
            sample = sample.holding(sample.tickets, values)
        if filling and self.filling:
            summary = self.filling.changed(self.summary, filling, positions)
        else:
            summary = self.summary.rearranged(positions)
        return replace(self, summary=summary, sample=sample, levels=wanted, filling=filling)

    def without_sample(self) -> Statistics:
        return replace(self, sample=self.sample.holding(np.zeros(0), np.zeros(0)))


def without_rows(saved: Any) -> Any | None:
    """A saved result of format 1, which could hold rows of the source, as it is saved now."""
    if isinstance(saved, Statistics):
        saved = replace(saved.without_sample(), summary=_around_mean(saved.summary))
    return None if _shows_rows(saved) else saved


def _shows_rows(result: object) -> bool:
    return isinstance(result, Statistics) and 0 < result.summary.count < FEWEST_SAVED_ROWS


def _around_mean(summary: Summary) -> Summary:
    """Its first origin is a value from each column, which together may be a row."""
    return replace(summary, mean=summary.mean.moved(np.zeros(len(summary.mean.origin))))


@dataclass(frozen=True)
class SummaryPass(Reduction[Statistics]):
    nothing: Summary
    """The summary of no rows, which knows how to summarize some."""
    no_sample: Sample
    preparation: Preprocessor
    selection: RowFilter
    tile_rows: int
    seed: int = 0
    audit_spacing: int = 1
    """Float32 products are audited at the start of a pass, and once in about so many rows."""

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Statistics:
        chosen = self.selection.chosen(batch, reader.describe_row)
        prepared = self.preparation.unchecked(batch, chosen)
        found = prepared and self._summarized(prepared)
        if not (prepared and found and found[1].is_within(LARGEST)):
            found = self._summarized(
                prepared := self.preparation.prepare(batch, reader.describe_row, chosen)
            )
        filling, summary = found
        rows, present, gaps, *_ = prepared
        seed = seed_of(block, batch, -self.seed)
        is_first = batch.start == block.start and block.is_first
        is_drawn = seed % self.audit_spacing < len(rows)
        if isinstance(summary, Float32Moments) and (is_first or is_drawn):
            summary = summary.audited_on(rows)
        tickets, picks = self.no_sample.draw(len(rows), seed)
        sample = self.no_sample.holding(tickets, packed(rows, rows.positions[picks]))
        is_chosen = np.ones(len(batch.values), bool) if chosen is None else chosen > 0
        first = int(np.argmax(is_chosen if batch.dropped is None else is_chosen & ~batch.dropped))
        start = (
            reader.describe_row(batch.start + first) if present and np.any(gaps == present) else ""
        )
        more = prepared.levels, filling, int(np.sum(~is_chosen))
        return Statistics(present, gaps, _around_mean(summary), sample, start, *more)

    def _summarized(self, prepared: Prepared) -> tuple[Filling | None, Summary]:
        rows, present, gaps, *_ = prepared
        if self.preparation.missing != "mean":
            return None, self.nothing.of(rows, self.tile_rows)
        if rows.fill is None:
            gaps = np.zeros(rows.values.shape[1], int)
        else:  # a row that does not count has a gap in every column
            gaps = gaps[: rows.values.shape[1]] - (present - len(rows))
        return Filling.summarized(self.nothing, rows, gaps, self.tile_rows)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        empty = first.empty & second.empty
        if self.preparation.missing == "error" and np.any(first.empty != second.empty):
            rows = first.rows + second.rows
            present = rows - (first.gaps + second.gaps)[: len(empty)]
            refuse_alternating(self.preparation.features, present, rows)
        first = self._given(empty, first)
        second = self._given(empty, second)
        if first.summary.count and second.summary.count and (first.levels or first.filling):
            pairs = zip(first.levels, second.levels, strict=True)
            both = [
                own if own == other else categories.in_order([*own, *other]) for own, other in pairs
            ]
            categories.check_count(both, self.preparation.categorical, self.preparation.most_levels)
            filling = (
                first.filling
                and second.filling
                and first.filling.shared(first.summary, second.filling, second.summary)
            )
            first = first.aligned(both, filling)
            second = second.aligned(both, filling)
        return replace(
            first if first.summary.count else second,
            rows=first.rows + second.rows,
            gaps=first.gaps + second.gaps,
            summary=first.summary.merge(second.summary),
            sample=first.sample.merge(second.sample),
            start=first.start if first.rows else second.start,
            passed_over=first.passed_over + second.passed_over,
        )

    def _given(self, empty: Array, part: Statistics) -> Statistics:
        """`part`, now that only the columns in `empty` are known to have no values."""
        lacking = part.empty & ~empty
        if self.preparation.missing == "mean" or not (part.rows and lacking.any()):
            return part
        if self.preparation.missing == "error":
            raise self.preparation.missing_value(part.start, int(lacking.argmax()))
        return replace(part, summary=self.nothing, sample=self.no_sample)

    def may_be_saved(self, result: Statistics) -> bool:
        return not _shows_rows(result)
