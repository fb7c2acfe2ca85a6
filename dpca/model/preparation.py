"""All that happens to a row before it is multiplied: whether it counts, and what its values are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.fs import Scratch
from dpca.linalg import Array, Rows, is_single
from dpca.model import levels
from dpca.model.levels import Coded, Levels
from dpca.sources import Batch, Features

LARGEST = 1e140
"""Squares of larger values can overflow when they are summed."""

Place = Callable[[int], str]

_unit = Scratch()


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


def signed_log1p(values: Array) -> Array:
    """In float64: float32 would lose the differences between large values."""
    logs: Array = np.abs(values, dtype=float)
    np.copysign(np.log1p(logs, out=logs), values, out=logs)
    return logs


def unit_rows(values: Array) -> Array:
    """A row of zeros has no direction, and so is missing. The next call overwrites the result."""
    kind = np.dtype(np.float32 if is_single(values.dtype) else np.float64)
    out: Array = _unit.take(values.size * kind.itemsize).view(kind).reshape(values.shape)
    if values.dtype != kind or not values.flags.c_contiguous:
        out[...], values = values, out
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.vecdot(values, values))
        odd = np.flatnonzero(~((lengths > 1e-12) & (lengths < 1e12)))
        rows = values[odd].astype(float)
        np.divide(values, lengths[:, None], out=out)
        if len(odd):  # their gaps and infinities stay as they are, to be found
            finite = np.where(np.isfinite(rows), rows, 0)
            largest = np.abs(finite).max(axis=1, keepdims=True)
            out[odd] = rows / largest / np.linalg.norm(finite / largest, axis=1, keepdims=True)
            out[odd] = np.where(np.isinf(rows), rows, out[odd])
    return out


@dataclass(frozen=True)
class Preparation:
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

    @property
    def is_plain(self) -> bool:
        return not (self.log1p or self.categorical or self.cosine)

    def _numbers(self, values: Array) -> Array:
        values = signed_log1p(values) if self.log1p else values
        return unit_rows(values) if self.cosine else values

    def unchecked(self, batch: Batch, chosen: Array | None = None) -> Prepared | None:
        """The rows as they are, if they look ready.

        Clean rows are the rule, and a bad value shows in any product: only then is one sought.
        """
        if self.log1p or self.categorical or batch.dropped is not None:
            return None
        if np.isnan(batch.values[0]).any():
            return None
        rows = _rows(self._numbers(batch.values), chosen, None, chosen)
        return Prepared(rows, len(rows), np.zeros(rows.width, np.int64))

    def prepare(self, batch: Batch, place: Place, chosen: Array | None = None) -> Prepared:
        """`chosen` (n,) is a mask of the rows to look at, or their weights."""
        values, side, width = batch.values, batch.side, len(self.features)
        present = np.ones(len(values), bool) if chosen is None else chosen > 0
        values = self._numbers(values)
        self._reject_extremes(values, present, lambda row: place(batch.start + row))
        if batch.dropped is not None and self.missing != "mean":
            present &= ~batch.dropped
        columns = [Coded.of(side.column(at)) for at in range(len(self.categorical))] if side else []
        absent = np.empty_like(values, bool, shape=(len(values), width + len(columns)))
        np.isnan(values, out=absent[:, :width])
        for at, cells in enumerate(columns, width):
            absent[:, at] = cells.is_missing
        if not present.all():
            absent &= present[:, None]
        gaps, count = absent.sum(axis=0, dtype=np.uint32).astype(np.int64), int(present.sum())
        empty = np.flatnonzero(gaps[:width] == count if self.empty is None else self.empty)
        absent[:, empty] = self.missing == "mean"
        if self.missing == "mean":  # with nothing to go by, there is nothing to fill in
            counts = present & ~absent.all(axis=1)
        else:
            counts = present & ~absent.any(axis=1)
            if self.missing == "error" and absent.any():
                row, column = _first_true(absent)
                raise self.missing_value(place(batch.start + row), column, values[row])
        rows = _rows(values, counts, self.fill if gaps[:width].any() else None, chosen)
        if not columns:
            return Prepared(rows, count, gaps)
        ones, found = levels.encoded(columns, rows.places, self.levels)
        levels.check_count(found, self.categorical)
        unseen = np.sum(ones[rows.places] < 0, axis=0).tolist()
        return Prepared(
            replace(rows, levels=levels.count(found), ones=ones), count, gaps, found, unseen
        )

    def missing_value(self, place: str, column: int, row: Array | None = None) -> InputError:
        if (category := column - len(self.features)) >= 0:
            return InputError(
                f"A value is missing (null or empty) at {place}, column "
                f"{self.categorical[category]!r}. Leave such rows out with --missing drop, or make "
                "it a level of its own with --missing mean."
            )
        if self.cosine and (row is None or np.isnan(row).all()):
            return InputError(
                f"Every value is zero or missing at {place}, so the row has no direction. Give "
                "such rows missing scores with --missing drop."
            )
        if row is not None and len(row) > 1 and np.isnan(row).all():
            return InputError(
                f"Every value is missing (NaN or empty) at {place}. Delete the row if it is not "
                "data, such as a row of units, or give such rows missing scores with --missing "
                "drop."
            )
        return InputError(
            f"A value is missing (NaN or empty) at {place}, {self.features.describe(column)}. "
            "Leave such rows out with --missing drop"
            f"{', or fill the gaps with --missing mean' * (not self.cosine)}."
        )

    def _reject_extremes(self, values: Array, chosen: Array, place: Place) -> None:
        """Fail at the first value that is infinite or too large to square."""
        if values.dtype.kind != "f" or not values.size:
            return
        limit = min(self.largest, float(np.finfo(values.dtype).max))
        if np.fmax.reduce(values, axis=None) > limit or np.fmin.reduce(values, axis=None) < -limit:
            if not (extremes := (np.abs(values) > limit) & chosen[:, None]).any():
                return
            row, column = _first_true(extremes)
            value = values[row, column]
            advice = "Replace it, with NaN if it is missing"
            if np.isfinite(value):
                advice = f"Values beyond {limit:.0e} would overflow: rescale the column"
            raise InputError(
                f"There is {value:.3g} at {place(row)}, {self.features.describe(column)}. {advice}."
            )


def _rows(values: Array, counts: Array | None, fill: Array | None, chosen: Array | None) -> Rows:
    keep = None if counts is None or counts.all() else np.flatnonzero(counts)
    return Rows(values, keep, fill, None if chosen is None or chosen.dtype == bool else chosen)


def _first_true(mask: Array) -> tuple[int, int]:
    row = int(mask.any(axis=1).argmax())
    return row, int(mask[row].argmax())
