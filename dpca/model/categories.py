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
"""Each categorical column has a list of its levels."""

MISSING_LEVEL = "(missing)"
MOST_LEVELS = 100_000
"""All the categorical columns together may have so many levels."""
SPELLINGS = {
    r"^\s+|\s+$": "",
    r"^(True|TRUE)$": "true",
    r"^(False|FALSE)$": "false",
    r"^([-\d]+)( 00:00:00)?(\.0+)?$": r"\1",
}
"""These replacements make a level the same in a text file as in a typed one."""


@lru_cache(maxsize=2 * MOST_LEVELS)
def _spelled(text: str) -> str:
    for pattern, replacement in SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


class Coded(NamedTuple):
    """This is a column as indices into its `distinct` values.

    The index one past the last is a gap.
    """

    codes: Array
    distinct: Any

    @classmethod
    def of(cls, column: Any) -> Coded:
        """Encode an Arrow column. Null, NaN and blank text are gaps."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from dpca.sources.arrow import as_text, is_text, is_valid, to_numpy, unwrapped

        cells = column.combine_chunks()
        is_uuid = cells.type == pa.uuid()
        cells = unwrapped(cells)
        if not pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_encode()
        distinct = cells.dictionary
        is_level = is_valid(distinct).copy()
        if pa.types.is_floating(distinct.type):
            is_level &= ~np.isnan(to_numpy(distinct))
        elif is_text(distinct.type):
            is_level &= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(as_text(distinct)))) > 0
        gap = len(distinct)
        code_of = np.append(np.where(is_level, np.arange(gap), gap), gap)
        indices = to_numpy(cells.indices)
        if cells.null_count:
            indices = np.where(is_valid(cells), indices, np.int64(-1))
        return cls(code_of[indices], pa.uuid().wrap_array(distinct) if is_uuid else distinct)

    @property
    def is_missing(self) -> Array:
        is_missing: Array = self.codes == len(self.distinct)
        return is_missing

    def used(self, rows: Array | slice) -> dict[int, str]:
        """Give the levels of those `rows` by their codes, spelled as Python and pandas do."""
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
    """Give each cell's position among all the levels, or -1 for a new one, and those levels.

    Unless they are `known`, the levels are those that `rows` have.
    """
    ones = np.empty((len(columns[0].codes), len(columns)), np.int32)
    all_levels: list[Sequence[str]] = []
    for number, column in enumerate(columns):
        used = column.used(rows)
        levels = in_order(used.values()) if known is None else known[number]
        positions = {level: at for at, level in enumerate(levels, count(all_levels))}
        position_of_code = np.full(len(column.distinct) + 1, -1, np.int32)
        position_of_code[list(used)] = [positions.get(text, -1) for text in used.values()]
        ones[:, number] = position_of_code[column.codes]
        all_levels.append(levels)
    return ones, all_levels


def in_order(levels: Iterable[str]) -> list[str]:
    """List each level once, with whole numbers by their size, and the missing level last."""

    def rank(text: str) -> tuple[bool, int, str]:
        digits = len(text) if text.isdigit() else 0
        return text == MISSING_LEVEL, digits, text

    return sorted(set(levels), key=rank)


def count(levels: Levels) -> int:
    """Count the levels of all the columns."""
    return sum(map(len, levels))


def positions_of(wanted: Levels, among: Levels) -> list[int]:
    """Give the position of each of `wanted` among all of the others, or -1."""
    every = ((column, level) for column, levels in enumerate(among) for level in levels)
    known = {pair: position for position, pair in enumerate(every)}
    return [known.get((at, level), -1) for at, levels in enumerate(wanted) for level in levels]


class TooManyLevels(InputError):
    """The columns have `count` levels or more, which is more than was planned for."""

    count = 0


def check_count(levels: Levels, columns: Sequence[str], most: int = MOST_LEVELS) -> None:
    """Refuse more than `most` levels, and name the column that has the most."""
    if count(levels) > most:
        own, name = max(zip(map(len, levels), columns, strict=True))
        error = TooManyLevels(
            f"Column {name!r} has {own:,} levels or more, and the categorical columns may have "
            f"{most:,} in all. Leave it out of `categorical`, or group its rare levels."
        )
        error.count = count(levels)
        raise error
