"""The one parse of the files: their cells are staged, and what they looked like is remembered."""

from __future__ import annotations

import os
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from dpca.fs import Entry, Location
from dpca.sources.tables.csv.cells import LINE, parse_as_written, without_missing_words
from dpca.sources.tables.csv.chunks import Chunk
from dpca.sources.tables.csv.file import CsvFile
from dpca.sources.tables.csv.head import Head
from dpca.sources.tables.csv.numbers import Evidence

T = TypeVar("T")
R = TypeVar("R")


class Group(NamedTuple):
    """These are the rows of one chunk."""

    extent: Sequence[int]
    """This is where its chunk lies, as `CsvFile.chunks_at` takes it."""
    rows: int
    text_bytes: int
    staged: str = ""
    """This is the file that holds its cells, if this run has parsed it."""


@dataclass(frozen=True)
class Survey:
    """A survey is what one pass over a file has found."""

    file: CsvFile
    evidence: Mapping[str, Evidence]
    groups: Sequence[Group]
    checked: str = ""
    """Its cells were all sound under the features and decimal mark with this fingerprint."""
    has_missing_words: bool = False
    """It is true if a categorical column has a word, such as NA, that stands for a gap."""

    def plain(self) -> dict[str, Any]:
        """Give the survey as plain values, to be remembered. No cell is in it."""
        file = self.file
        head = self.file.head
        return {
            "delimiter": file.delimiter,
            "top": len(file.top),
            "decimal": file.decimal,
            "head": vars(replace(head, columns=[])),
            "numbers": {name: str(kind) for name, kind in file.numbers.items()},
            "evidence": {name: column.counts() for name, column in self.evidence.items()},
            "groups": [group[:-1] for group in self.groups],
            "checked": self.checked,
            "missing_words": file.missing_words,
            "has_missing_words": self.has_missing_words,
        }

    @classmethod
    def of_plain(
        cls, plain: Mapping[str, Any], location: Location, entry: Entry, encoding: str
    ) -> Survey:
        file = CsvFile(
            location,
            entry,
            encoding,
            delimiter=plain["delimiter"],
            head=Head(**plain["head"]),
            top=bytes(plain["top"]),  # only its length matters now, and a title may be private
            numbers={name: pa.type_for_alias(kind) for name, kind in plain["numbers"].items()},
            decimal=plain["decimal"],
            missing_words=plain["missing_words"],
        )
        evidence = {name: Evidence(*counts) for name, counts in plain["evidence"].items()}
        groups = [Group(*group) for group in plain["groups"]]
        return cls(file, evidence, groups, plain["checked"], plain["has_missing_words"])


def surveys(files: Iterable[CsvFile], folder: Path, threads: int) -> Iterator[Survey]:
    def of_chunk(file: CsvFile, chunk: Chunk) -> Survey:
        written = parse_as_written(chunk, file)
        cells = without_missing_words(written, chunk, file)
        evidence = {}
        text = 0
        for name, column in zip(cells.schema.names[:-1], cells.columns, strict=False):
            is_text = column.type == pa.string()
            evidence[name] = (
                Evidence.of(column) if is_text else Evidence.of_numbers(column, file.decimal)
            )
            text += column.nbytes if is_text and not evidence[name].plain else 0
        path = str(folder / uuid.uuid4().hex)
        stage(cells, path)
        extent = chunk.offset, len(chunk.data), chunk.line, chunk.is_last
        group = Group(extent, len(cells), text, path)
        return Survey(file, evidence, [group], has_missing_words=cells is not written)

    tasks = ((file, chunk) for file in files for chunk in file.chunks())
    found = side_by_side(lambda task: of_chunk(*task), tasks, threads)
    return (reduce(_joined, of_file) for _, of_file in groupby(found, lambda s: s.file.entry))


def _joined(first: Survey, second: Survey) -> Survey:
    evidence = {name: e.merge(second.evidence[name]) for name, e in first.evidence.items()}
    has_words = first.has_missing_words or second.has_missing_words
    groups = [*first.groups, *second.groups]
    return replace(first, evidence=evidence, groups=groups, has_missing_words=has_words)


def side_by_side(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Map as a pool does, but with few items in memory at a time."""
    begun: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > 2 * threads:
                yield begun.popleft().result()
        yield from (future.result() for future in begun)


def stage(cells: pa.RecordBatch, path: str) -> None:
    with pa.ipc.new_stream(f"{path}.new", cells.schema) as out:
        out.write_batch(cells)
    os.replace(f"{path}.new", path)  # the old one may be mapped


def staged(path: str, columns: Collection[str]) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.memory_map(path)).read_next_batch().select([*columns, LINE])
