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
_NEAR_THE_MEAN = 0.01
"""This is in standard deviations. One row in a hundred is so near by chance."""
_LARGE_COUNT = 100
_SUBTOTAL_ROWS = 2048
_SUMMARY_ROWS = 4
"""Up to so many rows of sums, means and counts may stand together."""


@dataclass(frozen=True)
class Totals:
    """This holds the sums and the ends of some consecutive rows of one table."""

    rows: int
    sums: Array
    first: Sequence[tuple[Any, Array]]
    last: Sequence[tuple[Any, Array]]
    """These rows run from the end. Each has its position and its values."""
    tail: Array

    @classmethod
    def of(cls, cells: pa.RecordBatch, positions: Sequence[Any]) -> Totals:
        numbers = cells.select([f.name for f in cells.schema if is_numeric(f.type)])
        values = np.zeros((0, len(positions)))
        if numbers.num_columns and len(positions):
            matrix = numbers.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            values = matrix.T.astype(float, copy=False)
        ends = range(min(len(positions), _SUMMARY_ROWS))
        first, last = (
            [(positions[i], values[:, i].copy()) for i in at]
            for at in (ends, [-1 - i for i in ends])
        )
        return cls(len(positions), _sums(values), first, last, values[:, -_SUBTOTAL_ROWS:])

    def merge(self, other: Totals) -> Totals:
        if not (self.rows and other.rows):
            return self if self.rows else other
        first = [*self.first, *other.first]
        last = [*other.last, *self.last]
        ends = first[:_SUMMARY_ROWS], last[:_SUMMARY_ROWS]
        tail = np.hstack([self.tail, other.tail])[:, -_SUBTOTAL_ROWS:]
        return Totals(self.rows + other.rows, self.sums + other.sums, *ends, tail)

    def find(self) -> Any | None:
        """Find a row at either end that adds up the rows between, or the last few."""
        with np.errstate(all="ignore"):
            for end in (self.last, self.first):
                for count in range(1, len(end) + 1):
                    rest = self.sums - _sums(np.column_stack([row for _, row in end[:count]]))
                    for position, row in end[:count] if count == 1 or self.rows > 4 * count else ():
                        if _sums_up(row, rest[0], rest[1], self.rows - count, is_alone=count == 1):
                            return position
            return self.last[0][0] if self.last and _is_subtotal(self.tail) else None


def _sums(values: Array) -> Array:
    known = np.nan_to_num(values) if np.isnan(values.min(initial=0)) else values
    with np.errstate(all="ignore"):
        return np.array([known.sum(axis=1), np.vecdot(known, known)])


def _sums_up(row: Array, sums: Array, squares: Array, rows: int, *, is_alone: bool) -> bool:
    """Tell whether `row` is the total of so many `rows`, across most of the columns.

    Such a row may hold averages too, or only. Unless it `is_alone`, others stand with it.
    """
    # About the number of terms, if they have one sign. These come about by chance or by design:
    # one other value again, 1 + 2 = 3, and a series that doubles.
    size = row**2 / squares
    is_telling = (row != 0) & ~np.isclose(size, 1) & ~np.isclose(size, 3 if rows > 3 else 1.8, 0.01)
    once = is_telling & np.isclose(sums, row, _ROUNDED, 0)
    twice = is_telling & np.isclose(sums, 2 * row, _ROUNDED, 0)  # where there are subtotals too
    is_total = twice if rows > 3 and twice.sum() > once.sum() else once
    spread = np.sqrt(np.maximum(squares / rows - (sums / rows) ** 2, 0))
    is_average = ~is_total & (np.abs(row - sums / rows) < _NEAR_THE_MEAN * spread)
    columns = np.sum(~np.isnan(row) & (squares > 0))
    if 2 * np.sum(is_total | is_average) <= columns:
        return False
    if not is_total.any():  # the centre of a designed experiment is an average too, but round
        is_round = np.all(np.round(row, 1) == row)
        return bool(is_alone and is_average.sum() == columns >= 3 and not is_round)
    if is_total.sum() == 1:  # a small count, such as five, is often the sum of a few others
        (total,) = row[is_total]
        is_rare = abs(total) >= _LARGE_COUNT or total != round(total)
        return bool(is_alone and is_rare and size[is_total] > 1 and rows > 4)
    is_clear = is_total.sum() >= 3 or np.any(is_total & (size > 1))
    return bool(is_clear and is_total.sum() * (rows + 1) > 5)


def _is_subtotal(values: Array) -> bool:
    """Tell whether the last row is, in each of several columns, the sum of the few before it."""
    row = values[:, -1:]
    before = np.nan_to_num(values[:, -2::-1])
    is_sum = np.isclose(np.cumsum(before, axis=1), row, 1e-6, 0).all(axis=0)
    is_large = (row**2 > 3.5 * np.cumsum(before**2, axis=1)).any(axis=0)
    return bool(np.count_nonzero(row) > 2 and np.any(is_sum & is_large))
