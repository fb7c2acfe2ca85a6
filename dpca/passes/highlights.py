"""The few rows that the report shows: a uniform sample, and those that the model fits worst."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.linalg import Array, Sample
from dpca.sources import Batch
from dpca.store.packing import packable

SAMPLED_ROWS = 2000
WORST_ROWS = 10
SHOWN_SCORES = 3
_SHOWN_COLUMNS = 10
_SHOWN_CHARACTERS = 64


def shown_columns(schema: Any) -> list[str]:
    """The carried columns that fit in a table cell, ids first."""
    if schema is None:
        return []
    import pyarrow as pa

    from dpca.sources.roles import is_identifier

    names = [column.name for column in schema if not pa.types.is_nested(column.type)]
    return sorted(names, key=lambda name: not is_identifier(name))[:_SHOWN_COLUMNS]


@packable
@dataclass(frozen=True)
class Highlights:
    """Each row is JSON: its number, squared error, T squared, first scores and carried values."""

    sample: Sample
    by_error: Sample
    by_distance: Sample
    """In these two a row's ticket is minus its misfit, so the lowest tickets are the worst rows."""

    @classmethod
    def empty(cls, rows: int) -> Highlights:
        worst = Sample(WORST_ROWS, np.inf, np.zeros(0), np.zeros(0))
        return cls(Sample.empty(SAMPLED_ROWS, rows), worst, worst)

    def of(self, batch: Batch, scores: Array, misfits: Array, seed: int) -> Highlights:
        """`misfits` (2, n) are the squared errors and T squared, and NaN for a row left out."""
        complete = np.flatnonzero(~np.isnan(misfits[0]))
        tickets, picks = self.sample.draw(len(complete), seed)
        chosen = [(self.sample, tickets, complete[picks])]
        for nothing, misfit in zip((self.by_error, self.by_distance), misfits, strict=True):
            count = min(WORST_ROWS, len(complete))
            worst = np.argpartition(-misfit, max(count - 1, 0))[:count]  # NaN sorts last
            worst = worst[np.argsort(-misfit[worst], kind="stable")]
            chosen.append((nothing, -misfit[worst], worst))
        return Highlights(
            *(s.holding(t, _records(batch, scores, misfits, rows)) for s, t, rows in chosen)
        )

    def merge(self, other: Highlights) -> Highlights:
        return Highlights(
            self.sample.merge(other.sample),
            self.by_error.merge(other.by_error),
            self.by_distance.merge(other.by_distance),
        )


def _records(batch: Batch, scores: Array, misfits: Array, rows: Array) -> Array:
    carried: list[list[Any]] = []
    if batch.carried is not None:
        import pyarrow as pa

        # Not pa.array, which would import pandas.
        wanted = pa.Array.from_buffers(
            pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))]
        )
        carried = [
            _cells(batch.carried[name].take(wanted)) for name in shown_columns(batch.carried.schema)
        ]
    fields = zip(
        (batch.start + rows).tolist(),
        *misfits[:, rows].tolist(),
        scores[rows, :SHOWN_SCORES].tolist(),
        *carried,
        strict=True,
    )
    return np.array([json.dumps(record, default=str).encode() for record in fields], "S")


def _cells(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
        column = column.cast(pa.string())
    cells = column.to_pylist()
    return [c if isinstance(c, int | float | None) else str(c)[:_SHOWN_CHARACTERS] for c in cells]


def rows_of(sample: Sample, schema: Any) -> list[dict[str, Any]]:
    """The records of `sample`, with dates that were stored as numbers spelled out."""
    records, names = (
        [json.loads(record) for record in sample.values.tolist()],
        shown_columns(schema),
    )
    columns = {name: [record[4 + index] for record in records] for index, name in enumerate(names)}
    for name in names:
        from dpca.store.columns import is_coded, to_parquet

        if is_coded(column := schema.field(name)) and records:
            import pyarrow as pa

            columns[name] = _cells(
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
