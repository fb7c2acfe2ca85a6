"""Drafts, and the commit that makes one the newest version.

A run that has lost its lease may wake at any line, and must then change nothing that readers see:

- No two attempts share a draft, and a run writes nothing else that readers see.
- Its journal is written only if there is none. Whoever takes over writes a void one first.
- Publishing only moves files out of the draft, latest.json last. Whoever takes over finishes those
  moves before anything else, so that a late one finds nothing to move.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Annotated

from pydantic import Field

from dpca.dest.manifest import present, table_files
from dpca.dest.records import (
    COMMIT,
    MANIFEST,
    RUN,
    VERSION,
    Commit,
    Journal,
    Manifest,
    Record,
    RunRecord,
    Strict,
    VersionName,
    in_table,
)
from dpca.errors import BusyError, DpcaError, InputError
from dpca.fs import Entry, Location

WORK = ".dpca"
_JOURNAL = "journal.json"
OLD_DRAFTS = "drafts.json"


@dataclass
class Draft:
    """Where the files of a version, or of an append to it, are written before they count."""

    path: str
    """Of `folder`, within the DEST."""
    folder: Location
    version: str
    is_append: bool
    files: Sequence[str] = ()
    """Once it is complete: all of them, in the order in which readers may see them."""


@dataclass(frozen=True)
class Drafts:
    dest: Location
    confirm: Callable[[], None] = lambda: None
    """Fails if this run no longer holds `dest`."""

    def _homes(self) -> list[Location]:
        """Oldest first. They are listed before the hold is confirmed, so none is a successor's."""
        folder = self.dest / WORK / "drafts"
        names = [child.name for child in folder.children() if re.match(r"\d+-", child.name)]
        self.confirm()
        return [folder / name for name in sorted(names)]

    def _new_home(self, job: str, earlier: Sequence[Location]) -> str:
        turn = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 0
        return f"{WORK}/drafts/{turn:09}-{job}-{uuid.uuid4().hex}"

    def begin(self, job: str, append_to: str | None) -> Draft:
        """A new draft, with whatever earlier attempts at `job` wrote."""
        numbers = [int(c.name[1:]) for c in self.dest.children() if re.fullmatch(VERSION, c.name)]
        last = Commit.find(self.dest / COMMIT)
        earlier = self._homes()
        path = f"{self._new_home(job, earlier)}/files"
        attempts = [home for home in earlier if f"-{job}-" in home.name]
        others = [home for home in earlier if home not in attempts]
        if attempts:
            (attempts[-1] / "files").move_to(self.dest / path)
        # The newest of another job stays: it may be the append that led to this refit.
        for home in [*attempts, *others[:-1]]:
            home.remove()
        version = append_to or f"v{max([last.highest if last else 0, *numbers]) + 1}"
        return Draft(path, self.dest / path, version, bool(append_to))

    def commit(self, draft: Draft, commit: Commit) -> None:
        last = Commit.find(self.dest / COMMIT)
        pruned = [v for v in (last.versions if last else ()) if v not in commit.versions]
        moves = [
            [f"{draft.path}/{name}", name if in_table(name) else f"{draft.version}/{name}"]
            for name in draft.files
        ]
        if not (draft.is_append or any(map(in_table, draft.files))):
            moves = [[draft.path, draft.version]]
        draft.folder.flush()
        journal = Journal(moves=moves, commit=commit, prune=pruned)
        if not self._publish(draft.folder.parent, journal):
            raise DpcaError(
                f"Files of {draft.folder} were deleted, or someone else has committed to the table "
                f"in {self.dest}, so nothing was published. Run again."
            )

    def _publish(self, home: Location, journal: Journal) -> bool:
        """Once the journal is written the commit is certain: this run or the next finishes it."""
        assert journal.commit is not None
        if (home / _JOURNAL).entry() is None:  # else this is a retry
            (home / COMMIT).write(journal.commit.to_bytes(), durable=True)
            self.confirm()
            if not (home / _JOURNAL).create(journal.to_bytes()):
                self.confirm()
        try:
            self.confirm()
            if not (is_published := self._finish(home)):
                self.confirm()
        except BusyError:
            raise BusyError(
                f"Another dpca run took over {self.dest} while this one was stalled in its commit, "
                "which the other completes or cancels. Let it finish."
            ) from None
        return is_published

    def is_committing(self) -> bool:
        is_begun = any((h / _JOURNAL).entry() and (h / COMMIT).entry() for h in self._homes())
        return is_begun or (self.dest / WORK / _JOURNAL).entry() is not None

    def take_over(self) -> bool:
        """Rule out the commits that earlier runs did not begin. True if there was one to finish."""
        void = Journal(moves=[], commit=None, prune=[])
        homes = self._homes()
        for home in homes:
            if (home / COMMIT).entry():
                (home / _JOURNAL).create(void.to_bytes())
        return any([*map(self._finish, homes), self._upgrade(homes)])

    def _finish(self, home: Location) -> bool:
        if (journal := Journal.find(home / _JOURNAL)) is None:
            return False
        is_pending = journal.commit and Commit.find(home / COMMIT)
        if (
            journal.commit
            and is_pending
            and self._move(journal.moves)
            and self._has_arrived(journal.commit)
        ):
            (home / COMMIT).move_to(self.dest / COMMIT)
        home.remove_each([Entry(COMMIT, False, 0, "")])
        commit = Commit.find(self.dest / COMMIT)
        if commit and (pruned := [v for v in journal.prune if v not in commit.versions]):
            kept = cache(lambda: {n for v in commit.versions for n in _written(self.dest / v)})
            for version in pruned:
                _prune(self.dest / version, kept)
        return commit is not None and commit == journal.commit

    def _move(self, moves: Sequence[Sequence[str]]) -> bool:
        """The data together, then what describes it in order. False if a table refuses it."""
        for is_data, run in groupby(moves, lambda move: not move[1].endswith(".json")):
            for together in [list(run)] if is_data else ([move] for move in run):
                old, new = together[0]
                if is_data or not in_table(new):
                    self.dest.each(lambda m: (self.dest / m[0]).move_to(self.dest / m[1]), together)
                elif not self._enter(old, new, [n for _, n in moves if in_table(n) and n != new]):
                    return False
        return True

    def _enter(self, drafted: str, name: str, added: Sequence[str]) -> bool:
        """A commit joins a table's log only if its files are there, and no other has its number."""
        if (commit := (self.dest / drafted).read()) is None:
            return (self.dest / name).entry() is not None
        found = table_files(self.dest, name)
        if found.keys() >= set(added):
            (self.dest / name).create(commit)
        # Asked last, since a run that took over may have entered it, and pruned those files since.
        if (self.dest / name).read() != commit:
            self.dest.remove_each(found[file] for file in added if file in found)
            return False
        return True

    def _has_arrived(self, commit: Commit) -> bool:
        """A file that someone has deleted from the draft looks as if it had been moved."""
        folder = self.dest / commit.version
        manifest = Manifest.find(folder / MANIFEST)
        run = RunRecord.find(folder / RUN)
        if not (manifest and run and run.scores.rows == commit.rows):
            return False
        return present(folder, manifest.files).keys() >= manifest.files.keys()

    def drop(self) -> None:
        for home in self._homes():
            home.remove()

    def _upgrade(self, homes: Sequence[Location]) -> bool:
        """Before 0.3 a DEST had one journal and one list of drafts, some of them in place."""
        work = self.dest / WORK
        journal = Journal.find(work / _JOURNAL)
        listed = _OldDrafts.find(work / OLD_DRAFTS)
        if journal and journal.commit:
            self._publish(self.dest / self._new_home("upgrade", homes), journal)
            (work / _JOURNAL).remove()
        if listed and (commit := Commit.find(self.dest / COMMIT)):
            folders = {draft.folder for draft in listed.drafts.values()} - {*commit.versions}
            # A version's folder stays until its number is passed, so that none is used twice.
            if all(f[0] != "v" or int(f[1:]) < int(commit.version[1:]) for f in folders):
                for folder in folders:
                    (self.dest / folder).remove()
                (work / OLD_DRAFTS).remove()
        return journal is not None


def _written(version: Location) -> list[str]:
    """The files that dpca wrote, if it can tell."""
    with suppress(InputError):
        return list(Manifest.read(version / MANIFEST).files)
    return []


def _prune(folder: Location, kept: Callable[[], Collection[str]]) -> None:
    """Delete its files but those that are `kept`, and the folders that this leaves empty."""
    written = _written(folder)
    found = present(folder, written)
    shared = [found[n] for n in written if in_table(n) and n in found and n not in kept()]
    folder.parent.remove_each(shared)
    # The manifest goes last, for a rerun needs it.
    for names in ([n for n in written if not in_table(n)], [MANIFEST] * bool(written)):
        folder.remove_each(found[name] for name in names if name in found)
    for partition in () if folder.is_remote else {os.path.dirname(e.name) for e in shared}:
        with suppress(OSError):
            os.removedirs((folder.parent / partition).path)
    for path, _, _ in () if folder.is_remote else os.walk(folder.path, topdown=False):
        with suppress(OSError):
            os.rmdir(path)


class _OldDraft(Strict):
    version: VersionName
    folder: Annotated[str, Field(pattern=rf"^({VERSION}|\.dpca/draft-\w+)$")]


class _OldDrafts(Record):
    KIND = "drafts"
    drafts: dict[str, _OldDraft]
