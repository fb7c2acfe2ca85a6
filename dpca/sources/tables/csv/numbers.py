"""Numbers as people write them, and the evidence that a column of text is meant as numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dpca.errors import InputError
from dpca.sources.tables.vectors import looks_like_vector

_MISSING = (
    *("", "-", "--", "?", ".", "\N{EN DASH}", "\N{EM DASH}", "\\n", "na", "n/a", "n.a.", "<na>"),
    *("nan", "null", "none", "missing", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"),
)
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_OTHER = {".": ",", ",": "."}
_SIGN = f"[-+{_MINUS}]?"
_EITHER_WAY = f"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
_WHOLE = "^(0|-?[1-9][0-9]*)$"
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
    return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), pa.array(_MISSING)), None, trimmed)


def _matching(cells: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(cells, pattern).true_count)


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        cells[:8].cast(kind)  # failing on a whole column is slow
        return cells.cast(kind)
    return None


@dataclass
class Evidence:
    """What the cells of one column of one file have looked like."""

    head: pa.Array = None
    filled: int = 0
    numeric: int = 0
    plain: bool = True
    """Every cell is a float as a program writes it."""
    whole: bool = True
    """Every cell is an int64 that prints back the same."""
    padded: bool = False
    dots: int = 0
    commas: int = 0
    unclear: str | None = None
    """A cell such as 1,234, which depends on the decimal mark."""

    def add(self, cells: pa.Array) -> None:
        if is_plain := _cast(cells, pa.float64()) is not None:
            self.numeric += len(cells) - cells.null_count
        else:
            self.plain, cells = False, _present(cells)
            self.numeric += _matching(cells, _BARE)
        if is_plain and self.dots:
            self.dots += pc.match_substring(cells, ".").true_count
        else:
            self._weigh_marks(cells)
        self.head = self.head if self.filled else pa.concat_arrays([cells.drop_null()[:256]])
        self.filled += len(cells) - cells.null_count
        zeros = pc.starts_with(cells, "00").true_count if self.dots else _matching(cells, _PADDED)
        self.padded |= zeros > 0
        is_whole = self.whole and _cast(cells, pa.int64()) is not None
        self.whole = is_whole and _matching(cells, _WHOLE) == len(cells) - cells.null_count

    def _weigh_marks(self, cells: pa.Array) -> None:
        cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
        dot, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
        self.dots += pc.and_not(dot, comma).true_count
        self.commas += pc.and_not(comma, dot).true_count
        unclear = cells.filter(pc.match_substring_regex(cells, _EITHER_WAY))[:1].to_pylist()
        self.unclear = self.unclear or next(iter(unclear), None)


def apparent_type(evidence: list[Evidence]) -> pa.DataType:
    """A few odd cells do not make a column text: they are errors, or missing values."""
    if not (filled := sum(e.filled for e in evidence)):
        return pa.null()
    return pa.float64() if 4 * sum(e.numeric for e in evidence) >= filled else pa.string()


def carried_type(evidence: list[Evidence], *, identifies: bool) -> pa.DataType:
    """A number only where nothing is lost by it."""
    if any(e.filled for e in evidence) and all(e.whole and e.plain for e in evidence):
        return pa.int64()
    exact = not identifies and all(e.plain and not e.padded for e in evidence)
    return pa.float64() if exact and any(e.dots or e.unclear for e in evidence) else pa.string()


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
                "that marks decimals or thousands. Pass --decimal . or --decimal ,"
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
            "not data, or name the column in --exclude."
        )
    cells = pc.replace_substring_regex(cells, f"^[+]|[{_SPACES}{_OTHER[decimal]}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-").cast(kind)
