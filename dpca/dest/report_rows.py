"""What a version remembers for the next append: counts, and the few rows that its report shows."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.dest.records import HISTORY, damaged_file
from dpca.dest.version import Version
from dpca.fs.packing import stored_as, unpack
from dpca.linalg import Array, Counts, Sample
from dpca.sources import Batch, Source
from dpca.sources.names import MOST_NAMED_ROWS, is_identifier

SAMPLED_ROWS = 2000
WORST_ROWS = 10
SHOWN_SCORES = 6
_SHOWN_COLUMNS = 10
_LONGEST_LABEL = 32
_LONGEST_ID = 48
_ROWS_PER_CATEGORY = 10
_FIRST_CELL = 4
_to_json = json.JSONEncoder(default=str).encode
_WITHHELD: list[None] = []
"""Stands for every cell of a column that has turned out to be free text."""


def shown_columns(source: Source) -> list[str]:
    """The carried columns that fit in a table cell, ids first. Features are never shown."""
    if source.carried is None:
        return []
    import pyarrow as pa

    features = set(source.features.names or ())
    shown = [c for c in source.carried if not (pa.types.is_nested(c.type) or c.name in features)]
    shown.sort(key=lambda column: not is_identifier(column.name))
    # Of too many, ids and labels say more than counts do, and those more than measurements.
    best = sorted(
        shown,
        key=lambda c: (
            not is_identifier(c.name),
            pa.types.is_floating(c.type),
            pa.types.is_integer(c.type),
        ),
    )
    chosen = {column.name for column in best[:_SHOWN_COLUMNS]}
    return [column.name for column in shown if column.name in chosen]


def _is_free_text(cells: list[Any], *, are_ids: bool, of_cells: bool) -> bool:
    """Labels are short, and either single words or few that repeat. Ids may be a little longer."""
    if _WITHHELD in cells:
        return True
    texts = [cell.encode(errors="replace") for cell in cells if cell is not None]
    if of_cells and _ROWS_PER_CATEGORY * len(set(texts)) <= len(texts):
        return any(b"@" in text for text in texts)  # the names of cell types are long
    longest = _LONGEST_ID if are_ids else _LONGEST_LABEL
    if any(
        len(text) > longest or re.search(rb"@|(\s\S*){5}|[\x80-\xff]{25}", text) for text in texts
    ):
        return True
    are_words = all(re.fullmatch(rb"[\w\x80-\xff]{0,16}", text) for text in texts)
    return not (are_ids or are_words or 2 * len(set(texts)) <= len(texts))


stored_as("Sample")(Sample)
stored_as("Counts")(Counts)


@stored_as("Highlights")
@dataclass(frozen=True)
class ReportRows:
    """Each row is JSON: its number, squared error, T squared, first scores and carried values."""

    sample: Sample
    by_error: Sample
    by_distance: Sample
    """In these two a row's ticket is minus its misfit, so the lowest tickets are the worst rows."""

    @classmethod
    def empty(cls, rows: int) -> ReportRows:
        worst = Sample(WORST_ROWS, np.inf, np.zeros(0), np.zeros(0))
        return cls(Sample.empty(SAMPLED_ROWS, rows), worst, worst)

    def of(
        self, batch: Batch, shown: Sequence[str], scores: Array, misfits: Array, seed: int
    ) -> ReportRows:
        """`misfits` (2, n) are the squared errors and T squared, and NaN for a row left out."""
        complete = np.flatnonzero(~np.isnan(misfits[0]))
        tickets, picks = self.sample.draw(len(complete), seed)
        chosen = [(self.sample, tickets, complete[picks])]
        for nothing, misfit in zip((self.by_error, self.by_distance), misfits, strict=True):
            count = min(WORST_ROWS, len(complete))
            worst = np.argpartition(-misfit, max(count - 1, 0))[:count]  # NaN sorts last
            worst = worst[np.argsort(-misfit[worst], kind="stable")]
            chosen.append((nothing, -misfit[worst], worst))
        return ReportRows(
            *(s.holding(t, _records(batch, shown, scores, misfits, rows)) for s, t, rows in chosen)
        )

    def merge(self, other: ReportRows) -> ReportRows:
        return ReportRows(
            self.sample.merge(other.sample),
            self.by_error.merge(other.by_error),
            self.by_distance.merge(other.by_distance),
        )

    def renumbered(self, moved: Callable[[int], int | None]) -> ReportRows:
        """Without the rows that have no new number."""
        samples = []
        for sample in (self.sample, self.by_error, self.by_distance):
            records = [json.loads(record) for record in sample.values.tolist()]
            records = [[moved(row), *rest] for row, *rest in records]
            stay = [place for place, record in enumerate(records) if record[0] is not None]
            samples.append(
                sample.holding(sample.tickets[stay], _encoded(records[at] for at in stay))
            )
        return ReportRows(*samples)

    def without_free_text(self, source: Source, shown: Sequence[str]) -> ReportRows:
        """With ids and short labels as its only text, for the report is passed around."""
        if source.carried is None:
            return self
        from dpca.sources.arrow import is_bytes, is_text, stored_index

        samples = [self.sample, self.by_error, self.by_distance]
        tables = [[json.loads(record) for record in sample.values.tolist()] for sample in samples]
        records = {record[0]: record for table in tables for record in table}.values()
        keys = {source.sample_dim, *source.partition_keys, *stored_index(source.carried)}
        of_cells = source.sample_dim == "obs"
        texts = [name for name in shown if is_text(source.carried.field(name).type)]
        if source.rows <= MOST_NAMED_ROWS and not any(map(is_identifier, texts)):
            keys.update(texts[:1])
        for place, name in enumerate(shown, _FIRST_CELL):
            kind = source.carried.field(name).type
            are_ids = name in keys or is_identifier(name)
            cells = [r[place] for r in records]
            if is_bytes(kind) or (
                is_text(kind) and _is_free_text(cells, are_ids=are_ids, of_cells=of_cells)
            ):
                for record in (record for table in tables for record in table):
                    record[place] = _WITHHELD
        pairs = zip(samples, tables, strict=True)
        return ReportRows(*(sample.holding(sample.tickets, _encoded(t)) for sample, t in pairs))


@stored_as("History", report_rows="highlights")
@dataclass(frozen=True)
class RunningTotals:
    gaps: int
    absent_chunks: int
    dropped: int
    report_rows: ReportRows
    since_fit: Counts | None
    """Samples of the rows that came after the fit."""
    shown: Sequence[str] | None = None
    """The carried columns that `report_rows` hold."""

    @classmethod
    def of(cls, result: Version) -> RunningTotals:
        file = result.location / HISTORY
        if not isinstance(history := unpack(file.read(), file), RunningTotals):
            raise damaged_file(file, "it holds something else")
        if history.shown is None:  # format 1 has them in run.json
            worst = result.record.worst_rows["squared_error"]
            return replace(history, shown=list(worst[0].carried) if worst else [])
        return history


def _encoded(records: Any) -> Array:
    return np.array([_to_json(record).encode() for record in records], "S")


def _records(
    batch: Batch, shown: Sequence[str], scores: Array, misfits: Array, rows: Array
) -> Array:
    carried: list[list[Any]] = []
    if batch.carried is not None:
        from dpca.dest.formats.columns import plain_cells
        from dpca.sources.arrow import from_numpy

        carried = [plain_cells(batch.carried[name].take(from_numpy(rows))) for name in shown]
    fields = zip(
        (batch.start + rows).tolist(),
        *misfits[:, rows].tolist(),
        scores[rows, :SHOWN_SCORES].tolist(),
        *carried,
        strict=True,
    )
    return _encoded(fields)


def rows_of(sample: Sample, schema: Any, shown: Sequence[str]) -> list[dict[str, Any]]:
    """The records of `sample`, with dates that were stored as numbers spelled out."""
    records = [json.loads(record) for record in sample.values.tolist()]
    columns = {
        name: [record[place] for record in records]
        for place, name in enumerate(shown, _FIRST_CELL)
        if not any(record[place] == _WITHHELD for record in records)
    }
    for name in columns:
        from dpca.dest.formats.columns import is_coded, plain_cells, to_parquet

        if is_coded(column := schema.field(name)) and records:
            import pyarrow as pa

            columns[name] = plain_cells(
                to_parquet(column, pa.table({name: pa.array(columns[name], column.type)}))[1]
            )
    return [
        {
            "row": row,
            "squared_error": error,
            "t_squared": distance,
            "scores": scores,
            "carried": {
                name: None if (cell := cells[index]) != cell else cell
                for name, cells in columns.items()
            },
        }
        for index, (row, error, distance, scores, *_) in enumerate(records)
    ]
