"""Tables whose log says which files count. Their folders also hold rows that are not theirs."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache

from dpca.errors import InputError
from dpca.fs import Location

VERSION_HINT = "metadata/version-hint.text"
_ICEBERG = r"(version-hint\.text|(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?)"
_LOGS = {
    "_delta_log": ("a Delta table", None),
    ".hoodie": ("a Hudi table", None),
    "metadata": ("an Iceberg table", _ICEBERG),
    "snapshot": ("a Paimon table", r"snapshot-\d+"),
    "_spark_metadata": ("the sink of a Spark stream", None),
}
"""Each folder of a log shows a kind of table.

If its name does not tell, a file must be in it too.
"""
_WAY_IN = {
    "_delta_log": "Give the table's own folder, which holds the log",
    "metadata": "Give its current metadata file, or its name with `catalog`",
}
_NAMED_BY_A_LOG = {
    r"(^|/)ducklake-[\da-f-]{36}": "DuckLake",
    r"(^|/)(base|delta_\d{7})_\d{7}(_v?\d+)?/": "Hive",
}


def refuse_logs(
    source: Location,
    root: Location,
    files: Collection[str],
    seen: Collection[str] | None,
    parquet: bool,
) -> None:
    """Fail if any of `files` lies under a log. `seen` is what was listed below `root`, if any."""
    logs = _LOGS if parquet else {"_spark_metadata": _LOGS["_spark_metadata"]}
    folders = {folder for name in files for folder in _ancestors(name)}
    if seen is None:
        seen = {posixpath.join(f, e.name) for f in folders for e in (root / f).children()}
    named_as_logs = (name for name in seen if posixpath.basename(name) in logs)
    below = [root / name for name in named_as_logs if posixpath.dirname(name) in folders]
    above = [folder / log for folder in _above(root, files) for log in logs]
    if log := next(filter(None, root.each(_if_log, [*below, *above])), None):
        raise _refusal(source, f"{logs[log.name][0]}, whose log is {log}", log.name)
    for pattern, system in _NAMED_BY_A_LOG.items():
        if parquet and any(re.search(pattern, f"{root.name}/{name}") for name in files):
            raise _refusal(source, f"a transactional {system} table")
    _refuse_uncommitted(source, root, files, seen)


def _refusal(source: Location, table: str, log: str = "") -> InputError:
    way_in = _WAY_IN.get(log, "Export the current rows as Parquet, and reduce those")
    return InputError(
        f"{source} takes in files of {table}. Without that log dpca would count rows that were "
        f"deleted or never committed. {way_in}."
    )


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = posixpath.dirname(name)
        yield name


def real_paths(root: Location, files: Iterable[str]) -> Iterator[str]:
    """Give the paths of files on a disk, with links followed. Each folder is resolved only once."""
    resolved = cache(os.path.realpath)
    for path in (os.path.join(root.path, name) for name in files):
        folder, name = os.path.split(path)
        yield os.path.realpath(path) if os.path.islink(path) else f"{resolved(folder)}/{name}"


def _above(root: Location, files: Collection[str]) -> list[Location]:
    """List `root` and the folders that hold it, or that hold what links below it lead to."""
    if root.path.startswith(("http://", "https://")):  # a web site has no folders to look into
        return []
    if root.is_remote:
        starts = [root]
    else:
        folders = {os.path.dirname(path) for path in real_paths(root, files)}
        top = root.canonical
        outside = sorted(path for path in folders if not f"{path}/".startswith(f"{top}/"))
        starts = [type(root)(path, path) for path in (top, *outside)]
    found: dict[str, Location] = {}
    for folder in starts:
        while folder.path and folder.path not in found:
            found[folder.path] = folder
            folder = folder.parent
    return list(found.values())


def _if_log(folder: Location) -> Location | None:
    pattern = _LOGS[folder.name][1]
    with suppress(InputError):  # what is above the source may be closed to its reader
        if pattern is None:
            entry = folder.entry()
            return folder if entry and entry.is_folder else None
        if any(re.fullmatch(pattern, entry.name) for entry in folder.children()):
            return folder
    return None


def _refuse_uncommitted(
    source: Location, root: Location, files: Collection[str], seen: Collection[str]
) -> None:
    """Refuse a folder where Databricks has left replaced or unfinished files, as it does until a
    vacuum.
    """
    folders = set(map(posixpath.dirname, files))
    files = set(files)
    for name in seen:
        folder, marker = posixpath.split(name)
        if folder not in folders or not marker.startswith(("_started_", "_committed_")):
            continue
        if marker.startswith("_started_"):
            job = marker.removeprefix("_started_")
            is_dead = posixpath.join(folder, f"_committed_{job}") not in seen
        else:
            record = (root / name).read() or b""
            removed = re.findall(rb'"([^"]+)"', record.partition(b'"removed"')[2].split(b"]")[0])
            is_dead = any(posixpath.join(folder, file.decode()) in files for file in removed)
        if is_dead:
            raise InputError(
                f"By Databricks' log, {root / name}, {source} holds files that were replaced or "
                "never committed. Let the job that writes it finish, and VACUUM the folder."
            )
