"""Values that PCA cannot use, and the messages that say where they are."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources import Features

LARGEST = 1e140
"""Squares of larger values can overflow when they are summed."""

FEWEST_SAVED_ROWS = 4
"""A summary of fewer would give them away."""

Place = Callable[[int], str]


def missing_value(
    place: str, features: Features, column: int, row: Array | None = None
) -> InputError:
    if row is not None and len(row) > 1 and np.isnan(row).all():
        return InputError(
            f"Every value is missing (NaN or empty) at {place}. Delete the row if it is not data, "
            "such as a row of units, or give such rows missing scores with --missing drop."
        )
    return InputError(
        f"A value is missing (NaN or empty) at {place}, {features.describe(column)}. Leave such "
        "rows out with --missing drop, or fill the gaps with --missing mean."
    )


def without_values(values: Array, used: Array) -> Array:
    """The indices of the rows in which every feature of the mask `used` is missing."""
    suspects = np.flatnonzero(np.isnan(values[:, used.argmax()]))
    rows: Array = suspects[(np.isnan(values[suspects]) | ~used).all(axis=1)]
    return rows


def reject_extremes(
    values: Array, features: Features, place: Place, limit: float = LARGEST
) -> None:
    """Fail at the first value that is infinite or too large to square."""
    if values.dtype.kind != "f":
        return
    limit = min(limit, float(np.finfo(values.dtype).max))
    if np.fmax.reduce(values, axis=None) > limit or np.fmin.reduce(values, axis=None) < -limit:
        row, column = first_true((values > limit) | (values < -limit))
        value = values[row, column]
        advice = "Replace it, with NaN if it is missing"
        if np.isfinite(value):
            advice = f"Values beyond {limit:.0e} would overflow: rescale the column"
        raise InputError(
            f"There is {value:.3g} at {place(row)}, {features.describe(column)}. {advice}."
        )


def first_true(mask: Array) -> tuple[int, int]:
    row = int(mask.any(axis=1).argmax())
    return row, int(mask[row].argmax())
