"""A published version, and whether it is whole."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dpca.dest import migrate
from dpca.dest.formats import output_format
from dpca.dest.formats.base import OutputFormat
from dpca.dest.manifest import damaged, present
from dpca.dest.records import (
    COMMIT,
    MANIFEST,
    MODEL,
    RUN,
    VERSION,
    WORK,
    Commit,
    Manifest,
    RunRecord,
    damaged_file,
)
from dpca.errors import InputError, listed
from dpca.fs import Location
from dpca.model import Model, files
from dpca.sources import Source


@dataclass(frozen=True, repr=False)
class Version:
    """This is one version of a DEST: a model, and the scores that it gave."""

    location: Location
    version: str
    versions: tuple[str, ...]
    """The DEST holds these, oldest first. Those that a rollback undid count as oldest."""
    rows: int
    record: RunRecord
    pinned: str | None = None
    """Runs must keep the model of this version, if there is one."""
    is_new: bool = field(default=False, compare=False)
    """The call that returned this has published it."""
    call: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """If that call had nothing to do, these facts of it stand in for those of the record."""

    @classmethod
    def find(cls, dest: Location, version: str | None = None) -> Version | None:
        """Give a version of `dest`, by default the newest, or None if nothing is published."""
        if (commit := Commit.find(dest / COMMIT)) is None:
            return None
        version = version or commit.version
        if version not in commit.versions:
            raise InputError(
                f"{dest} has no version {version!r}. It has: {listed(commit.versions[::-1])}."
            )
        record = RunRecord.read(dest / version / RUN)
        stored = record.scores
        # An append becomes visible with the commit, not with its files.
        rows = commit.rows if version == commit.version else stored.rows
        before = stored.rows - stored.rows_added if record.action == "append" else stored.rows
        if record.version != version or rows not in (stored.rows, before):
            found = f"{stored.rows:,} rows of {record.version}, not {rows:,} of {version}"
            raise _disagree(dest / COMMIT, dest / version / RUN, f"that has {found}")
        return cls(dest / version, version, tuple(commit.versions), rows, record, commit.pinned)

    @classmethod
    def open(cls, location: Location, version: str | None = None) -> Version:
        """Open a DEST, or the folder of a version, even one that was copied alone."""
        found = cls.find(location, version)
        if found is None and re.fullmatch(f"{VERSION}|latest", location.name):
            found = cls.find(location.parent, None if location.name == "latest" else location.name)
        # One that is still in its DEST counts only once it is committed.
        if found is None and not (location.parent / WORK).entry():
            record = RunRecord.find(location / RUN)
            if record is not None:
                found = cls(location, record.version, (record.version,), record.scores.rows, record)
        if found is None or version not in (None, found.version):
            raise InputError(
                f"No results are published at {location}. Check the path, or run the job."
            )
        return found

    def check_records(self) -> None:
        """Refuse damaged records before they are built on. No commit may be under way."""
        if self.rows != self.record.scores.rows:
            raise _disagree(self.location.parent / COMMIT, self.location / RUN, "their rows differ")
        if self.record.source.fingerprint and not self.manifest.source:
            raise damaged_file(self.location / MANIFEST, "it lists nothing of the source")
        for name in (RUN, MODEL):
            if name not in self.manifest.files:
                raise damaged_file(self.location / MANIFEST, f"it lacks {name}")
            if fault := damaged(self.location, name, self.manifest.files[name]):
                raise damaged_file(self.location / name, f"it {fault} in {MANIFEST}")

    @cached_property
    def is_whole(self) -> bool:
        """Tell whether readers of its results get all its rows, and no others."""
        return self.has_its_files() and self.format.is_live(self)

    def has_its_files(self) -> bool:
        """Tell whether each of its files is there in full, and none that passes for one."""
        own = self.manifest.files
        sizes = {name: entry.size for name, entry in present(self.location, own).items()}
        has_all = all(sizes.get(name) == size for name, (size, *_) in own.items())
        return has_all and not self.format.strays(self, sizes)

    @cached_property
    def run(self) -> Mapping[str, Any]:
        """Give the contents of run.json, but for what the call that returned this did itself."""
        return self.record.plain() | dict(self.call)

    @property
    def path(self) -> str:
        """Give the version's folder, as other tools take it."""
        return str(self.location) if self.location.is_remote else self.location.path

    @property
    def format(self) -> OutputFormat:
        return output_format(self.record.scores.format)

    @property
    def stem(self) -> str:
        """Say what the version stores: "scores" or "reconstructed"."""
        return self.record.scores.name

    @property
    def values_location(self) -> Location:
        """Give the folder of the scores, or of the reconstructed rows."""
        home = self.location.parent if self.format.is_shared else self.location
        return home / self.format.folder_name(self.stem)

    @cached_property
    def model(self) -> Model:
        try:
            model = files.read(self.location / MODEL)
        except InputError:
            commit = Commit.find(self.location.parent / COMMIT)
            if commit is None or self.version in commit.versions:
                raise
            raise InputError(
                f"A later run has deleted {self.location}, as `keep_versions` asks. Open the DEST "
                "again."
            ) from None
        if model.id != self.record.model:
            raise _disagree(self.location / MODEL, self.location / RUN, "that names another model")
        return migrate.with_settings(model, self.record)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.location / MANIFEST)

    def values_source(self) -> Source:
        """Open the rows that the commit covers, whatever an append is adding just now."""
        folder = self.values_location
        there = {entry.name: entry for entry in folder.files()}
        prefix = f"{folder.name}/"
        own = [name.removeprefix(prefix) for name in self.manifest.files if name.startswith(prefix)]
        if lost := [name for name in own if name not in there]:
            raise InputError(f"{folder / lost[0]} is missing. Restore it, or run the job again.")
        return self.format.open(self, {name: there[name] for name in own})


def _disagree(first: Location, second: Location, finding: str) -> InputError:
    return InputError(
        f"{first} disagrees with {second}: {finding}. Restore the one that was changed, or use a "
        "new DEST."
    )
