"""A source that was moved, or whose files were touched, since the current version."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import replace
from typing import Any

from dpca.dest.records import SourceRecord
from dpca.sources import Source


def whereabouts(source: Source) -> dict[str, Any]:
    """What a later run needs to know this source again."""
    if source.location is None:
        return {}
    place = source.location.canonical
    stamp = None if source.location.is_remote else _stamp(source)
    return {"origin": source.origin or place, "place": place, "stamp": stamp}


def followed(source: Source, old: SourceRecord) -> Source:
    """Under its first name if it has moved, so that the stamps of its files still count."""
    if not (source.location and old.place) or source.meaning == old.meaning:
        return source
    if (moved := replace(source, origin=old.origin)).meaning != old.meaning:
        return source
    if source.version is not None:  # a log names its table, and each file once
        return moved
    if source.location.is_remote:  # an ETag is a checksum
        is_same = bool(re.search(r"[\da-f]{32}", _stamp(source) or ""))
    else:  # small files that were written in one instant can have the same stamps
        is_there = os.path.lexists(old.place) or glob.glob(old.place, recursive=True)
        is_same = not is_there or os.path.realpath(old.place) == source.location.canonical
    return moved if is_same or source.location.canonical == old.place else source


def doubt(source: Source, old: SourceRecord) -> str:
    """Why rows that may well be the same cannot be shown to be, if that is the case."""
    if source.location is None or old.place is None:
        return ""
    if source.location.canonical != old.place and source.origin is None:
        return f"It was at {old.location}, and nothing shows that these are the same files."
    now = source.version is None and old.stamp and _stamp(source)
    if now and old.stamp and now != old.stamp and now.split(":")[:2] == old.stamp.split(":")[:2]:
        return (
            f"{source.probe_file} has its old size and modification time, but a new change time. "
            "A chmod or a copy leaves it so, and so does a rewrite that sets the time back."
        )
    return ""


def _stamp(source: Source) -> str | None:
    entry = source.probe_file and source.probe_file.entry()
    return entry.stamp if entry else None
