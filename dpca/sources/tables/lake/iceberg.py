"""Iceberg tables: columns by field id, position deletes, and hidden partitioning."""

from __future__ import annotations

import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestContent
from pyiceberg.serializers import FromInputFile
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.snapshots import ancestors_of
from pyiceberg.transforms import IdentityTransform
from pyroaring import BitMap64

from dpca.errors import DpcaError, InputError
from dpca.fs import Location, locate
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.features import ExpectedSchema
from dpca.sources.logs import VERSION_HINT
from dpca.sources.source import digest
from dpca.sources.tables.lake.columns import (
    DEFAULT,
    FIELD_ID,
    STORED_NAMES,
    LakeColumns,
    described,
)
from dpca.sources.tables.lake.part import gone
from dpca.sources.tables.lake.snapshot import DataFile, Snapshot, as_text, located, with_access
from dpca.sources.tables.source import TableSource

_BYTES = ("binary", "fixed", "uuid")


def open_iceberg(
    location: Location, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    """Open a table by a metadata file, or by a folder whose version hint names one."""
    with _explaining(location):
        if ".metadata" not in location.name:
            location = _current_metadata(location)
        metadata = FromInputFile.table_metadata(_File(location, "its version hint"))
    return _source(metadata, settings.storage_options, settings, expected)


def _current_metadata(table: Location) -> Location:
    """Find the file that the hint names or, as a hint is written after its commit, a later one."""

    def find(stem: str) -> Location | None:
        files = (table / f"metadata/{stem}{gz}.metadata.json" for gz in ("", ".gz"))
        return next((file for file in files if file.entry()), None)

    hint = ((table / VERSION_HINT).read() or b"").decode().strip().removesuffix(".metadata.json")
    if not hint:
        raise InputError(f"{table / VERSION_HINT} is empty. Give a metadata file instead.")
    if hint.removeprefix("v").isdecimal():
        number = int(hint.removeprefix("v"))
        while find(f"v{number + 1}"):
            number += 1
        hint = f"v{number}"
    return find(hint) or table / f"metadata/{hint}.metadata.json"


def open_in_catalog(
    name: str, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    advice = "Check the name, and the catalog in .pyiceberg.yaml or PYICEBERG_CATALOG__ variables."
    with _explaining(f"{name} in the catalog {settings.catalog}", advice):
        table = load_catalog(settings.catalog).load_table(name)
    return open_object(table, settings, expected)


def open_object(table: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> TableSource:
    options = with_access(table.location(), table.io.properties, settings.storage_options)
    return _source(table.metadata, options, settings, expected)


@contextmanager
def _explaining(table: object, advice: str = "Check the table.") -> Iterator[None]:
    try:
        yield
    except (DpcaError, MemoryError):
        raise
    except Exception as error:  # the library has no one class for them
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read the Iceberg table {table}: {reason}. {advice}") from None


def _source(
    metadata: Any,
    options: Mapping[str, Any],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
) -> TableSource:
    root = located(metadata.location, locate("."), options)
    wanted = settings.source_version
    snapshot = metadata.current_snapshot() if wanted is None else metadata.snapshot_by_id(wanted)
    if snapshot is None:
        problem = "no rows" if wanted is None else f"no snapshot {wanted}, or it has expired"
        raise InputError(
            f"{root} has {problem}. Check the job that writes it, and `source_version`."
        )
    is_past = wanted is not None and snapshot.schema_id is not None
    schema = metadata.schema_by_id(snapshot.schema_id) if is_past else metadata.schema()
    reader = _Reader(metadata, snapshot, root, options)
    with _explaining(root):
        columns = _columns(schema, metadata, root)
        positions = reader.partition_positions(schema)
        keys = [name for name, by_spec in positions.items() if by_spec.keys() == reader.specs]
        files = list(reader.files(keys, positions, columns.schema))
    fresh = partial(_fresh, metadata, snapshot, reader.added_by)
    found = Snapshot(
        kind="Iceberg",
        id=str(metadata.table_uuid),
        root=root,
        options=options,
        version=snapshot.snapshot_id,
        columns=columns,
        keys=keys,
        fresh=fresh,
    )
    return found.source(files, settings, expected)


def _columns(schema: Any, metadata: Any, root: Location) -> LakeColumns:
    defaults = {
        str(field.field_id).encode(): _default(field, root)
        for field in map(schema.find_field, schema.field_ids)
        if field.initial_default is not None
    }
    aliases = {}
    mapped = list(metadata.name_mapping() or ())
    while mapped:  # for files that were written without ids
        each = mapped.pop()
        aliases[str(each.field_id).encode()] = json.dumps(each.names)
        mapped += each.fields

    def stored_as(field: pa.Field) -> dict[bytes, Any]:
        number = (field.metadata or {}).get(FIELD_ID, b"")
        known = {STORED_NAMES: aliases.get(number), DEFAULT: defaults.get(number)}
        return {FIELD_ID: number} | {key: text for key, text in known.items() if text is not None}

    return LakeColumns([described(field, stored_as) for field in schema_to_pyarrow(schema)])


def _default(field: Any, root: Location) -> str | None:
    if not field.field_type.is_primitive or str(field.field_type).startswith(_BYTES):
        raise InputError(
            f"Column {field.name!r} of {root} has a default of type {field.field_type}, which "
            "dpca cannot honour. Export the rows as Parquet."
        )
    return as_text(pa.array([field.initial_default], schema_to_pyarrow(field.field_type)))[0]


def _cannot(root: Location, feature: str) -> InputError:
    return InputError(
        f"{root} has {feature}, which dpca cannot honour. Rewrite its data files as Parquet, for "
        "instance with rewrite_data_files."
    )


class _Reader(FileIO):
    """This reads the manifests of one snapshot, through dpca's own file systems."""

    def __init__(
        self, metadata: Any, snapshot: Any, root: Location, options: Mapping[str, Any]
    ) -> None:
        self._metadata = metadata
        self._snapshot = snapshot
        self._root = root
        self._options = options
        self.added_by: dict[str, int] = {}
        """The snapshot that brought each file."""

    def _name(self, url: str) -> str:
        return url.removeprefix(f"{self._metadata.location.rstrip('/')}/")

    def new_input(self, location: str) -> _File:
        words = f"version {self._snapshot.snapshot_id} of {self._root}"
        return _File(located(self._name(location), self._root, self._options), words)

    def new_output(self, location: str) -> NoReturn:
        raise NotImplementedError

    def delete(self, location: Any) -> NoReturn:
        raise NotImplementedError

    def _manifests(self, content: ManifestContent) -> list[Any]:
        return [m for m in self._snapshot.manifests(self) if m.content == content]

    @cached_property
    def specs(self) -> set[int]:
        """Give the partition specs that the files were written under."""
        return {manifest.partition_spec_id for manifest in self._manifests(ManifestContent.DATA)}

    def partition_positions(self, schema: Any) -> dict[str, dict[int, int]]:
        """Find the columns that partition files as they are, and their position in each spec."""
        positions: dict[int, dict[int, int]] = defaultdict(dict)
        for spec in sorted(self.specs):
            for position, field in enumerate(self._metadata.specs()[spec].fields):
                if isinstance(field.transform, IdentityTransform):
                    positions[field.source_id][spec] = position
        # A folder's name cannot spell bytes. Such a column is read from the files, as any other.
        plain = (f for f in schema.fields if not str(f.field_type).startswith(_BYTES))
        names = {field.field_id: field.name for field in plain}
        return {names[number]: by_spec for number, by_spec in positions.items() if number in names}

    def files(
        self, keys: Sequence[str], positions: Mapping[str, Mapping[int, int]], schema: pa.Schema
    ) -> Iterator[DataFile]:
        """List the live files, all of which are partitioned by the columns `keys`."""
        deletes = self._deletes()
        for manifest in self._manifests(ManifestContent.DATA):
            entries = manifest.fetch_manifest_entry(self)
            values = {}
            for column, by_spec in positions.items():
                if (position := by_spec.get(manifest.partition_spec_id)) is not None:
                    cells = [entry.data_file.partition[position] for entry in entries]
                    values[column] = as_text(pa.array(cells, schema.field(column).type))
            for row, entry in enumerate(entries):
                stored = entry.data_file
                age = entry.sequence_number or 0
                if stored.file_format != FileFormat.PARQUET:
                    raise _cannot(self._root, f"{stored.file_format.value} files")
                name = self._name(stored.file_path)
                self.added_by[name] = entry.snapshot_id
                file = DataFile(
                    name,
                    stored.file_size_in_bytes,
                    age,
                    stored.record_count,
                    values=tuple(values[key][row] for key in keys),
                    unwritten=tuple((c, values[c][row]) for c in values if c not in keys),
                )
                found = (rows for at, rows in deletes.get(stored.file_path, ()) if at >= age)
                yield _without(file, BitMap64().union(*found, BitMap64()))

    def _deletes(self) -> dict[str, list[tuple[int, BitMap64]]]:
        """Give for each data file its sets of dead positions, each with its sequence number."""
        found = defaultdict(list)
        for manifest in self._manifests(ManifestContent.DELETES):
            entries = manifest.fetch_manifest_entry(self)
            if any(e.data_file.content == DataFileContent.EQUALITY_DELETES for e in entries):
                raise _cannot(self._root, "equality deletes")
            distinct = list({entry.data_file.file_path: entry for entry in entries}.values())
            for entry, of_files in zip(
                distinct, self._root.each(self._positions, distinct), strict=True
            ):
                for path, positions in of_files.items():
                    found[path].append((entry.sequence_number or 0, positions))
        return found

    def _positions(self, entry: Any) -> dict[str, BitMap64]:
        kind = entry.data_file.file_format
        data = self.new_input(entry.data_file.file_path).read()
        if kind == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
            return {v.referenced_data_file: BitMap64(v.to_vector().to_pylist()) for v in vectors}
        if kind != FileFormat.PARQUET:
            raise _cannot(self._root, f"deletes in {kind.value} files")
        rows = pq.ParquetFile(pa.py_buffer(data)).read(["file_path", "pos"])
        grouped = rows.group_by("file_path").aggregate([("pos", "list")]).to_pylist()
        return {group["file_path"]: BitMap64(group["pos_list"]) for group in grouped}


def _without(file: DataFile, dead: BitMap64) -> DataFile:
    if not dead:
        return file
    deleted = partial(_positions_in, dead.serialize())
    return file._replace(dead=len(dead), deleted=deleted, deletes=digest(deleted()).hex())


def _positions_in(bitmap: bytes) -> Array:
    return np.array(BitMap64.deserialize(bitmap).to_array(), np.int64)


def _fresh(metadata: Any, last: Any, added_by: Mapping[str, int], since: int) -> set[str] | None:
    """Find the files with fresh rows.

    A compaction's are fresh only if some that were have gone into them.
    """
    ancestors: Sequence[Any] = list(ancestors_of(last, metadata))
    ids = [snapshot.snapshot_id for snapshot in ancestors]
    if since not in ids:
        return None
    later = ancestors[: ids.index(since)]
    writes = {
        s.snapshot_id: s for s in later if not s.summary or s.summary.operation.value != "replace"
    }
    fresh = {name for name, at in added_by.items() if at in writes}
    added = sum(
        int((s.summary and s.summary.get("added-data-files")) or 0) for s in writes.values()
    )
    if added <= len(fresh):
        return fresh
    # Some fresh files were compacted away, so the files that took their rows count too.
    every = {snapshot.snapshot_id for snapshot in later}
    return {name for name, at in added_by.items() if at in every}


class _File(InputFile):
    def __init__(self, file: Location, needed_by: str) -> None:
        super().__init__(file.path)
        self._file = file
        self._needed_by = needed_by

    def read(self) -> bytes:
        if (data := self._file.read()) is None:
            raise gone(self._file, self._needed_by)
        return data

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self.read())

    def exists(self) -> bool:
        return self._file.entry() is not None

    def __len__(self) -> int:
        return len(self.read())
