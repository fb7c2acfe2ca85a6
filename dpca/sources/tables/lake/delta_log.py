"""A Delta table's log, as the deltalake library reads it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from dpca.errors import DpcaError, InputError
from dpca.fs import Location
from dpca.fs.temporary import TemporaryFolder

LOG = "_delta_log"
_FILE = re.compile(r"(\d{20})\.(json|checkpoint\.(?:\d{10}\.(\d{10})\.|[\w-]+\.)?(?:parquet|json))")


def commit_name(version: int) -> str:
    return f"{version:020}.json"


def versions(table: Location) -> list[int]:
    found = (_FILE.fullmatch(entry.name) for entry in (table / LOG).children())
    return sorted({int(match[1]) for match in found if match})


@contextmanager
def loaded(table: Location, version: int | None = None) -> Iterator[tuple[DeltaTable, Location]]:
    """Load the table, and give it with the folder on this machine that holds its log.

    A remote log is copied here, so that every request goes through one file system, with one set
    of credentials.
    """
    try:
        copy = _copied(table, version) if table.is_remote else None
        try:
            found = DeltaTable((copy.location if copy else table).path, version)
        except Exception:
            # The library does not know Spark's vectors, which are stored as structs.
            copy = copy or _copied(table, version)
            _spell_out_spark_types(copy.location / LOG)
            found = DeltaTable(copy.location.path, version)
        yield found, copy.location if copy else table
    except (DpcaError, MemoryError):
        raise
    except Exception as error:  # the library has no one class for them
        known = versions(table)
        if version is not None and known and not known[0] <= version <= known[-1]:
            raise InputError(
                f"{table} has no version {version}. Its log has {known[0]} to {known[-1]}."
            ) from None
        said = re.split(r"\n\s*0: ", str(error))[0]  # a Rust backtrace may follow
        reason = re.sub(r"\x1b\[[\d;]*m", "", " ".join(said.split()))[:300].rstrip(".")
        raise InputError(
            f"Cannot read the Delta log of {table}: {reason}. Check the table, and any "
            "`source_version`."
        ) from None


def _copied(table: Location, version: int | None) -> TemporaryFolder:
    copy = TemporaryFolder()
    _copy_log(table / LOG, copy.location / LOG, version)
    return copy


def _spell_out_spark_types(log: Location) -> None:
    """Replace each user-defined type in a copy of a log by the type that it is stored as."""
    for entry in log.children():
        file = log / entry.name
        if entry.name.endswith(".json"):
            lines = (file.read() or b"").splitlines()
            actions = [_with_stored_types(json.loads(line)) for line in lines if line.strip()]
            file.write("\n".join(map(json.dumps, actions)).encode())
        elif entry.name.endswith(".parquet"):
            rows = pq.ParquetFile(file.path).read()
            if (at := rows.schema.get_field_index("metaData")) >= 0:
                actions = list(map(_with_stored_types, rows.select([at]).to_pylist()))
                column = pa.array([action["metaData"] for action in actions], rows.field(at).type)
                pq.write_table(rows.set_column(at, rows.field(at), column), file.path)


def _with_stored_types(action: dict[str, Any]) -> dict[str, Any]:
    def stored_type(node: dict[str, Any]) -> Any:
        return node["sqlType"] if node.get("type") == "udt" else node

    if metadata := action.get("metaData"):
        schema = json.loads(metadata["schemaString"], object_hook=stored_type)
        metadata["schemaString"] = json.dumps(schema)
    return action


def _copy_log(log: Location, copy: Location, version: int | None) -> None:
    """Copy the log from its last whole checkpoint on."""
    matches = (_FILE.fullmatch(entry.name) for entry in log.children())
    found = [m for m in matches if m and (version is None or int(m[1]) <= version)]
    checkpoints = Counter((int(m[1]), int(m[3] or 1)) for m in found if m[2] != "json")
    first = max((at for (at, parts), count in checkpoints.items() if count >= parts), default=0)

    def fetch(name: str) -> list[str]:
        data = (log / name).read() or b""
        (copy / name).write(data)
        return _sidecars(name, data) if re.match(r"\d+\.checkpoint", name) else []

    sidecars = log.each(fetch, [match[0] for match in found if int(match[1]) >= first])
    log.each(fetch, {f"_sidecars/{unquote(p).rpartition('/')[2]}" for s in sidecars for p in s})


def _sidecars(name: str, checkpoint: bytes) -> list[str]:
    if name.endswith(".json"):
        actions = [json.loads(line) for line in checkpoint.splitlines() if line.strip()]
    else:
        actions = pq.ParquetFile(pa.py_buffer(checkpoint)).read(["sidecar"]).drop_null().to_pylist()
    return [action["sidecar"]["path"] for action in actions if action.get("sidecar")]


def live_files(table: DeltaTable) -> pa.Table:
    """List the live files without their statistics, which can be most of the log."""
    actions = pa.table(table.get_add_actions(False))
    return actions.select(
        [n for n in actions.schema.names if n not in ("min", "max", "null_count")]
    )
