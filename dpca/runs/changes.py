"""How tonight's source differs from the one that the previous version was made of."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.dest.records import SourceRecord
from dpca.dest.reuse import ReusedFiles
from dpca.dest.version import Version
from dpca.errors import listed
from dpca.model import Model
from dpca.solvers import count_matches
from dpca.sources import RowRanges, Source

if TYPE_CHECKING:
    from dpca.runs.job import AnyJob


class SourceDiff:
    """This holds the facts that a run goes by. Some cost a look at the storage, or even a pass.

    So each is worked out when it is first asked for, and then kept. All but `new_rows` are only
    for a job that has a previous version.
    """

    def __init__(self, job: AnyJob) -> None:
        self._job = job
        self.source = job.source

    @property
    def _previous(self) -> Version:
        assert self._job.previous is not None
        return self._job.previous

    @property
    def is_comparable(self) -> bool:
        """Tell whether it is the same stored source, read in the same way."""
        is_stored = self.source.fingerprint is not None
        return is_stored and self.source.meaning == self._previous.record.source.meaning

    @property
    def is_identical(self) -> bool:
        """Tell whether not one of its files has changed."""
        fingerprint = self._previous.record.source.fingerprint
        return self.is_comparable and self.source.fingerprint == fingerprint

    @property
    def rows_gained(self) -> int:
        """Count how many more rows it has than the previous version. That may be negative."""
        return self.source.rows - self._previous.rows

    @cached_property
    def has_old_rows(self) -> bool:
        """Tell whether every row of the previous version is still stored as it was."""
        plan = self._job.plan_for(self._previous.model.n_components)
        return self._job.passes.guard.still_has(self._previous.manifest.source, plan)

    @cached_property
    def new_rows(self) -> RowRanges:
        """Give the rows that are new or rewritten. In doubt, that is all of them."""
        if self._job.previous is None or not self.is_comparable:
            return self.source.all_rows
        return self.source.new_rows(self._previous.manifest.source, self.has_old_rows)

    def new_rows_in(self, source: Source) -> RowRanges:
        """Give the `new_rows` by their numbers in `source`, which is this one or `appendable`."""
        if source is self.source:
            return self.new_rows
        return RowRanges.between(self._previous.rows, source.rows)

    @cached_property
    def reused_files(self) -> ReusedFiles | None:
        """Give the files of a shared table that still hold the right scores."""
        results_format = self._previous.format
        if not results_format.is_shared:
            return None
        manifest = self._previous.manifest
        shifts = self.source.shifts(manifest.source, self.has_old_rows)
        if results_format.row_column(self.source):  # a file holds the old numbers of its rows
            shifts = [shift for shift in shifts if shift.old == shift.new]
        return ReusedFiles.of(manifest.pieces, shifts)

    @cached_property
    def appendable(self) -> Source | None:
        """Give the source in an order in which new scores can join the old ones, if any."""
        if self.reused_files is not None:  # the files of a shared table are in no order
            return self.source if self.reused_files.is_all else None
        if self.rows_gained < 0 or not self.has_old_rows:
            return None
        snapshot = self._previous.manifest.source
        ordered = self.source.with_old_rows_first(snapshot)
        at_the_end = RowRanges.between(self._previous.rows, self.source.rows)
        if ordered is None or ordered.new_rows(snapshot, True) != at_the_end:
            return None
        return ordered

    @cached_property
    def spares_fitted_rows(self) -> bool:
        """Tell whether the source has changed, but no row that meets `fit_where` has."""
        record = self._previous.record
        if not self.source.auxiliary.condition or self.is_identical or not self.is_comparable:
            return False
        if record.fit is None or record.fit.fingerprint != record.source.fingerprint:
            return False  # the fit was out of date already
        if not (self.has_old_rows or self.source.is_table):
            return False  # an array does not tell which of its rows have changed
        if self._count_matches(self.new_rows):
            return False
        return self.has_old_rows or self._count_matches(self.source.all_rows) == record.fit.matching

    def _count_matches(self, rows: RowRanges) -> int:
        whole = np.array([0, self.source.rows])
        return int(count_matches(self._job.passes, self._job.settings, rows, whole)[0])

    @cached_property
    def columns(self) -> str:
        """Say how the features differ from the previous model's, or nothing if they do not."""
        return column_changes(self.source, self._previous.model)

    @cached_property
    def why_unrecognized(self) -> str:
        """Say why rows that may well be the same cannot be shown to be, if that is the case."""
        source = self.source
        old = self._previous.record.source
        if source.location is None or old.place is None:
            return ""
        if source.location.canonical != old.place and source.origin is None:
            return f"It was at {old.location}, and nothing shows that these are the same files."
        stamp = _stamp(source) if source.version is None and old.stamp else None
        if not (stamp and old.stamp) or stamp == old.stamp:
            return ""
        if stamp.split(":")[:2] != old.stamp.split(":")[:2]:  # its size and modification time
            return ""
        return (
            f"{source.probe_file} has its old size and modification time, but a new change time. "
            "A chmod or a copy leaves it so, and so does a rewrite that sets the time back."
        )


def column_changes(source: Source, model: Model) -> str:
    """Say how a source's features differ from a model's, other than by order or letter case."""
    now = source.features
    before = model.schema.inputs
    categorical = source.auxiliary.categorical
    if list(map(str.casefold, categorical)) != list(map(str.casefold, model.categories)):
        return f"has as categorical {listed(categorical) or 'none'}"
    if change := now.change_of_units(before) or now.change_of_place(before):
        return change
    if not (now.names and before.names):
        return "" if now.shape == before.shape else f"has {now.grid()} features"
    changes = {"lacks": now.lacking(before), "has gained": before.lacking(now)}
    return " and ".join(f"{verb} {listed(names)}" for verb, names in changes.items() if names)


# A source that has moved.


def whereabouts(source: Source) -> dict[str, Any]:
    """Give the fields of a `SourceRecord` by which a later run knows this source again."""
    if source.location is None:
        return {}
    address = source.location.canonical
    stamp = None if source.location.is_remote else _stamp(source)
    return {"origin": source.origin or address, "place": address, "stamp": stamp}


def under_first_name(source: Source, old: SourceRecord) -> Source:
    """Give a source that has moved its first address back, so that its stamps still count."""
    if not (source.location and old.place) or source.meaning == old.meaning:
        return source
    moved = replace(source, origin=old.origin)
    if moved.meaning != old.meaning:
        return source
    if source.version is not None:  # a log names its table, and each file once
        return moved
    if source.location.canonical == old.place:
        return moved
    if source.location.is_remote:
        are_stamps_checksums = re.search(r"[\da-f]{32}", _stamp(source) or "")
        return moved if are_stamps_checksums else source
    # Small files that were written in one instant can have the same stamps, so a twin is no move.
    is_old_still_there = os.path.lexists(old.place) or glob.glob(old.place, recursive=True)
    is_old_a_link_here = os.path.realpath(old.place) == source.location.canonical
    return moved if is_old_a_link_here or not is_old_still_there else source


def _stamp(source: Source) -> str | None:
    entry = source.probe_file and source.probe_file.entry()
    return entry.stamp if entry else None
