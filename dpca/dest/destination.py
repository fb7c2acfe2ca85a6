"""A DEST folder, and what a run does on taking it and on letting it go."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from dpca.dest import migrate
from dpca.dest.commit import DraftFolder, Drafts
from dpca.dest.locks import file_lock, lease
from dpca.dest.manifest import damaged
from dpca.dest.records import (
    COMMIT,
    MANIFEST,
    RUN,
    SHARED_TABLE,
    VERSION,
    WORK,
    Commit,
    Manifest,
    in_table,
)
from dpca.dest.version import Version
from dpca.engine import Checkpoints
from dpca.errors import (
    AccuracyError,
    BusyError,
    DpcaError,
    HeldError,
    InputError,
    SourceChangedError,
    listed,
)
from dpca.fs import Location
from dpca.fs.local import PARTIAL_SUFFIX
from dpca.version import __version__

_HARMLESS = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|lost\+found")
"""Systems leave such files in any folder."""
_CHEAP_SECONDS = 60


def check_apart(source: Location | None, target: Location) -> None:
    """Refuse to write into the source, or around it."""
    if source is None:
        return
    if source.holds(target) or target.holds(source) or source.could_match(target):
        raise InputError(f"{target} overlaps the source, {source}. Write somewhere apart from it.")


class Destination:
    """This is the folder that a job publishes its versions in, and keeps its work in."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.attempt = uuid.uuid4().hex
        self._work = location / WORK
        self._link = location / "latest"
        self.drafts = Drafts(location)
        self.summaries = Checkpoints(self._work / "summaries")
        self.progress = Checkpoints(self._work / "progress")
        """These are the totals of the parts of a draft that are finished."""
        self.held_rows = Checkpoints(self._work / "held")
        """This is what the source was when a run was held for drift, and the verdict."""
        self.scratch = self._work / "staged" / self.attempt
        self.probe_file = self.scratch / "run"
        """It is this run's alone, so a worker that reads it sees this very folder."""

    def remembered(self) -> Mapping[str, Any]:
        """Give the `memo` of the last source, if this release wrote it."""
        return Checkpoints(self._work / "source").load(__version__) or {}

    def remember(self, memo: Mapping[str, Any]) -> None:
        """Keep a source's `memo` for the next run."""
        if memo:
            memos = Checkpoints(self._work / "source")
            memos.save(__version__, memo)
            memos.keep_only([__version__])

    def check(self) -> None:
        """Refuse a place that holds anything of someone else's."""
        entry = self.location.entry()
        if entry is not None and not entry.is_folder:
            raise InputError(f"{self.location} is a file. Give a new or empty folder as DEST.")
        names = {c.name for c in self.location.children() if not _HARMLESS.fullmatch(c.name)}
        versions = sorted(n for n in names if re.fullmatch(VERSION, n))
        if COMMIT not in names and versions and self._has_lost_commit(versions[0]):
            raise InputError(
                f"{self.location} holds {listed(versions)}, but its {COMMIT} is missing. Restore "
                "it, or use a new DEST: a version's model.npz serves as `model`."
            )
        if WORK in names or (COMMIT in names and Version.find(self.location)):
            names -= {WORK, COMMIT, "latest", *versions}
            names = {
                n
                for n in names
                if not (n.endswith(PARTIAL_SUFFIX) or re.fullmatch(SHARED_TABLE, n))
            }
        if names:
            raise InputError(
                f"{self.location} holds files that dpca did not write: {listed(sorted(names), 5)}. "
                "Give a new or empty folder as DEST."
            )

    def _has_lost_commit(self, version: str) -> bool:
        """Tell whether `version` is dpca's, and no commit explains why latest.json is missing."""
        is_under_way = self.is_committing() or migrate.has_old_drafts(self.location)
        is_ours = (self.location / version / RUN).entry() is not None
        return is_ours and not (is_under_way or (self.location / COMMIT).entry())

    def is_committing(self) -> bool:
        """Tell whether a run has begun a commit, and not finished it."""
        return self.drafts.is_committing() or migrate.has_old_journal(self.location)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and finish any commit that a killed one began."""
        location: Any = self.location
        existed = location.is_remote or location.entry() is not None
        was_empty = not location.children()
        began = time.monotonic()
        hold = lease if location.is_remote else file_lock
        with hold(location, self._work / "lock") as confirm:  # type: ignore[arg-type]
            self.drafts = Drafts(location, confirm)
            try:
                self._take_over()
                yield
            except HeldError:
                with suppress(DpcaError):
                    self.drop_drafts()
                raise
            except (InputError, AccuracyError, SourceChangedError) as error:
                confirm()  # a run that took over, and with that the draft, is the likelier cause
                # A quick refusal leaves no trace. After long work, what was saved is kept.
                is_cheap = was_empty and time.monotonic() - began < _CHEAP_SECONDS
                is_futile = is_cheap or not isinstance(error, InputError)
                with suppress(DpcaError):
                    if is_futile and not self.is_committing():
                        self._abandon(everything=is_cheap, folder_too=is_cheap and not existed)
                raise
            finally:
                self._tidy_up()

    def _take_over(self) -> None:
        has_finished_one = self.drafts.take_over()
        has_finished_one |= migrate.finish_old_commit(self.drafts)
        migrate.remove_old_drafts(self.location)
        if has_finished_one:
            self.drop_drafts()
        self._mend_link()
        self._clear(self.scratch.parent)
        self.probe_file.write(self.attempt.encode())

    def _tidy_up(self) -> None:
        with suppress(DpcaError):
            self.scratch.remove()  # it may be a copy of rows
        if not self.location.is_remote:
            for folder in ("staged", "drafts", "progress", "held"):
                with suppress(OSError):  # only if it is empty
                    os.rmdir((self._work / folder).path)

    def commit(self, draft: DraftFolder, commit: Commit, summaries: set[str] | None = None) -> None:
        """Publish `draft`. If `summaries` are given, no others stay."""
        self.drafts.commit(draft, commit)
        self._mend_link()
        with suppress(BusyError):  # it is published, and the run that took over tidies up
            self.drop_drafts()
            if summaries is not None:
                self.summaries.keep_only(summaries)
            if len(commit.versions) == 1 and any(map(in_table, draft.names)):
                only = Version.open(self.location)
                only.format.remove_leftovers(only, self.drafts.confirm)

    def erase_traces(self) -> None:
        """Remove what others' upkeep of a shared table has left of rows that no version holds."""
        current = Version.open(self.location)
        if len(current.versions) == 1:
            with suppress(BusyError):  # the run that took over does it
                current.format.erase_traces(current, self.drafts.confirm)

    def commit_for(self, version: str, rows: int, keep: int | None) -> Commit:
        """Give the commit that makes `version` current, and keeps so many versions."""
        first = Commit(version=version, rows=rows, versions=[version])
        return (Commit.find(self.location / COMMIT) or first).at(version, rows, keep)

    def amend(self, commit: Commit) -> None:
        """Make a commit that needs no new files, unless it would change nothing."""
        if commit != Commit.find(self.location / COMMIT):
            self.commit(self.drafts.begin("amend", commit.version), commit)

    def _abandon(self, *, everything: bool, folder_too: bool) -> None:
        """Delete the drafts and, if asked, all the saved work and the empty folder."""
        self.drop_drafts()
        if everything:
            (self.summaries.folder if self.location.is_remote else self._work).remove()
        if folder_too:
            with suppress(OSError):
                os.rmdir(self.location.path)

    def drop_drafts(self) -> None:
        self.drafts.drop()
        self._clear(self.progress.folder)

    def _clear(self, folder: Location) -> None:
        if children := folder.children():
            self.drafts.confirm()  # after the listing, so that none is a successor's
            folder.remove_each(children)

    def link_is_current(self, version: str) -> bool:
        """Tell whether the link `latest`, if there is one, points to `version`."""
        path = self._link.path
        if self.location.is_remote or not os.path.lexists(path):
            return True
        return os.path.islink(path) and os.readlink(path) == version

    def _mend_link(self) -> None:
        """On a disk, point the link `latest` to the current version."""
        if self.location.is_remote or not (commit := Commit.find(self.location / COMMIT)):
            return
        link = self._link
        new = self._work / f"latest{PARTIAL_SUFFIX}"
        if os.path.lexists(link.path) and not os.path.islink(link.path):
            self._require_copy(link)
            link.move_to(new)
        if not (link.entry() and self.link_is_current(commit.version)):
            new.remove()
            with suppress(OSError):  # a convenience, where the disk has links
                os.symlink(commit.version, new.path)
                os.replace(new.path, link.path)

    def _require_copy(self, folder: Location) -> None:
        """Refuse a `folder` that is no copy of a version, as a copied link may be."""
        manifest = Manifest.find(folder / MANIFEST)
        names = {e.name for e in folder.files() if not _HARMLESS.fullmatch(e.name.split("/")[-1])}
        names.discard(MANIFEST)
        own = manifest.files if manifest else {}
        has_others = any(name not in own or damaged(folder, name, own[name]) for name in names)
        if not manifest or has_others:
            raise InputError(f"{folder} should be a link to the newest version. Move it away.")
