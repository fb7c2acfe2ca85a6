"""A DEST folder: drafts, and the commit that makes one of them the newest version."""

from __future__ import annotations

import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dpca.errors import AccuracyError, DpcaError, InputError, SourceChangedError, listed
from dpca.storage import Location
from dpca.storage.local import PARTIAL_SUFFIX
from dpca.store.locks import file_lock, lease
from dpca.store.manifest import MANIFEST_FORMAT
from dpca.store.result import COMMIT, FORMAT, Result, read_document
from dpca.store.shelf import Shelf

WORK = ".dpca"
_VERSION = re.compile(r"v([1-9]\d*)")
_HARMLESS = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|lost\+found")
"""What systems leave in any folder."""
_CHEAP_SECONDS = 60
_DRAFTS_KEPT = 2
"""A run that refits on drift has two: the append that showed it, and the refit."""


@dataclass
class Draft:
    """Where the files of a version, or of an append to it, are written before they count."""

    folder: Location
    version: str
    is_append: bool
    is_committed: bool = False


def check_apart(source: Location | None, target: Location) -> None:
    """Refuse to write into the source, or around it."""
    if source is None:
        return
    if source.holds(target) or target.holds(source) or source.could_match(target):
        raise InputError(f"{target} overlaps the source, {source}. Write somewhere apart from it.")


class Destination:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._work = location / WORK
        self._claims, self._journal = self._work / "drafts.json", self._work / "journal.json"
        self.summaries = Shelf(self._work / "summaries")
        self.progress = Shelf(self._work / "progress")
        """Tallies of the parts of the drafts that are finished."""
        self.scratch = self._work / "staged"
        self.witness = self._work / "run"
        """Its contents are this run's alone, so a worker that reads them sees this very folder."""
        self._confirm: Callable[[], None] = lambda: None

    def check(self) -> None:
        """Refuse a place that holds anything of someone else's."""
        entry = self.location.entry()
        if entry is not None and not entry.is_folder:
            raise InputError(f"{self.location} is a file. Give a new or empty folder as DEST.")
        names = {c.name for c in self.location.children() if not _HARMLESS.fullmatch(c.name)}
        if WORK in names or (COMMIT in names and Result.find(self.location)):
            names -= {WORK, COMMIT, "latest"}
            names = {n for n in names if not (_VERSION.fullmatch(n) or n.endswith(PARTIAL_SUFFIX))}
        if names:
            raise InputError(
                f"{self.location} holds files that dpca did not write: {listed(sorted(names), 5)}. "
                "Give a new or empty folder as DEST."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and finish any commit that a killed one began."""
        location: Any = self.location
        existed = location.is_remote or location.entry() is not None
        is_first, began = not self.location.children(), time.monotonic()
        hold = lease if location.is_remote else file_lock
        with hold(location, location / WORK / "lock") as self._confirm:
            try:
                self.finish_commit()
                self.scratch.remove()
                self.witness.write(uuid.uuid4().hex.encode())
                yield
            except (InputError, AccuracyError, SourceChangedError) as error:
                with suppress(DpcaError):
                    # A quick refusal leaves no trace. After long work, what was saved is kept.
                    is_cheap = is_first and time.monotonic() - began < _CHEAP_SECONDS
                    if not self.is_committing() and (is_cheap or not isinstance(error, InputError)):
                        self._abandon(everything=is_cheap, folder_too=is_cheap and not existed)
                    self.scratch.remove()
                    self.witness.remove()
                raise
            except BaseException:
                with suppress(DpcaError):  # it is a copy of rows
                    self._confirm()
                    self.scratch.remove()
                raise
            self.witness.remove()

    def _abandon(self, *, everything: bool, folder_too: bool) -> None:
        self._confirm()
        self._drop_drafts()
        if everything:
            (self.summaries.folder if self.location.is_remote else self._work).remove()
        if folder_too:
            with suppress(OSError):
                os.rmdir(self.location.path)

    def _drafts(self) -> dict[str, dict[str, str]]:
        return dict((read_document(self._claims) or {"drafts": {}})["drafts"])

    def draft(self, key: str, append_to: Result | None) -> Draft:
        """The draft of the job `key`, with whatever an earlier attempt at that job wrote."""
        self._confirm()
        drafts = self._drafts()
        if key not in drafts:
            # No folder serves two jobs, since a dead run's worker may still be writing to it.
            names = [child.name for child in self.location.children()]
            names += [draft["folder"] for draft in drafts.values()]
            newest = max((int(m[1]) for n in names if (m := _VERSION.fullmatch(n))), default=0)
            version = append_to.version if append_to else f"v{newest + 1}"
            # An object store cannot rename a folder, so there a new version is written in place.
            in_place = self.location.is_remote and not append_to
            drafts[key] = {
                "version": version,
                "folder": version if in_place else f"{WORK}/draft-{key}",
            }
            for old in list(drafts)[:-_DRAFTS_KEPT]:
                (self.location / drafts.pop(old)["folder"]).remove()
            self._claims.write_json({"format": FORMAT, "drafts": drafts})
        return Draft(self.location / drafts[key]["folder"], drafts[key]["version"], bool(append_to))

    def _drop_drafts(self) -> None:
        published = (read_document(self.location / COMMIT) or {"versions": []})["versions"]
        folders = [d["folder"] for d in self._drafts().values() if d["folder"] not in published]
        for folder in folders:
            (self.location / folder).remove()
        for child in self._work.children():
            if child.name.startswith("draft-") or child.name.endswith(PARTIAL_SUFFIX):
                (self._work / child.name).remove()
        self.progress.folder.remove()
        self.scratch.remove()
        self._claims.remove()

    def commit(self, draft: Draft, names: Sequence[str], rows: int, keep: int | None) -> None:
        """Record the steps that publish `draft`. An append shows its files, `names`, in that order.

        From then on the commit is certain: `finish_commit` takes them, in this run or the next.
        """
        draft.folder.flush()
        self._confirm()
        commit = read_document(self.location / COMMIT) or {"versions": []}
        versions = list(dict.fromkeys([*commit["versions"], draft.version]))
        kept = versions[-(keep or len(versions)) :]
        folder = posixpath.relpath(f"/{draft.folder.path}", f"/{self.location.path}")
        moves = [(f"{folder}/{name}", f"{draft.version}/{name}") for name in names]
        if not draft.is_append:
            moves = [] if folder == draft.version else [(folder, draft.version)]
        commit = {"format": FORMAT, "version": draft.version, "rows": rows, "versions": kept}
        self._journal.write_json(
            {"format": FORMAT, "moves": moves, "commit": commit, "prune": versions[: -len(kept)]}
        )
        draft.is_committed = True

    def is_committing(self) -> bool:
        return self._journal.entry() is not None

    def finish_commit(self) -> None:
        if (journal := read_document(self._journal)) is None:
            return
        for old, new in journal["moves"]:
            if (self.location / old).entry() is not None:
                (self.location / old).move_to(self.location / new)
        self._confirm()
        (self.location / COMMIT).write_json(journal["commit"])
        self._link(journal["commit"]["version"])
        for version in journal["prune"]:
            self._prune(self.location / version)
        self._drop_drafts()
        self._journal.remove()

    def _link(self, version: str) -> None:
        if self.location.is_remote:
            return
        link = self._work / f"latest{PARTIAL_SUFFIX}"
        link.remove()
        with suppress(OSError):  # a convenience, where the disk has links
            os.symlink(version, link.path)
            os.replace(link.path, (self.location / "latest").path)

    def _prune(self, folder: Location) -> None:
        """Delete the files that dpca wrote, and the folders that this leaves empty."""
        manifest = read_document(folder / "manifest.json", MANIFEST_FORMAT) or {"files": {}}
        present = {entry.name for entry in folder.files()}
        for name in [*manifest["files"], "manifest.json"]:
            if name in present:
                (folder / name).remove()
        for path, _, _ in () if folder.is_remote else os.walk(folder.path, topdown=False):
            with suppress(OSError):
                os.rmdir(path)
