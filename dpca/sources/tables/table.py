"""A table as it is at one moment: its parts, each with an identity and its live rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Location
from dpca.sources.files import Listing
from dpca.sources.layout import Reading

PROBE_ROWS = 256
LONG_TEXT_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class TablePart(ABC):
    """A part is one file of a table.

    `edges` count, and `read` gives, only the rows that are live.
    """

    label: str
    schema: pa.Schema
    edges: Sequence[int]
    """The edges of its row groups run from 0 to its number of rows."""
    name: str = ""
    stamp: str = ""
    """This changes whenever its live rows do."""
    partition: str = ""
    keys: Mapping[str, str | None] = field(default_factory=dict)
    index: Sequence[str] = ()
    """These columns identify its rows, beside `keys` and a pandas index."""
    stored_text: Sequence[int] = ()
    """For each row group, the bytes of text a row as encoded, if that is known."""

    @abstractmethod
    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]: ...

    def probe(self, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        """Read the first `rows` rows, for a caller that will likely want only a few."""
        return self.read(columns, 0, rows, PROBE_ROWS)

    def first_ranges(self, columns: Sequence[str]) -> dict[str, tuple[Any, Any, int]]:
        """Give the least, the greatest and the count of the values in the first row group.

        Only those of the columns are given for which that is known without reading them.
        """
        return {}

    def bounds(self, column: str, group: int) -> tuple[Any, Any] | None:
        """Give the least and the greatest value of a column in a row group, if they are known
        unread.
        """
        return (self.keys[column], self.keys[column]) if column in self.keys else None

    @property
    def probe_file(self) -> Location | None:
        return None

    @property
    def metadata(self) -> Mapping[bytes, bytes]:
        return self.schema.metadata or {}

    @property
    def is_remote(self) -> bool:
        return self.probe_file is not None and self.probe_file.is_remote

    def reading(self, columns: Sequence[str]) -> Reading:
        return Reading.PLAIN

    def row_bytes(self, columns: Sequence[str]) -> int:
        """Estimate what `columns` take per row once decoded."""
        return 0

    def text_bytes(self, columns: Sequence[str], group: int) -> int:
        """Estimate what the text in `columns` takes per row of a row group, once decoded."""
        return 0

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return 0

    def describe_row(self, row: int) -> str:
        return f"row {row} of {self.label}"


class Log(NamedTuple):
    """This is what a table's log adds to its parts."""

    id: str
    version: int
    partition_keys: tuple[str, ...]
    meaning: Callable[[str], str]
    """This identifies a column beyond its name."""
    fresh: Callable[[int], Collection[str] | None]
    """These are the parts with rows that an earlier version did not have, if the log still tells.
    """


@dataclass(frozen=True)
class Table:
    """A table is some parts with the same columns, before those have their roles."""

    label: str
    parts: Sequence[TablePart]
    location: Location | None = None
    """A table in memory has none."""
    stamps: Mapping[str, str] = field(default_factory=dict)
    """Each part was identified by this stamp when the table was opened."""
    stamps_now: Callable[[], Mapping[str, str]] = dict
    log: Log | None = None

    @classmethod
    def of_files(cls, listing: Listing, parts: Sequence[TablePart]) -> Table:
        stamps = {file.name: file.stamp for file in listing.files}
        return cls(str(listing.location), parts, listing.location, stamps, listing.stamps_now)


def groups_holding(edges: Sequence[int], start: int, stop: int) -> range:
    """Give the numbers of the groups that hold rows start:stop, given where each group begins."""
    return range(bisect_right(edges, start) - 1, bisect_left(edges, stop))


def rows_between(
    batches: Iterable[pa.RecordBatch], row: int, start: int, stop: int, label: str
) -> Iterator[pa.RecordBatch]:
    """Yield rows start:stop of a file, from `batches` that begin at `row`."""
    for batch in batches:
        first = max(start - row, 0)
        last = min(stop - row, len(batch))
        if first < last:
            yield batch.slice(first, last - first)
        row += len(batch)
        if row >= stop:
            return
    raise InputError(f"{label} holds fewer rows than it says. Write it again.")
