"""The one parse of a text file: its cells, still as text, into an Arrow file."""

from __future__ import annotations

import csv
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dpca.errors import DpcaError, InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.csv.dialect import LONGEST_LINE, Dialect, find_dialect
from dpca.sources.csv.numbers import Evidence, looks_numeric
from dpca.storage import Entry, Location

LINE = "\0line"
"""A column beside the cells, for messages."""
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_UNREADABLE = (OSError, EOFError, csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class ParsedFile:
    label: str
    dialect: Dialect
    evidence: dict[str, Evidence]
    cells: Path

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.cells)) as file:
            yield from pa.ipc.open_stream(file)


def parse(file: Location, entry: Entry, settings: ReadSettings, target: Path) -> ParsedFile | None:
    """Parse `file` into `target`. None if it is blank."""
    with _opened(file, entry) as stream:
        if (dialect := find_dialect(stream, settings, str(file))) is None:
            return None
    names = [name for name in dialect.names if name is not None]
    if repeated := sorted(
        {name for name in names if names.count(name) > 1} if len(set(names)) < len(names) else ()
    ):
        raise InputError(f"The header of {file} repeats {listed(repeated)}. Rename the columns.")
    evidence = {name: Evidence() for name in names}
    schema = pa.schema([*((name, pa.string()) for name in names), (LINE, pa.int64())])
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    last = None
    with pa.ipc.new_stream(str(target), schema, options=options) as out:
        for batch in _batches(file, entry, dialect):
            for name, column in evidence.items():
                column.add(batch.column(name))
            out.write_batch(batch)
            last = batch[-1:] if len(batch) else last
    if last is not None and _TOTAL.fullmatch((last.column(0)[0].as_py() or "").strip()):
        raise InputError(f"Line {last[LINE][0]} of {file} is a row of totals. Delete it.")
    return ParsedFile(str(file), dialect, evidence, target)


@contextmanager
def _opened(file: Location, entry: Entry) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open(entry.size, 2**22))
            if (compression := infer_compression(file.name.lower())) is not None:
                if compression == "zip":
                    stream = stack.enter_context(_only_member(stream, file))
                else:
                    stream = stack.enter_context(compr[compression](stream, mode="rb"))
            yield stream
    except DpcaError:
        raise
    except (UnicodeDecodeError, pa.ArrowInvalid, *_UNREADABLE) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise InputError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
        raise InputError(f"Cannot read {file}: {error}. Correct it or export it again.") from None


def _only_member(stream: IO[bytes], file: Location) -> IO[bytes]:
    archive = zipfile.ZipFile(stream)
    names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise InputError(f"{file} holds {len(names)} files instead of one. Unpack it.")
    return archive.open(names[0])


def _batches(file: Location, entry: Entry, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """The rows that are not blank, with their line numbers."""
    width, blank_lines, misfits = len(dialect.names), [], []

    def on_misfit(row: Any) -> str:
        if row.text.strip(f'{dialect.delimiter}" \t'):
            misfits.append(row)
            return "error"
        blank_lines.append(row.number)
        return "skip"

    places = [str(column) for column in range(width)]
    with _opened(file, entry) as stream:
        try:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=min(max(2**20, 2**15 * width), LONGEST_LINE),
                    skip_rows=dialect.skipped_lines,
                    column_names=places,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_misfit,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            line = dialect.skipped_lines + 1
            for batch in reader:
                ahead = np.arange(line, line + len(batch) + len(blank_lines))
                lines = ahead[~np.isin(ahead, blank_lines)][: len(batch)]
                line = int(lines[-1]) + 1 if len(lines) else line
                blank_lines[:] = [number for number in blank_lines if number >= line]
                yield _named(batch, lines, dialect, str(file))
        except pa.ArrowInvalid as error:
            if misfits:
                row = misfits[0]
                raise InputError(
                    f"Line {row.number} of {file} has {row.actual_columns} cells where the table "
                    f"has {width}: {row.text[:80]!r}. Correct or delete the line."
                ) from None
            if not re.search("Empty CSV|Could not skip", str(error)):  # a header alone
                raise


def _named(batch: pa.RecordBatch, lines: Any, dialect: Dialect, label: str) -> pa.RecordBatch:
    def filled(cells: pa.Array) -> pa.Array:
        return pc.invert(pc.utf8_is_space(cells)).fill_null(False)

    columns = {}
    for place, (name, cells) in enumerate(zip(dialect.names, batch.columns, strict=True)):
        if name is not None:
            columns[name] = cells
            _reject_swallowed_rows(cells, lines, dialect, label)
        elif (row := pc.index(filled(cells), True).as_py()) >= 0:
            raise InputError(
                f"Line {lines[row]} of {label} has a value in column {place + 1}, which the "
                "header does not name. Name the column or delete it."
            )
    rows = reduce(pc.or_, map(filled, columns.values()))
    return pa.record_batch({**columns, LINE: lines}).filter(rows)


def _reject_swallowed_rows(cells: pa.Array, lines: Any, dialect: Dialect, label: str) -> None:
    """A stray quote turns the rows after it into the text of one cell."""
    if not pc.any(spans_lines := pc.match_substring(cells, "\n")).as_py():
        return
    for row in pc.indices_nonzero(spans_lines).to_pylist():
        for inner in cells[row].as_py().splitlines()[1:]:
            parts = [part.strip() for part in inner.split(dialect.delimiter)]
            if len(parts) == len(dialect.names) and any(map(looks_numeric, parts)):
                raise InputError(
                    f"A quote in line {lines[row]} of {label} takes in the rows after it, such as "
                    f"{inner[:60]!r}. Close the quote or remove it."
                )
