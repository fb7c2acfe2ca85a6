"""A text file as part of a table: its staged cells, or else its chunks parsed again, as numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from os.path import exists

import pyarrow as pa

from dpca.fs import Location
from dpca.sources.layout import Reading
from dpca.sources.tables.csv.cells import LINE, parse
from dpca.sources.tables.csv.file import CHUNK_BYTES, CsvFile
from dpca.sources.tables.csv.numbers import parse_numbers
from dpca.sources.tables.csv.survey import Group, stage, staged
from dpca.sources.tables.table import TablePart, groups_holding, rows_between
from dpca.sources.tables.totals import Totals


@dataclass(frozen=True, kw_only=True)
class CsvPart(TablePart):
    file: CsvFile
    groups: Sequence[Group]
    features: Collection[str]
    decimal: str

    @cached_property
    def _ends(self) -> list[int]:
        return [0, *accumulate(group.rows for group in self.groups)]

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        held = groups_holding(self._ends, start, stop)
        groups = self.groups[held.start : held.stop]
        if all(exists(group.staged) for group in groups):  # not so on another host
            found = (staged(group.staged, set(columns) - {LINE}) for group in groups)
        else:
            chunks = self.file.chunks_at(group.extent for group in groups)
            found = (parse(chunk, self.file) for chunk in chunks)
        batches = (self._typed(cells, columns).select(columns) for cells in found)
        return rows_between(batches, self._ends[held.start], start, stop, self.label)

    def _typed(self, cells: pa.RecordBatch, columns: Collection[str]) -> pa.RecordBatch:
        def describe_cell(name: str, row: int) -> str:
            return f"Line {cells[LINE][row]} of {self.label}, column {name!r},"

        found = dict(zip(cells.schema.names, cells.columns, strict=True))
        typed = {}
        for name in (name for name in columns if name != LINE):
            column = found[name]
            kind = self.schema.field(name).type
            if name in self.features and column.type == pa.string():
                column = parse_numbers(column, kind, self.decimal, partial(describe_cell, name))
            typed[name] = column if column.type == kind else column.cast(kind, safe=False)
        return pa.record_batch(found | typed)

    def checked(self, group: Group) -> Totals:
        """Fail at a cell that is not a number. The others are staged as numbers from now on."""
        cells = staged(group.staged, self.schema.names)
        features = [name for name in self.schema.names if name in self.features]
        if pa.string() in cells.select(features).schema.types:
            cells = self._typed(cells, features)
            stage(cells, group.staged)
        return Totals.of(cells.select(features), cells[LINE])

    def describe_row(self, row: int) -> str:
        return f"line {next(self.read([LINE], row, row + 1, 1))[LINE][0]} of {self.label}"

    @property
    def probe_file(self) -> Location:
        return self.file.location

    def reading(self, columns: Sequence[str]) -> Reading:
        return Reading.PLAIN if self.groups[0].staged else Reading.DECODED

    def row_bytes(self, columns: Sequence[str]) -> int:
        text = sum(group.text_bytes for group in self.groups) // self.edges[-1]
        return 16 * len(columns) + text if columns else 0

    def text_bytes(self, columns: Sequence[str], group: int) -> int:
        return self.stored_text[group] if columns else 0

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return min(4 * max(group.extent[1] for group in self.groups), 16 * CHUNK_BYTES)
