"""Delta tables: deletion vectors, column mapping, and partition values from the log."""

from __future__ import annotations

import base64
import json
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from dpca.errors import InputError, listed
from dpca.fs import Location, Request, locate
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.features import ExpectedSchema
from dpca.sources.tables.lake.columns import FIELD_ID, STORED_NAMES, LakeColumns, described
from dpca.sources.tables.lake.delta_log import LOG, commit_name, live_files, loaded
from dpca.sources.tables.lake.part import gone
from dpca.sources.tables.lake.snapshot import DataFile, Snapshot, as_text, located, with_access
from dpca.sources.tables.source import TableSource

_HONOURED = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
"""These are the table features that ask something of a reader, and that dpca follows."""
_BITMAP_MAGIC = struct.pack("<I", 1681511377)
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"


def open_object(table: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> TableSource:
    """Open a `DeltaTable` at the version that it has loaded."""
    options = with_access(table.table_uri, table._storage_options or {}, settings.storage_options)
    version = table.version() if settings.source_version is None else settings.source_version
    settings = settings.model_copy(update={"storage_options": options, "source_version": version})
    return open_delta(locate(table.table_uri, options), settings, expected)


def open_delta(
    root: Location, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    with loaded(root, settings.source_version) as (table, _):
        if unknown := sorted(set(table.protocol().reader_features or ()) - _HONOURED):
            raise InputError(
                f"{root} uses the Delta feature {listed(unknown)}, which dpca cannot honour. Drop "
                "the feature, or export the rows as Parquet."
            )
        metadata = table.metadata()
        version = table.version()
        actions = live_files(table)
        mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        fields = [
            described(f, partial(_stored_as, mode)) for f in pa.schema(table.schema().to_arrow())
        ]
        keys = metadata.partition_columns
    del table  # it holds the statistics of every file
    fresh = partial(_fresh, root / LOG, version)
    columns = LakeColumns(fields, keys)
    snapshot = Snapshot(
        kind="Delta",
        id=str(metadata.id),
        root=root,
        options=settings.storage_options,
        version=version,
        columns=columns,
        keys=keys,
        fresh=fresh,
    )
    return snapshot.source(_files(actions, snapshot), settings, expected)


def _stored_as(mode: str, field: pa.Field) -> dict[bytes, Any]:
    metadata = field.metadata or {}
    if mode == "none" or not (name := metadata.get(b"delta.columnMapping.physicalName")):
        return {}
    by_id = {FIELD_ID: metadata[b"delta.columnMapping.id"]} if mode == "id" else {}
    return {STORED_NAMES: json.dumps([name.decode()]), **by_id}


def _files(actions: pa.Table, snapshot: Snapshot) -> Iterator[DataFile]:
    for batch in actions.to_batches(4096):
        values = [as_text(batch["partition"].field(key)) for key in snapshot.keys]
        others = batch.drop_columns(["partition"] if snapshot.keys else [])
        for row, action in enumerate(others.to_pylist()):
            file = DataFile(
                unquote(action["path"]),
                action["size_bytes"],
                action["modification_time"],
                action["num_records"],
                tuple(column[row] for column in values),
            )
            if vector := action.get("deletion_vector"):
                words = f"version {snapshot.version} of {snapshot.root}"
                deleted = partial(_deleted, _vector_file(vector, snapshot), vector, words)
                deletes = f"{vector['pathOrInlineDv']}@{vector['offset']}"
                file = file._replace(dead=vector["cardinality"], deleted=deleted, deletes=deletes)
            yield file


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.encode().translate(bytes.maketrans(_Z85, _BASE85)))


def _vector_file(vector: Mapping[str, Any], snapshot: Snapshot) -> Location | None:
    """Give the file that holds a deletion vector, or None if it stands in the log itself."""
    kind = vector["storageType"]
    text = vector["pathOrInlineDv"]
    if kind == "i":
        return None
    if kind == "u":
        name = f"deletion_vector_{uuid.UUID(bytes=_from_z85(text[-20:]))}.bin"
        return snapshot.root / f"{text[:-20]}/{name}".removeprefix("/")
    return located(unquote(text), snapshot.root, snapshot.options)


def _deleted(file: Location | None, vector: Mapping[str, Any], snapshot: str) -> Array:
    size = vector["sizeInBytes"]
    is_sound = True
    if file is None:
        data = _from_z85(vector["pathOrInlineDv"])[:size]
    else:
        start = vector["offset"] or 1
        if (stored := file.read(start, start + size + 8)) is None:
            raise gone(file, snapshot)
        data = stored[4:-4]
        is_sound = zlib.crc32(data).to_bytes(4) == stored[-4:]
    if not (is_sound and data.startswith(_BITMAP_MAGIC)):
        raise InputError(
            f"A deletion vector of {snapshot} is damaged, in {file or LOG}. Restore it."
        )
    return np.array(BitMap64.deserialize(data[4:]).to_array(), np.int64)


def _fresh(log: Location, version: int, since: int) -> set[str] | None:
    """Find the files with fresh rows.

    Compacting and deleting only move rows, which stay as fresh as they were.
    """
    fresh: dict[str, str] = {}
    names = (Request(commit_name(number)) for number in range(since + 1, version + 1))
    for commit in log.read_each(names):
        if commit is None:
            return None
        actions = [json.loads(line) for line in bytes(commit).splitlines() if line.strip()]
        removed = {action["path"] for action in _of_kind("remove", actions)}
        mixed = {fresh[path] for path in removed if path in fresh}
        is_delete = any(a.get("operation") == "DELETE" for a in _of_kind("commitInfo", actions))
        for add in _of_kind("add", actions):
            partition = json.dumps(add["partitionValues"], sort_keys=True)
            is_moved = is_delete or not add["dataChange"]
            if add["path"] not in removed and (not is_moved or partition in mixed):
                fresh[add["path"]] = partition
    return set(map(unquote, fresh)) if since <= version else None


def _of_kind(kind: str, actions: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [action[kind] for action in actions if action.get(kind)]
