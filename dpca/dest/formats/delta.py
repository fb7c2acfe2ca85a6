"""One Delta table beside the versions, which share its files.

`delta_log` makes its commits. That needs the deltalake library, and reading the scores does not, so
it is imported where it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dpca.dest.formats.base import Piece, TableCommit, Writer
from dpca.dest.formats.columns import is_coded
from dpca.dest.formats.parquet import ParquetFormat, ParquetWriter
from dpca.dest.manifest import Files, put, table_files
from dpca.dest.records import PieceRecord, in_table
from dpca.errors import InputError
from dpca.extras import needs_extra
from dpca.fs import Entry, Location
from dpca.sources import Source
from dpca.sources.arrow import from_numpy, is_bytes, is_list, is_text, plain
from dpca.sources.names import is_identifier

if TYPE_CHECKING:
    from dpca.dest.commit import DraftFolder
    from dpca.dest.formats.delta_log import Contents
    from dpca.dest.reuse import ReusedFiles
    from dpca.dest.version import Version
    from dpca.dest.write_pass import WriteResult

_SIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.null(): pa.string(),
}


def delta_type(kind: pa.DataType) -> pa.DataType:
    """Give the nearest type that Delta has, or raise a `TypeError` if there is none."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else plain(kind)
    if pa.types.is_struct(kind) and len({f.name.casefold() for f in kind}) == kind.num_fields:
        return pa.struct([(field.name, delta_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(delta_type(kind.key_type), delta_type(kind.item_type))
    if is_list(kind):
        return pa.list_(delta_type(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if is_text(kind):
        return pa.string()
    if is_bytes(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_date)
    if any(check(kind) for check in (*checks, pa.types.is_null)):
        return _SIGNED.get(kind, kind)
    raise TypeError(kind)


@dataclass(frozen=True)
class DeltaWriter(ParquetWriter):
    """This writes Parquet files in Delta's types, under names that no other run uses."""

    def __post_init__(self) -> None:
        if len(self.keys) < len(self.partition_keys):  # one is a feature, and so no column here
            object.__setattr__(self, "partition_keys", ())

    def files(self, piece: Piece) -> dict[str, Piece]:
        return super().files(piece if self.partition_keys else replace(piece, partitions=()))

    def file_name(self, start: int) -> str:
        return f"part-{start:013}-{self.tag}.parquet"

    def rows_by_file(self, piece: Piece) -> dict[str, int]:
        return {name: len(rows) for name, rows in self.files(piece).items()}

    def table(self, piece: Piece) -> pa.Table:
        given = super().table(piece)
        columns = {}
        if self.row_column and self.row_column not in given.schema.names:
            columns[self.row_column] = from_numpy(piece.start + np.arange(len(given)))
        for name, cells in zip(given.schema.names, given.columns, strict=True):
            try:
                columns[name] = cells.cast(delta_type(cells.type))
            except (pa.ArrowException, TypeError) as error:
                raise _unfit(name, f"holds {cells.type} values ({error})") from None
        return pa.table(columns)


class DeltaFormat(ParquetFormat):
    name = "delta"
    title = "a Delta table"
    open_hint = "polars.read_delta"
    writer = DeltaWriter
    is_shared = True

    def check(self, source: Source, vector_column: str | None) -> None:
        with needs_extra("delta", "Delta tables"):
            from dpca.dest.formats import delta_log  # noqa: F401
        super().check(source, vector_column)
        spellings: dict[str, str] = {}
        for column in source.carried or ():
            first = spellings.setdefault(column.name.casefold(), column.name)
            if first != column.name:
                raise _unfit(column.name, f"has the name of {first!r}, but for its case")
            try:
                delta_type(column.type)
            except TypeError as error:
                if not is_coded(column):
                    raise _unfit(column.name, f"holds {error} values") from None

    def committed_files(self, version: Version, files: Mapping[str, Entry]) -> list[Entry]:
        pieces = (piece for piece in version.manifest.pieces if piece.since <= version.rows)
        return [files[_within_table(name)] for piece in pieces for name in piece.files]

    def row_column(self, source: Source) -> str | None:
        has_ids = any(
            is_identifier(name) or name.casefold() == "row" or name == source.sample_dim
            for name in source.carried_names
        )
        # The rows of a table that has a log are in no order either, so a number would say nothing.
        return None if has_ids or source.version is not None else "row"

    def draft_commit(
        self,
        draft: DraftFolder,
        writer: Writer,
        written: WriteResult,
        reused: ReusedFiles | None,
        previous: Version | None,
        *,
        table: Location,
    ) -> TableCommit:
        from dpca.dest.formats import delta_log
        from dpca.sources.tables.parquet import staged_part

        assert isinstance(writer, DeltaWriter)
        by_first_row = dict(reused.pieces) if reused else {}
        old_files = previous.manifest.files if previous else {}
        kept = {name: old_files[name] for piece in by_first_row.values() for name in piece.files}
        since = 0
        if draft.is_append:
            since = written.rows + sum(piece.rows for piece in by_first_row.values())
        else:  # a new version has all its pieces from the start
            for row, piece in by_first_row.items():
                by_first_row[row] = piece.model_copy(update={"since": 0})
        for row, files, gaps, dropped in written.pieces:
            by_first_row[row] = PieceRecord(files=files, gaps=gaps, dropped=dropped, since=since)
        pieces = [by_first_row[row] for row in sorted(by_first_row)]

        signatures = kept | written.files
        any_file = next(iter(signatures))
        home = table.parent if any_file in kept else draft.location
        stored = staged_part(home / any_file)["schema"]
        keys = [writer.keys.field(key) for key in writer.partition_keys]
        about = _about(writer.model_id, draft)
        fields = [
            pa.field(
                field.name,
                delta_type(field.type),
                metadata=about if field.name in writer.own_names else None,
            )
            for field in [*stored, *keys]
        ]
        schema = delta_log.schema_json(pa.schema(fields))
        contents = delta_log.Contents(_sizes(pieces, signatures), schema, about)
        number, file = _put_commit(draft, table, contents, is_append=draft.is_append)
        return TableCommit(file, number, kept, pieces, schema)

    def draft_rollback(self, draft: DraftFolder, target: Version) -> list[str]:
        if self.is_live(target):
            return []
        from dpca.dest.formats import delta_log

        manifest = target.manifest
        assert manifest.table_schema is not None
        contents = delta_log.Contents(
            _sizes(manifest.pieces, manifest.files),
            manifest.table_schema,
            _about(target.record.model, draft),
        )
        _, file = _put_commit(draft, target.values_location, contents, is_append=False)
        return [file]

    def is_live(self, version: Version) -> bool:
        names = {_within_table(name) for name in version.manifest.files if in_table(name)}
        number = version.record.scores.table_version
        with needs_extra("delta", "Delta tables"):
            from dpca.dest.formats import delta_log
        return delta_log.holds_only(version.values_location, names, number)

    def remove_leftovers(self, only: Version, confirm: Callable[[], None]) -> None:
        # Someone else's compaction leaves a copy of the rows, which no version lists.
        table = only.values_location
        files = table_files(table.parent, table.name)
        confirm()  # after the listing, so that none is a successor's
        table.parent.remove_each(
            entry
            for name, entry in files.items()
            if name not in only.manifest.files and "/_delta_log/" not in name
        )

    def erase_traces(self, only: Version, confirm: Callable[[], None]) -> None:
        from dpca.dest.formats import delta_log

        self.remove_leftovers(only, confirm)
        delta_log.drop_foreign_commits(only.values_location, confirm)


def _within_table(name: str) -> str:
    """Take the table's folder off the name that a file has in a manifest."""
    return name.partition("/")[2]


def _about(model_id: str, draft: DraftFolder) -> dict[str, str]:
    return {"dpca.model": model_id, "dpca.version": draft.version}


def _sizes(pieces: Sequence[PieceRecord], signatures: Files) -> dict[str, tuple[int, int]]:
    """Give the bytes and the rows of each file, by its name within the table."""
    return {
        _within_table(name): (signatures[name][0], rows)
        for piece in pieces
        for name, rows in piece.files.items()
    }


def _put_commit(
    draft: DraftFolder, table: Location, contents: Contents, *, is_append: bool
) -> tuple[int, str]:
    """Write the table's next commit into `draft`, and give its number and its name there."""
    from dpca.dest.formats import delta_log

    number, name, data = delta_log.next_commit(table, contents, is_append=is_append)
    put(draft.location, f"{table.name}/{name}", data)
    return number, f"{table.name}/{name}"


def _unfit(name: str, problem: str) -> InputError:
    return InputError(
        f"Column {name!r} {problem}, which a Delta table cannot store. Use `format='parquet'`, or "
        "choose the columns to carry with `keep`."
    )
