"""The cells of a chunk: by Arrow where each line is a row of the table, else record by record."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dpca.errors import InputError
from dpca.sources.arrow import from_numpy, from_texts, null_where, without_empty
from dpca.sources.tables.csv.chunks import Chunk, count_lines
from dpca.sources.tables.csv.file import CsvFile
from dpca.sources.tables.csv.numbers import MISSING_WORDS, PLAINLY_MISSING, looks_numeric
from dpca.sources.tables.csv.text import BLANK, CELL, cells_of, decoding, read_lines, split
from dpca.sources.tables.vectors import looks_like_vector

LINE = "\0line"
"""This column stands beside the cells, and gives their lines for messages."""

NOT_DATA = (
    "Save the table without that line, or, if it is a row like the others, pass "
    "`rows_are_data=True`."
)
_QUOTED_WORD = re.compile(f'" *({"|".join(map(re.escape, MISSING_WORDS))}) *"'.encode())

Record = tuple[int, str]


def parse(chunk: Chunk, file: CsvFile) -> pa.RecordBatch:
    """Give the named columns as text, with null for a gap, or as the file's `numbers`."""
    return without_missing_words(parse_as_written(chunk, file), chunk, file)


def without_missing_words(cells: pa.RecordBatch, chunk: Chunk, file: CsvFile) -> pa.RecordBatch:
    """Make a gap of a bare NA in a categorical column. In quotes it is a level, as R has it."""

    def are_gaps(column: pa.Array, words: Sequence[str]) -> pa.Array:
        return pc.is_in(pc.utf8_trim_whitespace(column), from_texts(words))

    names = [n for n, words in file.missing_words.items() if are_gaps(cells[n], words).true_count]
    if not names:
        return cells
    # Parsing drops the quotes, so the words that had them are told apart by hiding them first.
    hidden, count = _QUOTED_WORD.subn(b'"x"', chunk.data)
    bare = parse_as_written(chunk._replace(data=hidden), file) if count else cells
    for name in names:
        gaps = are_gaps(bare[name], file.missing_words[name])
        if gaps.true_count:
            at = cells.schema.get_field_index(name)
            cells = cells.set_column(at, name, null_where(gaps, cells[name]))
    return cells


def parse_as_written(chunk: Chunk, file: CsvFile) -> pa.RecordBatch:
    with decoding(file.location, file.encoding):
        if chunk.is_last:
            data = chunk.data.rstrip(b"\r\n")
            chunk = chunk._replace(data=data, lines=count_lines(data))
        if _may_be_regular(chunk.data, file.delimiter):
            for numbers in [file.numbers, {}] if file.numbers else [{}]:
                with suppress(pa.ArrowInvalid):
                    if (cells := _regular(chunk, file, numbers)) is not None:
                        return cells
                    break
        return _by_record(_records(chunk.data, chunk.line, file), file, chunk.is_last)


def _records(data: bytes, line: int, file: CsvFile) -> Iterator[Record]:
    return split(read_lines(io.BytesIO(data), file.label), file.delimiter, file.label, line)


def _may_be_regular(data: bytes, delimiter: str) -> bool:
    """Tell whether a chunk has nothing that Arrow would read otherwise than `split` does."""
    is_text = data.isascii() or "\ufeff" not in data.decode()
    has_odd_quote = b'"' in data and (b' "' in data or data.count(b'"') % 2 == 1)
    is_odd = b"\0" in data or has_odd_quote or (delimiter == " " and b"\t" in data)
    return bool(data) and is_text and delimiter.isascii() and not is_odd


def _regular(
    chunk: Chunk, file: CsvFile, numbers: Mapping[str, pa.DataType]
) -> pa.RecordBatch | None:
    """Parse a chunk with Arrow. Give None unless each of its lines proves to be one row."""
    data = chunk.data
    names = file.head.names
    if pa.int64() in numbers.values() and any(x in data and b"0" + x in data for x in (b"x", b"X")):
        raise pa.ArrowInvalid  # it would read that as hexadecimal
    types = {str(at): numbers.get(name, pa.string()) for at, name in enumerate(names)}
    table = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(use_threads=False, column_names=list(types), block_size=len(data) + 1),
        csv.ParseOptions(delimiter=file.delimiter, quote_char=b'"' in data and '"'),
        csv.ConvertOptions(
            column_types=types,
            null_values=PLAINLY_MISSING,
            decimal_point=file.decimal or ".",
            check_utf8=False,
        ),
    )
    if len(table) != chunk.lines:
        return None
    found = zip(names, table.combine_chunks().to_batches()[0].columns, strict=True)
    columns = [(name, cells if name in numbers else without_empty(cells)) for name, cells in found]
    is_full = [not cells.null_count for name, cells in columns if name in numbers]
    # A line of nothing but separators, such as `,"",` between LF or between CR.
    blank = rb'(?m)^[%b" \t]*+[\r\n]|\r[%b" \t]*+\r' % (2 * (re.escape(file.delimiter.encode()),))
    last_break = b"\r" if chunk.is_last else b""
    if (
        any(not name and cells.null_count < len(cells) for name, cells in columns)
        or (file.delimiter == " " and any(cells.null_count for _, cells in columns))
        or (not any(is_full) and re.search(blank, data + last_break))
    ):
        return None
    _check_ends(chunk, file)
    lines = from_numpy(chunk.line + np.arange(chunk.lines))
    return pa.record_batch({name: cells for name, cells in columns if name} | {LINE: lines})


def _check_ends(chunk: Chunk, file: CsvFile) -> None:
    """Check the first and the last record of the file, in a chunk that has one on each line."""
    data = chunk.data
    ends: list[Record] = []
    if chunk.offset == len(file.top):
        ends += islice(_records(data, chunk.line, file), 1)
    if chunk.is_last:
        start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        ends += _records(data[start:], chunk.line + chunk.lines - 1, file)
    for line, text in ends:
        _check(line, cells_of(text), file)


def _by_record(records: Iterable[Record], file: CsvFile, is_last: bool) -> pa.RecordBatch:
    """Parse records one by one, which is slow but can name the line of any fault."""
    width = len(file.head.names)
    rows: list[Record] = []
    blank: list[Record] = []
    for line, text in records:
        if not text.strip(BLANK):
            # Between rows it is a missing one, if position is all that joins rows to scores.
            if not file.head.has_id:
                blank.append((line, CELL * (width - 1)))
            continue
        if not rows or "\n" in text or text.count(CELL) + 1 != width:
            _check(line, cells_of(text), file)
        rows += [*blank, (line, text)]
        blank = []
    if is_last and rows:
        _check(rows[-1][0], cells_of(rows[-1][1]), file)
    return _named(rows if is_last else rows + blank, file)


def _check(line: int, cells: list[str], file: CsvFile) -> None:
    """Refuse a record that is no row of data.

    The first, the last and any of an odd shape are checked.
    """
    width = len(file.head.names)
    where = f"{line} of {file.label}"
    shown = file.delimiter.join(cells)[:80]
    may_guess = not file.head.rows_are_data
    if may_guess and (swallowed := _swallowed_row(cells, file)):
        raise InputError(
            f"A quote in line {where} takes in the rows after it, such as {swallowed[:60]!r}. "
            "Close the quote. If that is the text of one cell, pass `rows_are_data=True`."
        )
    if may_guess and file.head.is_note(cells):
        raise InputError(
            f"Line {where} is not data, but a note, a heading or a row of units: {shown!r}. "
            f"{NOT_DATA if len(cells) == width else 'Save the table without that line.'}"
        )
    if len(cells) != width:
        raise InputError(
            f"Line {where} has {len(cells)} cells where the table has {width}: {shown!r}. Correct "
            "the line, or give the separator with `delimiter`."
        )


def _swallowed_row(cells: list[str], file: CsvFile) -> str | None:
    """Find a line within a cell that has the shape of a row."""
    texts = (cell for cell in cells if not looks_like_vector(cell))
    for inner in (line for text in texts for line in text.splitlines()[1:]):
        parts = [part.strip() for part in inner.split(file.delimiter)]
        if len(parts) == len(file.head.names) and any(map(looks_numeric, parts)):
            return inner
    return None


def _named(rows: list[Record], file: CsvFile) -> pa.RecordBatch:
    """Split the records into the named columns, and refuse a value in any other."""
    lines = np.array([line for line, _ in rows], np.int64)
    columns = {}
    flat = pc.split_pattern(from_texts([text for _, text in rows]), CELL).flatten()
    for position, name in enumerate(file.head.names):
        cells = flat.take(from_numpy(np.arange(position, len(flat), len(file.head.names))))
        if name:
            columns[name] = without_empty(cells)
            continue
        filled = pc.indices_nonzero(pc.match_substring_regex(cells, r"\S"))
        if len(filled):
            raise InputError(
                f"Line {lines[filled[0].as_py()]} of {file.label} has a value in column "
                f"{position + 1}, which the header does not name. Give the column a name."
            )
    return pa.record_batch({**columns, LINE: from_numpy(lines)})
