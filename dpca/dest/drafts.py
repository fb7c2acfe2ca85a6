"""Drafts, and the commit that makes one the newest version.

A run that has lost its lease may wake at any line, and must then change nothing that readers see:

- No two attempts share a draft, and a run writes nowhere else.
- Its journal is written only if there is none. Whoever takes over writes a void one first.
- Publishing only moves files out of the draft, latest.json last. Whoever takes over finishes those
  moves before anything else, so that a late one finds nothing to move.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dpca.dest.records import COMMIT, MANIFEST, VERSION, Commit, Journal, Manifest, Owned, Record
from dpca.errors import BusyError
from dpca.fs import Location

WORK = ".dpca"
_JOURNAL = "journal.json"
_DRAFTS_KEPT = 2
"""A run that refits on drift has two: the append that showed it, and the refit."""


@dataclass
class Draft:
    """Where the files of a version, or of an append to it, are written before they count."""

    name: str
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

    @property
    def _folder(self) -> Location:
        return self.dest / WORK / "drafts"

    def _names(self) -> list[str]:
        """Oldest first. They are listed before the hold is confirmed, so none is a successor's."""
        names = [c.name for c in self._folder.children() if re.match(r"\d+-", c.name)]
        self.confirm()
        return sorted(names)

    def begin(self, job: str, append_to: str | None) -> Draft:
        """A new draft, with whatever earlier attempts at `job` wrote."""
        numbers = [int(c.name[1:]) for c in self.dest.children() if re.fullmatch(VERSION, c.name)]
        earlier = self._names()
        turn = int(earlier[-1].partition("-")[0]) + 1 if earlier else 0
        name = f"{turn:09}-{job}-{uuid.uuid4().hex}"
        folder = self._folder / name / "files"
        for old in reversed([old for old in earlier if f"-{job}-" in old]):
            if not (folder.entry() and not folder.is_remote):
                (self._folder / old / "files").move_to(folder)
        others = [old for old in earlier if f"-{job}-" not in old]
        for old in set(earlier) - set(others[1 - _DRAFTS_KEPT :]):
            (self._folder / old).remove()
        return Draft(name, folder, append_to or f"v{max(numbers, default=0) + 1}", bool(append_to))

    def commit(self, draft: Draft, rows: int, keep: int | None) -> None:
        """Once the journal is written the commit is certain: this run or the next finishes it."""
        home = self._folder / draft.name
        if Journal.find(home / _JOURNAL) is None:  # else this is a retry
            last = Commit.find(self.dest / COMMIT)
            versions = list(dict.fromkeys([*(last.versions if last else ()), draft.version]))
            kept = versions[-(keep or len(versions)) :]
            commit = Commit(version=draft.version, rows=rows, versions=kept)
            ends = [f"/{name}" for name in draft.files] if draft.is_append else [""]
            moves = [[f"{WORK}/drafts/{draft.name}/files{e}", draft.version + e] for e in ends]
            (home / COMMIT).write(commit.to_bytes())
            home.flush()
            self.confirm()
            journal = Journal(moves=moves, commit=commit.plain(), prune=versions[: -len(kept)])
            if not (home / _JOURNAL).create(journal.to_bytes()):
                self.confirm()
        try:
            self.confirm()
            self._finish(home)
            self.confirm()
        except BusyError:
            raise BusyError(
                f"Another dpca run took over {self.dest} while this one was stalled in its commit, "
                "which the other completes or cancels. Let it finish."
            ) from None

    def is_committing(self) -> bool:
        homes = [self._folder / name for name in self._names()]
        is_begun = any((home / _JOURNAL).entry() and (home / COMMIT).entry() for home in homes)
        return is_begun or (self.dest / WORK / _JOURNAL).entry() is not None

    def take_over(self) -> None:
        """Finish each commit that an earlier run began, and rule out those that it did not."""
        self._upgrade()
        void = Journal(moves=[], commit=None, prune=[]).to_bytes()
        for home in (self._folder / name for name in self._names()):
            if (home / COMMIT).entry():
                (home / _JOURNAL).create(void)
            self._finish(home)

    def _finish(self, home: Location) -> None:
        if (journal := Journal.find(home / _JOURNAL)) is None:
            return
        if journal.commit is None:
            (home / COMMIT).remove()
        elif Commit.find(home / COMMIT):
            self._move(journal)
            (home / COMMIT).move_to(self.dest / COMMIT)
        self._prune(journal)

    def _move(self, journal: Journal) -> None:
        for old, new in journal.moves:
            (self.dest / old).move_to(self.dest / new)

    def _prune(self, journal: Journal) -> None:
        """Delete the files that dpca wrote, and the folders that this leaves empty."""
        commit = Commit.find(self.dest / COMMIT)
        for folder in (self.dest / v for v in journal.prune if commit and v not in commit.versions):
            manifest = Manifest.find(folder / MANIFEST)
            present = {entry.name for entry in folder.files()}
            for name in [*manifest.files, MANIFEST] if manifest else ():
                if name in present:
                    (folder / name).remove()
            for path, _, _ in () if folder.is_remote else os.walk(folder.path, topdown=False):
                with suppress(OSError):
                    os.rmdir(path)

    def drop(self) -> None:
        for name in self._names():
            (self._folder / name).remove()

    def _upgrade(self) -> None:
        """Before 0.3 a DEST had one journal, and one list of drafts."""
        work = self.dest / WORK
        journal, listed = Journal.find(work / _JOURNAL), _OldDrafts.find(work / "drafts.json")
        if journal and journal.commit:
            self._move(journal)
            (self.dest / COMMIT).write_json(journal.commit)
            self._prune(journal)
        if journal or listed:
            commit = Commit.find(self.dest / COMMIT)
            for draft in listed.drafts.values() if listed else ():
                if (folder := draft.get("folder")) and not (
                    commit and folder.partition("/")[0] in commit.versions
                ):
                    (self.dest / folder).remove()
            (work / "drafts.json").remove()
            (work / _JOURNAL).remove()


class _OldDrafts(Record):
    KIND = "drafts"
    drafts: dict[str, dict[str, Owned]]
