"""The passes of a fit: rows become a summary, with missing values accounted for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.engine import FEWEST_SAVED_ROWS, Work, seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import (
    Array,
    Diagonal,
    Float32Moments,
    Mean,
    Moments,
    Rows,
    Sample,
    Summary,
    Triangle,
)
from dpca.model.preparation import LARGEST, Preparation, as_it_is, looks_clean
from dpca.sources import Batch, Block, Reader

stored_as("Mean")(Mean)
stored_as("Sample")(Sample)
stored_as("Moments")(Moments)
stored_as("SingleMoments", rounding="sway")(Float32Moments)
stored_as("Triangle")(Triangle)
stored_as("Diagonal")(Diagonal)


@stored_as("Statistics")
@dataclass(frozen=True)
class Statistics:
    """Of some rows, of which `summary` and `sample` cover those that are complete.

    A column that is empty in all of them does not count against a row, until a merge shows that
    it has values elsewhere.
    """

    rows: int
    """Without those of absent chunks that are dropped."""
    gaps: Array
    """(d,) how many values of each column are missing."""
    summary: Summary
    sample: Sample
    start: str
    """Where the first row is, if a column is empty."""

    @property
    def empty(self) -> Array:
        empty: Array = self.gaps == self.rows
        return empty

    def without_sample(self) -> Statistics:
        return replace(self, sample=self.sample.holding(np.zeros(0), np.zeros(0)))


def without_rows(saved: Any) -> Any | None:
    """A saved result of format 1, which could hold rows of the source, as it is saved now."""
    if isinstance(saved, Statistics):
        saved = replace(saved.without_sample(), summary=_around_mean(saved.summary))
    return None if _shows_rows(saved) else saved


def _shows_rows(result: object) -> bool:
    if isinstance(result, Census):
        return bool(0 < result.counts.max() < FEWEST_SAVED_ROWS)
    return isinstance(result, Statistics) and 0 < result.summary.count < FEWEST_SAVED_ROWS


def _around_mean(summary: Summary) -> Summary:
    """Its first origin is a value from each column, which together may be a row."""
    return replace(summary, mean=summary.mean.moved(np.zeros(len(summary.mean.origin))))


@dataclass(frozen=True)
class Summarizing(Work[Statistics]):
    nothing: Summary
    """The summary of no rows, which knows how to summarize some."""
    no_sample: Sample
    preparation: Preparation
    tile_rows: int
    seed: int = 0
    audit_spacing: int = 1
    """Float32 products are audited at the start of a pass, and once in about so many rows."""

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Statistics:
        rows, present, gaps = as_it_is(batch)
        summary = self.nothing.of(rows, self.tile_rows) if looks_clean(batch) else None
        if summary is None or not summary.is_within(LARGEST):
            rows, present, gaps = self.preparation.prepare(batch, reader.place)
            summary = self.nothing.of(rows, self.tile_rows)
        seed = seed_of(block, batch, -self.seed)
        is_first = batch.start == block.start and block.is_first
        is_drawn = seed % self.audit_spacing < len(rows)
        if isinstance(summary, Float32Moments) and (is_first or is_drawn):
            summary = summary.audited_on(rows)
        tickets, picks = self.no_sample.draw(len(rows), seed)
        sample = self.no_sample.holding(tickets, batch.values[rows.places[picks]])
        first = 0 if batch.dropped is None else int(batch.dropped.argmin())
        start = reader.place(batch.start + first) if np.any(gaps == present) else ""
        return Statistics(present, gaps, _around_mean(summary), sample, start)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        empty = first.empty & second.empty
        first, second = self._given(empty, first), self._given(empty, second)
        return Statistics(
            first.rows + second.rows,
            first.gaps + second.gaps,
            first.summary.merge(second.summary),
            first.sample.merge(second.sample),
            first.start if first.rows else second.start,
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


@stored_as("Census")
@dataclass(frozen=True)
class Census:
    """Per column, how many values there are and their mean."""

    counts: Array
    means: Array


@dataclass(frozen=True)
class Counting(Work[Census]):
    """The pass that finds what to fill missing values with."""

    preparation: Preparation

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Census:
        values = batch.values
        self.preparation.reject_extremes(batch, reader.place)
        present = values == values
        counts = present.sum(axis=0)
        # Around a value of its own, so that a constant column is filled with exactly that.
        origin = np.nan_to_num(values[present.argmax(axis=0), np.arange(len(counts))].astype(float))
        total = Rows(values, fill=origin).column_sums(origin)[0]
        return Census(counts, origin + total / np.maximum(counts, 1))

    def merge(self, first: Census, second: Census) -> Census:
        counts = first.counts + second.counts
        share = second.counts / np.maximum(counts, 1)
        return Census(counts, first.means + (second.means - first.means) * share)

    def may_be_saved(self, result: Census) -> bool:
        return not _shows_rows(result)
