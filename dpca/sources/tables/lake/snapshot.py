"""What a log says of one version of a table, and the source that this makes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Entry, Location, locate
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import partition_folders
from dpca.sources.tables.lake.columns import LakeColumns
from dpca.sources.tables.lake.part import LakePart, stored_part, unless_gone
from dpca.sources.tables.parquet import ParquetFile
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import Log, Table

_FSSPEC_NAMES = {
    "s3": {
        "access_key_id": "key",
        "secret_access_key": "secret",
        "session_token": "token",
        **dict.fromkeys(["endpoint", "endpoint_url"], "endpoint_url"),
    },
    "azure": {name: name for name in ("account_name", "account_key", "sas_token")},
}
_PREFIXES = ("aws_", "s3_", "client_", "azure_storage_", "adls_")


class DataFile(NamedTuple):
    name: str
    """The name is within the table's folder, or else a whole URL."""
    size: int
    age: int
    """It is larger for a later file."""
    rows: int | None
    """This counts the dead rows too. It is None unless the log tells."""
    values: tuple[str | None, ...]
    """These are the values of the snapshot's `keys`."""
    dead: int = 0
    deleted: Callable[[], Array] | None = None
    deletes: str = ""
    """This changes whenever its dead rows do."""
    unwritten: tuple[tuple[str, str | None], ...] = ()
    """These are other columns by which it is partitioned, and which it need not hold, with their
    values.
    """


@dataclass(frozen=True)
class Snapshot:
    """A snapshot is one version of a table that has a log."""

    kind: str
    """It is Delta or Iceberg."""
    id: str
    """It differs for a table that was dropped and made again."""
    root: Location
    options: Mapping[str, Any]
    version: int
    columns: LakeColumns
    keys: Sequence[str]
    """These are the columns by whose values all its files are partitioned."""
    fresh: Callable[[int], Collection[str] | None]
    """This becomes `Log.fresh`."""

    def source(
        self, files: Iterable[DataFile], settings: ReadSettings, expected: ExpectedSchema | None
    ) -> TableSource:
        words = f"version {self.version} of {self.root}"
        # By age, so that tonight's files leave the order of the others, and their sums, alone.
        ordered = sorted(files, key=lambda f: ([v or "" for v in f.values], f.age, f.name))
        # A file that is said to have no live rows is never read, so that is checked here.
        unknown = [file for file in ordered if file.rows is None or file.rows <= file.dead]
        counts = dict(
            zip(unknown, self.root.each(partial(self._count, words), unknown), strict=True)
        )
        partitions: dict[object, tuple[dict[str, str | None], str]] = {}
        parts = []
        for file in ordered:
            if file.values not in partitions:
                constants = dict(zip(self.keys, file.values, strict=True))
                partitions[file.values] = constants, partition_folders(constants)
            constants, folders = partitions[file.values]
            stored = self._file(file)
            rows = counts[file] if file.rows is None else file.rows
            parts.append(
                LakePart(
                    label=stored.location.label,
                    schema=self.columns.schema,
                    edges=(0, rows - file.dead),
                    name=file.name,
                    stamp=f"{file.size}:{file.age}:{file.deletes}:{folders}",
                    partition=folders,
                    index=self.keys,
                    stored_text=(file.size // max(rows, 1),),
                    file=stored,
                    columns=self.columns,
                    constants=constants,
                    unwritten=dict(file.unwritten),
                    deleted=file.deleted,
                    snapshot=words,
                )
            )
        stamps = {part.name: part.stamp for part in parts}
        label = str(self.root)
        log = Log(self.id, self.version, tuple(self.keys), self.columns.meaning, self.fresh)
        table = Table(label, parts, self.root, stamps, partial(dict, stamps), log)
        source = table_source(
            table, partial(Roles.assign, settings=settings, expected=expected, label=label)
        )
        source = replace(source, usual_format="delta" if self.kind == "Delta" else "parquet")
        source = source.noting(f"{self.kind} table, at version {self.version}.")
        if set(source.carried_names) <= set(self.keys):
            return source.noting("No column is carried by which scores could be joined to rows.")
        return source

    def _file(self, file: DataFile) -> ParquetFile:
        entry = Entry("", False, file.size, f"{self.id}:{file.age}")
        return ParquetFile(located(file.name, self.root, self.options), entry)

    def _count(self, words: str, file: DataFile) -> int:
        stored = self._file(file)
        with unless_gone(stored.location, words):
            rows = stored_part(stored).edges[-1]
        if file.rows not in (None, rows) or rows < file.dead:
            raise InputError(
                f"{stored.location} has {rows:,} rows, and {words} says {file.rows}. Restore the "
                "file, or repair the table."
            )
        return rows


def located(name: str, root: Location, options: Mapping[str, Any]) -> Location:
    if name.startswith("file:"):  # Hadoop writes one slash
        name = "/" + name.removeprefix("file:").lstrip("/")
    return locate(name, options) if "://" in name or name.startswith("/") else root / name


def as_text(values: pa.Array) -> list[str | None]:
    """Spell partition values as Delta's log and Arrow's parser both take them."""
    texts: list[str | None] = values.cast(pa.string()).to_pylist()
    is_instant = pa.types.is_timestamp(values.type) and values.type.tz
    return [text and text.replace(" ", "T") for text in texts] if is_instant else texts


def with_access(url: str, theirs: Mapping[str, str], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Give `storage_options` or, if there are none, the credentials of a table object."""
    scheme = url.partition("://")[0]
    found: dict[str, Any] = {}
    names = _FSSPEC_NAMES.get("azure" if scheme in ("az", "abfs", "abfss") else scheme[:2], {})
    for name, value in theirs.items():
        name = name.lower().replace(".", "_").replace("-", "_")
        name = next((name.removeprefix(p) for p in _PREFIXES if name.startswith(p)), name)
        if name in names:
            found[names[name]] = value
        elif name == "region" and scheme.startswith("s3"):
            found["client_kwargs"] = {"region_name": value}
    return dict(ours) or found
