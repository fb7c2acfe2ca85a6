"""Which columns of numbers measure nothing: ids, dates and codes.

Each rule rests on a name that means nothing else, or on values that a measure does not have by
chance. A column that one of them sets aside is named in the output, and `columns` overrules it.
"""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpca.linalg import Array
from dpca.sources.arrow import is_text, to_numpy
from dpca.sources.names import is_identifier, is_label, snake_case
from dpca.sources.source import AS_ID

AS_LABEL = "named as a label or date"
COUNTING = "looks like a row number"

JUDGED_VALUES = 128
_FEWEST_COUNTED = 4
_FEWEST_RISING = 8
"""It takes so many rising values to count, which happens by chance in one column of 40,000."""
_SERIAL_DAYS = (20_000, 80_000)
"""Spreadsheets count the days from 1900. These are the years 1954 to 2119."""
_DIGIT_DATES = (19_000_101, 21_001_231)
_EPOCH_SECONDS = (6e8, 4e9)
_AMBIGUOUS_NAMES = ("ids", "index", "idx", "ts", "zip")
"""They are also a gene, a price index or a temperature, so the values must agree."""


def by_name(name: str) -> str | None:
    """Say why a column of this name is no feature, if the name alone shows it."""
    if snake_case(name) in _AMBIGUOUS_NAMES:
        return None
    if is_identifier(name):
        return "named as an id" if name[:3].lower() in ("id_", "id ") else AS_ID
    return AS_LABEL if is_label(name) else None


def needs_values(name: str) -> bool:
    """Tell whether its name is a hint, which its values may bear out."""
    word = snake_case(name)
    return word in _AMBIGUOUS_NAMES or word.rpartition("_")[2] in ("on", "at", "time")


def by_values(name: str, head: pa.Array, rows: int, *, is_first: bool) -> str | None:
    """Say why a column is no feature, if its first values show it. The table has `rows` rows."""
    head = head[:JUDGED_VALUES]
    values = _numbers(head)
    if values is None or not len(values):
        return None
    word = snake_case(name)
    are_whole = bool(np.all(values == np.rint(values)))
    are_integers = values.dtype.kind in "iu"  # floats may be whole for a while, such as zeros
    if _are_dates(word, values) or (are_whole and word == "zip") or (are_integers and word == "ts"):
        return AS_LABEL
    if not are_whole:
        return None
    are_distinct = len(np.unique(values)) == len(values)
    if word in ("index", "idx", "ids") and (are_distinct or (are_integers and word != "ids")):
        return AS_ID
    if are_distinct and _are_row_numbers(values, rows, is_first=is_first):
        return COUNTING
    if is_text(head.type) and any(re.fullmatch(r"0\d+", cell) for cell in head.to_pylist()):
        return "codes with leading zeros"
    return None


def _numbers(head: pa.Array) -> Array | None:
    """Give the finite values, as integers where floats would round them."""
    if pa.types.is_integer(head.type):
        return to_numpy(head)
    for kind in (pa.int64(), pa.float64()) if is_text(head.type) else (pa.float64(),):
        with suppress(pa.ArrowInvalid):
            values = to_numpy(head.cast(kind, safe=False))
            return np.asarray(values[np.isfinite(values)])
    return None


def _are_dates(word: str, values: Array) -> bool:
    last_word = word.rpartition("_")[2]
    spans = []
    if last_word in ("on", "at", "time", "ts"):  # in seconds, down to nanoseconds
        spans += [np.multiply(_EPOCH_SECONDS, 1000**power) for power in range(4)]
    if last_word in ("on", "at"):
        spans += [np.array(_SERIAL_DAYS), np.array(_DIGIT_DATES)]
    return any(low <= values.min() and values.max() <= high for low, high in spans)


def _are_row_numbers(values: Array, rows: int, *, is_first: bool) -> bool:
    """Tell whether whole numbers that all differ rise, or fill a range, as row numbers do."""
    numbers = [int(value) for value in values]
    steps = [after - before for before, after in pairwise(numbers)]
    if len(numbers) < _FEWEST_RISING:
        return len(numbers) == rows >= _FEWEST_COUNTED and set(steps) == {1}
    if min(steps) > 0:
        # Further right, a measure such as a population may rise too, but seldom by just one.
        return is_first or 4 * steps.count(1) >= len(steps)
    if set(steps) == {-1}:
        return True
    if len(numbers) < min(rows, JUDGED_VALUES // 2):
        return False
    # Drawn from a range of just `rows` numbers, they would reach nearly both of its ends.
    span = max(numbers) - min(numbers) + 1
    middle = (np.median(numbers) - min(numbers)) / span
    is_even = 0.3 < middle < 0.7
    return bool(is_even and rows * (1 - 8 / JUDGED_VALUES) <= span <= rows)


def may_count_rows(low: object, high: object, rows: int) -> bool:
    """Tell whether `rows` values between these bounds could be whole numbers that all differ."""
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        return True
    return float(low).is_integer() and float(high).is_integer() and high - low + 1 >= rows


def could_be_ids(numbers: pa.Array) -> bool:
    """Tell whether the numbers are all whole, and all differ."""
    if not (pa.types.is_integer(numbers.type) or pa.types.is_float64(numbers.type)):
        numbers = numbers.cast(pa.float64())
    ends = pc.min_max(numbers).as_py()
    if not may_count_rows(ends["min"], ends["max"], len(numbers) - numbers.null_count):
        return False
    ordered = np.sort(to_numpy(numbers.drop_null()))
    return bool(np.all(ordered[1:] != ordered[:-1]) and np.all(ordered == np.rint(ordered)))
