"""A file's bytes, cut between records into chunks that can be parsed side by side."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from dpca.errors import InputError
from dpca.sources.tables.csv.text import LONGEST_LINE, too_long


class Chunk(NamedTuple):
    """These are whole records, as UTF-8.

    Unless it is the last, a record that is not blank follows it.
    """

    data: bytes
    offset: int
    line: int
    lines: int
    is_last: bool


def chunks(
    stream: IO[bytes], offset: int, line: int, size: int, delimiter: str, label: str
) -> Iterator[Chunk]:
    """Cut `stream` into chunks of about `size` bytes.

    It stands at `offset`, which begins that `line`.
    """
    data = stream.read(size)
    quotes = _quoted_cells(delimiter)
    while more := stream.read(size):
        if cut := _last_record(data, quotes, delimiter):
            chunk = chunk_of(data[:cut], offset, line, is_last=False)
            yield chunk
            offset += cut
            line += chunk.lines
        elif len(data) > LONGEST_LINE + size and data.strip(blank_bytes(delimiter)):
            if count_lines(data) > 1:
                raise InputError(f"Close the quote in line {line} of {label}.")
            raise too_long(label)
        data = data[cut:] + more
    yield chunk_of(data, offset, line, is_last=True)


def chunk_of(data: bytes, offset: int, line: int, *, is_last: bool) -> Chunk:
    return Chunk(data, offset, line, count_lines(data), is_last)


def count_lines(data: bytes) -> int:
    """Count the lines, which are ended by LF, CR, both, or the end of the data."""
    octets = np.frombuffer(data, np.uint8)
    ends = octets == ord("\n")
    if b"\r" in data:
        ends[:-1] |= (octets[:-1] == ord("\r")) & ~ends[1:]
    return int(np.count_nonzero(ends[:-1])) + 1 if data else 0


def blank_bytes(delimiter: str) -> bytes:
    return f'{delimiter}" \t\r\n'.encode()


def _quoted_cells(delimiter: str) -> re.Pattern[bytes]:
    """Make a pattern that matches up to the last quote before a cell that is left open.

    In `a,"b",5" disk,"c` the first cell in quotes is closed, the quote after 5 is a stray
    one, and the match ends there, since the last is open.
    """
    edge = re.escape(delimiter.encode()[-1:]) + rb"\r\n"
    opens = rb"(?: ++|(?<![^\r\n]))" if delimiter == " " else rb"(?<![^%b]) *+" % edge
    stray = rb'(?<=[^%b])%b"' % (edge, b"" if delimiter == " " else rb" *+")
    return re.compile(rb'(?:(?:[^"]*[^" ])?+(?:%b(?:"[^"]*+")++(?!")|%b))*+' % (opens, stray))


def _last_record(data: bytes, quotes: re.Pattern[bytes], delimiter: str) -> int:
    """Find where the last record begins that is not blank."""
    at = _length_without(data, blank_bytes(delimiter))
    while at > 0:
        start = data.rfind(b"\n", 0, at) + 1
        start = max(start, data.rfind(b"\r", start, at) + 1)
        if data.find(b'"', 0, start) < 0:
            return start
        closed = quotes.match(data, 0, start)
        # If a quote is open there, the record begins further up.
        at = data.find(b'"', closed.end() if closed else 0, start)
        if at < 0:
            return start
    return 0


def _length_without(data: bytes, trailing: bytes) -> int:
    """Give `len(data.rstrip(trailing))` without copying all the data."""
    for stop in range(len(data), 0, -4096):
        start = max(stop - 4096, 0)
        if tail := data[start:stop].rstrip(trailing):
            return start + len(tail)
    return 0
