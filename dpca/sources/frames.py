"""Tables handed over in Python: pandas, and anything that speaks Arrow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dpca.errors import InputError
from dpca.settings import ReadSettings
from dpca.sources.features import Features
from dpca.sources.tables import Part, TableSource, assigner, table_source

_GROUP_ROWS = 4096
_LABEL = "the table"


@dataclass(frozen=True, kw_only=True)
class MemoryPart(Part):
    table: pa.Table

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        for first in range(start, stop, batch_rows):
            rows = self.table.select(columns).slice(first, min(batch_rows, stop - first))
            yield from rows.combine_chunks().to_batches()


def open_frame(frame: Any, settings: ReadSettings, expected: Features | None) -> TableSource:
    try:
        table = _from_pandas(frame) if hasattr(frame, "iloc") else pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(
            f"Cannot read {_LABEL}: {reason}. Give each column one type and name."
        ) from None
    edges = [*range(0, len(table), _GROUP_ROWS), len(table)]
    part = MemoryPart(label=_LABEL, schema=table.schema, edges=edges, table=table)
    return table_source(_LABEL, [part], assigner(settings, expected, _LABEL))


def _from_pandas(frame: Any) -> pa.Table:
    import pandas as pd

    frame = pd.DataFrame(frame)
    counts_rows = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=not counts_rows)
