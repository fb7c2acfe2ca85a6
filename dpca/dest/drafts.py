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

    def begin(self, job: str, append_to: str | None) -> Draft:
        """A new draft, with whatever earlier attempts at `job` wrote."""
        numbers = [int(c.name[1:]) for c in self.dest.children() if re.fullmatch(VERSION, c.name)]
        earlier = self._homes()
        turn = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 0
        path = f"{WORK}/drafts/{turn:09}-{job}-{uuid.uuid4().hex}/files"
        folder, others = self.dest / path, [home for home in earlier if job not in home.name]
        for home in reversed(earlier):
            if job in home.name and (folder.is_remote or not folder.entry()):
                (home / "files").move_to(folder)
            if home not in others[-1:]:  # a refit on drift follows an append that may be resumed
                home.remove()
        return Draft(path, folder, append_to or f"v{max(numbers, default=0) + 1}", bool(append_to))

    def commit(self, draft: Draft, rows: int, keep: int | None) -> None:
        """Once the journal is written the commit is certain: this run or the next finishes it."""
        home = draft.folder.parent
        if Journal.find(home / _JOURNAL) is None:  # else this is a retry
            last = Commit.find(self.dest / COMMIT)
            versions = list(dict.fromkeys([*(last.versions if last else ()), draft.version]))
            kept = versions[-(keep or len(versions)) :]
            commit = Commit(version=draft.version, rows=rows, versions=kept)
            ends = [f"/{name}" for name in draft.files] if draft.is_append else [""]
            moves = [[draft.path + end, draft.version + end] for end in ends]
            draft.folder.flush()
            (home / COMMIT).write(commit.to_bytes(), durable=True)
            self.confirm()
            journal = Journal(moves=moves, commit=commit.plain(), prune=versions[: -len(kept)])
            if not (home / _JOURNAL).create(journal.to_bytes()):
                self.confirm()
        try:
            self.confirm()
        except BusyError:
            raise BusyError(
                f"Another dpca run took over {self.dest} while this one was stalled in its commit, "
                "which the other completes or cancels. Let it finish."
            ) from None
        self._finish(home)

    def is_committing(self) -> bool:
        is_begun = any((h / _JOURNAL).entry() and (h / COMMIT).entry() for h in self._homes())
        return is_begun or (self.dest / WORK / _JOURNAL).entry() is not None

    def take_over(self) -> bool:
        """Rule out the commits that earlier runs did not begin. True if there was one to finish."""
        self._upgrade()
        void, homes = Journal(moves=[], commit=None, prune=[]), self._homes()
        for home in homes:
            if (home / COMMIT).entry():
                (home / _JOURNAL).create(void.to_bytes())
        return any([self._finish(home) for home in homes])  # noqa: C419

    def _finish(self, home: Location) -> bool:
        if (journal := Journal.find(home / _JOURNAL)) is None:
            return False
        if journal.commit is None:
            (home / COMMIT).remove()
        elif Commit.find(home / COMMIT):
            self._move(journal)
            (home / COMMIT).move_to(self.dest / COMMIT)
        self._prune(journal)
        return journal.commit is not None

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
        for home in self._homes():
            home.remove()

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
