"""What the first rows of a text file tell: where its table begins, its names, and its cells."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.names import is_identifier
from dpca.sources.tables.csv.numbers import is_missing, looks_numeric

Row = list[str]

_REMARK = re.compile(r"^[*#†(]|\D[:\N{FULLWIDTH COLON}]|(\s\S+){5}")
_DECIMAL_COMMAS = re.compile(r"-?\d+,\d+( +-?\d+,\d+)+|-?\d+,0\d+")


@dataclass(frozen=True)
class Head:
    """The head of a file names its columns, and says where its rows begin."""

    names: Row
    """A column with no name must be empty."""
    data_line: int
    """The rows begin at this line or later."""
    has_names: bool
    titles: int
    columns: list[Row]
    """These are the values in the first rows that are sure to be data."""
    has_id: bool
    """It is true if a column could tell the rows apart."""
    rows_are_data: bool
    """It is true if the user has said so of the rows that look like something else too."""

    def cells_by_name(self) -> dict[str, Row]:
        return {name: cells for name, cells in zip(self.names, self.columns, strict=True) if name}

    def is_note(self, row: Row) -> bool:
        """Tell whether a row has words where numbers belong, or little but an odd remark."""
        filled = [(cell, at) for at, cell in enumerate(row) if not is_missing(cell)]
        columns = self.columns + [[]] * len(row)
        odd = [(c, at) for c, at in filled if _form(c) not in map(_form, columns[at])]
        if len(self.columns) < 2 or not (odd and any(columns)):
            return False
        if 2 * len(filled) < len(row) + 1 and odd[0] == filled[0] and _REMARK.search(odd[0][0]):
            return True
        is_misplaced = any(any(map(looks_numeric, columns[at])) for _, at in odd)
        has_numbers = any(looks_numeric(cell) for cell, _ in filled)
        return not has_numbers and (is_misplaced or len(row) != len(self.columns))


def _form(cell: str) -> str:
    """Reduce a cell to its shape, in which each word is an a, and each number a 0."""
    return re.sub(r"\w*\d\w*", "0", re.sub(r"[^\W\d]+", "a", cell))


def _counts(cells: Row) -> bool:
    """Tell whether the cells count up from 0 or from 1."""
    return any(cells == [str(n + first) for n in range(len(cells) or 1)] for first in (0, 1))


def _is_id(name: str, cells: Row) -> bool:
    is_unique_text = 0 < len(set(cells)) == len(cells) and not any(map(looks_numeric, cells))
    return is_unique_text or _counts(cells) or (bool(name) and is_identifier(name))


def read_head(
    lines: list[tuple[int, Row]], settings: ReadSettings, known: Collection[str], label: str
) -> Head:
    """Find the header among the first rows that are not blank. `known` names a model's features."""
    rows = [row for _, row in lines]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    full = [row for row in rows if len(row) == width]
    later = full[len(full) // 2 :]
    used = [column for column in range(width) if any(row[column] for row in later)]
    if rows[0][0] == "#" and len(rows[0]) == width + 1:  # as NumPy writes a header
        del rows[0][0]

    start = _count_titles(rows, used, width, settings)
    line = lines[start][0]
    first = [*rows[start], *[""] * width][:width]
    numeric = _over_numbers(first, rows[start + 1 :])

    # If the table seems to begin with data, the last title may be a header of too few names.
    has_header = settings.header
    under_names = start > 0 and bool(numeric) and all(looks_numeric(first[at]) for at in numeric)
    is_short_by_one = under_names and len(rows[start - 1]) + 1 == width
    if is_short_by_one and has_header is not False and _have_row_names(full):
        start -= 1
        line = lines[start][0]
        first = ["", *rows[start]]  # R writes no name above its row names
    elif under_names and (has_header is None or (has_header and is_short_by_one)):
        raise InputError(
            f"Line {line} of {label} looks like data with {len(used)} columns, but the line "
            "above does not name that many. Give every column a name, or pass `header=False`. If "
            "its commas mark decimals, pass `delimiter=' '`."
        )

    if has_header is None:
        is_known = bool(known) and set(known) <= set(first)
        where = f"Line {line} of {label}"
        has_header = under_names or is_known or _is_header(first, numeric, where)
        if not has_header:
            _refuse_decimal_commas(rows, label)

    names = [f"column{column}" for column in range(width)]
    if has_header:
        first[used[0]] = first[used[0]] or "Unnamed: 0"
        names = first
    if repeated := sorted(name for name, count in Counter(names).items() if name and count > 1):
        raise InputError(f"The header of {label} repeats {listed(repeated)}. Rename the columns.")
    header_lines = 1 if has_header else 0
    columns = _first_values(rows[start + header_lines :], width)
    return Head(
        names,
        data_line=line + header_lines,
        has_names=has_header,
        titles=start,
        columns=columns,
        has_id=any(map(_is_id, names, columns)),
        rows_are_data=settings.rows_are_data,
    )


def _count_titles(rows: list[Row], used: list[int], width: int, settings: ReadSettings) -> int:
    """Count the rows above the table, which has `width` columns and values in the `used` ones."""
    titles = next((at for at, row in enumerate(rows) if not _is_title(row, used, width)), 0)
    are_above_numbers = any(map(looks_numeric, rows[titles]))
    if settings.rows_are_data and len(rows[0]) == width and are_above_numbers:
        return 0
    return titles


def _have_row_names(rows: list[Row]) -> bool:
    """Tell whether the first column names or counts the rows."""
    left = [row[0] for row in rows]
    if not any(map(looks_numeric, left)):
        return True
    # Of two columns, the first may be the whole part of a number with a decimal comma.
    return _counts(left) and len(rows[0]) > 2


def _refuse_decimal_commas(rows: list[Row], label: str) -> None:
    if any(_DECIMAL_COMMAS.fullmatch(",".join(row)) for row in rows if len(row) > 1):
        raise InputError(
            f"{label} seems to have decimal commas. Pass `delimiter=' '` if so, else "
            "`header=False`."
        )


def _first_values(rows: list[Row], width: int) -> list[Row]:
    """Give each column's values in those of `rows` that are sure to be data."""
    data = [row for row in rows if len(row) == width and any(map(looks_numeric, row))]
    data = [row for row in data if not _REMARK.search(row[0])] or data
    return [[row[at] for row in data if not is_missing(row[at])] for at in range(width)]


def _is_title(row: Row, used: list[int], width: int) -> bool:
    """Tell whether a row is too short, too long or too empty to belong to the table."""
    filled = [cell for cell in row if cell]
    if all(map(looks_numeric, filled)) and (len(filled) > 1 or len(row) == width):
        return False
    if any(row[width:]) or len(row) <= used[-1] or (row[0].startswith("#") and len(filled) == 1):
        return True
    names_the_rest = len(used) > 1 and all(row[column] for column in used[1:])
    return 2 * len(filled) <= len(used) and not names_the_rest


def _over_numbers(row: Row, below: list[Row]) -> dict[int, list[str]]:
    """Give for each cell of `row` that tops a column of numbers the numbers under it."""
    found = {}
    for column, cell in enumerate(row):
        cells = [r[column] for r in below if column < len(r) and not is_missing(r[column])]
        numbers = list(filter(looks_numeric, cells))
        if not is_missing(cell) and (2 * len(numbers) > len(cells) or not below):
            found[column] = numbers
    return found


def _is_header(row: Row, columns: dict[int, Row], where: str) -> bool:
    """Tell whether a row holds names.

    Numbers may be, if they run in order or are whole where the data is not.
    """
    cells = [row[column] for column in columns if looks_numeric(row[column])]
    under = [cell for numbers in columns.values() for cell in numbers]
    is_plain = len(set(cells)) == len(cells) and all(re.fullmatch(r"\d+(\.\d+)?", c) for c in cells)
    numbers = list(map(float, cells)) if is_plain else []
    in_order = len({b > a for a, b in pairwise(numbers)}) == 1
    stands_out = all(map(str.isdecimal, cells)) and 2 * sum(map(str.isdecimal, under)) < len(under)
    if len(cells) < len(columns) or not cells:  # words over numbers: names, or a spoilt cell
        if 2 * len(cells) <= len(columns) or in_order or stands_out:
            return True
    elif len(cells) > 1 and numbers == list(range(len(cells))):  # as pandas names a bare matrix
        is_beyond = all(cell.isdecimal() and int(cell) < numbers[-1] for cell in under)
        if not row[0] or (len(cells) > 2 and (stands_out or is_beyond)):
            return True
    elif not (is_plain and (stands_out or (in_order and (len(cells) > 5 or min(numbers) >= 100)))):
        return False
    raise InputError(
        f"{where} holds numbers ({listed(cells, 3)}) that may be data, or names such as years or "
        "wavelengths. Pass `header=True` or `header=False`."
    )
