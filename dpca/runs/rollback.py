"""Going back to an earlier version, and holding on to its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dpca.dest.destination import Destination
from dpca.dest.records import COMMIT, Commit
from dpca.dest.run_log import UNFINISHED, LogEntry, log_records
from dpca.dest.version import Version
from dpca.errors import DpcaError, InputError, listed
from dpca.fs import Location
from dpca.settings import Settings, TransformSettings
from dpca.sources import open_source
from dpca.sources.source import files_in

_BATCH_ROWS = 1024
_OF_ONE_RUN = ("source_version", "hold_on_drift", "fail_on_drift")


def roll_back(
    location: Location, to: str | None, storage_options: Mapping[str, Any], log: LogEntry
) -> Version:
    """Make the version `to`, or else the one before, current again, and pin its model."""
    # As the user saw it: taking hold may complete the commit of a run that was killed.
    seen = _commit_of(location)
    dest = Destination(location)
    if to is None:
        version = _previous(location, seen)
    else:
        version = f"v{to}" if to.isdecimal() else to.lower()
    with dest.held():
        current = Version.open(location)
        target = Version.open(location, version)
        log.add_current(current)
        _check(target, current)
        is_safe = _has_no_other_rows(target, current)
        if not (is_safe or _is_in_source(target, current, storage_options)):
            raise _would_restore_rows(location, target, current)
        log.add(reason=f"From {seen.version} back to {version}, whose model is now pinned.")
        log.add(version=version)
        log.write()
        draft = dest.drafts.begin("rollback", version)
        draft.names = target.format.draft_rollback(draft, target)
        dest.commit(draft, _commit_of(location).back_at(version, target.rows))
        return log.end("rolled back", Version.open(location))


def remove_pin(location: Location, log: LogEntry) -> Version:
    """Let the runs on the DEST at `location` refit again."""
    _commit_of(location)
    dest = Destination(location)
    with dest.held():
        last = _commit_of(location)
        dest.amend(last.model_copy(update={"pinned": None}))
        was = f"{last.pinned} is no longer pinned." if last.pinned else "Nothing was pinned."
        log.add(reason=was)
        return log.end("unpinned", Version.open(location))


def _commit_of(location: Location) -> Commit:
    if (commit := Commit.find(location / COMMIT)) is None:
        raise InputError(f"No results are published at {location}. Give the DEST of a job.")
    return commit


def _previous(location: Location, commit: Commit) -> str:
    """Name the version before the current one, or explain that there is none."""
    last = next(iter(log_records(location, 1)), None)
    is_cut_short = last and last.command == "rollback" and last.outcome in (UNFINISHED, "stopped")
    if last and is_cut_short and last.version == commit.version == commit.pinned:
        return commit.version  # running it again must not go back twice
    *others, current = commit.versions
    if others and int(others[-1][1:]) < int(current[1:]):
        return others[-1]
    advice = (
        f"Choose one of {listed(others)} with `to`."
        if others
        else "`keep_versions` may have deleted it. To undo an append, or such a night, mend or "
        "delete its rows in the source, and run the job again."
    )
    raise InputError(f"{location} keeps no version from before {current}. {advice}")


def _check(target: Version, current: Version) -> None:
    """Refuse a `target` that is damaged, or whose rows the DEST's readers would not get."""
    target.check_records()
    if current.format.is_shared and target.format is not current.format:
        raise InputError(
            f"{target.version} is not in {current.values_location}, whose readers would be left "
            f"with the scores of {current.version}. Transform with "
            f"`model={str(target.location)!r}`."
        )
    if not target.has_its_files():
        raise InputError(
            f"Files of {target.location} are missing, damaged or not its own: dpca verify names "
            "them. Restore them, or choose another version with `to`."
        )


def _would_restore_rows(location: Location, target: Version, current: Version) -> InputError:
    """Explain how to get the model of `target` back, with today's rows and today's columns."""
    unpinning = f"dpca unpin {location}, then " if current.pinned else ""
    keywords = []
    for name, default in TransformSettings().public().items():
        value = current.record.settings.get(name, default)
        if value != default and name not in _OF_ONE_RUN:
            value = ",".join(value) if isinstance(value, list) else value
            keywords.append(f" `{name}={value!r}`")
    return InputError(
        f"{target.version} may hold rows that were deleted or changed since, and a rollback would "
        f"show them again. Score today's rows with its model instead: {unpinning}dpca transform "
        f"SOURCE {location} --model {target.location}{''.join(keywords)}. Then keep that model "
        "with `refit='never'`."
    )


def _has_no_other_rows(target: Version, current: Version) -> bool:
    """Tell whether the records show that all rows of `target` are among those of `current`."""
    fingerprint = target.record.source.fingerprint
    if target.version == current.version:
        return True
    if fingerprint is None:
        return False
    if fingerprint == current.record.source.fingerprint:
        return True
    files, current_files = (files_in(each.manifest.source) for each in (target, current))
    return bool(files) and files.items() <= current_files.items()


def _is_in_source(target: Version, current: Version, storage_options: Mapping[str, Any]) -> bool:
    """Tell whether today's source can be reached, and holds the rows of `target` as they were."""
    stored = target.record.source
    address = current.record.source.place or current.record.source.location
    if stored.fingerprint is None:
        return False
    unused = {"source_version": None, "catalog": None, "storage_options": storage_options}
    try:
        settings = Settings.parse(target.record.settings | unused | {"input": None})
        expected = replace(target.model.schema.expected, carried=stored.carried)
        source = open_source(address, settings, expected)
        return source.is_unchanged(target.manifest.source, _BATCH_ROWS, lambda work: work())
    except (DpcaError, ValueError):  # a source of another kind has other records
        return False
