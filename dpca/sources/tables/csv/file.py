"""One text file: how it is written, judged from its first lines, and its chunks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee

import pyarrow as pa

from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.limits import MOST, check_limit
from dpca.sources.tables.csv.chunks import Chunk, chunk_of, chunks
from dpca.sources.tables.csv.head import Head, read_head
from dpca.sources.tables.csv.text import (
    BLANK,
    CELL,
    cells_of,
    find_delimiter,
    is_plain_file,
    opened,
    read_lines,
    split,
)

CHUNK_BYTES = 4 * 2**20
_HEAD_LINES = 200
_TELLING_ROWS = 20


@dataclass(frozen=True)
class CsvFile:
    """This says how one file of delimited text is written."""

    location: Location
    entry: Entry
    encoding: str
    delimiter: str
    head: Head
    top: bytes
    """These are the lines above the rows."""
    numbers: Mapping[str, pa.DataType] = field(default_factory=dict)
    """These are the columns that are taken for plain numbers, wherever a chunk bears that out."""
    decimal: str | None = None
    """This is their decimal mark, unless they are all whole."""
    missing_words: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """In each categorical column, these words stand for a gap unless they are in quotes."""

    @classmethod
    def open(
        cls, location: Location, entry: Entry, settings: ReadSettings, known: Collection[str]
    ) -> CsvFile | None:
        """Find how a file is written, or return None if it is blank.

        `known` names a model's features.
        """
        label = str(location)
        first: list[str] = []
        with opened(location, entry, settings.encoding, 2**18) as stream:
            lines = read_lines(stream, label)
            for line in islice(lines, _HEAD_LINES):
                # The first long line is judged at once, for all of them could take gigabytes.
                if len(line) > MOST["columns"] >= max(map(len, first), default=0):
                    guess = settings.delimiter or find_delimiter([*first, line])
                    _check_width(split([line], guess, label), label)
                first.append(line)
            delimiter = settings.delimiter or find_delimiter(first)
            every, again = tee(chain(first, lines))
            records = list(islice(split(every, delimiter, label), _HEAD_LINES))
            _check_width(records, label)
            rows = [(number, cells_of(text)) for number, text in records if text.strip(BLANK)]
            if not rows:
                return None
            head = read_head(rows, settings, known, label)
            below = next((line for line, _ in records if line >= head.data_line), None)
            if below is None and len(records) == _HEAD_LINES:  # the header is the last of them
                below = head.data_line
            top = list(islice(again, below and below - 1))
        head = replace(head, data_line=len(top) + 1)
        return cls(location, entry, settings.encoding, delimiter, head, "".join(top).encode())

    def twin(self, location: Location, entry: Entry) -> CsvFile | None:
        """Take another file to be written the same way, if it has the same single header."""
        head = self.head
        top = self.top
        is_telling = max(map(len, head.columns)) >= _TELLING_ROWS
        if not (is_telling and head.has_names and head.data_line == 2 and top.endswith(b"\n")):
            return None
        with opened(location, entry, self.encoding, 2**16) as stream:
            if stream.read(len(top)) != top:
                return None
            label = str(location)
            _, row = next(split(read_lines(stream, label), self.delimiter, label), (0, ""))
        is_alike = row.count(CELL) + 1 == len(head.names)
        return replace(self, location=location, entry=entry) if is_alike else None

    @property
    def label(self) -> str:
        return str(self.location)

    @property
    def is_seekable(self) -> bool:
        return is_plain_file(self.location, self.encoding)

    def chunks(self) -> Iterator[Chunk]:
        size = min(max(CHUNK_BYTES, CHUNK_BYTES * len(self.head.names) // 128), 4 * CHUNK_BYTES)
        with opened(self.location, self.entry, self.encoding, 2**16) as stream:
            offset = len(stream.read(len(self.top)))
            yield from chunks(stream, offset, self.head.data_line, size, self.delimiter, self.label)

    def chunks_at(self, extents: Iterable[Sequence[int]]) -> Iterator[Chunk]:
        """Read chunks again, each by its offset, size, line and whether it is the last."""
        with opened(self.location, self.entry, self.encoding, 2**16) as stream:
            at = 0
            for offset, size, line, is_last in extents:
                at = stream.seek(offset) if self.is_seekable else at
                while at < offset and (skipped := stream.read(min(offset - at, CHUNK_BYTES))):
                    at += len(skipped)
                yield chunk_of(stream.read(size), offset, line, is_last=bool(is_last))
                at += size


def _check_width(records: Iterable[tuple[int, str]], label: str) -> None:
    for _, text in records:
        check_limit(label, text.count(CELL) + 1, "columns", "Store it as Zarr or .npy")
