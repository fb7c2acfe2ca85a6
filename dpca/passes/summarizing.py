"""The passes of a fit: rows become a summary, with missing values accounted for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from dpca.linalg import Array, Rows, Sample, SingleMoments, Summary
from dpca.passes.context import seed_of
from dpca.sources import Batch, Block, Features, Reader
from dpca.store.packing import packable
from dpca.values import (
    FEWEST_SAVED_ROWS,
    LARGEST,
    first_true,
    missing_value,
    reject_extremes,
)


@packable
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
class Summarizing:
    nothing: Summary
    """The summary of no rows, which knows how to summarize some."""
    no_sample: Sample
    tile_rows: int
    audit_every: int
    """Of so many blocks, one has a tile of its float32 products audited."""
    features: Features
    missing: str
    fill: Array | None = None
    """The column means, if missing values are filled."""
    seed: int = 0

    def on_block(self, reader: Reader, block: Block) -> Statistics:
        batches = reader.batches(carry=False)
        return reduce(self.merge, (self._on_batch(reader, block, batch) for batch in batches))

    def _on_batch(self, reader: Reader, block: Block, batch: Batch) -> Statistics:
        values, start = batch.values, ""
        rows, counted, gaps = Rows(values), len(values), np.zeros(len(self.features), np.int64)
        # Clean rows are the rule, and a bad value shows in their summary: only then look closer.
        is_plain = batch.dropped is None and not np.isnan(values[0]).any()
        summary = self.nothing.of(rows, self.tile_rows) if is_plain else None
        if summary is None or not summary.is_within(LARGEST):
            rows, counted, gaps, start = self._sifted(reader, batch)
            summary = self.nothing.of(rows, self.tile_rows)
        is_due = block.index % self.audit_every == 0 and batch.start == block.start
        if isinstance(summary, SingleMoments) and is_due:
            summary = summary.audited_on(rows.first(self.tile_rows))
        tickets, picks = self.no_sample.draw(len(rows), seed_of(block, batch, -self.seed))
        picked = values[picks if rows.keep is None else rows.keep[picks]]
        sample = self.no_sample.holding(tickets, picked)
        return Statistics(counted, gaps, _around_mean(summary), sample, start)

    def _sifted(self, reader: Reader, batch: Batch) -> tuple[Rows, int, Array, str]:
        """The rows to summarize, and the `rows`, `gaps` and `start` of their statistics."""
        values = batch.values
        reject_extremes(values, self.features, lambda row: reader.place(batch.start + row))
        absent, counts = np.isnan(values), np.ones(len(values), bool)
        if batch.dropped is not None and self.fill is None:
            absent[batch.dropped], counts = False, ~batch.dropped
        gaps, counted = absent.sum(axis=0), int(counts.sum())
        if self.fill is not None:
            return Rows(values, np.flatnonzero(~absent.all(axis=1)), self.fill), counted, gaps, ""
        empty = gaps == counted
        start = reader.place(batch.start + int(counts.argmax())) if empty.any() else ""
        absent[:, empty] = False
        if self.missing == "error" and absent.any():
            row, column = first_true(absent)
            raise missing_value(reader.place(batch.start + row), self.features, column, values[row])
        complete = np.flatnonzero(counts & ~absent.any(axis=1))
        return Rows(values, complete, np.zeros(len(gaps))), counted, gaps, start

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
        if self.fill is not None or not (part.rows and lacking.any()):
            return part
        if self.missing == "error":
            raise missing_value(part.start, self.features, int(lacking.argmax()))
        return replace(part, summary=self.nothing, sample=self.no_sample)

    def may_be_saved(self, result: Statistics) -> bool:
        return not _shows_rows(result)

    def still_stands(self, saved: Statistics) -> bool:
        return True


@packable
@dataclass(frozen=True)
class Census:
    """Per column, how many values there are and their mean."""

    counts: Array
    means: Array


@dataclass(frozen=True)
class Counting:
    """The pass that finds what to fill missing values with."""

    features: Features

    def on_block(self, reader: Reader, block: Block) -> Census:
        return reduce(self.merge, (self._on_batch(reader, b) for b in reader.batches(carry=False)))

    def _on_batch(self, reader: Reader, batch: Batch) -> Census:
        values = batch.values
        reject_extremes(values, self.features, lambda row: reader.place(batch.start + row))
        present = values == values
        counts = present.sum(axis=0)
        # Around a value of its own, so that a constant column is filled with exactly that.
        origin = np.nan_to_num(values[present.argmax(axis=0), np.arange(len(counts))].astype(float))
        total = sum(tile.sum(axis=0) for tile in Rows(values, fill=origin).tiles(origin, 1024))
        return Census(counts, origin + total / np.maximum(counts, 1))

    def merge(self, first: Census, second: Census) -> Census:
        counts = first.counts + second.counts
        share = second.counts / np.maximum(counts, 1)
        return Census(counts, first.means + (second.means - first.means) * share)

    def may_be_saved(self, result: Census) -> bool:
        return not _shows_rows(result)

    def still_stands(self, saved: Census) -> bool:
        return True
