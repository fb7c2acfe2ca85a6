"""What publishing adds for a Delta table: the order of its files, and its commit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from dpca.dest.commit import Draft
from dpca.dest.formats.delta_log import Contents, next_commit, schema_of
from dpca.dest.manifest import Files, put
from dpca.dest.records import PieceRecord
from dpca.dest.version import Version
from dpca.fs import Location
from dpca.runs.job import Run
from dpca.runs.project import Projected
from dpca.sources.tables.parquet import staged_part


class Tabled(NamedTuple):
    kept: Files
    pieces: list[PieceRecord]
    schema: str
    version: int
    commit: str
    """The name of that file of the draft."""


def draft_commit(run: Run, projected: Projected) -> Tabled:
    writer = projected.writer
    draft = projected.draft
    dest = run.dest.location
    by_row = dict(projected.kept.pieces) if projected.kept else {}
    last = run.previous.manifest.files if run.previous else {}
    kept = {name: last[name] for piece in by_row.values() for name in piece.files}
    if not draft.is_append:
        by_row = {row: piece.model_copy(update={"since": 0}) for row, piece in by_row.items()}
    since = run.source.rows if draft.is_append else 0
    for row, files, gaps, dropped in projected.written.pieces:
        by_row[row] = PieceRecord(files=files, gaps=gaps, dropped=dropped, since=since)
    pieces = [by_row[row] for row in sorted(by_row)]
    signatures = kept | projected.written.files

    first = next(iter(signatures))
    stored = staged_part((dest if first in kept else draft.folder) / first)["schema"]
    keys = [writer.carried.field(key) for key in writer.partition_keys if writer.carried]
    about = _about(projected.model.id, draft)
    schema = schema_of(pa.schema([*stored, *keys]), writer.own_names, about)
    contents = Contents(_files(pieces, signatures), schema, about)
    return Tabled(kept, pieces, schema, *_put(dest / writer.name, draft, contents, draft.is_append))


def draft_return(target: Version, draft: Draft) -> str:
    """The commit that brings back the files of an earlier version: its name in `draft`."""
    manifest = target.manifest
    about = _about(target.record.model, draft)
    assert manifest.table_schema is not None
    contents = Contents(_files(manifest.pieces, manifest.files), manifest.table_schema, about)
    return _put(target.values_location, draft, contents, is_append=False)[1]


def _about(model: str, draft: Draft) -> dict[str, str]:
    return {"dpca.model": model, "dpca.version": draft.version}


def _files(pieces: Sequence[PieceRecord], signatures: Files) -> dict[str, tuple[int, int]]:
    return {
        name.partition("/")[2]: (signatures[name][0], rows)
        for piece in pieces
        for name, rows in piece.files.items()
    }


def _put(table: Location, draft: Draft, contents: Contents, is_append: bool) -> tuple[int, str]:
    version, name, data = next_commit(table, contents, is_append=is_append)
    put(draft.folder, f"{table.name}/{name}", data)
    return version, f"{table.name}/{name}"
