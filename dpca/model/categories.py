"""The levels of categorical columns. They are text, so that 3, 3.0 and "3" are one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array

Levels = Sequence[Sequence[str]]
"""Those of each categorical column."""

MISSING_LEVEL = "(missing)"
MOST_LEVELS = 100_000
"""Of all the columns together."""
SPELLINGS = {
    r"^\s+|\s+$": "",
    r"^(True|TRUE)$": "true",
    r"^(False|FALSE)$": "false",
    r"^([-\d]+)( 00:00:00)?(\.0+)?$": r"\1",
}
"""What makes a level the same in a text file as in a typed one."""


@lru_cache(maxsize=2 * MOST_LEVELS)
def _spelled(text: str) -> str:
    for pattern, replacement in SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


class Coded(NamedTuple):
    """A column as numbers into its `distinct` values. One past the last is missing."""

    codes: Array
    distinct: Any

    @classmethod
    def of(cls, column: Any) -> Coded:
        import pyarrow as pa
        import pyarrow.compute as pc

        from dpca.sources.arrow import as_text, is_text, is_valid, to_numpy, unwrapped

        cells = column.combine_chunks()
        is_uuid = cells.type == pa.uuid()
        cells = unwrapped(cells)
        cells = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
        is_level = is_valid(distinct := cells.dictionary).copy()
        if pa.types.is_floating(distinct.type):
            is_level &= ~np.isnan(to_numpy(distinct))
        elif is_text(distinct.type):
            is_level &= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(as_text(distinct)))) > 0
        count = len(distinct)
        codes = to_numpy(cells.indices)
        numbers = np.append(np.where(is_level, np.arange(count), count), count)
        codes = np.where(is_valid(cells), codes, np.int64(-1)) if cells.null_count else codes
        return cls(numbers[codes], pa.uuid().wrap_array(distinct) if is_uuid else distinct)

    @property
    def is_missing(self) -> Array:
        is_missing: Array = self.codes == len(self.distinct)
        return is_missing

    def used(self, rows: Array | slice) -> dict[int, str]:
        """By their numbers, the levels of those rows, spelled as Python and pandas spell them."""
        import pyarrow as pa

        from dpca.sources.arrow import from_numpy, to_numpy

        codes = np.flatnonzero(np.bincount(self.codes[rows]))
        found = self.distinct.take(from_numpy(codes[codes < len(self.distinct)]))
        values = to_numpy(found) if pa.types.is_floating(found.type) else found.to_pylist()
        texts = [*(_spelled(str(value)) for value in values), MISSING_LEVEL]
        return dict(zip(codes.tolist(), texts, strict=False))


def encoded(
    columns: Sequence[Coded], rows: Array | slice, known: Levels | None
) -> tuple[Array, Levels]:
    """For each cell of `rows` its place among all the levels, or -1; and those levels."""
    ones = np.empty((len(columns[0].codes), len(columns)), np.int32)
    found = []
    first = 0
    for number, column in enumerate(columns):
        used = column.used(rows)
        found.append(levels := in_order(used.values()) if known is None else known[number])
        positions = {level: place for place, level in enumerate(levels, first)}
        table = np.full(len(column.distinct) + 1, -1, np.int32)
        table[list(used)] = [positions.get(text, -1) for text in used.values()]
        ones[:, number] = table[column.codes]
        first = first + len(levels)
    return ones, found


def in_order(levels: Iterable[str]) -> list[str]:
    """Each once, with whole numbers by their size, and the missing level last."""
    return sorted(
        set(levels), key=lambda text: (text == MISSING_LEVEL, text.isdigit() * len(text), text)
    )


def count(levels: Levels) -> int:
    return sum(map(len, levels))


def places_of(wanted: Levels, among: Levels) -> list[int]:
    """Where each of `wanted` stands among all of the others, or -1."""
    every = ((column, level) for column, levels in enumerate(among) for level in levels)
    known = {pair: place for place, pair in enumerate(every)}
    return [known.get((at, level), -1) for at, levels in enumerate(wanted) for level in levels]


class TooManyLevels(InputError):
    count = 0


def check_count(levels: Levels, columns: Sequence[str], most: int = MOST_LEVELS) -> None:
    if count(levels) > most:
        own, name = max(zip(map(len, levels), columns, strict=True))
        error = TooManyLevels(
            f"Column {name!r} has {own:,} levels or more, and the categorical columns may have "
            f"{most:,} in all. Leave it out of `categorical`, or group its rare levels."
        )
        error.count = count(levels)
        raise error
