"""A row of totals above or below a table, known by its numbers and not by its label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.linalg import Array
from dpca.sources.arrow import is_numeric

_ROUNDED = 0.005
_SUBTOTAL_ROWS = 2048
_SUMMARY_ROWS = 4
"""How many rows of sums, means and counts may stand together."""


@dataclass(frozen=True)
class Totals:
    """Of some consecutive rows of one table."""

    rows: int
    sums: Array
    first: Sequence[tuple[Any, Array]]
    last: Sequence[tuple[Any, Array]]
    """From the end. Each is a row's place and values."""
    tail: Array

    @classmethod
    def of(cls, cells: pa.RecordBatch, places: Sequence[Any]) -> Totals:
        numbers = cells.select([f.name for f in cells.schema if is_numeric(f.type)])
        values = np.zeros((0, len(places)))
        if numbers.num_columns and len(places):
            matrix = numbers.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            values = matrix.T.astype(float, copy=False)
        ends = range(min(len(places), _SUMMARY_ROWS))
        first, last = (
            [(places[i], values[:, i].copy()) for i in at] for at in (ends, [-1 - i for i in ends])
        )
        return cls(len(places), _sums(values), first, last, values[:, -_SUBTOTAL_ROWS:])

    def merge(self, other: Totals) -> Totals:
        if not (self.rows and other.rows):
            return self if self.rows else other
        first, last = [*self.first, *other.first], [*other.last, *self.last]
        ends = first[:_SUMMARY_ROWS], last[:_SUMMARY_ROWS]
        tail = np.hstack([self.tail, other.tail])[:, -_SUBTOTAL_ROWS:]
        return Totals(self.rows + other.rows, self.sums + other.sums, *ends, tail)

    def find(self) -> Any | None:
        """The place of a row at either end that adds up the rows between, or the last few."""
        with np.errstate(all="ignore"):
            for end in (self.last, self.first):
                for count in range(1, len(end) + 1):
                    rest = self.sums - _sums(np.column_stack([row for _, row in end[:count]]))
                    for place, row in end[:count] if count == 1 or self.rows > 4 * count else ():
                        if _adds_up(row, rest[0], rest[1], self.rows - count):
                            return place
            return self.last[0][0] if self.last and _is_subtotal(self.tail) else None


def _sums(values: Array) -> Array:
    known = np.nan_to_num(values) if np.isnan(values.min(initial=0)) else values
    with np.errstate(all="ignore"):
        return np.array([known.sum(axis=1), np.vecdot(known, known)])


def _adds_up(row: Array, sums: Array, squares: Array, rows: int) -> bool:
    # About the number of terms, if they have one sign. These come about by chance or by design:
    # one other value again, 1 + 2 = 3, and a series that doubles.
    size = row**2 / squares
    is_telling = (row != 0) & ~np.isclose(size, 1) & ~np.isclose(size, 3 if rows > 3 else 1.8, 0.01)
    once, twice = (is_telling & np.isclose(sums, times * row, _ROUNDED, 0) for times in (1, 2))
    present = np.sum(~np.isnan(row) & (squares > 0))
    # Other columns may hold averages, so a few will do where chance is out of the question.
    if 5 * np.sum(once & (size > 4)) >= max(present, 1):
        return True
    matches = twice if rows > 3 and twice.sum() > once.sum() else once  # with subtotals
    is_clear = matches.sum() >= 3 or np.any(matches & (size > 1))
    return bool(2 * matches.sum() > present and is_clear and matches.sum() * (rows + 1) > 5)


def _is_subtotal(values: Array) -> bool:
    """Whether the last row is, in every one of several columns, the sum of the few before it."""
    row, before = values[:, -1:], np.nan_to_num(values[:, -2::-1])
    is_sum = np.isclose(np.cumsum(before, axis=1), row, 1e-6, 0).all(axis=0)
    is_large = (row**2 > 3.5 * np.cumsum(before**2, axis=1)).any(axis=0)
    return len(values) > 2 and bool(np.any(is_sum & is_large))
