"""What stops a run before it publishes: a source that has shrunk, and rows that have drifted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from dpca.errors import HeldError, ShrunkError
from dpca.monitor import monitor
from dpca.runs import recognize
from dpca.runs.changes import SourceDiff
from dpca.runs.decide import Decision
from dpca.runs.job import AnyJob, ScoringJob
from dpca.runs.judge import Finding, judge_before_refit
from dpca.sources import digest

_SAMPLED_BLOCKS = 5


def screen(job: ScoringJob, changes: SourceDiff, decision: Decision) -> dict[str, Any] | None:
    """Stop the run if its rows must not be published, as far as that can be told before the work.

    A refit that may be held must judge the new rows first. Then this gives the verdict on them.
    """
    refuse_shrunk(job, changes)
    model = decision.model
    may_hold = job.settings.hold_on_drift
    if model is None or not model.profile_rows:
        if may_hold and (model or job.previous):
            cause = "has no profile of its rows" if model else "has other features"
            text = f"No rows can be held for drift, since the model {cause}."
            monitor().warn(text)
            job.log.add_reason(text)
        return None

    # Good rows that arrive later must not water down those that were held.
    held = job.dest.held_rows.load(_key_of_hold(job, decision))
    if held and job.passes.guard.still_has(held["snapshot"], job.plan_for(model.n_components)):
        if may_hold:
            raise _held(job, "The rows that were held before are still there.", held["verdict"])
        job.say("The rows that were held before are accepted.")

    if not (may_hold and decision.action == "fit"):
        return None  # projecting the rows will tell
    finding = judge_before_refit(job, changes, model)
    if finding is None:
        return None
    hold_if_drifted(job, decision, finding)
    monitor().note(finding.verdict["verdict"])
    return finding.verdict


def hold_if_drifted(job: ScoringJob, decision: Decision, finding: Finding | None) -> None:
    """Hold the run for sudden drift, if it asks for that. Slow drift lies in accepted rows."""
    if finding is None:
        return
    job.log.add(verdict=finding.verdict["verdict"])
    if not (job.settings.hold_on_drift and finding.verdict["sudden"]):
        return
    if job.source.fingerprint:
        snapshot = job.passes.guard.snapshot
        blamed = [entry for entry in snapshot if entry[0] in finding.files]
        key = _key_of_hold(job, decision)
        job.dest.held_rows.save(key, {"snapshot": blamed or snapshot, "verdict": finding.verdict})
        job.dest.held_rows.keep_only([key])
    raise _held(job, "The new rows have drifted.", finding.verdict)


def _key_of_hold(job: ScoringJob, decision: Decision) -> str:
    """Name a hold by all that it rests on, so that it lapses when any of that changes."""
    assert decision.model is not None
    published = job.previous and job.previous.record.source.fingerprint
    return digest(published, decision.model.id, job.source.meaning, job.settings.missing).hex()


def _held(job: ScoringJob, cause: str, verdict: Mapping[str, Any]) -> HeldError:
    stays = f", so {job.previous.version} stays as it was" if job.previous else ""
    message = (
        f"Held: nothing was published{stays}. {cause} {verdict['verdict']} Mend or delete those "
        "rows, or accept them by running once with `hold_on_drift=False`."
    )
    return HeldError(message, job.previous, cause, verdict)


def refuse_shrunk(job: AnyJob, changes: SourceDiff) -> None:
    """Stop the run if its source has lost too many rows. A source of other rows is no loss."""
    previous = job.previous
    if previous is None:
        return
    allowed = job.settings.max_loss
    loss = -changes.rows_gained / previous.rows
    if loss <= allowed:
        return
    # Reconstructed rows cannot be searched for those of the source, so any loss of them counts.
    if previous.stem == "scores" and not _has_published_rows(job, changes):
        return
    enough = min(math.ceil(round(100 * loss, 9)) / 100, 1)
    raise ShrunkError(
        f"Held: {job.source.label} has shrunk from {previous.rows:,} rows to {job.source.rows:,}, "
        f"by more than {allowed:.0%}, so {previous.version} stays as it was. Restore the rows, or "
        f"accept the loss by running once with `max_loss={enough:g}`."
    )


def _has_published_rows(job: AnyJob, changes: SourceDiff) -> bool:
    """Tell whether some rows are the previous version's, by their files or else by their scores."""
    assert job.previous is not None
    if changes.new_rows != job.source.all_rows:
        return True
    plan = job.plan_for(job.previous.model.n_components)
    blocks = list(pairwise(plan.edges))
    picked = np.unique(np.linspace(0, len(blocks) - 1, _SAMPLED_BLOCKS).astype(int))
    samples = recognize.find(job, plan, [blocks[index] for index in picked])
    return any(sample.has_published_rows for sample in samples)
