"""The pass that projects rows, writes their scores, and tallies what checks the fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from dpca.drift import Sums
from dpca.linalg import Array, Sample
from dpca.model import Model
from dpca.passes.context import seed_of
from dpca.sources import Batch, Block, Reader
from dpca.store.manifest import Files, damaged
from dpca.store.packing import packable
from dpca.store.writer import Piece, Writer

packable(Sums)


@packable
@dataclass(frozen=True)
class Tally:
    """Of the new rows among some."""

    rows: int
    gaps: int
    """Missing values, in the columns that the model uses."""
    absent_chunks: int
    sums: Sums
    sample: Sample
    files: Files

    def merge(self, other: Tally) -> Tally:
        return Tally(
            self.rows + other.rows,
            self.gaps + other.gaps,
            self.absent_chunks + other.absent_chunks,
            self.sums.merge(other.sums),
            self.sample.merge(other.sample),
            self.files | other.files,
        )


@dataclass(frozen=True)
class Scoring:
    model: Model
    writer: Writer
    missing: str
    first_new: int
    """Rows before this one are projected again only to complete their chunk."""
    no_sample: Sample
    watch_drift: bool

    def on_block(self, reader: Reader, block: Block) -> Tally:
        size = self.writer.piece_rows
        pieces = groupby(
            self._cut(reader, block), lambda batch: (batch.start - block.start) // size
        )
        return reduce(self.merge, (self._on_piece(reader, block, *piece) for piece in pieces))

    def _cut(self, reader: Reader, block: Block) -> Iterator[Batch]:
        """The batches, cut so that each lies in one piece and is all old or all new."""
        size = self.writer.piece_rows
        for batch in reader.batches(carry=True):
            start, stop = batch.start, batch.start + len(batch.values)
            while start < stop:
                end = min(stop, start + size - (start - block.start) % size)
                end = self.first_new if start < self.first_new < end else end
                yield batch.between(start, end)
                start = end

    def _on_piece(
        self, reader: Reader, block: Block, index: int, batches: Iterator[Batch]
    ) -> Tally:
        start = block.start + index * self.writer.piece_rows
        scores = self.writer.room(min(self.writer.piece_rows, block.stop - start))
        tallies, carried, partition = [], [], ""
        for batch in batches:
            out = scores[batch.start - start :][: len(batch.values)]
            tallies.append(self._project(reader, block, batch, out))
            carried.append(batch.carried)
            partition = batch.partition
        files = self.writer.write(Piece.of(start, scores, carried, partition))
        return replace(reduce(self.merge, tallies), files=files)

    def _project(self, reader: Reader, block: Block, batch: Batch, out: Array) -> Tally:
        values, is_new = batch.values, batch.start >= self.first_new
        width = self.model.n_features if self.watch_drift else 0
        seen: list[Any] = [0, np.zeros(out.shape[1]), np.zeros(width), np.zeros(width)]

        def observe(centred: Array, scores: Array) -> None:
            seen[0] += len(scores)
            seen[1] += np.einsum("ij,ij->j", scores, scores)
            if self.watch_drift:
                seen[2] += np.ones(len(centred)) @ centred
                seen[3] += np.einsum("ij,ij->j", centred, centred)

        self.model.project(batch, out, self.missing, reader.place, observe if is_new else None)
        if not is_new:
            return Tally(0, 0, 0, Sums(*seen), self.no_sample, {})
        sample = self.no_sample
        if self.watch_drift:
            complete = np.flatnonzero(~np.isnan(out[:, 0]))
            tickets, picks = sample.draw(len(complete), seed_of(block, batch, self.first_new + 1))
            sample = sample.holding(tickets, values[complete[picks]])
        gaps = 0 if self.missing == "error" else np.isnan(values).sum(axis=0) @ ~self.model.empty
        return Tally(len(values), int(gaps), batch.absent_chunks, Sums(*seen), sample, {})

    def merge(self, first: Tally, second: Tally) -> Tally:
        return first.merge(second)

    def still_stands(self, saved: Tally) -> bool:
        return not any(damaged(self.writer.folder, *file) for file in saved.files.items())
