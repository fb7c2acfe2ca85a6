"""A file as records of text: decoded, split, and numbered by the line where each begins."""

from __future__ import annotations

import codecs
import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import IO

import clevercsv
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dpca.errors import InputError
from dpca.fs import Entry, Location

CELL = "\0"
"""This stands between the cells of a record. No text holds it."""
BLANK = f"{CELL} \t"
LONGEST_LINE = 16 * 2**20
_UNREADABLE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def is_plain_file(file: Location, encoding: str) -> bool:
    """Tell whether a file's bytes are UTF-8 as they are stored."""
    return _is_utf8(encoding) and infer_compression(file.name.lower()) is None


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-8")


@contextmanager
def opened(file: Location, entry: Entry, encoding: str, buffer: int) -> Iterator[IO[bytes]]:
    """Open a file's text as UTF-8."""
    with decoding(file, encoding), ExitStack() as stack:
        packed = infer_compression(file.name.lower())
        is_plain = is_plain_file(file, encoding)
        stream = stack.enter_context(file.open(entry.size, buffer if is_plain else 2**22))
        if packed is not None:
            inner = _only_member(stream, file) if packed == "zip" else compr[packed](stream)
            stream = stack.enter_context(inner)
        yield (
            stream
            if _is_utf8(encoding)
            else pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
        )


@contextmanager
def decoding(file: Location, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{file} is not {encoding.upper()} text. Name its encoding with `encoding`, such as "
            "cp1252, gbk or utf-16."
        ) from None
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {file}: {error}. Correct it or export it again.") from None


def read_lines(stream: IO[bytes], label: str) -> Iterator[str]:
    with io.TextIOWrapper(stream, "utf-8", newline="") as text:
        for line in iter(partial(text.readline, LONGEST_LINE), ""):
            if len(line) == LONGEST_LINE:
                raise too_long(label)
            if CELL in line:
                raise InputError(
                    f"{label} holds NUL characters. Remove them, or if it is UTF-16 text, pass "
                    "`encoding='utf-16-le'`."
                )
            yield line


def too_long(label: str) -> InputError:
    return InputError(f"{label} has a line of over 16 MiB. Store it as Zarr.")


def _only_member(stream: IO[bytes], file: Location) -> IO[bytes]:
    archive = zipfile.ZipFile(stream)
    names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise InputError(f"{file} holds {len(names)} files instead of one. Unpack it.")
    return archive.open(names[0])


def find_delimiter(head: list[str]) -> str:
    """Find the delimiter from the later lines of `head`, which are past the titles.

    What is in quotes does not count.
    """
    lines = re.sub(r'"[^"]*("|$)|\[[^]\n]*\]', "0", "".join(head).lstrip("\ufeff")).splitlines()
    lines = [line[:2000] for line in lines if line.strip()]
    sample = "\n".join(lines[len(lines) // 3 :][-40:])
    found = clevercsv.Sniffer().sniff(sample or "0", delimiters=list(",;\t| "))
    return str((found and found.delimiter) or ",")


def cells_of(record: str) -> list[str]:
    return [cell.strip() for cell in record.split(CELL)]


def split(
    lines: Iterable[str], delimiter: str, label: str, first: int = 1
) -> Iterator[tuple[int, str]]:
    """Split text into records, without empty lines. A space stands for any run of white space."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    numbered = enumerate((line.removeprefix("\ufeff") for line in lines), first)
    for number, line in numbered:
        if not line.strip() and (delimiter == " " or delimiter not in line):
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
