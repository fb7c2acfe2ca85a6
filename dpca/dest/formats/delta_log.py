"""The log of a DEST's Delta table. A commit takes it from what it holds to what it should.

dpca writes the commit as a file of its draft, so that the journal publishes it like any other.
"""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake import Schema

from dpca.errors import InputError, listed
from dpca.fs import Location, Request
from dpca.sources.files import partition_of
from dpca.sources.tables.lake.delta_log import LOG, commit_name, live_files, loaded, versions
from dpca.version import __version__

_CHECKPOINT_EVERY = 16
_LAST_CHECKPOINT = "_last_checkpoint"
_OUR_MARK = b'"engineInfo":"dpca/'
_LEGACY = ["appendOnly", "invariants"]
_LOCAL_TIMES = "timestampNtz"
_HONOURED = {*_LEGACY, _LOCAL_TIMES, "vacuumProtocolCheck", "checkConstraints", "changeDataFeed"}
"""dpca can write a table with these features, some only while no `_BINDING` property is set."""
_OF_READERS = {_LOCAL_TIMES, "vacuumProtocolCheck"}
"""The protocol lists these of them for readers too."""
_BINDING = re.compile(
    r"delta\.(constraints\..*|(appendOnly|enableChangeDataFeed)=true|columnMapping\.mode=(id|name))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _State:
    """What a table holds now. The default is a table that does not exist yet."""

    version: int = -1
    files: Mapping[str, str] = field(default_factory=dict)
    """These are the live files, each with its path as the log spells it."""
    features: frozenset[str] = frozenset()
    metadata: Any = None


class Contents(NamedTuple):
    """What the table should hold."""

    files: Mapping[str, tuple[int, int]]
    """Each file has its bytes and its rows, under its name within the table."""
    schema: str
    about: Mapping[str, str]
    """This names the model and the version."""


def schema_json(schema: pa.Schema) -> str:
    """Spell a schema as the log has it."""
    return Schema.from_arrow(schema).to_json()


def holds_only(table: Location, files: set[str], version: int | None) -> bool:
    """Tell whether `files` are the live ones, as they were at the table's `version`."""
    return versions(table)[-1:] == [version] or set(_state(table).files) == files


def _state(table: Location, *, may_checkpoint: bool = False) -> _State:
    """Read the table's log, and refuse a table that is not dpca's to write."""
    if not versions(table):
        return _State()
    with loaded(table) as (found, folder):
        features = frozenset(found.protocol().writer_features or ())
        version = found.version()
        _check(table, found, features)
        if may_checkpoint and version % _CHECKPOINT_EVERY == _CHECKPOINT_EVERY - 1:
            _checkpoint(table, found, folder)
        files = {unquote(path): path for path in live_files(found)["path"].to_pylist()}
        return _State(version, files, features, found.metadata())


def _checkpoint(table: Location, found: Any, folder: Location) -> None:
    """Write a checkpoint in `folder`, which may be a copy, and bring to `table` what that made."""
    found.create_checkpoint()
    if table.is_remote:
        names = [f"{found.version():020}.checkpoint.parquet", _LAST_CHECKPOINT]
        made = [(folder / LOG / name).read() for name in names]
        if all(made):  # the library makes none where someone else has
            for name, data in zip(names, made, strict=True):
                (table / LOG / name).write(data or b"")


def drop_foreign_commits(table: Location, confirm: Callable[[], None]) -> None:
    """Cut the log back to a checkpoint if others have written to it, since they quote values.

    `confirm` fails if this run no longer holds the DEST.
    """
    log = table / LOG
    entries = [entry for entry in log.children() if entry.name[:20].isdecimal()]
    commits = (Request(entry.name) for entry in entries if entry.name[20:] == ".json")
    if all(_OUR_MARK in bytes(commit or _OUR_MARK) for commit in log.read_each(commits)):
        return
    with loaded(table) as (found, folder):
        confirm()
        _checkpoint(table, found, folder)
        newest = f"{found.version():020}"
    if any(entry.name.startswith(f"{newest}.checkpoint") for entry in log.children()):
        log.remove_each(entry for entry in entries if entry.name[:20] < newest)


def _check(table: Location, found: Any, features: frozenset[str]) -> None:
    if '"dpca.model"' not in found.schema().to_json():
        raise InputError(f"{table} is not a table that dpca wrote. Move it away.")
    properties = found.metadata().configuration.items()
    binding = [name for name, value in properties if _BINDING.fullmatch(f"{name}={value}")]
    if unknown := sorted({*features, *binding} - _HONOURED):
        raise InputError(
            f"Someone has given {table} {listed(unknown)}, which dpca cannot honour. Drop that. Or "
            "delete the table, with the scores of all versions, and the next run makes it anew."
        )


def next_commit(table: Location, contents: Contents, *, is_append: bool) -> tuple[int, str, bytes]:
    """Give the number of the next commit, its name within the table, and its bytes."""
    state = _state(table, may_checkpoint=True)
    now = time.time_ns() // 10**6
    removed = [path for name, path in state.files.items() if name not in contents.files]
    info = {
        "timestamp": now,
        "operation": "WRITE",
        "operationParameters": {"mode": "Overwrite" if removed else "Append"},
        "engineInfo": f"dpca/{__version__}",
        "userMetadata": json.dumps(contents.about),
        **contents.about,
    }
    actions: list[dict[str, Any]] = [{"commitInfo": info}]
    if not (is_append and state.metadata):
        actions += _description(state, contents, now)
    for path in removed:
        actions.append({"remove": {"path": path, "deletionTimestamp": now, "dataChange": True}})
    for name, (size, rows) in contents.files.items():
        if name not in state.files:
            actions.append(_add(name, size, rows, now))
    lines = "".join(f"{json.dumps(action, separators=(',', ':'))}\n" for action in actions)
    return state.version + 1, f"{LOG}/{commit_name(state.version + 1)}", lines.encode()


def _description(state: _State, contents: Contents, now: int) -> list[dict[str, Any]]:
    """Give the actions that set the schema, and the protocol unless the table's will do."""
    schema = contents.schema
    old = state.metadata
    metadata = {
        "id": old.id if old else str(uuid.uuid4()),
        "name": old and old.name,
        "description": old and old.description,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": schema,
        "partitionColumns": list(partition_of(next(iter(contents.files)))[1]),
        "configuration": dict(old.configuration) if old else {},
        "createdTime": old.created_time if old else now,
    }
    protocol: dict[str, Any] = {} if old else {"minReaderVersion": 1, "minWriterVersion": 2}
    if '"timestamp_ntz"' in schema and _LOCAL_TIMES not in state.features:
        readers = sorted({_LOCAL_TIMES, *(state.features & _OF_READERS)})
        writers = list(dict.fromkeys([*_LEGACY, *readers, *sorted(state.features)]))
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol |= {"readerFeatures": readers, "writerFeatures": writers}
    if not protocol:
        return [{"metaData": metadata}]
    return [{"protocol": protocol}, {"metaData": metadata}]


def _add(name: str, size: int, rows: int, now: int) -> dict[str, Any]:
    return {
        "add": {
            "path": quote(name, safe="/="),
            "partitionValues": partition_of(name)[1],
            "size": size,
            "modificationTime": now,
            "dataChange": True,
            # No least and greatest values: they would outlive the rows in the log.
            "stats": json.dumps({"numRecords": rows}),
        }
    }
