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
from dpca.engine import FEWEST_SAVED_ROWS, Reduction, merged
from dpca.fs.packing import stored_as
from dpca.linalg import Array
from dpca.sources import Batch, Block, Reader


@stored_as("Written", totals="tally")
@dataclass(frozen=True)
class WriteResult:
    """What a pass has written of some rows."""

    rows: int
    """So many of the rows are new."""
    files: Files
    totals: Any
    """This is whatever the pass learned of the new rows, with a `merge` method, or None."""
    pieces: Sequence[Sequence[Any]] = ()
    """In a shared table, each piece has its first row, its `rows_by_file`, and its two `losses`."""

    @classmethod
    def empty(cls) -> WriteResult:
        return cls(rows=0, files={}, totals=None)

    def merge(self, other: WriteResult) -> WriteResult:
        return WriteResult(
            rows=self.rows + other.rows,
            files=self.files | other.files,
            totals=merged(self.totals, other.totals),
            pieces=[*self.pieces, *other.pieces],
        )


@dataclass(frozen=True, kw_only=True)
class WritePass(Reduction[WriteResult]):
    """This cuts each batch into pieces, and stores what a subclass makes of them."""

    writer: Writer
    first_new: int
    """Rows before this one are written again only to complete their chunk."""

    carries = True

    @abstractmethod
    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> Any:
        """Fill the array of each output from `batch`, and give the batch's totals."""

    def cuts(self) -> Sequence[int]:
        """List the rows before which a batch must end, to be converted."""
        return [self.first_new]

    def losses(self, written: WriteResult) -> tuple[int, int]:
        """Count the values that were missing, and the rows that were left out."""
        return 0, 0

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> WriteResult:
        edges = [*range(batch.start, batch.stop, self.writer.piece_rows), batch.stop]
        pieces = [
            self._on_piece(reader, block, batch.between(start, stop))
            for start, stop in pairwise(edges)
        ]
        return reduce(self.merge, pieces)

    def _on_piece(self, reader: Reader, block: Block, rows: Batch) -> WriteResult:
        values = self.writer.allocate(len(rows.values))
        cuts = sorted({cut for cut in self.cuts() if rows.start < cut < rows.stop})
        new = WriteResult.empty()
        for start, stop in pairwise([rows.start, *cuts, rows.stop]):
            own = slice(start - rows.start, stop - rows.start)
            out = {name: room[own] for name, room in values.items()}
            totals = self.convert(reader, block, rows.between(start, stop), out)
            if start >= self.first_new:
                new = new.merge(WriteResult(stop - start, {}, totals))

        piece = Piece(rows.start, values, rows.carried, rows.partitions)
        pieces = []
        if rows_by_file := self.writer.rows_by_file(piece):
            pieces.append((rows.start, rows_by_file, *self.losses(new)))
        return WriteResult(new.rows, self.writer.write(piece), new.totals, pieces)

    def merge(self, first: WriteResult, second: WriteResult) -> WriteResult:
        return first.merge(second)

    def may_be_saved(self, result: WriteResult) -> bool:
        return not 0 < result.rows < FEWEST_SAVED_ROWS

    def is_usable(self, saved: WriteResult) -> bool:
        folder = self.writer.folder
        return not any(damaged(folder, name, signature) for name, signature in saved.files.items())
