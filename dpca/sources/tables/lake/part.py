"""One file of a table with a log: its live rows, under the table's columns of today."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Location
from dpca.linalg import Array
from dpca.sources.arrow import from_numpy
from dpca.sources.layout import Reading
from dpca.sources.tables.lake.columns import LakeColumns
from dpca.sources.tables.parquet import ParquetFile, ParquetPart, parquet_part
from dpca.sources.tables.table import TablePart


@lru_cache(maxsize=16)
def stored_part(file: ParquetFile) -> ParquetPart:
    return ParquetPart(label=str(file.location), **parquet_part(file))


@contextmanager
def unless_gone(file: Location, snapshot: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        if file.entry() is not None:
            raise
        raise gone(file, snapshot) from None


def gone(file: Location, snapshot: str) -> InputError:
    return InputError(
        f"{file} is gone, although {snapshot} needs it. If that version was vacuumed or has "
        "expired, read a newer one; else restore the file to that place."
    )


@dataclass(frozen=True, kw_only=True)
class LakePart(TablePart):
    """Its footer is not read until its rows are, so it counts as one row group."""

    file: ParquetFile
    columns: LakeColumns
    constants: Mapping[str, str | None]
    """These are its partition values."""
    unwritten: Mapping[str, str | None]
    """These are the values of other columns, should the file not have those."""
    deleted: Callable[[], Array] | None
    """This gives the sorted positions of its dead rows."""
    snapshot: str
    """Messages name the snapshot by these words."""

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        stored = self._stored()
        dead = self._dead()
        if stored.edges[-1] - len(dead) != self.edges[-1]:
            raise InputError(
                f"{self.label} has {stored.edges[-1] - len(dead):,} live rows, and {self.snapshot} "
                f"says {self.edges[-1]:,}. Restore the file."
            )
        match = self.columns.match(stored.schema, columns)
        constants = {**self.unwritten, **self.constants}
        if not (names := [name for name in match.stored if name is not None]):
            for first in range(start, stop, batch_rows):
                yield match.conformed(None, min(batch_rows, stop - first), constants)
            return
        row = _position(start, dead)
        last = _position(stop - 1, dead)
        with unless_gone(self.file.location, self.snapshot), self._converting():
            for cells in stored.read(names, row, last + 1, batch_rows):
                low, high = np.searchsorted(dead, [row, row + len(cells)])
                dropped = dead[low:high] - row
                row += len(cells)
                if len(dropped):
                    cells = cells.take(from_numpy(np.delete(np.arange(len(cells)), dropped)))
                if len(cells):
                    yield match.conformed(cells, len(cells), constants)

    def bounds(self, column: str, group: int) -> tuple[Any, Any] | None:
        if column in self.constants:
            return self.constants[column], self.constants[column]
        stored = self._stored()
        names = self._names([column])
        groups = range(len(stored.edges) - 1)
        pairs = [pair for name in names for at in groups if (pair := stored.bounds(name, at))]
        if len(pairs) < len(groups):
            return None
        return min(low for low, _ in pairs), max(high for _, high in pairs)

    def first_ranges(self, columns: Sequence[str]) -> dict[str, tuple[Any, Any, int]]:
        stored = self._stored()
        names = dict(zip(columns, self.columns.match(stored.schema, columns).stored, strict=True))
        ranges = stored.first_ranges([name for name in names.values() if name])
        return {column: ranges[name] for column, name in names.items() if name in ranges}

    @contextmanager
    def _converting(self) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f"{self.label} does not have the types of {self.snapshot}: {error}. Rewrite it."
            ) from None

    def _stored(self) -> ParquetPart:
        with unless_gone(self.file.location, self.snapshot):
            return stored_part(self.file)

    def _dead(self) -> Array:
        return self.deleted() if self.deleted else np.zeros(0, np.int64)

    def _names(self, columns: Sequence[str]) -> list[str]:
        return list(filter(None, self.columns.match(self._stored().schema, columns).stored))

    @property
    def metadata(self) -> Mapping[bytes, bytes]:
        return self._stored().metadata

    def describe_row(self, row: int) -> str:
        return super().describe_row(_position(row, self._dead()))

    @property
    def probe_file(self) -> Location:
        return self.file.location

    def reading(self, columns: Sequence[str]) -> Reading:
        return self._stored().reading(self._names(columns))

    def row_bytes(self, columns: Sequence[str]) -> int:
        return self._stored().row_bytes(self._names(columns))

    def text_bytes(self, columns: Sequence[str], group: int) -> int:
        stored = self._stored()
        heaviest = int(np.argmax(stored.stored_text or [0]))
        return stored.text_bytes(self._names(columns), heaviest)

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return self._stored().decode_bytes(self._names(columns))


def _position(live_row: int, dead: Array) -> int:
    """Give the position in the file of a row that is numbered among the live ones."""
    return live_row + int(np.searchsorted(dead - np.arange(len(dead)), live_row, "right"))
