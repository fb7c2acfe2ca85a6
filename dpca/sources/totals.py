"""A row of totals above or below a table, known by its numbers and not by its label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.linalg import Array
from dpca.sources.arrow import is_numeric

_ROUNDED = 0.005


class Totals:
    """Follows the rows of one table."""

    def __init__(self) -> None:
        self._rows, self._sums = 0, np.zeros((2, 1))
        self._ends: list[tuple[Any, Array]] = []

    def add(self, columns: Sequence[pa.Array], places: Sequence[Any]) -> None:
        numbers = [column.to_numpy(False) for column in columns if is_numeric(column.type)]
        values = np.array(numbers, float).reshape(len(numbers), len(places))
        known = np.nan_to_num(values) if np.isnan(values.min(initial=0)) else values
        with np.errstate(all="ignore"):
            self._sums = self._sums + np.array([known.sum(axis=1), np.vecdot(known, known)])
        self._rows += len(places)
        first = self._ends[:1] or [(places[0], values[:, 0].copy())]
        self._ends = [*first, (places[-1], values[:, -1].copy())]

    def find(self) -> Any | None:
        """The place of the last or the first row, if it adds up the others."""
        with np.errstate(all="ignore"):
            return next((place for place, row in self._ends[::-1] if self._adds_up(row)), None)

    def _adds_up(self, row: Array) -> bool:
        own, rest = row**2, self._sums[0] - row
        others = self._sums[1] - own
        # One other value again says nothing, and nor does 1 + 2 = 3.
        is_telling = (row != 0) & ~np.isclose(own, others, 1e-9, 0)
        is_telling &= (self._rows > 3) | ~np.isclose(own, 1.8 * others, 1e-9, 0)
        once, twice = (is_telling & np.isclose(rest, times * row, _ROUNDED, 0) for times in (1, 2))
        present = np.sum(~np.isnan(row) & (self._sums[1] > 0))
        # Other columns may hold averages, so a few will do where chance is out of the question.
        if 5 * np.sum(once & (own > 4 * others)) >= max(present, 1):
            return True
        matches = twice if self._rows > 4 and twice.sum() > once.sum() else once  # with subtotals
        is_clear = matches.sum() >= 3 or np.any(matches & (own > others))
        return bool(2 * matches.sum() > present and is_clear and matches.sum() * self._rows > 5)
