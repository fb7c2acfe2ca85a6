"""All that happens to a row before it is multiplied: which rows count, and what fills a gap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Rows
from dpca.sources import Batch, Features

LARGEST = 1e140
"""Squares of larger values can overflow when they are summed."""

Place = Callable[[int], str]


class Prepared(NamedTuple):
    rows: Rows
    """Those that count."""
    present: int
    """How many rows there are, without those of absent chunks that are dropped."""
    gaps: Array
    """(d,) how many of their values are missing."""


def looks_clean(batch: Batch) -> bool:
    """Clean rows are the rule, and a bad value shows in any product: only then is one sought."""
    return batch.dropped is None and not np.isnan(batch.values[0]).any()


def as_it_is(batch: Batch, fill: Array | None = None) -> Prepared:
    rows = Rows(batch.values, None, fill)
    return Prepared(rows, len(rows), np.zeros(rows.width, np.int64))


@dataclass(frozen=True)
class Preparation:
    features: Features
    missing: str
    fill: Array
    """(d,) what stands for a missing value in a row that counts."""
    empty: Array | None = None
    """(d,) a mask of the features that have no values. Until that is known, each batch judges."""
    largest: float = LARGEST

    def prepare(self, batch: Batch, place: Place) -> Prepared:
        values = batch.values
        if values.dtype.kind != "f":
            return as_it_is(batch)
        self.reject_extremes(batch, place)
        absent, present = np.isnan(values), np.ones(len(values), bool)
        if batch.dropped is not None and self.missing != "mean":
            absent[batch.dropped], present = False, ~batch.dropped
        gaps, count = absent.sum(axis=0), int(present.sum())
        empty = gaps == count if self.empty is None else self.empty
        if self.missing == "mean":  # with nothing to go by, there is nothing to fill in
            counts = ~(absent | empty).all(axis=1)
        else:
            absent[:, empty] = False
            counts = present & ~absent.any(axis=1)
            if self.missing == "error" and absent.any():
                row, column = _first_true(absent)
                raise self.missing_value(place(batch.start + row), column, values[row])
        keep = None if counts.all() else np.flatnonzero(counts)
        return Prepared(Rows(values, keep, self.fill if gaps.any() else None), count, gaps)

    def missing_value(self, place: str, column: int, row: Array | None = None) -> InputError:
        if row is not None and len(row) > 1 and np.isnan(row).all():
            return InputError(
                f"Every value is missing (NaN or empty) at {place}. Delete the row if it is not "
                "data, such as a row of units, or give such rows missing scores with --missing "
                "drop."
            )
        return InputError(
            f"A value is missing (NaN or empty) at {place}, {self.features.describe(column)}. "
            "Leave such rows out with --missing drop, or fill the gaps with --missing mean."
        )

    def reject_extremes(self, batch: Batch, place: Place) -> None:
        """Fail at the first value that is infinite or too large to square."""
        if (values := batch.values).dtype.kind != "f":
            return
        limit = min(self.largest, float(np.finfo(values.dtype).max))
        if np.fmax.reduce(values, axis=None) > limit or np.fmin.reduce(values, axis=None) < -limit:
            row, column = _first_true((values > limit) | (values < -limit))
            value, where = values[row, column], place(batch.start + row)
            advice = "Replace it, with NaN if it is missing"
            if np.isfinite(value):
                advice = f"Values beyond {limit:.0e} would overflow: rescale the column"
            raise InputError(
                f"There is {value:.3g} at {where}, {self.features.describe(column)}. {advice}."
            )


def _first_true(mask: Array) -> tuple[int, int]:
    row = int(mask.any(axis=1).argmax())
    return row, int(mask[row].argmax())
