"""The log of a DEST, which `dpca history` shows: an entry for every run.

Each entry is a file, since an object store cannot append, and no run need then read the others.
"""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from dpca.dest.records import WORK, Count, Record, VersionName
from dpca.dest.version import Version
from dpca.errors import DpcaError, HeldError, InputError, ShrunkError
from dpca.fs import Location
from dpca.monitor import monitor

UNFINISHED = "unfinished"
_FOLDER = f"{WORK}/history"
_LEVEL = re.compile(r"""(?<=column )(['"])((?:(?!\1)[^=])+)=(?:\\.|(?!\1)[^\\])*\1""")
_CELL = re.compile(r"""(?<![Cc]olumn )(?<!\w)('[^']{2,}'|"[^"]+")(?![\w`])|(?<=There is )-?\d\S*""")


class LogRecord(Record):
    """This is one entry, as it is stored."""

    KIND = "history line"
    started: str
    seconds: float | None = None
    command: str
    outcome: str = UNFINISHED
    reason: str = ""
    source_version: int | None = None
    source_rows: Count | None = None
    version: VersionName | None = None
    """This was current once the run had ended. So were `rows`, `model` and `pinned`."""
    rows: Count | None = None
    model: str | None = None
    pinned: VersionName | None = None
    verdict: str | None = None


class LogEntry:
    """This is one run's entry, as far as the run has got."""

    def __init__(self, dest: Location, command: str) -> None:
        now = datetime.now(UTC)
        self._dest = dest
        self._file = dest / _FOLDER / f"{now:%Y-%m/%d/%H%M%S.%f}-{uuid.uuid4().hex[:8]}.json"
        self.record = LogRecord(started=now.isoformat(timespec="seconds"), command=command)

    def add(self, **facts: Any) -> None:
        self.record = self.record.model_copy(update=facts)

    def add_reason(self, text: str) -> None:
        self.add(reason=f"{self.record.reason} {text}".strip())

    def add_current(self, current: Version) -> None:
        """Note the DEST's current version."""
        self.add(
            version=current.version,
            rows=current.rows,
            model=current.record.model,
            pinned=current.pinned,
        )

    def end(self, outcome: str, current: Version) -> Version:
        """Note how the run has ended, and hand on the version that is `current` then."""
        self.add_current(current)
        self.add(outcome=outcome)
        return current

    def write(self) -> None:
        """Store the entry. That never fails a run, nor writes to a folder that is not dpca's."""
        with suppress(DpcaError):
            if self.record.version is None and (current := Version.find(self._dest)):
                self.add_current(current)
        with suppress(DpcaError):
            if self.record.version or (self._dest / WORK).entry():
                self._file.write(self.record.to_bytes(indent=None))


@contextmanager
def logged(dest: Location, command: str) -> Iterator[LogEntry]:
    """Give an entry for a run of `command`, and store it however the run ends."""
    entry = LogEntry(dest, command)
    began = time.monotonic()
    try:
        yield entry
    except HeldError as error:
        entry.add(outcome="held", reason=error.finding, verdict=error.verdict["verdict"])
        raise
    except DpcaError as error:
        # A message may quote a cell, which must not outlive its row.
        outcome = "held" if isinstance(error, ShrunkError) else "failed"
        entry.add(outcome=outcome, reason=_CELL.sub("...", str(error)))
        raise
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "stopped"
        entry.add(outcome=outcome, reason=type(error).__name__)
        raise
    finally:
        entry.add(seconds=round(time.monotonic() - began, 2))
        entry.write()


def log_records(dest: Location, last: int | None = None) -> list[LogRecord]:
    """List all the entries, or the `last` so many, oldest first."""
    files = list(islice(_newest_first(dest / _FOLDER), last))[::-1]
    found = dest.each(_read, files)
    if damaged := [file for file, entry in zip(files, found, strict=True) if entry is None]:
        monitor().warn(f"Lines of the history cannot be read, such as {damaged[0]}.")
    return [entry for entry in found if entry]


def forget_levels(dest: Location) -> None:
    """Cut each level that a verdict names down to its column, since a level may be a name."""

    def forget(file: Location) -> None:
        entry = _read(file)
        if entry is None or entry.verdict is None:
            return
        verdict = _LEVEL.sub(r"\1\2\1", entry.verdict)
        if verdict != entry.verdict:
            file.write(entry.model_copy(update={"verdict": verdict}).to_bytes(indent=None))

    dest.each(forget, _newest_first(dest / _FOLDER))


def _newest_first(folder: Location) -> Iterator[Location]:
    for entry in sorted(folder.children(), reverse=True):
        if entry.is_folder:
            yield from _newest_first(folder / entry.name)
        elif entry.name[0].isdecimal():
            yield folder / entry.name


def _read(file: Location) -> LogRecord | None:
    with suppress(InputError):
        return LogRecord.find(file)
    return None
