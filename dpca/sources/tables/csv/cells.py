"""The one parse of a text file: its cells, still as text, into an Arrow file."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpca.errors import InputError
from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.limits import MOST, check_limit
from dpca.sources.tables.csv.head import Head, read_head
from dpca.sources.tables.csv.numbers import Evidence, looks_numeric
from dpca.sources.tables.csv.text import CELL, find_delimiter, read_lines, split
from dpca.sources.tables.vectors import looks_like_vector

LINE = "\0line"
"""A column beside the cells, for messages."""
_HEAD_LINES = 200
_BLANK = f"{CELL} \t"


@dataclass(frozen=True)
class ParsedFile:
    label: str
    delimiter: str
    head: Head
    evidence: dict[str, Evidence]
    cells: Path


def parse(
    file: Location, entry: Entry, settings: ReadSettings, known: Collection[str], target: Path
) -> ParsedFile | None:
    """Parse `file` into `target`. None if it is blank."""
    lines, label = read_lines(file, entry, settings.encoding), str(file)
    first: list[str] = []
    for line in islice(lines, _HEAD_LINES):
        # The first long line is judged at once, for all of them could take gigabytes.
        if len(line) > MOST["columns"] >= max(map(len, first), default=0):
            guess = settings.delimiter or find_delimiter([*first, line])
            _check_width(split([line], guess, label), label)
        first.append(line)
    delimiter = settings.delimiter or find_delimiter(first)
    records = split(chain(first, lines), delimiter, label)
    top = list(islice(records, _HEAD_LINES))
    _check_width(top, label)
    if not (rows := [(n, _cells(text)) for n, text in top if text.strip(_BLANK)]):
        return None
    head = read_head(rows, settings.header, known, label)
    evidence = {name: Evidence() for name in head.names if name}
    parsed = ParsedFile(label, delimiter, head, evidence, target)
    body = chain((record for record in top if record[0] >= head.data_line), records)
    schema = pa.schema([*((name, pa.string()) for name in evidence), (LINE, pa.int64())])
    with pa.ipc.new_stream(str(target), schema) as out:
        for batch in _batches(body, parsed):
            for name, column in evidence.items():
                column.add(batch.column(name))
            out.write_batch(batch)
    return parsed


def _check_width(records: Iterable[tuple[int, str]], label: str) -> None:
    for _, text in records:
        check_limit(label, text.count(CELL) + 1, "columns", "Store it as Zarr or .npy")


def _cells(record: str) -> list[str]:
    return [cell.strip() for cell in record.split(CELL)]


def _batches(records: Iterable[tuple[int, str]], file: ParsedFile) -> Iterator[pa.RecordBatch]:
    width, rows, blank, size, last = len(file.head.names), list[tuple[int, str]](), [], 0, None
    for line, text in records:
        if not text.strip(_BLANK):
            # Between rows it is a missing one, if position is all that joins rows to scores.
            blank += [] if file.head.has_id else [(line, CELL * (width - 1))]
            continue
        if last is None or "\n" in text or text.count(CELL) + 1 != width:
            _check(line, _cells(text), file)
        rows += [*blank, last := (line, text)]
        blank, size = [], size + len(text)
        if size > min(max(2**20, 2**15 * width), 2**24):
            yield _named(rows, file)
            rows, size = [], 0
    if last is not None:
        _check(last[0], _cells(last[1]), file)
    if rows:
        yield _named(rows, file)


def _check(line: int, cells: list[str], file: ParsedFile) -> None:
    """Of the first and the last record, and of any that has an odd shape."""
    width, place = len(file.head.names), f"{line} of {file.label}"
    for inner in (t for c in cells if not looks_like_vector(c) for t in c.splitlines()[1:]):
        parts = [part.strip() for part in inner.split(file.delimiter)]
        if len(parts) == width and any(map(looks_numeric, parts)):
            raise InputError(
                f"A quote in line {place} takes in the rows after it, such as {inner[:60]!r}. "
                "Close the quote or remove it."
            )
    if (is_note := file.head.is_note(cells)) or len(cells) != width:
        problem = f"has {len(cells)} cells where the table has {width}"
        problem = "is not data, but a note, a heading or a row of units" if is_note else problem
        shown = file.delimiter.join(cells)[:80]
        raise InputError(f"Line {place} {problem}: {shown!r}. Correct or delete the line.")


def _named(rows: list[tuple[int, str]], file: ParsedFile) -> pa.RecordBatch:
    (lines, texts), columns = zip(*rows, strict=True), {}
    flat = pc.split_pattern(pa.array(texts, pa.string()), CELL).flatten()
    for place, name in enumerate(file.head.names):
        cells = flat.take(np.arange(place, len(flat), len(file.head.names)))
        if name:
            is_empty = pc.equal(cells, "")
            columns[name] = pc.if_else(is_empty, None, cells) if is_empty.true_count else cells
        elif (row := pc.index(pc.match_substring_regex(cells, r"\S"), True).as_py()) >= 0:
            raise InputError(
                f"Line {lines[row]} of {file.label} has a value in column {place + 1}, which the "
                "header does not name. Name the column or delete it."
            )
    return pa.record_batch({**columns, LINE: pa.array(lines, pa.int64())})
