"""Which files of a shared table still hold the right scores. Nothing here reads or writes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dpca.dest.records import PieceRecord
from dpca.sources import RowRanges, Shift


@dataclass(frozen=True)
class ReusedFiles:
    """These are the pieces of the previous version that the next one keeps."""

    pieces: Mapping[int, PieceRecord]
    """The key is the piece's first row in tonight's source."""
    shifts: Sequence[Shift]
    """Each piece has one, which says where its rows were and where they are now."""
    is_all: bool
    """No piece of the previous version is dropped."""

    @classmethod
    def of(cls, pieces: Sequence[PieceRecord], shifts: Sequence[Shift]) -> ReusedFiles:
        """Keep those `pieces` whose rows are all still in the source, and still together."""
        kept = {}
        kept_shifts = []
        start = 0
        for piece in pieces:
            shift = _shift_of(start, shifts)
            if shift and start + piece.rows <= shift.old + shift.rows:
                new_start = start - shift.old + shift.new
                kept[new_start] = piece
                kept_shifts.append(Shift(start, new_start, piece.rows))
            start += piece.rows
        return cls(kept, kept_shifts, is_all=len(kept) == len(pieces))

    @property
    def rows(self) -> int:
        return sum(shift.rows for shift in self.shifts)

    @property
    def scored_rows(self) -> RowRanges:
        """Give the rows of tonight's source that these files have the scores of."""
        return RowRanges.of((shift.new, shift.new + shift.rows) for shift in self.shifts)

    def new_number(self, old_row: int) -> int | None:
        """Give the number that a row of the previous version has now, if its file is kept."""
        shift = _shift_of(old_row, self.shifts)
        return None if shift is None else old_row - shift.old + shift.new


def _shift_of(old_row: int, shifts: Sequence[Shift]) -> Shift | None:
    """Find the shift that moves that row, if any does."""
    index = bisect_right(shifts, old_row, key=lambda shift: shift.old) - 1
    if index >= 0 and old_row < shifts[index].old + shifts[index].rows:
        return shifts[index]
    return None
