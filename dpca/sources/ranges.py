"""A set of row numbers, held as ranges."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class RowRanges:
    """These are rows as pairs of a start and a stop. The pairs are in order, and no two of them
    touch.

    Example:
        >>> list(RowRanges.between(0, 10) - RowRanges.of([(2, 4), (4, 5)]))
        [(0, 2), (5, 10)]
    """

    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, int]]) -> RowRanges:
        """Give the union of ranges, which may be empty, overlap, or come in any order."""
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(pairs):
            if start >= stop:
                continue
            if joined and start <= joined[-1][1]:
                last_start, last_stop = joined[-1]
                joined[-1] = (last_start, max(last_stop, stop))
            else:
                joined.append((start, stop))
        return cls(tuple(joined))

    @classmethod
    def between(cls, start: int, stop: int) -> RowRanges:
        """Give the rows start:stop."""
        return cls.of([(start, stop)])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self.pairs)

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def __contains__(self, row: int) -> bool:
        after = bisect_right(self.pairs, row, key=lambda pair: pair[0])
        return after > 0 and row < self.pairs[after - 1][1]

    def __or__(self, other: RowRanges) -> RowRanges:
        return RowRanges.of([*self, *other])

    def __sub__(self, other: RowRanges) -> RowRanges:
        # Between two neighbouring edges, all rows are alike.
        stretches = pairwise(sorted({*self.edges, *other.edges}))
        return RowRanges.of(
            (start, stop) for start, stop in stretches if start in self and start not in other
        )

    @property
    def edges(self) -> list[int]:
        """List every start and stop, in order."""
        return [edge for pair in self.pairs for edge in pair]
