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
from dpca.runs.decide import Decision
from dpca.runs.job import Run
from dpca.runs.judge import Finding, judge_before_refit, new_rows
from dpca.runs.project import projection_plan
from dpca.settings import WriteSettings
from dpca.sources import digest

_SAMPLED_BLOCKS = 5


def before_work(run: Run, decision: Decision) -> dict[str, Any] | None:
    """If the new rows had to be judged before a refit, the verdict on them."""
    refuse_shrunk(run, decision)
    model = decision.model
    settings = decision.settings
    if model is None or not model.profile_rows:
        if settings.hold_on_drift and (model or run.previous):
            cause = "has no profile of its rows" if model else "has other features"
            monitor().warn(text := f"No rows can be held for drift, since the model {cause}.")
            run.line.add_reason(text)
        return None
    # Good rows that arrive later must not water down those that were held.
    held = run.dest.held_rows.load(_key(run, decision))
    if not (held or settings.hold_on_drift):
        return None
    plan = projection_plan(run, settings, model.n_components)
    if held and run.is_unchanged(held["snapshot"], plan):
        if settings.hold_on_drift:
            raise _held(run, "The rows that were held before are still there.", held["verdict"])
        run.say("The rows that were held before are accepted.")
    if not (settings.hold_on_drift and decision.action == "fit"):
        return None  # projecting them will tell
    if (finding := judge_before_refit(run, model, settings, plan)) is None:
        return None
    hold_if_drifted(run, decision, finding)
    monitor().note(finding.verdict["verdict"])
    return finding.verdict


def hold_if_drifted(run: Run, decision: Decision, finding: Finding) -> None:
    """Slow drift holds nothing: it lies in rows that were accepted."""
    if decision.settings.hold_on_drift and finding.verdict["sudden"]:
        if run.source.fingerprint:
            blamed = [entry for entry in run.snapshot if entry[0] in finding.files]
            held = {"snapshot": blamed or run.snapshot, "verdict": finding.verdict}
            run.dest.held_rows.save(key := _key(run, decision), held)
            run.dest.held_rows.keep_only([key])
        raise _held(run, "The new rows have drifted.", finding.verdict)


def _key(run: Run, decision: Decision) -> str:
    assert decision.model is not None
    published = run.previous and run.previous.record.source.fingerprint
    return digest(published, decision.model.id, run.source.meaning, decision.settings.missing).hex()


def _held(run: Run, finding: str, verdict: Mapping[str, Any]) -> HeldError:
    stays = f", so {run.previous.version} stays as it was" if run.previous else ""
    message = (
        f"Held: nothing was published{stays}. {finding} {verdict['verdict']} Mend or delete those "
        "rows, or accept them by running once with `hold_on_drift=False`."
    )
    return HeldError(message, run.previous, finding, verdict)


def refuse_shrunk(run: Run, decision: Decision) -> None:
    previous = run.previous
    source = run.source
    allowed = decision.settings.max_loss
    if previous is None or (loss := (previous.rows - source.rows) / previous.rows) <= allowed:
        return
    # Reconstructed rows cannot be searched for those of the source, so any loss of them counts.
    are_scores = previous.stem == "scores"
    if not are_scores or _has_published_rows(run, previous.model.n_components, decision.settings):
        enough = min(math.ceil(round(100 * loss, 9)) / 100, 1)
        raise ShrunkError(
            f"Held: {source.label} has shrunk from {previous.rows:,} rows to {source.rows:,}, by "
            f"more than {allowed:.0%}, so {previous.version} stays as it was. Restore the rows, or "
            f"accept the loss by running once with `max_loss={enough:g}`."
        )


def _has_published_rows(run: Run, components: int, settings: WriteSettings) -> bool:
    plan = projection_plan(run, settings, components)
    if new_rows(run, plan) != [0, run.source.rows]:
        return True
    blocks = list(pairwise(plan.edges))
    picked = np.unique(np.linspace(0, len(blocks) - 1, _SAMPLED_BLOCKS).astype(int))
    found = recognize.find(run, settings, plan, [blocks[at] for at in picked])
    return any(sample.has_published_rows for sample in found)
