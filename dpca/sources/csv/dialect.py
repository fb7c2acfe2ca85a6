"""Where the table in a text file begins, how it is separated, and what its columns are called."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import IO, NamedTuple

import clevercsv

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.csv.numbers import is_missing, looks_numeric

LONGEST_LINE = 16 * 2**20
_HEAD_LINES = 200
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 40, 2000

Row = list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    skipped_lines: int
    """The titles and the header."""
    names: list[str | None]
    """None for a column with no name, which must be empty."""
    has_header: bool
    titles: int


class _Line(NamedTuple):
    """A row that is not blank, and how many lines of the file end before it and with it."""

    before: int
    after: int
    cells: Row


def find_dialect(file: IO[bytes], settings: ReadSettings, label: str) -> Dialect | None:
    """The dialect of `file`, judged from its first lines, or None if it is blank."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    head = list(islice(iter(lambda: text.readline(LONGEST_LINE), ""), _HEAD_LINES))
    if any(len(line) == LONGEST_LINE for line in head):
        raise InputError(f"{label} has a line of over 16 MiB. Store data this wide as Zarr.")
    if any("\0" in line for line in head):
        raise InputError(f"{label} is not UTF-8 text: it holds NUL bytes. Save it as CSV UTF-8.")
    delimiter = settings.delimiter or _delimiter(head)
    if not (lines := _split(head, delimiter)):
        return None

    width = Counter(len(line.cells) for line in reversed(lines)).most_common(1)[0][0]
    full = [line.cells for line in lines if len(line.cells) == width]
    used = [column for column in range(width) if any(row[column] for row in full[len(full) // 2 :])]
    if lines[0].cells[:1] == ["#"] and len(lines[0].cells) == width + 1:  # as NumPy writes a header
        del lines[0].cells[0]
    start = next((i for i, line in enumerate(lines) if not _is_title(line.cells, used, width)), 0)
    first, below = lines[start], [line.cells for line in lines[start + 1 :]]
    first.cells[:] = [*first.cells, *[""] * width][:width]
    under_names = start > 0 and _is_data(first.cells, below)
    is_short_by_one = under_names and len(lines[start - 1].cells) + 1 == width
    if is_short_by_one and settings.header is not False and _has_row_names(full):
        start, first = start - 1, lines[start - 1]
        first.cells.insert(0, "")  # R writes no name above its row names
    elif under_names and (settings.header is None or (settings.header and is_short_by_one)):
        raise InputError(
            f"Line {first.after} of {label} looks like data with {len(used)} columns, but the line "
            "above does not name that many. Give every column a name, or pass --no-header."
        )
    header = settings.header
    if header is None:
        header = under_names or _is_header(first, below, label)
    if not header:
        return Dialect(delimiter, first.before, [f"column{i}" for i in range(width)], False, start)
    names = [name or None for name in first.cells]
    names[used[0]] = names[used[0]] or "Unnamed: 0"
    return Dialect(delimiter, first.after, names, True, start)


def _split(head: list[str], delimiter: str) -> list[_Line]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader, lines, before = csv.reader(head, delimiter=delimiter), [], 0
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            lines.append(_Line(before, reader.line_num, stripped))
        before = reader.line_num
    return lines


def _delimiter(head: list[str]) -> str:
    """A space only if nothing else will do, since text is full of them."""
    lines = (line.rstrip("\r\n")[:_SNIFFED_CHARACTERS] for line in head if line.strip())
    sample = "\n".join(islice(lines, _SNIFFED_LINES))
    for candidates in (",;\t|", " "):
        found = clevercsv.Sniffer().sniff(sample, delimiters=list(candidates)) if sample else None
        if found and found.delimiter:
            widths = [len(line.cells) for line in _split(head, found.delimiter)]
            if 2 * widths.count(1) < len(widths) or widths[-1] > 1:
                return str(found.delimiter)
    return ","


def _is_title(row: Row, used: list[int], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if all(map(looks_numeric, filled)) and (len(filled) > 1 or len(row) == width):
        return False
    if any(row[width:]) or len(row) <= used[-1] or (row[0].startswith("#") and len(filled) == 1):
        return True
    names_the_rest = len(used) > 1 and all(row[column] for column in used[1:])
    return 2 * len(filled) <= len(used) and not names_the_rest


def _has_row_names(rows: list[Row]) -> bool:
    cells = [row[0] for row in rows]
    is_counter = cells == [str(n + 1) for n in range(len(cells))]
    # Of two columns, the first may be the whole part of a number with a decimal comma.
    return not any(map(looks_numeric, cells)) or (is_counter and len(rows[0]) > 2)


def _over_numbers(row: Row, below: list[Row]) -> dict[int, list[str]]:
    """For each cell of `row` that tops a column of numbers, the numbers under it."""
    found = {}
    for column, cell in enumerate(row):
        cells = [
            other[column]
            for other in below
            if column < len(other) and not is_missing(other[column])
        ]
        numbers = list(filter(looks_numeric, cells))
        if not is_missing(cell) and (2 * len(numbers) > len(cells) or not below):
            found[column] = numbers
    return found


def _is_data(row: Row, below: list[Row]) -> bool:
    columns = _over_numbers(row, below)
    return bool(columns) and all(looks_numeric(row[column]) for column in columns)


def _is_header(line: _Line, below: list[Row], label: str) -> bool:
    if not _is_data(line.cells, below):
        return True
    columns = _over_numbers(line.cells, below)
    cells = [line.cells[column] for column in columns]
    if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:
        return True  # how pandas names the columns of a bare matrix
    if _may_be_names(cells, [cell for numbers in columns.values() for cell in numbers]):
        raise InputError(
            f"Line {line.after} of {label} holds numbers ({listed(cells, 3)}) that may be names, "
            "such as years or wavelengths. Pass --header or --no-header."
        )
    return False


def _may_be_names(cells: list[str], under: list[str]) -> bool:
    """Whether a first row of numbers runs in order, or is whole where the data is not."""
    if len(set(cells)) < len(cells) or not all(
        re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells
    ):
        return False
    numbers = list(map(float, cells))
    in_order = len({b > a for a, b in pairwise(numbers)}) == 1
    stands_out = all(map(str.isdecimal, cells)) and 2 * sum(map(str.isdecimal, under)) < len(under)
    return stands_out or (in_order and (len(cells) > 5 or min(numbers) >= 100))
