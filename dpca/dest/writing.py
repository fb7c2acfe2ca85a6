"""A pass that turns each row into another, and stores the results a piece at a time."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any

from dpca.dest.manifest import Files, damaged
from dpca.dest.writer import Piece, Writer
from dpca.engine import FEWEST_SAVED_ROWS, Work
from dpca.fs.packing import stored_as
from dpca.linalg import Array
from dpca.sources import Batch, Block, Reader


def merged(first: Any, second: Any) -> Any:
    """Either may be None."""
    return second if first is None else first if second is None else first.merge(second)


@stored_as("Written")
@dataclass(frozen=True)
class Written:
    rows: int
    """The new ones."""
    files: Files
    tally: Any
    """Whatever the pass learned of the new rows, with a `merge` method; or None."""

    def merge(self, other: Written) -> Written:
        return Written(
            self.rows + other.rows, self.files | other.files, merged(self.tally, other.tally)
        )


@dataclass(frozen=True)
class Writing(Work[Written]):
    writer: Writer
    first_new: int
    """Rows before this one are written again only to complete their chunk."""

    @abstractmethod
    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> Any:
        """Fill each output from `batch`, and return its tally."""

    def cuts(self) -> Sequence[int]:
        """Rows at which a batch must end."""
        return [self.first_new]

    def on_block(self, reader: Reader, block: Block) -> Written:
        size = self.writer.piece_rows
        pieces = groupby(
            self._cut(reader, block), lambda batch: (batch.start - block.start) // size
        )
        return reduce(self.merge, (self._on_piece(reader, block, *piece) for piece in pieces))

    def _cut(self, reader: Reader, block: Block) -> Iterator[Batch]:
        """The batches, cut so that each lies in one piece and between two `cuts`."""
        size, cuts = self.writer.piece_rows, sorted([*self.cuts(), block.stop])
        for batch in reader.batches(carry=True):
            start, stop = batch.start, batch.start + len(batch.values)
            while start < stop:
                end = min(stop, start + size - (start - block.start) % size)
                end = min(end, cuts[bisect_right(cuts, start)])
                yield batch.between(start, end)
                start = end

    def _on_piece(
        self, reader: Reader, block: Block, index: int, batches: Iterator[Batch]
    ) -> Written:
        start = block.start + index * self.writer.piece_rows
        values = self.writer.room(min(self.writer.piece_rows, block.stop - start))
        done, carried, partition = Written(0, {}, None), [], ""
        for batch in batches:
            span = slice(batch.start - start, batch.start - start + len(batch.values))
            tally = self.convert(reader, block, batch, {n: v[span] for n, v in values.items()})
            if batch.start >= self.first_new:
                done = done.merge(Written(len(batch.values), {}, tally))
            carried.append(batch.carried)
            partition = batch.partition
        return Written(
            done.rows, self.writer.write(Piece.of(start, values, carried, partition)), done.tally
        )

    def merge(self, first: Written, second: Written) -> Written:
        return first.merge(second)

    def may_be_saved(self, result: Written) -> bool:
        return not 0 < result.rows < FEWEST_SAVED_ROWS

    def restore(self, saved: Written) -> bool:
        return not any(damaged(self.writer.folder, *file) for file in saved.files.items())
