"""A published version, and whether it is whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dpca.dest import reading
from dpca.dest.commit import WORK
from dpca.dest.manifest import damaged, present
from dpca.dest.records import (
    COMMIT,
    MANIFEST,
    MODEL,
    RUN,
    VERSION,
    Commit,
    Manifest,
    RunRecord,
    damaged_file,
    in_table,
)
from dpca.errors import InputError, listed
from dpca.extras import imported
from dpca.fs import Location
from dpca.model import Projection, files
from dpca.settings import MODEL_OPTIONS
from dpca.sources import Source


@dataclass(frozen=True, repr=False)
class Version:
    """One version of a destination: a model, and the scores that it gave."""

    location: Location
    version: str
    versions: tuple[str, ...]
    """All that the destination holds, oldest first. Those that a rollback undid count as oldest."""
    rows: int
    record: RunRecord
    pinned: str | None = None
    """The version whose model runs must keep, if any."""
    is_new: bool = field(default=False, compare=False)
    """Whether the call that returned this published anything."""
    call: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """If that call had nothing to do: its facts, which stand in for those of the record."""

    @classmethod
    def find(cls, dest: Location, version: str | None = None) -> Version | None:
        """A version of `dest`, by default the newest, or None if nothing is published there."""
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
        before = stored.rows - stored.rows_added * (record.action == "append")
        if record.version != version or rows not in (stored.rows, before):
            found = f"{stored.rows:,} rows of {record.version}, not {rows:,} of {version}"
            raise _disagree(dest / COMMIT, dest / version / RUN, f"that has {found}")
        return cls(dest / version, version, tuple(commit.versions), rows, record, commit.pinned)

    @classmethod
    def open(cls, place: Location, version: str | None = None) -> Version:
        """`place` is a destination, or a version's folder, even one that was copied alone."""
        found = cls.find(place, version)
        if found is None and re.fullmatch(f"{VERSION}|latest", place.name):
            found = cls.find(place.parent, None if place.name == "latest" else place.name)
        # One that is still in its DEST counts only once it is committed.
        if (
            found is None
            and not (place.parent / WORK).entry()
            and (record := RunRecord.find(place / RUN))
        ):
            found = cls(place, record.version, (record.version,), record.scores.rows, record)
        if found is None or version not in (None, found.version):
            raise InputError(
                f"No results are published at {place}. Check the path, or run the job."
            )
        return found

    def check_records(self) -> None:
        """Before they are built on. No commit may be under way."""
        if self.rows != self.record.scores.rows:
            raise _disagree(self.location.parent / COMMIT, self.location / RUN, "their rows differ")
        if self.record.source.fingerprint and not self.manifest.source:
            raise damaged_file(self.location / MANIFEST, "it lists nothing of the source")
        for name in (RUN, MODEL):
            if name not in self.manifest.files:
                raise damaged_file(self.location / MANIFEST, f"it lacks {name}")
            if fault := damaged(self.location, name, self.manifest.files[name]):
                raise damaged_file(self.location / name, f"it {fault} in {MANIFEST}")

    def is_whole(self) -> bool:
        return self.has_its_files() and self.is_the_table()

    def has_its_files(self) -> bool:
        own = self.manifest.files
        sizes = {name: entry.size for name, entry in present(self.location, own).items()}
        has_all = all(sizes.get(name) == size for name, (size, *_) in own.items())
        return has_all and not self.strays(sizes)

    def is_the_table(self) -> bool:
        """Whether its files, if they are those of a Delta table, are the ones that readers get."""
        names = {name.partition("/")[2] for name in self.manifest.files if in_table(name)}
        version = self.record.scores.table_version
        return not names or imported("dest.formats.delta_log:holds_only")(
            self.values_location, names, version
        )

    def strays(self, names: Iterable[str]) -> list[str]:
        """Those of its folder's files that are not its own, and that pandas would read as rows."""
        parts = (n for n in names if re.fullmatch(rf"{self.stem}\.parquet/.*\.parquet", n))
        return [name for name in parts if "/._" not in name and name not in self.manifest.files]

    @cached_property
    def run(self) -> Mapping[str, Any]:
        """The contents of run.json, but for what the call that returned this did itself."""
        return self.record.plain() | dict(self.call)

    @property
    def path(self) -> str:
        """The version's folder."""
        return str(self.location) if self.location.is_remote else self.location.path

    @property
    def format(self) -> str:
        return self.record.scores.format

    @property
    def stem(self) -> str:
        """What the version stores: scores, or reconstructed rows."""
        return self.record.scores.name

    @property
    def values_location(self) -> Location:
        folder = self.location.parent if self.format == "delta" else self.location
        return folder / f"{self.stem}.{self.format}"

    @cached_property
    def model(self) -> Projection:
        model = files.read(self.location / MODEL)
        fit = self.record.fit
        if model.id != self.record.model:
            raise _disagree(self.location / MODEL, self.location / RUN, "that names another model")
        if model.settings is None and fit:  # format 1 has them in run.json
            options = {name: fit.settings.get(name) for name in MODEL_OPTIONS}
            return replace(model, settings=json.dumps(options), missing=fit.settings["missing"])
        return model

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.location / MANIFEST)

    def values_source(self) -> Source:
        """The rows that the commit covers, whatever an append is adding just now."""
        return reading.open_values(
            self.values_location, self.record.scores, self.manifest, self.rows, self.model
        )


def _disagree(first: Location, second: Location, finding: str) -> InputError:
    return InputError(
        f"{first} disagrees with {second}: {finding}. Restore the one that was changed, or use a "
        "new DEST."
    )
