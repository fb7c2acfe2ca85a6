"""All that happens to a row before it is multiplied: whether it counts, and what its values are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Rows, Sparse, rows_of
from dpca.model import categories
from dpca.model.categories import MOST_LEVELS, Coded, Levels
from dpca.model.gaps import Gaps, first_extreme, refuse_alternating
from dpca.model.steps import FillGaps, IgnoreEmpty, Step, UnitLength, steps_for
from dpca.sources import Batch, Features

if TYPE_CHECKING:
    from dpca.model.model import Model

LARGEST = 1e140
"""Squares of larger values can overflow when they are summed."""
_LEAST_LEVERAGE = 0.01
"""To get scores, a row needs this share of the leverage that a usual fitted row had."""

RowLocator = Callable[[int], str]
"""It says, for a message, where a person finds the row of that number."""


class Prepared(NamedTuple):
    """This is a batch that is ready for the product, and what was found on the way."""

    rows: Rows
    """These are the rows that count."""
    present: int
    """So many rows were chosen, without those of absent chunks that are dropped."""
    gaps: Array
    """So many of their values are missing in each numeric feature, and then in each category."""
    levels: Levels = ()
    unseen: Sequence[int] = ()
    """In each category, so many rows have a level that is not among `levels`."""


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """This runs the `steps` on the numbers, finds the gaps, and turns categories into levels."""

    features: Features
    """These are the numeric features, after any mask."""
    steps: Sequence[Step]
    missing: str
    fill: Array
    """These values (d,) stand for the gaps of a row that counts."""
    empty: Array | None = None
    """This mask (d,) marks the features with no values. Until it is known, each batch judges."""
    categorical: Sequence[str] = ()
    levels: Levels | None = None
    """Until these are known, each batch has its own."""
    most_levels: int = MOST_LEVELS

    @classmethod
    def of_model(cls, model: Model, missing: str) -> Preprocessor:
        """Give the preprocessor of a fitted `model`, with that policy for `missing` values."""
        numbers = slice(len(model.schema.inputs))
        means = model.feature_mean[numbers]
        empty = model.empty[numbers]
        options = model.options | {
            "normalize_total": model.normalize_total,
            "log1p": model.log1p,
            "cosine": model.cosine,
        }
        steps = steps_for(options, model.mask, float32=model.precision == "float32")
        if missing == "mean":
            usual = float(model.leverage @ (1 - model.feature_missing))
            most_lost = float(model.leverage.sum()) - _LEAST_LEVERAGE * usual
            steps.append(FillGaps(means, empty, model.leverage[numbers], most_lost))
        elif empty.any():
            steps.append(IgnoreEmpty(empty))
        return cls(
            features=model.schema.inputs,
            steps=steps,
            missing=missing,
            fill=means,
            empty=empty,
            categorical=list(model.categories),
            levels=list(model.categories.values()),
        )

    @cached_property
    def explicit_steps(self) -> list[Step]:
        """List the steps that dpca itself has to run."""
        return [step for step in self.steps if not step.is_implicit]

    @property
    def filling(self) -> FillGaps | None:
        """Give the step that fills the gaps, if there is one."""
        return next((step for step in self.steps if isinstance(step, FillGaps)), None)

    @property
    def is_plain(self) -> bool:
        """Tell whether a complete row goes into the product as it is."""
        return not (self.explicit_steps or self.categorical)

    @cached_property
    def is_linear(self) -> bool:
        """Tell whether a complete row goes into the product as it is, but for its length."""
        only_rescales = all(isinstance(step, UnitLength) for step in self.explicit_steps)
        return only_rescales and not self.categorical

    def unchecked(self, batch: Batch, chosen: Array | None = None) -> Prepared | None:
        """Give the rows without looking for gaps, or None if they should be looked at.

        Clean rows are the rule, and a bad value shows in any product: only then is one sought.
        """
        is_cheap_to_check = not self.is_linear or isinstance(batch.values, Sparse)
        if is_cheap_to_check or batch.dropped is not None or np.isnan(batch.values[0]).any():
            return None
        rows = rows_of(self._numbers(batch), _positions(chosen), None, _weights(chosen))
        return Prepared(rows, len(rows), np.zeros(rows.width, np.int64))

    def prepare(
        self,
        batch: Batch,
        describe_row: RowLocator,
        chosen: Array | None = None,
        largest: float = LARGEST,
    ) -> Prepared:
        """Check every value, and give the rows that count.

        `chosen` (n,) is a mask of the rows to look at, or their weights. A value beyond `largest`
        is refused.
        """
        values = self._numbers(batch)
        width = len(self.features)
        present = np.ones(len(values), bool) if chosen is None else chosen > 0
        self._refuse_extremes(values, present, largest, batch.start, describe_row)
        if batch.dropped is not None and self.missing != "mean":
            present &= ~batch.dropped
        count = int(present.sum())

        columns = self._coded_columns(batch)
        gaps = Gaps.of(values, [column.is_missing for column in columns], present)
        empty = np.flatnonzero(gaps.counts[:width] == count if self.empty is None else self.empty)
        # Filling needs something to go by, so even `mean` leaves out a row of nothing but gaps.
        is_left_out = gaps.in_all(empty) if self.missing == "mean" else gaps.in_any(empty)
        if self.missing == "error" and is_left_out.any():
            refuse_alternating(self.features, count - gaps.counts[:width], count)
            row = int(is_left_out.argmax())
            where = describe_row(batch.start + row)
            raise self.missing_value(where, gaps.first(row), is_whole=_is_all_gaps(values, row))

        keep = _positions(present & ~is_left_out)
        fill = self.fill if gaps.counts[:width].any() else None
        if not columns:
            return Prepared(rows_of(values, keep, fill, _weights(chosen)), count, gaps.counts)
        kept = slice(None) if keep is None else keep
        ones, levels = categories.encoded(columns, kept, self.levels)
        categories.check_count(levels, self.categorical, self.most_levels)
        level_count = categories.count(levels)
        rows = rows_of(values, keep, fill, _weights(chosen), levels=level_count, ones=ones)
        unseen = np.sum(ones[kept] < 0, axis=0).tolist()
        return Prepared(rows, count, gaps.counts, levels, unseen)

    def _numbers(self, batch: Batch) -> Any:
        values = batch.values
        for step in self.explicit_steps:
            values = step.apply(values, batch)
        return values

    def _coded_columns(self, batch: Batch) -> list[Coded]:
        if not batch.auxiliary:
            return []
        return [Coded.of(batch.auxiliary.column(at)) for at in range(len(self.categorical))]

    def missing_value(self, where: str, column: int, *, is_whole: bool | None = None) -> InputError:
        """Explain a gap. `is_whole` says whether the row has no value at all, if that is known."""
        if column >= len(self.features):
            name = self.categorical[column - len(self.features)]
            return InputError(
                f"A value is missing (null, empty, or NA without quotes) at {where}, column "
                f"{name!r}. Leave such rows out with `missing='drop'`, or make it a level of its "
                "own with `missing='mean'`."
            )
        is_cosine = any(isinstance(step, UnitLength) for step in self.steps)
        if is_cosine and is_whole is not False:
            return InputError(
                f"Every value is zero or missing at {where}, so the row has no direction. Give "
                "such rows missing scores with `missing='drop'`."
            )
        if is_whole and len(self.features) > 1:
            return InputError(
                f"Every value is missing (NaN or empty) at {where}. Give such rows missing scores "
                "with `missing='drop'`."
            )
        or_fill = "" if is_cosine else ", or fill the gaps with `missing='mean'`"
        return InputError(
            f"A value is missing (NaN or empty) at {where}, {self.features.describe(column)}. "
            f"Leave such rows out with `missing='drop'`{or_fill}."
        )

    def _refuse_extremes(
        self, values: Any, chosen: Array, largest: float, start: int, describe_row: RowLocator
    ) -> None:
        """Fail at the first value that is infinite or too large to square."""
        dtype = values.dtype if values.dtype.kind == "f" else float
        limit = min(largest, float(np.finfo(dtype).max))
        if (extreme := first_extreme(values, chosen, limit)) is None:
            return
        row, column, value = extreme
        advice = "Replace it, with NaN if it is missing"
        if np.isfinite(value):
            advice = f"Values beyond {limit:.0e} would overflow: rescale the column"
        where = f"{describe_row(start + row)}, {self.features.describe(column)}"
        raise InputError(f"There is {value:.3g} at {where}. {advice}.")


def _is_all_gaps(values: Any, row: int) -> bool:
    if isinstance(values, Sparse):
        return bool(values.absent_rows[row])
    return bool(np.isnan(values[row]).all())


def _positions(chosen: Array | None) -> Array | None:
    """Give the positions of the chosen rows, or None if all are chosen."""
    return None if chosen is None or chosen.all() else np.flatnonzero(chosen)


def _weights(chosen: Array | None) -> Array | None:
    """Give `chosen` if it holds weights, or None if it is only a mask."""
    return None if chosen is None or chosen.dtype == bool else chosen
