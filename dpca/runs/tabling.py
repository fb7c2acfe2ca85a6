"""What publishing adds for a Delta table: the order of its files, and its commit."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from dpca.dest.delta_table import Contents, next_commit
from dpca.dest.manifest import Files, put
from dpca.dest.records import PieceRecord
from dpca.runs.projecting import Projected
from dpca.runs.run import Run
from dpca.sources.tables.parquet import staged_part


class Tabled(NamedTuple):
    kept: Files
    pieces: list[PieceRecord]
    version: int
    commit: str
    """The name of that file of the draft."""


def draft_commit(run: Run, projected: Projected) -> Tabled:
    writer, draft, dest = projected.writer, projected.draft, run.dest.location
    by_row = dict(projected.kept.pieces) if projected.kept else {}
    last = run.previous.manifest.files if run.previous else {}
    kept = {name: last[name] for piece in by_row.values() for name in piece.files}
    if not draft.is_append:
        by_row = {row: piece.model_copy(update={"since": 0}) for row, piece in by_row.items()}
    since = run.source.rows if draft.is_append else 0
    for row, files, gaps, dropped in projected.written.pieces:
        by_row[row] = PieceRecord(files=files, gaps=gaps, dropped=dropped, since=since)
    pieces, signatures = [by_row[row] for row in sorted(by_row)], kept | projected.written.files

    first = next(iter(signatures))
    contents = Contents(
        {
            name.partition("/")[2]: (signatures[name][0], rows)
            for piece in pieces
            for name, rows in piece.files.items()
        },
        staged_part((dest if first in kept else draft.folder) / first)["schema"],
        pa.schema(writer.carried.field(key) for key in writer.partition_keys if writer.carried),
        {"dpca.model": projected.model.id, "dpca.version": draft.version},
        frozenset(writer.own_names),
    )
    version, name, data = next_commit(dest / writer.name, contents, is_append=draft.is_append)
    put(draft.folder, f"{writer.name}/{name}", data)
    return Tabled(kept, pieces, version, f"{writer.name}/{name}")
