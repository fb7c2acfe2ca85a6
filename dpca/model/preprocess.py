"""All that happens to a row before it is multiplied: whether it counts, and what its values are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Rows, Sparse, rows_of
from dpca.model import categories
from dpca.model.categories import MOST_LEVELS, Coded, Levels
from dpca.model.gaps import Gaps, first_extreme, refuse_alternating
from dpca.model.scaling import signed_log1p, to_total, unit_rows
from dpca.sources import Batch, Features

LARGEST = 1e140
"""Squares of larger values can overflow when they are summed."""

RowLocator = Callable[[int], str]


class Prepared(NamedTuple):
    rows: Rows
    """Those that count."""
    present: int
    """How many rows were chosen, without those of absent chunks that are dropped."""
    gaps: Array
    """How many of their values are missing: in each numeric feature, then in each category."""
    levels: Levels = ()
    unseen: Sequence[int] = ()
    """For each category, how many rows have a level that is not among those."""


@dataclass(frozen=True)
class Preprocessor:
    features: Features
    """The numeric ones."""
    missing: str
    fill: Array
    """(d,) what stands for a missing value in a row that counts."""
    empty: Array | None = None
    """(d,) a mask of the features that have no values. Until that is known, each batch judges."""
    largest: float = LARGEST
    log1p: bool = False
    categorical: Sequence[str] = ()
    levels: Levels | None = None
    """Until they are known, each batch has its own."""
    cosine: bool = False
    total: float | None = None
    most_levels: int = MOST_LEVELS
    float32: bool = False
    """Whether float32 rows will be multiplied as such, and so may be rounded to that again."""

    @property
    def is_plain(self) -> bool:
        return not (self.total or self.log1p or self.categorical or self.cosine)

    def _numbers(self, batch: Batch) -> Any:
        values = to_total(batch.values, self.total, batch.totals) if self.total else batch.values
        values = signed_log1p(values) if self.log1p else values
        return unit_rows(values, float32=self.float32) if self.cosine else values

    def unchecked(self, batch: Batch, chosen: Array | None = None) -> Prepared | None:
        """The rows as they are, if they look ready.

        Clean rows are the rule, and a bad value shows in any product: only then is one sought.
        """
        is_cheap = self.log1p or self.total or isinstance(batch.values, Sparse)  # to look, that is
        if is_cheap or self.categorical or batch.dropped is not None:
            return None
        if np.isnan(batch.values[0]).any():
            return None
        rows = rows_of(self._numbers(batch), _positions(chosen), None, _weights(chosen))
        return Prepared(rows, len(rows), np.zeros(rows.width, np.int64))

    def prepare(self, batch: Batch, place: RowLocator, chosen: Array | None = None) -> Prepared:
        """`chosen` (n,) is a mask of the rows to look at, or their weights."""
        values = self._numbers(batch)
        auxiliary = batch.auxiliary
        width = len(self.features)
        present = np.ones(len(values), bool) if chosen is None else chosen > 0
        self._reject_extremes(values, present, lambda row: place(batch.start + row))
        if batch.dropped is not None and self.missing != "mean":
            present &= ~batch.dropped
        columns = (
            [Coded.of(auxiliary.column(at)) for at in range(len(self.categorical))]
            if auxiliary
            else []
        )
        gaps = Gaps.of(values, [c.is_missing for c in columns], present)
        count = int(present.sum())
        empty = np.flatnonzero(gaps.counts[:width] == count if self.empty is None else self.empty)
        # With nothing to go by, there is nothing to fill in.
        lacking = gaps.in_all(empty) if self.missing == "mean" else gaps.in_any(empty)
        if self.missing == "error" and lacking.any():
            row = int(lacking.argmax())
            is_whole = (
                values.absent_rows[row]
                if isinstance(values, Sparse)
                else np.isnan(values[row]).all()
            )
            refuse_alternating(self.features, count - gaps.counts[:width], count)
            raise self.missing_value(
                place(batch.start + row), gaps.first(row), is_whole=bool(is_whole)
            )
        keep = _positions(present & ~lacking)
        fill = self.fill if gaps.counts[:width].any() else None
        if not columns:
            return Prepared(rows_of(values, keep, fill, _weights(chosen)), count, gaps.counts)
        counting = slice(None) if keep is None else keep
        ones, found = categories.encoded(columns, counting, self.levels)
        categories.check_count(found, self.categorical, self.most_levels)
        rows = rows_of(
            values, keep, fill, _weights(chosen), levels=categories.count(found), ones=ones
        )
        return Prepared(
            rows, count, gaps.counts, found, np.sum(ones[counting] < 0, axis=0).tolist()
        )

    def missing_value(self, place: str, column: int, *, is_whole: bool | None = None) -> InputError:
        if (category := column - len(self.features)) >= 0:
            return InputError(
                f"A value is missing (null, empty, or NA without quotes) at {place}, column "
                f"{self.categorical[category]!r}. Leave such rows out with `missing='drop'`, or "
                "make it a level of its own with `missing='mean'`."
            )
        if self.cosine and is_whole is not False:
            return InputError(
                f"Every value is zero or missing at {place}, so the row has no direction. Give "
                "such rows missing scores with `missing='drop'`."
            )
        if is_whole and len(self.features) > 1:
            return InputError(
                f"Every value is missing (NaN or empty) at {place}. Give such rows missing scores "
                "with `missing='drop'`."
            )
        fill = "" if self.cosine else ", or fill the gaps with `missing='mean'`"
        return InputError(
            f"A value is missing (NaN or empty) at {place}, {self.features.describe(column)}. "
            f"Leave such rows out with `missing='drop'`{fill}."
        )

    def _reject_extremes(self, values: Any, chosen: Array, place: RowLocator) -> None:
        """Fail at the first value that is infinite or too large to square."""
        limit = min(
            self.largest, float(np.finfo(values.dtype if values.dtype.kind == "f" else float).max)
        )
        if found := first_extreme(values, chosen, limit):
            row, column, value = found
            advice = "Replace it, with NaN if it is missing"
            if np.isfinite(value):
                advice = f"Values beyond {limit:.0e} would overflow: rescale the column"
            raise InputError(
                f"There is {value:.3g} at {place(row)}, {self.features.describe(column)}. {advice}."
            )


def _positions(counts: Array | None) -> Array | None:
    return None if counts is None or counts.all() else np.flatnonzero(counts)


def _weights(chosen: Array | None) -> Array | None:
    return None if chosen is None or chosen.dtype == bool else chosen
