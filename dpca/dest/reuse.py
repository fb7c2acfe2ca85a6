"""Which of a Delta table's files still hold the right scores. Nothing here reads or writes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dpca.dest.records import PieceRecord
from dpca.sources import Shift


@dataclass(frozen=True)
class ReusedFiles:
    pieces: Mapping[int, PieceRecord]
    """By their first row in tonight's source."""
    shifts: Sequence[Shift]
    """One for each."""
    is_all: bool

    @classmethod
    def of(cls, pieces: Sequence[PieceRecord], shifts: Sequence[Shift]) -> ReusedFiles:
        """Those of the last version's `pieces` whose rows are all still there, and together."""
        kept = {}
        own = []
        start = 0
        for piece in pieces:
            first, last = (moved(row, shifts) for row in (start, start + piece.rows - 1))
            is_within = _covering(start, shifts) is _covering(start + piece.rows - 1, shifts)
            if first is not None and last is not None and is_within:
                kept[first] = piece
                own.append(Shift(start, first, piece.rows))
            start += piece.rows
        return cls(kept, own, len(kept) == len(pieces))

    @property
    def rows(self) -> int:
        return sum(shift.rows for shift in self.shifts)

    def lacking(self, rows: int) -> list[int]:
        """The starts and stops, in turn, of the runs of rows that have no scores."""
        edges = {0} ^ {rows}
        for shift in self.shifts:
            edges ^= {shift.new, shift.new + shift.rows}
        return sorted(edges)


def moved(row: int, shifts: Sequence[Shift]) -> int | None:
    """Where a row of the last version is now, if anywhere."""
    shift = _covering(row, shifts)
    return shift and row - shift.old + shift.new


def _covering(row: int, shifts: Sequence[Shift]) -> Shift | None:
    at = bisect_right(shifts, row, key=lambda shift: shift.old) - 1
    return shifts[at] if at >= 0 and row < shifts[at].old + shifts[at].rows else None
