"""The steps that change a row's numbers before the product.

Each step is written once, as a `formula` in plain NumPy. dpca runs it on arrays. An export runs it
on a stand-in that records the calls (`export/formula.py`), and translates those. So a new step is
a setting, a class here, and a line in `steps_for`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from dpca.errors import InputError
from dpca.fs import Scratch
from dpca.linalg import Array, Rows, Sparse, float_dtype, row_sums
from dpca.sources import Batch

_unit_rows = Scratch()


class Step(ABC):
    """A step is one thing that is done to the numbers of each row. NaN stands for a gap."""

    title: ClassVar[str]
    """This is the name of its setting, by which messages and `dpca inspect` call it."""
    is_implicit: ClassVar[bool] = False
    """Within dpca, the reader or the product does this step on the way. Only exports run it."""

    @abstractmethod
    def formula(self, x: Any) -> Any:
        """Give the new values of the rows `x` (n, d), by operators and functions such as `np.abs`.

        An export's stand-in for `x` has no methods, so `x.clip(0, 1)` must be `np.clip(x, 0, 1)`.
        """

    def undo(self, x: Any) -> Any:
        """Bring rows back to their first units, as far as that can be done."""
        return x

    def apply(self, values: Any, batch: Batch) -> Any:
        """Run the step on a batch's `values`. Override this for speed, or for sparse rows."""
        if isinstance(values, Sparse):
            raise InputError(f"{self.title} needs dense rows. Leave it out, or store them dense.")
        values = values.astype(float)
        return np.where(np.isinf(values), values, self.formula(values))  # those must be refused


def steps_for(
    options: Mapping[str, Any], mask: Array | None = None, *, float32: bool = False
) -> list[Step]:
    """List the steps that a model's `options` ask for, in their order.

    `float32` says that float32 rows will be multiplied as such, so a step may round them to that.
    """
    steps: list[Step] = []
    if total := options.get("normalize_total"):
        steps.append(ScaleToTotal(total))
    if mask is not None:
        steps.append(Mask(mask))
    if options.get("log1p"):
        steps.append(SignedLog())
    if options.get("cosine"):
        steps.append(UnitLength(float32))
    return steps


def fingerprint(options: Mapping[str, Any]) -> list[str]:
    """Spell out the steps for a model's id, and for the keys of saved summaries.

    normalize_total, log1p and cosine are left out, since `Model.id` and
    `Solver.checkpoint_policy` add them in the spelling that earlier releases have stored.
    """
    spelled_apart = ScaleToTotal | SignedLog | UnitLength
    return [repr(step) for step in steps_for(options) if not isinstance(step, spelled_apart)]


def row_sum(x: Any) -> Any:
    """Sum each row of a formula, as a column (n, 1)."""
    return np.sum(x, axis=1, keepdims=True)


def _gaps_as_zeros(x: Any) -> Any:
    return np.where(np.isnan(x), 0.0, x)


@dataclass(frozen=True)
class ScaleToTotal(Step):
    """This scales each row to one sum. A row whose sum is zero stays as it is."""

    total: float

    title = "normalize_total"

    def formula(self, x: Any) -> Any:
        sums = row_sum(_gaps_as_zeros(x))
        return x * (self.total / np.where(sums == 0.0, self.total, sums))

    def apply(self, values: Any, batch: Batch) -> Any:
        # Under a mask, the reader has summed the rows while they still had all their features.
        sums = row_sums(values) if batch.totals is None else batch.totals
        factors = self.total / np.where((sums == 0) | np.isinf(sums), self.total, sums)
        if isinstance(values, Sparse):
            return replace(values, data=values.data * values.by_value(factors))
        return values * factors[:, None]


@dataclass(frozen=True)
class Mask(Step):
    """This keeps the features that are marked."""

    marks: Array

    title = "mask"
    is_implicit = True

    def formula(self, x: Any) -> Any:
        return np.take(x, np.flatnonzero(self.marks), axis=1)


@dataclass(frozen=True)
class SignedLog(Step):
    """This takes sign(x) log(1 + |x|)."""

    title = "log1p"

    def formula(self, x: Any) -> Any:
        return np.sign(x) * np.log1p(np.abs(x))

    def undo(self, x: Any) -> Any:
        return np.sign(x) * np.expm1(np.abs(x))

    def apply(self, values: Any, batch: Batch) -> Any:
        if isinstance(values, Sparse):
            return replace(values, data=self.apply(values.data, batch))
        logs = np.abs(values, dtype=float)  # float32 would lose the differences of large values
        np.log1p(logs, out=logs)
        return np.copysign(logs, values, out=logs)


@dataclass(frozen=True)
class UnitLength(Step):
    """This scales each row to unit length. A row of zeros has no direction, and so is missing."""

    float32: bool

    title = "cosine"

    def formula(self, x: Any) -> Any:
        # Dividing by the largest value first keeps the squares in range.
        largest = np.max(np.abs(_gaps_as_zeros(x)), axis=1, keepdims=True)
        small = x / np.where(largest == 0.0, np.nan, largest)
        return small / np.sqrt(row_sum(_gaps_as_zeros(small * small)))

    def undo(self, x: Any) -> Any:
        return self.formula(x)  # the length is lost, so a reconstructed row is a direction too

    def apply(self, values: Any, batch: Batch) -> Any:
        """Give the unit rows in a buffer that this thread's next call overwrites."""
        dtype = float_dtype(values.dtype) if self.float32 else np.dtype(np.float64)
        if isinstance(values, Sparse):
            return _sparse_unit_rows(values, dtype)
        out = _unit_rows.array(values.shape, dtype)
        if values.dtype != dtype or not values.flags.c_contiguous:
            out[...] = values
            values = out
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.vecdot(values, values))
            unusual = np.flatnonzero(~((lengths > 1e-12) & (lengths < 1e12)))
            rows = values[unusual].astype(float)
            np.divide(values, lengths[:, None], out=out)
            if len(unusual):
                is_infinite = np.isinf(rows)  # those stay, so that they are found and refused
                units = self.formula(np.where(is_infinite, 0, rows))
                out[unusual] = np.where(is_infinite, rows, units)
        return out


def _sparse_unit_rows(values: Sparse, dtype: np.dtype[Any]) -> Sparse:
    finite = np.nan_to_num(values.data, posinf=0, neginf=0)
    lengths = np.sqrt(values.row_sums(np.square(finite, dtype=float)))
    data = values.data / values.by_value(np.where(lengths > 0, lengths, 1))
    is_all_zeros = values.row_sums(np.abs(values.data) > 0) == 0
    return replace(values, data=data.astype(dtype), absent=values.absent_rows | is_all_zeros)


@dataclass(frozen=True)
class IgnoreEmpty(Step):
    """This puts zeros in the features that had no values at the fit, so their gaps do not count."""

    empty: Array

    title = "features without values"
    is_implicit = True

    def formula(self, x: Any) -> Any:
        return np.where(self.empty, 0.0, x)


@dataclass(frozen=True)
class FillGaps(Step):
    """This fills gaps with the means.

    A filled value is no observation. So a row is *faint*, and gets no scores, if its gaps hide
    nearly all of what the components use.
    """

    means: Array
    empty: Array
    leverage: Array
    """Each numeric feature makes up so much of the components."""
    most_lost: float
    """A row is faint once its gaps have so much leverage."""

    title = "missing mean"
    is_implicit = True

    def formula(self, x: Any) -> Any:
        is_absent = np.isnan(x) | self.empty
        lost = row_sum(np.where(is_absent, self.leverage, 0.0))
        filled = np.where(is_absent, self.means, x)
        return np.where(lost >= self.most_lost, np.nan, filled)

    def count_observed(self, x: Any) -> Any:
        """Give the formula of how many values (n, 1) each row has before it is filled."""
        return row_sum(np.where(np.isnan(x) | self.empty, 0.0, 1.0))

    def faint_rows(self, rows: Rows) -> Array:
        """Give the positions of the faint ones among `rows`."""
        if rows.fill is None:
            return np.zeros(0, np.intp)
        positions = rows.positions
        values = rows.values
        if isinstance(values, Sparse):
            lost = values.row_sums(np.isnan(values.data) * self.leverage[values.indices])
        else:
            strongest = self.leverage.argmax()
            if self.leverage.sum() - self.leverage[strongest] < self.most_lost:
                # A row that has this one feature has enough, which spares looking at most rows.
                positions = positions[np.isnan(values[positions, strongest])]
            lost = np.zeros(len(values))
            lost[positions] = np.isnan(values[positions]) @ self.leverage
        return np.asarray(positions[lost[positions] >= self.most_lost])
