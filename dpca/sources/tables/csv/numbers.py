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
from dpca.sources.tables.measures import could_be_ids
from dpca.sources.tables.vectors import looks_like_vector

_MISSING = (
    *("", "-", "--", "?", ".", "\N{EN DASH}", "\N{EM DASH}", "\\n", "na", "n/a", "n.a.", "<na>"),
    *("nan", "null", "none", "missing", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"),
)
PLAINLY_MISSING = ["", "NA", "N/A", "NULL", "null", "\\N"]
"""Programs write these for a gap."""
MISSING_WORDS = ["NA", "N/A", "NULL", "null", "\\N", "NaN", "nan", "<NA>", "#N/A"]
"""These stand for a gap among words too. Others, such as None and ?, are often levels."""
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_OTHER = {".": ",", ",": "."}
_SIGN = f"[-+{_MINUS}]?"
_EITHER_WAY = f"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
_PLAIN_WHOLE = r"-?\d{1,15}"
_PADDED = "^[-+]?0[0-9]"


def _number(decimal: str) -> str:
    thousands = f"[1-9][0-9]{{0,2}}([{_SPACES}{_OTHER[decimal]}][0-9]{{3}})+"
    lakhs = "|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}" if decimal == "." else ""
    whole = f"([0-9]+|{thousands}{lakhs})"
    return f"{_SIGN}({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"


_NUMBER = {decimal: f"^({_number(decimal)}|{_SIGN}(?i:inf|infinity))$" for decimal in ".,"}
# Also what was plainly meant as a number: 12%, $5, (3.5), <0.1.
_UNIT = "[-$€£¥%<>~() \N{NO-BREAK SPACE}]*"
_NUMBER_LIKE = f"^{_UNIT}({_number('.')}|{_number(',')}){_UNIT}$"
_BARE = f"{_NUMBER['.']}|{_NUMBER[',']}"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
_ADDRESS = rf"^{_OCTET}(\.{_OCTET}){{3}}$"


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    return re.match(_NUMBER_LIKE, cell) is not None or looks_like_vector(cell)


def ungrouped(cells: Sequence[str], decimal: str | None) -> Sequence[str]:
    """Take the thousands marks out of cells that are all whole numbers, such as 1,001."""
    mark = f"[{_SPACES}{_OTHER[decimal] if decimal else ''}]"
    if not all(re.fullmatch(rf"\d{{1,3}}({mark}\d{{3}})*", cell) for cell in cells):
        return cells
    return [re.sub(mark, "", cell) for cell in cells]


def _present(cells: pa.Array) -> pa.Array:
    """Trim the cells, and put null for every way of writing that there is no value."""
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
    """This counts what some cells of one column have looked like."""

    filled: int
    numeric: int
    plain: bool = True
    """Every cell is a float as a program writes it."""
    whole: bool = False
    """Every cell is an int64 that prints back the same."""
    padded: bool = False
    dots: int = 0
    commas: int = 0
    """So many cells have a point, and so many a comma, that can only be a decimal mark."""
    dot_groups: int = 0
    comma_groups: int = 0
    """So many are whole numbers such as 1.234.567 and 1,234,567. Text can look like those."""
    repeats: bool = False
    """They are numbers, but not whole numbers that all differ."""
    unclear: str | None = None
    """This is a cell such as 1,234, which depends on the decimal mark."""
    head: Sequence[str] = ()

    @classmethod
    def of(cls, cells: pa.Array) -> Evidence:
        floats = _cast(cells, pa.float64())
        is_plain = floats is not None
        cells = (cells if is_plain else _present(cells)).drop_null()
        integers = _cast(cells, pa.int64())
        head = cells[:256].to_pylist()
        if integers is not None and integers.cast(pa.string()).equals(cells):
            repeats = not could_be_ids(integers)
            return cls(len(cells), len(cells), is_plain, whole=True, repeats=repeats, head=head)
        marks = _marks(cells[:64] if is_plain else cells)
        if is_plain and marks.dots:
            marks = marks._replace(dots=pc.match_substring(cells, ".").true_count)
        elif is_plain:
            marks = _marks(cells)
        zeros = pc.starts_with(cells, "00").true_count if marks.dots else _matching(cells, _PADDED)
        numeric = len(cells) if is_plain else _matching(cells, _BARE)
        if marks.dot_groups:
            numeric -= _matching(cells.filter(pc.match_substring_regex(cells, _BARE)), _ADDRESS)
        may_be_thousands = marks.unclear is not None and not marks.dots
        repeats = is_plain and not may_be_thousands and not could_be_ids(floats)
        return marks._replace(
            filled=len(cells),
            numeric=numeric,
            plain=is_plain,
            padded=zeros > 0,
            repeats=repeats,
            head=head,
        )

    @classmethod
    def of_numbers(cls, numbers: pa.Array, decimal: str | None) -> Evidence:
        """Give the evidence of cells that were parsed as numbers with that `decimal` mark."""
        count = len(numbers) - numbers.null_count
        whole = numbers.type == pa.int64()
        dots = int(decimal == ".")
        commas = int(decimal == ",")
        repeats = not could_be_ids(numbers)
        return cls(count, count, whole=whole, dots=dots, commas=commas, repeats=repeats)

    def merge(self, other: Evidence) -> Evidence:
        return Evidence(
            filled=self.filled + other.filled,
            numeric=self.numeric + other.numeric,
            plain=self.plain and other.plain,
            whole=self.whole and other.whole,
            padded=self.padded or other.padded,
            dots=self.dots + other.dots,
            commas=self.commas + other.commas,
            dot_groups=self.dot_groups + other.dot_groups,
            comma_groups=self.comma_groups + other.comma_groups,
            repeats=self.repeats or other.repeats,
            unclear=self.unclear or other.unclear,
            head=self.head if self.filled else other.head,
        )

    def counts(self) -> tuple[Any, ...]:
        """Give the fields without any cell. Of an unclear cell only the form is kept."""
        return *self[:-2], self.unclear and re.sub(r"\d", "#", self.unclear)

    @property
    def apparent_type(self) -> pa.DataType:
        """Give the column's type.

        A few odd cells do not make it text: they are errors, or missing values.
        """
        if not self.filled:
            return pa.null()
        return pa.float64() if 2 * self.numeric >= self.filled else pa.string()

    def with_decimal_points(self) -> Evidence:
        """Take cells such as 555.123.456 for text, as in a file that has decimal points."""
        return self._replace(numeric=max(self.numeric - self.dot_groups, 0))

    @property
    def own_mark(self) -> str | None:
        """Give the decimal mark that these cells show, if only by how they group their digits."""
        dots = self.dots + self.comma_groups
        commas = self.commas + self.dot_groups
        return _commoner_mark(dots, commas)

    def feature_type(self, *, is_vector: bool) -> pa.DataType:
        if self.apparent_type == pa.string() or (is_vector and not self.filled):
            return pa.string()  # vectors stay text
        return pa.int64() if self.whole else pa.float64()

    def carried_type(self, *, identifies: bool) -> pa.DataType:
        """Give the type to carry the column in, which is a number only if that loses nothing."""
        if self.filled and self.whole and self.plain:
            return pa.int64()
        exact = not identifies and self.plain and not self.padded
        return pa.float64() if exact and (self.dots or self.unclear) else pa.string()


def _marks(cells: pa.Array) -> Evidence:
    """Count what the points and the commas in some cells can be."""
    cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
    with_dot, with_comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    need_dot = cells.filter(pc.and_not(with_dot, with_comma))
    need_comma = cells.filter(pc.and_not(with_comma, with_dot))
    dots = pc.match_substring(need_dot, ".").true_count
    commas = pc.match_substring(need_comma, ",").true_count
    unclear = cells.filter(pc.match_substring_regex(cells, _EITHER_WAY))[:1].to_pylist()
    return Evidence(
        filled=0,
        numeric=0,
        dots=dots,
        commas=commas,
        dot_groups=len(need_comma) - commas,
        comma_groups=len(need_dot) - dots,
        unclear=next(iter(unclear), None),
    )


def first_type(cells: Sequence[str]) -> pa.DataType:
    """Guess the `apparent_type` from a column's first cell."""
    if not cells:
        return pa.null()
    return pa.float64() if re.match(_BARE, cells[0]) else pa.string()


def plain_types(
    columns: Mapping[str, Sequence[str]], given: str | None
) -> tuple[dict[str, pa.DataType], str | None]:
    """Find the columns whose first cells are numbers as a program writes them, and the mark."""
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


def decimal_mark(
    own: Mapping[str, Evidence], everywhere: Mapping[str, Evidence], delimiter: str, label: str
) -> str:
    """Find the decimal mark of a file from its `own` features, or those of all files, or ask.

    A wrong guess would multiply a cell such as 3.510 by 1,000. So such a cell is read as thousands
    only if its own column shows that, or other columns do and the separator agrees.
    """
    shown = shown_mark(own.values()) or shown_mark(everywhere.values())
    grouped = {column.own_mark for column in everywhere.values()} - {None}
    mark = shown or ("," if grouped == {","} else ".")
    for name, column in own.items():
        if column.unclear is None or everywhere[name].own_mark:
            continue
        if mark in column.unclear:  # it would be read as decimals
            is_sure = shown is not None or (mark == "." and delimiter != ";")
        else:
            is_sure = shown == ("," if delimiter == ";" else ".")
        if not is_sure:
            raise InputError(
                f"Column {name!r} of {label} holds {column.unclear!r}, and no cell of it shows "
                "whether that marks decimals or thousands. Pass `decimal='.'` or `decimal=','`"
            )
    return mark


def shown_mark(columns: Collection[Evidence]) -> str | None:
    dots = sum(column.dots for column in columns)
    commas = sum(column.commas for column in columns)
    return _commoner_mark(dots, commas)


def parse_numbers(
    cells: pa.Array, kind: pa.DataType, decimal: str, describe_row: Callable[[int], str]
) -> pa.Array:
    """Parse `cells` as `kind`, and refuse the first that is neither a number nor missing."""
    if kind == pa.string():
        return _present(cells)
    if decimal == "." and (numbers := _cast(cells, kind)) is not None:
        return numbers
    cells = _present(cells)
    if (odd := pc.index(pc.match_substring_regex(cells, _NUMBER[decimal]), False).as_py()) >= 0:
        raise InputError(
            f"{describe_row(odd)} holds {cells[odd].as_py()[:80]!r}, which is not a number with "
            f"{decimal!r} as its decimal mark. If the column holds kinds and not amounts, name it "
            "in `categorical` or `exclude`. If not, correct the cell, or empty it if it is unknown."
        )
    cells = pc.replace_substring_regex(cells, f"^[+]|[{_SPACES}{_OTHER[decimal]}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-").cast(kind)


def _commoner_mark(dots: int, commas: int) -> str | None:
    if not (dots or commas):
        return None
    return "." if dots >= commas else ","
