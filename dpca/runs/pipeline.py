"""The story of a run: compare, decide, screen, fit, project, check, publish."""

from __future__ import annotations

from dataclasses import replace

from dpca.dest.version import Version
from dpca.model import Model
from dpca.monitor import monitor
from dpca.runs.changes import SourceDiff
from dpca.runs.check import check_new_model, check_rows
from dpca.runs.decide import Decision, decide
from dpca.runs.fit import Fitter
from dpca.runs.job import AnyJob, Job, ScoringJob
from dpca.runs.project import project_with_kept_model, project_with_new_model
from dpca.runs.publish import keep_current, publish
from dpca.runs.reconstruct import write_reconstructed
from dpca.runs.screen import hold_if_drifted, refuse_shrunk, screen
from dpca.settings import ReconstructSettings, Settings


def reduce(job: Job[Settings]) -> Version:
    """Fit unless the previous model still stands, project the rows that need it, and publish."""
    changes = SourceDiff(job)
    decision = decide(job, changes)
    _announce(job, decision)
    if decision.action == "up to date":
        return keep_current(job, decision)
    drift = screen(job, changes, decision)  # it judges the new rows only if a refit may be held

    if decision.action != "fit":
        ordered_job = _in_order_of_scores(job, changes, decision)
        draft = project_with_kept_model(ordered_job, changes, decision)
        hold_if_drifted(ordered_job, decision, draft.finding)
        if not (decision.may_refit and draft.has_drifted):
            return publish(ordered_job, decision, draft, check_rows(ordered_job, draft))
        drift = draft.drift
        decision = decision.refit_for_drift(draft.drift)
        monitor().note(decision.reason)

    decision = replace(decision, drift_before_refit=drift)
    if drift:
        job.log.add(verdict=drift["verdict"])
    fitter = Fitter(job.passes, job.settings, previous=decision.model, fallbacks=decision.fallbacks)
    while True:
        fit = fitter.fit()
        draft = project_with_new_model(job, fit)
        if checks := check_new_model(job, draft, fit.solver):
            return publish(job, decision, draft, checks, fit)
        fitter.distrust_float32()  # this happens once, for in float64 a failed check raises


def transform(job: ScoringJob, model: Model) -> Version:
    """Project the rows that need it with a given model, and publish."""
    changes = SourceDiff(job)
    decision = decide(job, changes, model)
    _announce(job, decision)
    if decision.action == "up to date":
        return keep_current(job, decision)
    screen(job, changes, decision)
    ordered_job = _in_order_of_scores(job, changes, decision)
    draft = project_with_kept_model(ordered_job, changes, decision)
    hold_if_drifted(ordered_job, decision, draft.finding)
    return publish(ordered_job, decision, draft, check_rows(ordered_job, draft))


def reconstruct(job: Job[ReconstructSettings], model: Model) -> Version:
    """Publish the rows that scores stand for, or what the model makes of raw rows."""
    changes = SourceDiff(job)
    decision = decide(job, changes, model)
    _announce(job, decision)
    if decision.action == "up to date":
        return keep_current(job, decision)
    refuse_shrunk(job, changes)
    draft = write_reconstructed(job, model)
    return publish(job, decision, draft, check_rows(job, draft))


def _in_order_of_scores(job: ScoringJob, changes: SourceDiff, decision: Decision) -> ScoringJob:
    """Give the job that reads the rows in the scores' order: for an append, old ones first."""
    if decision.action != "append":
        return job
    assert changes.appendable is not None
    return job.reordered(changes.appendable)


def _announce(job: AnyJob, decision: Decision) -> None:
    """Tell the run log and whoever is watching what the run will do, and why."""
    if job.previous is None:
        job.log.add(reason="The first run.")
        return
    job.log.add(reason=decision.reason)
    if decision.action != "fit":
        monitor().note(decision.reason)
    elif getattr(job.settings, "hold_on_drift", False):
        monitor().note(f"{decision.reason} Refitting, unless the new rows have drifted.")
    else:
        monitor().note(f"{decision.reason} Refitting.")
