"""Numbers as people write them, and the evidence that a column of text is meant as numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dpca.errors import InputError
from dpca.sources.arrow import from_texts, null_where
from dpca.sources.tables.vectors import looks_like_vector

_MISSING = (
    *("", "-", "--", "?", ".", "\N{EN DASH}", "\N{EM DASH}", "\\n", "na", "n/a", "n.a.", "<na>"),
    *("nan", "null", "none", "missing", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"),
)
PLAINLY_MISSING = ["", "NA", "N/A", "NULL", "null", "\\N"]
"""Those that programs write."""
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_OTHER = {".": ",", ",": "."}
_SIGN = f"[-+{_MINUS}]?"
_EITHER_WAY = f"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
_PLAIN_WHOLE = r"-?\d{1,15}"
_PADDED = "^[-+]?0[0-9]"


def _number(decimal: str) -> str:
    marks = _SPACES + _OTHER[decimal]
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}([{marks}][0-9]{{2,3}})*[{marks}][0-9]{{3}})"
    return f"{_SIGN}({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"


_NUMBER = {decimal: f"^({_number(decimal)}|{_SIGN}(?i:inf|infinity))$" for decimal in ".,"}
# Also what was plainly meant as a number: 12%, $5, (3.5), <0.1.
_UNIT = "[-$€£¥%<>~() \N{NO-BREAK SPACE}]*"
_NUMBER_LIKE = f"^{_UNIT}({_number('.')}|{_number(',')}){_UNIT}$"
_BARE = f"{_NUMBER['.']}|{_NUMBER[',']}"


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    return re.match(_NUMBER_LIKE, cell) is not None or looks_like_vector(cell)


def _present(cells: pa.Array) -> pa.Array:
    """Trimmed, with null for every way of writing that there is no value."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return null_where(pc.is_in(pc.utf8_lower(trimmed), from_texts(_MISSING)), trimmed)


def _matching(cells: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(cells, pattern).true_count)


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        cells[:8].cast(kind)  # failing on a whole column is slow
        return cells.cast(kind)
    return None


class Evidence(NamedTuple):
    """What some cells of one column have looked like."""

    filled: int
    numeric: int
    plain: bool = True
    """Every cell is a float as a program writes it."""
    whole: bool = False
    """Every cell is an int64 that prints back the same."""
    padded: bool = False
    dots: int = 0
    commas: int = 0
    unclear: str | None = None
    """A cell such as 1,234, which depends on the decimal mark."""
    head: Sequence[str] = ()

    @classmethod
    def of(cls, cells: pa.Array) -> Evidence:
        is_plain = _cast(cells, pa.float64()) is not None
        cells = (cells if is_plain else _present(cells)).drop_null()
        integers, head = _cast(cells, pa.int64()), cells[:256].to_pylist()
        if integers is not None and integers.cast(pa.string()).equals(cells):
            return cls(len(cells), len(cells), is_plain, whole=True, head=head)
        dots, commas, unclear = _marks(cells[:64] if is_plain else cells)
        if is_plain and dots:
            dots = pc.match_substring(cells, ".").true_count
        elif is_plain:
            dots, commas, unclear = _marks(cells)
        zeros = pc.starts_with(cells, "00").true_count if dots else _matching(cells, _PADDED)
        numeric = len(cells) if is_plain else _matching(cells, _BARE)
        return cls(len(cells), numeric, is_plain, False, zeros > 0, dots, commas, unclear, head)

    @classmethod
    def of_numbers(cls, numbers: pa.Array, decimal: str | None) -> Evidence:
        """Of cells that were parsed with the mark that the file's first lines show."""
        count, whole = len(numbers) - numbers.null_count, numbers.type == pa.int64()
        return cls(count, count, True, whole, False, int(decimal == "."), int(decimal == ","))

    def merge(self, other: Evidence) -> Evidence:
        return Evidence(
            self.filled + other.filled,
            self.numeric + other.numeric,
            self.plain and other.plain,
            self.whole and other.whole,
            self.padded or other.padded,
            self.dots + other.dots,
            self.commas + other.commas,
            self.unclear or other.unclear,
            self.head if self.filled else other.head,
        )

    def counts(self) -> tuple[Any, ...]:
        """Its fields without any cell: of an unclear one, only the form."""
        return *self[:-2], self.unclear and re.sub(r"\d", "#", self.unclear)

    @property
    def apparent_type(self) -> pa.DataType:
        """A few odd cells do not make a column text: they are errors, or missing values."""
        if not self.filled:
            return pa.null()
        return pa.float64() if 4 * self.numeric >= self.filled else pa.string()

    @property
    def feature_type(self) -> pa.DataType:
        if self.apparent_type == pa.string():
            return pa.string()  # vectors stay text
        return pa.int64() if self.whole else pa.float64()

    def carried_type(self, *, identifies: bool) -> pa.DataType:
        """A number only where nothing is lost by it."""
        if self.filled and self.whole and self.plain:
            return pa.int64()
        exact = not identifies and self.plain and not self.padded
        return pa.float64() if exact and (self.dots or self.unclear) else pa.string()


def _marks(cells: pa.Array) -> tuple[int, int, str | None]:
    """How many cells show a decimal point, how many a comma, and one that could have either."""
    cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
    dot, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    unclear = cells.filter(pc.match_substring_regex(cells, _EITHER_WAY))[:1].to_pylist()
    return (
        pc.and_not(dot, comma).true_count,
        pc.and_not(comma, dot).true_count,
        next(iter(unclear), None),
    )


def first_type(cells: Sequence[str]) -> pa.DataType:
    """As `apparent_type`, by a glance at a column's first cell."""
    return pa.null() if not cells else pa.float64() if re.match(_BARE, cells[0]) else pa.string()


def plain_types(
    columns: Mapping[str, Sequence[str]], given: str | None
) -> tuple[dict[str, pa.DataType], str | None]:
    """The columns whose first cells are numbers as a program writes them, and the mark."""
    texts = {name: "\n".join([*cells, ""]) for name, cells in columns.items() if cells}
    if all(re.fullmatch(f"(?:{_PLAIN_WHOLE}\n)++", text) for text in texts.values()):
        return dict.fromkeys(texts, pa.int64()), None
    for mark in given or ".,":
        number = rf"(?:{_PLAIN_WHOLE}(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?\n)++"
        plain = [name for name, text in texts.items() if re.fullmatch(number, text)]
        marked = (cell for name in plain for cell in columns[name] if mark in cell)
        if given or not all(re.match(_EITHER_WAY, cell) for cell in marked):
            return dict.fromkeys(plain, pa.float64()), mark
    return {}, None


def evident_mark(evidence: Collection[Evidence]) -> str | None:
    """The decimal mark that most cells show, if any does."""
    dots, commas = sum(e.dots for e in evidence), sum(e.commas for e in evidence)
    return None if not (dots or commas) else "." if dots >= commas else ","


def assumed_mark(evidence: dict[str, Evidence], delimiter: str, label: str) -> str:
    """The decimal mark of a file where no cell shows it, unless a guess could be wrong."""
    for name, column in evidence.items():
        if column.unclear and ("," in column.unclear or delimiter == ";"):
            raise InputError(
                f"Column {name!r} of {label} holds {column.unclear!r}, and no cell shows whether "
                "that marks decimals or thousands. Pass `decimal='.'` or `decimal=','`"
            )
    return "."


def parse_numbers(
    cells: pa.Array, kind: pa.DataType, decimal: str, place: Callable[[int], str]
) -> pa.Array:
    """`cells` as `kind`, or an error at the first that is neither a number nor missing."""
    if kind == pa.string():
        return _present(cells)
    if decimal == "." and (numbers := _cast(cells, kind)) is not None:
        return numbers
    cells = _present(cells)
    if (odd := pc.index(pc.match_substring_regex(cells, _NUMBER[decimal]), False).as_py()) >= 0:
        raise InputError(
            f"{place(odd)} holds {cells[odd].as_py()[:80]!r}, which is not a number with "
            f"{decimal!r} as its decimal mark. Correct or empty the cell, delete the line if it is "
            "not data, or name the column in `exclude`."
        )
    cells = pc.replace_substring_regex(cells, f"^[+]|[{_SPACES}{_OTHER[decimal]}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-").cast(kind)
