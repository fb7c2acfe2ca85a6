"""A pass that turns each row into another, and stores the results a piece at a time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

from dpca.dest.formats.base import Piece, Writer
from dpca.dest.manifest import Files, damaged
from dpca.engine import FEWEST_SAVED_ROWS, Reduction
from dpca.fs.packing import stored_as
from dpca.linalg import Array
from dpca.sources import Batch, Block, Reader


def merged(first: Any, second: Any) -> Any:
    """Either may be None."""
    return second if first is None else first if second is None else first.merge(second)


@stored_as("Written")
@dataclass(frozen=True)
class WriteResult:
    rows: int
    """The new ones."""
    files: Files
    tally: Any
    """Whatever the pass learned of the new rows, with a `merge` method; or None."""
    pieces: Sequence[Sequence[Any]] = ()
    """Of a Delta table: for each its first row, its `rows_by_file` and its `losses`."""

    def merge(self, other: WriteResult) -> WriteResult:
        tally = merged(self.tally, other.tally)
        pieces = [*self.pieces, *other.pieces]
        return WriteResult(self.rows + other.rows, self.files | other.files, tally, pieces)


@dataclass(frozen=True)
class WritePass(Reduction[WriteResult]):
    writer: Writer
    first_new: int
    """Rows before this one are written again only to complete their chunk."""

    carries = True

    @abstractmethod
    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> Any:
        """Fill each output from `batch`, and return its tally."""

    def cuts(self) -> Sequence[int]:
        """Rows at which a batch must end."""
        return [self.first_new]

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> WriteResult:
        stop = batch.start + len(batch.values)
        edges = [*range(batch.start, stop, self.writer.piece_rows), stop]
        pieces = (self._on_piece(reader, block, batch.between(*span)) for span in pairwise(edges))
        return reduce(self.merge, pieces)

    def _on_piece(self, reader: Reader, block: Block, rows: Batch) -> WriteResult:
        values = self.writer.room(len(rows.values))
        done = WriteResult(0, {}, None)
        start = rows.start
        stop = rows.start + len(rows.values)
        cuts = sorted({start, *(cut for cut in self.cuts() if start < cut < stop), stop})
        for low, high in pairwise(cuts):
            out = {name: room[low - start : high - start] for name, room in values.items()}
            tally = self.convert(reader, block, rows.between(low, high), out)
            if low >= self.first_new:
                done = done.merge(WriteResult(high - low, {}, tally))
        piece = Piece(start, values, rows.carried, rows.partitions)
        listed = (
            [(start, by, *self.losses(done))] if (by := self.writer.rows_by_file(piece)) else []
        )
        return WriteResult(done.rows, self.writer.write(piece), done.tally, listed)

    def losses(self, written: WriteResult) -> tuple[int, int]:
        """How many values were missing, and how many rows were left out."""
        return 0, 0

    def merge(self, first: WriteResult, second: WriteResult) -> WriteResult:
        return first.merge(second)

    def may_be_saved(self, result: WriteResult) -> bool:
        return not 0 < result.rows < FEWEST_SAVED_ROWS

    def restore(self, saved: WriteResult) -> bool:
        return not any(damaged(self.writer.folder, *file) for file in saved.files.items())
