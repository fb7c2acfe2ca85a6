"""Where the table in a text file begins, how it is separated, and what its columns are called."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import IO

import clevercsv

from dpca.errors import InputError
from dpca.sources.csv.numbers import is_missing, looks_numeric

LONGEST_LINE = 16 * 2**20
_HEAD_LINES = 200
_SNIFFED_CHARACTERS = 20_000

Row = list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    skipped_lines: int
    """The titles and the header."""
    names: list[str | None]
    """None for a column with no name, which must be empty."""
    has_header: bool


def find_dialect(file: IO[bytes], header: bool | None, label: str) -> Dialect | None:
    """The dialect of `file`, judged from its first lines, or None if it is blank."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    lines = list(islice(iter(lambda: text.readline(LONGEST_LINE), ""), _HEAD_LINES))
    if any(len(line) == LONGEST_LINE for line in lines):
        raise InputError(f"{label} has a line of over 16 MiB. Store data this wide as Zarr.")
    delimiter = _delimiter([line for line in lines if line.strip()])
    reader = csv.reader(lines, delimiter=delimiter)
    rows: list[tuple[int, int, Row]] = []
    before = 0
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            rows.append((before, reader.line_num, stripped))
        before = reader.line_num
    if not rows:
        return None

    width = Counter(len(row) for *_, row in reversed(rows)).most_common(1)[0][0]
    full = [row for *_, row in rows if len(row) == width]
    used = [column for column in range(width) if any(row[column] for row in full[len(full) // 2 :])]
    start = next((i for i, (*_, row) in enumerate(rows) if not _is_title(row, used, width)), 0)
    before, after, first = rows[start]
    first = [*first, *[""] * width][:width]
    if header is None:
        header = _is_header(first, [row for *_, row in rows[start + 1 :]], after, label)
        if not header and start:
            raise InputError(
                f"Line {after} of {label} looks like data with {len(used)} columns, but the line "
                "above does not name that many. Give every column a name, or pass --no-header."
            )
    if not header:
        return Dialect(delimiter, before, [f"column{i}" for i in range(width)], False)
    names = [name or None for name in first]
    names[used[0]] = names[used[0]] or "Unnamed: 0"
    return Dialect(delimiter, after, names, True)


def _delimiter(lines: list[str]) -> str:
    sample = "".join(line[: _SNIFFED_CHARACTERS // 10] + "\n" for line in _tail(lines))
    found = clevercsv.Sniffer().sniff(sample, delimiters=list(",;\t| ")) if sample else None
    delimiter = found.delimiter if found else ""
    if delimiter == " " and sum(" " in line.strip() for line in lines) <= len(lines) // 2:
        delimiter = ""  # only a title or the one column's name has a space
    return delimiter or ","


def _tail(lines: list[str]) -> list[str]:
    """Enough lines to judge by. Those of a long head are past any title."""
    return [line.rstrip("\r\n") for line in lines[-20:]]


def _is_title(row: Row, used: list[int], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if all(map(looks_numeric, filled)) and (len(filled) > 1 or len(used) == 1):
        return False
    if any(row[width:]) or len(row) <= used[-1] or (row[0].startswith("#") and len(filled) == 1):
        return True
    names_the_rest = len(used) > 1 and all(row[column] for column in used[1:])
    return 2 * len(filled) <= len(used) and not names_the_rest


def _is_header(first: Row, below: list[Row], line: int, label: str) -> bool:
    def is_numeric(column: int) -> bool:
        cells = [row[column] for row in below if column < len(row) and not is_missing(row[column])]
        return 2 * sum(map(looks_numeric, cells)) > len(cells)

    above = [cell for column, cell in enumerate(first) if is_numeric(column) or not below]
    cells = [cell for cell in above if not is_missing(cell)]
    if not cells or not all(map(looks_numeric, cells)):
        return True
    if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:
        return True  # how pandas names the columns of a bare matrix
    plain = [float(cell) for cell in cells if re.fullmatch(r"-?\d+(\.\d+)?", cell)]
    steps = {b > a for a, b in pairwise(plain)} if len(set(plain)) == len(cells) else set()
    if len(steps) == 1 and (len(cells) > 5 or (len(cells) > 2 and min(plain) >= 100)):
        raise InputError(
            f"Line {line} of {label} holds numbers in order ({cells[0]}, {cells[1]}, ...), which "
            "may be names such as years or wavelengths. Pass --header or --no-header."
        )
    return False
