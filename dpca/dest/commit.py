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

from dpca.dest.manifest import present, table_files
from dpca.dest.records import (
    COMMIT,
    MANIFEST,
    RUN,
    VERSION,
    WORK,
    Commit,
    Journal,
    Manifest,
    RunRecord,
    in_table,
)
from dpca.errors import BusyError, DpcaError, InputError
from dpca.fs import Entry, Location

_JOURNAL = "journal.json"


@dataclass
class DraftFolder:
    """This holds the files of a version, or of an append to it, until they count."""

    path: str
    """This is where it lies within the DEST."""
    location: Location
    version: str
    is_append: bool
    names: Sequence[str] = ()
    """Once the draft is complete, these are its files, in the order of their publication.
    """


@dataclass(frozen=True)
class Drafts:
    """This keeps the drafts of a DEST, and commits them.

    Each attempt has a *home*: a folder for its files, commit and journal.
    """

    dest: Location
    confirm: Callable[[], None] = lambda: None
    """This fails if the run no longer holds `dest`."""

    def _homes(self) -> list[Location]:
        """List the homes, oldest first.

        The hold is confirmed after that, so all are earlier runs'.
        """
        folder = self.dest / WORK / "drafts"
        names = [child.name for child in folder.children() if re.match(r"\d+-", child.name)]
        self.confirm()
        return [folder / name for name in sorted(names)]

    def _new_home(self, key: str, earlier: Sequence[Location]) -> str:
        turn = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 0
        return f"{WORK}/drafts/{turn:09}-{key}-{uuid.uuid4().hex}"

    def begin(self, key: str, append_to: str | None) -> DraftFolder:
        """Begin a draft, with whatever earlier attempts at the same `key` have written."""
        numbers = [int(c.name[1:]) for c in self.dest.children() if re.fullmatch(VERSION, c.name)]
        last = Commit.find(self.dest / COMMIT)
        earlier = self._homes()
        path = f"{self._new_home(key, earlier)}/files"
        attempts = [home for home in earlier if f"-{key}-" in home.name]
        others = [home for home in earlier if home not in attempts]
        if attempts:
            (attempts[-1] / "files").move_to(self.dest / path)
        # The newest with another key stays: it may be the append that led to this refit.
        for home in [*attempts, *others[:-1]]:
            home.remove()
        highest = max([last.highest if last else 0, *numbers])
        version = append_to or f"v{highest + 1}"
        return DraftFolder(path, self.dest / path, version, is_append=bool(append_to))

    def commit(self, draft: DraftFolder, commit: Commit) -> None:
        """Publish `draft`, so that `commit` becomes the DEST's latest.json."""
        last = Commit.find(self.dest / COMMIT)
        pruned = [v for v in (last.versions if last else ()) if v not in commit.versions]
        moves = [[draft.path, draft.version]]
        if draft.is_append or any(map(in_table, draft.names)):  # they join files that are there
            moves = [
                [f"{draft.path}/{name}", name if in_table(name) else f"{draft.version}/{name}"]
                for name in draft.names
            ]
        draft.location.flush()
        journal = Journal(moves=moves, commit=commit, prune=pruned)
        if not self._publish(draft.location.parent, journal):
            raise DpcaError(
                f"Files of {draft.location} were deleted, or someone else has committed to the "
                f"table in {self.dest}, so nothing was published. Run again."
            )

    def _publish(self, home: Location, journal: Journal) -> bool:
        """Write the journal and carry it out, and tell whether that published the draft.

        Once the journal is written, the commit is certain: this run or the next finishes it.
        """
        assert journal.commit is not None
        if (home / _JOURNAL).entry() is None:  # else this is a retry
            (home / COMMIT).write(journal.commit.to_bytes(), durable=True)
            self.confirm()
            if not (home / _JOURNAL).create(journal.to_bytes()):
                self.confirm()
        try:
            self.confirm()
            is_published = self._finish(home)
            if not is_published:
                self.confirm()
        except BusyError:
            raise BusyError(
                f"Another dpca run took over {self.dest} while this one was stalled in its commit, "
                "which the other completes or cancels. Let it finish."
            ) from None
        return is_published

    def adopt(self, journal: Journal) -> None:
        """Carry out a journal that was written elsewhere, as if a draft of this run had it."""
        self._publish(self.dest / self._new_home("upgrade", self._homes()), journal)

    def is_committing(self) -> bool:
        """Tell whether a run has begun a commit, and not finished it."""
        return any((home / _JOURNAL).entry() and (home / COMMIT).entry() for home in self._homes())

    def take_over(self) -> bool:
        """Finish the commits that earlier runs began, and rule out others.

        Tell if there was one.
        """
        void = Journal(moves=[], commit=None, prune=[])
        homes = self._homes()
        for home in homes:
            if (home / COMMIT).entry():
                (home / _JOURNAL).create(void.to_bytes())
        finished = [self._finish(home) for home in homes]
        return any(finished)

    def _finish(self, home: Location) -> bool:
        """Carry out the rest of the journal in `home`, and tell whether its commit is current."""
        journal = Journal.find(home / _JOURNAL)
        if journal is None:
            return False
        if journal.commit and Commit.find(home / COMMIT):
            is_complete = self._move(journal.moves) and self._has_arrived(journal.commit)
            if is_complete:
                (home / COMMIT).move_to(self.dest / COMMIT)
        home.remove_each([Entry(COMMIT, False, 0, "")])
        current = Commit.find(self.dest / COMMIT)
        if current is None:
            return False
        kept = cache(lambda: {name for v in current.versions for name in _written(self.dest / v)})
        for version in journal.prune:
            if version not in current.versions:
                _prune(self.dest / version, kept)
        return current == journal.commit

    def _move(self, moves: Sequence[Sequence[str]]) -> bool:
        """Move the data at once, and what describes it in order. Give False if a table refuses."""

        def move(pair: Sequence[str]) -> None:
            old, new = pair
            (self.dest / old).move_to(self.dest / new)

        for is_data, neighbours in groupby(moves, lambda pair: not pair[1].endswith(".json")):
            if is_data:
                self.dest.each(move, list(neighbours))
                continue
            for old, new in neighbours:
                if not in_table(new):
                    move((old, new))
                    continue
                added = [name for _, name in moves if in_table(name) and name != new]
                if not self._enter_in_log(old, new, added):
                    return False
        return True

    def _enter_in_log(self, drafted: str, name: str, added: Sequence[str]) -> bool:
        """Add a commit to a table's log, if its files are there and its number is free."""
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
        """Tell whether the version is whole. A file deleted from the draft looks moved."""
        folder = self.dest / commit.version
        manifest = Manifest.find(folder / MANIFEST)
        run = RunRecord.find(folder / RUN)
        if not (manifest and run and run.scores.rows == commit.rows):
            return False
        return present(folder, manifest.files).keys() >= manifest.files.keys()

    def drop(self) -> None:
        """Delete all drafts."""
        for home in self._homes():
            home.remove()


def _written(version: Location) -> list[str]:
    """List the files that dpca wrote for a version, if its manifest can tell."""
    with suppress(InputError):
        return list(Manifest.read(version / MANIFEST).files)
    return []


def _prune(folder: Location, kept: Callable[[], Collection[str]]) -> None:
    """Delete a version's files but those that are `kept`, and the folders left empty."""
    written = _written(folder)
    found = present(folder, written)
    there = [name for name in written if name in found]
    shared = [found[name] for name in there if in_table(name) and name not in kept()]
    folder.parent.remove_each(shared)
    folder.remove_each(found[name] for name in there if not in_table(name))
    if written and MANIFEST in found:
        folder.remove_each([found[MANIFEST]])  # it goes last, for a rerun needs it
    if folder.is_remote:
        return
    for partition in {os.path.dirname(entry.name) for entry in shared}:
        with suppress(OSError):
            os.removedirs((folder.parent / partition).path)
    for path, _, _ in os.walk(folder.path, topdown=False):
        with suppress(OSError):
            os.rmdir(path)
