"""A file as records of text: decoded, split, and numbered by the line where each begins."""

from __future__ import annotations

import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import IO

import clevercsv
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dpca.errors import InputError
from dpca.fs import Entry, Location

CELL = "\0"
"""Stands between the cells of a record. No text holds it."""
_LONGEST_LINE = 16 * 2**20
_UNREADABLE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def read_lines(file: Location, entry: Entry, encoding: str) -> Iterator[str]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open(entry.size, 2**22))
            if (packed := infer_compression(file.name.lower())) is not None:
                inner = _only_member(stream, file) if packed == "zip" else compr[packed](stream)
                stream = stack.enter_context(inner)
            text = io.TextIOWrapper(stream, encoding, newline="")
            for line in iter(partial(text.readline, _LONGEST_LINE), ""):
                if len(line) == _LONGEST_LINE:
                    raise InputError(f"{file} has a line of over 16 MiB. Store it as Zarr.")
                if CELL in line:
                    raise InputError(
                        f"{file} holds NUL characters. Remove them, or if it is UTF-16 text, pass "
                        "--encoding utf-16-le."
                    )
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{file} is not {encoding.upper()} text. Name its encoding with --encoding, such as "
            "cp1252, gbk or utf-16."
        ) from None
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {file}: {error}. Correct it or export it again.") from None


def _only_member(stream: IO[bytes], file: Location) -> IO[bytes]:
    archive = zipfile.ZipFile(stream)
    names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise InputError(f"{file} holds {len(names)} files instead of one. Unpack it.")
    return archive.open(names[0])


def find_delimiter(head: list[str]) -> str:
    """From the later lines of `head`, which are past the titles, without what is in quotes."""
    lines = re.sub(r'"[^"]*("|$)|\[[^]\n]*\]', "0", "".join(head)).splitlines()
    lines = [line[:2000] for line in lines if line.strip()]
    sample = "\n".join(lines[len(lines) // 3 :][-40:])
    found = clevercsv.Sniffer().sniff(sample or "0", delimiters=list(",;\t| "))
    return str((found and found.delimiter) or ",")


def split(lines: Iterable[str], delimiter: str, label: str) -> Iterator[tuple[int, str]]:
    """The records, without empty lines. A space stands for any run of white space."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if line.isspace() and (delimiter == " " or delimiter not in line):
            continue
        if '"' in line:  # the record may go on in the next lines
            own = chain([line.strip() if delimiter == " " else line], (t for _, t in numbered))
            try:
                cells = next(csv.reader(own, delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                raise InputError(f"Close the quote in line {number} of {label}.") from None
            yield number, CELL.join(cells)
        elif delimiter == " ":
            yield number, CELL.join(line.split())
        else:
            yield number, line.rstrip("\r\n").replace(delimiter, CELL)
