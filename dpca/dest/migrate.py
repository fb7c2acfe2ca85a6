"""All that brings a DEST of an earlier release up to date.

Beside this, a record may only lack fields that have defaults. A model's own file is upgraded where
it is read, in `model/files.py`, since a model opens without its DEST.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from dpca.dest.records import (
    COMMIT,
    VERSION,
    WORK,
    Commit,
    Journal,
    Record,
    RunRecord,
    Strict,
    VersionName,
)
from dpca.fs import Location
from dpca.model import Model
from dpca.settings import MODEL_OPTIONS

if TYPE_CHECKING:
    from dpca.dest.commit import Drafts
    from dpca.engine import Checkpoints

# Versions of format 1.


def with_settings(model: Model, record: RunRecord) -> Model:
    """Give a model its settings, which format 1 has in run.json."""
    if model.settings is not None or record.fit is None:
        return model
    settings = record.fit.settings
    options = {name: settings.get(name) for name in MODEL_OPTIONS}
    return replace(model, settings=json.dumps(options), missing=settings["missing"])


def shown_columns(record: RunRecord) -> list[str]:
    """List the carried columns of the report's rows, which format 1 names only in run.json."""
    worst = record.worst_rows["squared_error"]
    return list(worst[0].carried) if worst else []


# Saved work of format 1.


def upgrade_saved_work(summaries: Checkpoints, progress: Checkpoints) -> None:
    """Take the source's rows out of old summaries, and drop old progress, which has some."""
    from dpca.solvers.statistics import Statistics, around_mean

    def without_rows(saved: Any) -> Any | None:
        if not isinstance(saved, Statistics):
            return saved
        if saved.shows_rows:
            return None
        return replace(saved.without_sample(), summary=around_mean(saved.summary))

    summaries.upgrade(without_rows)
    progress.upgrade(lambda _: None)


# Before 0.3, a DEST had one journal and one list of drafts, some of which were written in place.


def _untagged(commit: object) -> object:
    if not isinstance(commit, dict):
        return commit
    return {key: value for key, value in commit.items() if key != "format"}


class _OldJournal(Journal):
    commit: Annotated[Commit, BeforeValidator(_untagged)] | None


class _OldDraft(Strict):
    version: VersionName
    folder: Annotated[str, Field(pattern=rf"^({VERSION}|\.dpca/draft-\w+)$")]


class _OldDrafts(Record):
    KIND = "drafts"
    drafts: dict[str, _OldDraft]


def has_old_journal(dest: Location) -> bool:
    """Tell whether an earlier release was stopped in the middle of a commit."""
    return (dest / WORK / "journal.json").entry() is not None


def has_old_drafts(dest: Location) -> bool:
    """Tell whether an earlier release has left drafts, which may look like versions."""
    return (dest / WORK / "drafts.json").entry() is not None


def finish_old_commit(drafts: Drafts) -> bool:
    """Finish an earlier release's commit, if there is one, and tell whether there was."""
    file = drafts.dest / WORK / "journal.json"
    journal = _OldJournal.find(file)
    if journal and journal.commit:
        drafts.adopt(journal)
        file.remove()
    return journal is not None


def remove_old_drafts(dest: Location) -> None:
    """Delete an earlier release's drafts, once no version could be given the number of one."""
    file = dest / WORK / "drafts.json"
    listed = _OldDrafts.find(file)
    commit = listed and Commit.find(dest / COMMIT)
    if not (listed and commit):
        return
    folders = {draft.folder for draft in listed.drafts.values()} - set(commit.versions)
    numbers = [int(folder[1:]) for folder in folders if folder.startswith("v")]
    if all(number < int(commit.version[1:]) for number in numbers):
        for folder in folders:
            (dest / folder).remove()
        file.remove()
