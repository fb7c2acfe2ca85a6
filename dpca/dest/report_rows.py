"""What a version remembers for the next append: counts, and the few rows that its report shows."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpca.dest import migrate
from dpca.dest.records import HISTORY, damaged_file
from dpca.dest.reuse import ReusedFiles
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
"""The carried values of a row follow so many other items."""
_ADDRESS_OR_SENTENCE = re.compile(rb"@|(\s\S*){5}|[\x80-\xff]{25}")
_to_json = json.JSONEncoder(default=str).encode
_WITHHELD: list[None] = []
"""This stands for every cell of a column that has turned out to be free text."""


def shown_columns(source: Source) -> list[str]:
    """List the carried columns that fit in a table cell, ids first, and never a feature."""
    if source.carried is None:
        return []
    import pyarrow as pa

    features = set(source.features.names or ())
    flat = (column for column in source.carried if not pa.types.is_nested(column.type))
    shown = [column for column in flat if column.name not in features]
    shown.sort(key=lambda column: not is_identifier(column.name))

    def dullness(column: Any) -> tuple[bool, ...]:
        """Rank ids first, then labels, then counts, and measurements last."""
        kind = column.type
        return not is_identifier(column.name), pa.types.is_floating(kind), pa.types.is_integer(kind)

    chosen = {column.name for column in sorted(shown, key=dullness)[:_SHOWN_COLUMNS]}
    return [column.name for column in shown if column.name in chosen]


def _is_free_text(cells: list[Any], *, are_ids: bool, of_cells: bool) -> bool:
    """Tell whether a column's `cells` are neither ids nor labels.

    Labels are short, and either single words or few that repeat. Ids may be a little longer. The
    labels `of_cells` in an AnnData may be long.
    """
    if _WITHHELD in cells:
        return True
    texts = [cell.encode(errors="replace") for cell in cells if cell is not None]
    if of_cells and _ROWS_PER_CATEGORY * len(set(texts)) <= len(texts):
        return any(b"@" in text for text in texts)  # the names of cell types are long
    longest = _LONGEST_ID if are_ids else _LONGEST_LABEL
    if any(len(text) > longest or _ADDRESS_OR_SENTENCE.search(text) for text in texts):
        return True
    are_words = all(re.fullmatch(rb"[\w\x80-\xff]{0,16}", text) for text in texts)
    return not (are_ids or are_words or 2 * len(set(texts)) <= len(texts))


stored_as("Sample")(Sample)
stored_as("Counts")(Counts)


@stored_as("Highlights")
@dataclass(frozen=True)
class ReportRows:
    """These are the rows that a report shows: a sample, and the worst by each measure.

    Each row is a JSON list of its number, squared error, T squared, first scores and carried
    values.
    """

    sample: Sample
    by_error: Sample
    by_distance: Sample
    """In these two a row's ticket is minus its misfit, so the lowest tickets are the worst rows."""

    @classmethod
    def empty(cls, rows: int) -> ReportRows:
        """Give none yet, of a source of so many `rows`."""
        worst = Sample(WORST_ROWS, np.inf, np.zeros(0), np.zeros(0))
        return cls(Sample.empty(SAMPLED_ROWS, rows), worst, worst)

    @property
    def _samples(self) -> list[Sample]:
        return [self.sample, self.by_error, self.by_distance]

    def of(
        self, batch: Batch, shown: Sequence[str], scores: Array, misfits: Array, seed: int
    ) -> ReportRows:
        """Pick rows of a batch. `misfits` (2, n) are their squared errors and T squared, or NaN."""
        complete = np.flatnonzero(~np.isnan(misfits[0]))
        tickets, picks = self.sample.draw(len(complete), seed)
        drawn = _records(batch, shown, scores, misfits, complete[picks])
        samples = [self.sample.holding(tickets, drawn)]
        count = min(WORST_ROWS, len(complete))
        for sample, misfit in zip((self.by_error, self.by_distance), misfits, strict=True):
            worst = np.argpartition(-misfit, max(count - 1, 0))[:count]  # NaN sorts last
            worst = worst[np.argsort(-misfit[worst], kind="stable")]
            records = _records(batch, shown, scores, misfits, worst)
            samples.append(sample.holding(-misfit[worst], records))
        return ReportRows(*samples)

    def merge(self, other: ReportRows) -> ReportRows:
        return ReportRows(
            self.sample.merge(other.sample),
            self.by_error.merge(other.by_error),
            self.by_distance.merge(other.by_distance),
        )

    def renumbered(self, new_number: Callable[[int], int | None]) -> ReportRows:
        """Give each row its new number, and drop those that have none."""
        samples = []
        for sample in self._samples:
            records = [[new_number(row), *rest] for row, *rest in _decoded(sample)]
            kept = [index for index, record in enumerate(records) if record[0] is not None]
            values = _encoded(records[index] for index in kept)
            samples.append(sample.holding(sample.tickets[kept], values))
        return ReportRows(*samples)

    def without_free_text(self, source: Source, shown: Sequence[str]) -> ReportRows:
        """Withhold all text but ids and short labels, since the report is passed around."""
        if source.carried is None:
            return self
        from dpca.sources.arrow import is_bytes, is_text, stored_index

        tables = [_decoded(sample) for sample in self._samples]
        records = [record for table in tables for record in table]
        distinct = {record[0]: record for record in records}.values()
        keys = {source.sample_dim, *source.partition_keys, *stored_index(source.carried)}
        texts = [name for name in shown if is_text(source.carried.field(name).type)]
        if source.rows <= MOST_NAMED_ROWS and not any(map(is_identifier, texts)):
            keys.update(texts[:1])  # the first text of a small table names its rows
        for index, name in enumerate(shown, _FIRST_CELL):
            is_withheld = is_bytes(source.carried.field(name).type)
            if name in texts:
                is_withheld = _is_free_text(
                    [record[index] for record in distinct],
                    are_ids=name in keys or is_identifier(name),
                    of_cells=source.sample_dim == "obs",
                )
            if is_withheld:
                for record in records:
                    record[index] = _WITHHELD
        pairs = zip(self._samples, tables, strict=True)
        return ReportRows(
            *(sample.holding(sample.tickets, _encoded(table)) for sample, table in pairs)
        )


@stored_as("History", report_rows="highlights")
@dataclass(frozen=True, kw_only=True)
class RunningTotals:
    """What is known of all the rows of a version, so that an append need not read them again."""

    gaps: int
    absent_chunks: int
    dropped: int
    report_rows: ReportRows
    since_fit: Counts | None
    """These are the drift counts of the rows that came after the fit."""
    shown: Sequence[str] | None = None
    """`report_rows` hold these carried columns."""

    @classmethod
    def empty(cls, source: Source) -> RunningTotals:
        """Give the totals of none of the rows of `source`."""
        return cls(
            gaps=0,
            absent_chunks=0,
            dropped=0,
            report_rows=ReportRows.empty(source.rows),
            since_fit=None,
            shown=shown_columns(source),
        )

    @classmethod
    def of(cls, version: Version) -> RunningTotals:
        """Read the totals that a version has stored."""
        file = version.location / HISTORY
        totals = unpack(file.read(), file)
        if not isinstance(totals, RunningTotals):
            raise damaged_file(file, "it holds something else")
        if totals.shown is None:
            return replace(totals, shown=migrate.shown_columns(version.record))
        return totals

    def of_reused(self, reused: ReusedFiles) -> RunningTotals:
        """Narrow the totals to the rows whose files are reused."""
        return replace(
            self,
            gaps=sum(piece.gaps for piece in reused.pieces.values()),
            dropped=sum(piece.dropped for piece in reused.pieces.values()),
            report_rows=self.report_rows.renumbered(reused.new_number),
        )


def _decoded(sample: Sample) -> list[list[Any]]:
    return [json.loads(record) for record in sample.values.tolist()]


def _encoded(records: Any) -> Array:
    return np.array([_to_json(record).encode() for record in records], "S")


def _records(
    batch: Batch, shown: Sequence[str], scores: Array, misfits: Array, rows: Array
) -> Array:
    """Encode those `rows` of a batch."""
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
    """Give the rows of `sample` as run.json and the report take them."""
    records = _decoded(sample)
    columns = {}
    for index, name in enumerate(shown, _FIRST_CELL):
        cells = [record[index] for record in records]
        if cells and _WITHHELD not in cells:
            columns[name] = _spelled_out(cells, schema.field(name))
    return [
        {
            "row": row,
            "squared_error": error,
            "t_squared": distance,
            "scores": scores,
            "carried": {name: cells[index] for name, cells in columns.items()},
        }
        for index, (row, error, distance, scores, *_) in enumerate(records)
    ]


def _spelled_out(cells: list[Any], column: Any) -> list[Any]:
    """Turn dates that were stored as numbers into text, and NaN into None."""
    import pyarrow as pa

    from dpca.dest.formats.columns import is_coded, nan_as_none, plain_cells, to_parquet

    if is_coded(column):
        _, decoded = to_parquet(column, pa.table({column.name: pa.array(cells, column.type)}))
        cells = plain_cells(decoded)
    return nan_as_none(cells)
