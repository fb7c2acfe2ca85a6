"""The story of a run: open, plan, summarize, solve, select, project, check, publish."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from dpca import drift
from dpca.errors import AccuracyError
from dpca.model import Model, replaceable_model
from dpca.monitor import monitor
from dpca.planner import Needs
from dpca.settings import FitSettings, ReconstructSettings, Settings, TransformSettings
from dpca.sources import Expected, open_source
from dpca.stages import reuse
from dpca.stages.inputs import holds_scores, open_scores_or_rows
from dpca.stages.job import Job, writing
from dpca.stages.session import Session, reading
from dpca.storage import Location
from dpca.store.destination import check_apart
from dpca.store.result import Result


def reduce(data: Any, dest: Location, settings: Settings) -> Result:
    """Fit unless the last model still stands, project the rows that need it, and publish."""
    with (
        reading(
            lambda: open_source(data, settings, reuse.expected(dest, settings)), settings
        ) as session,
        writing(session, dest, settings) as job,
    ):
        previous, facts = job.previous, {}
        settings = reuse.inherited(settings, previous)
        earlier = reuse.align(session.source, settings, previous)
        if previous and earlier and reuse.model_stands(session.source, settings, previous):
            outcome = job.project_with(earlier)
            if not (settings.refit == "on-drift" and outcome.drift and outcome.drift["drifted"]):
                return job.publish(outcome, fit=previous.run["fit"])
            monitor().note(f"{outcome.drift['verdict']} Refitting.")
            facts["drift_before_refit"] = outcome.drift
        return _refit(session, job, settings, earlier, reuse.needs(settings, previous), facts)


def _refit(
    session: Session,
    job: Job,
    settings: Settings,
    earlier: Model | None,
    needs: Needs,
    facts: dict[str, Any],
) -> Result:
    fitted = session.fit(settings, earlier, needs)
    needs = needs.after(fitted.first_tried, fitted.plan)
    projection = job.project(fitted.model, fitted.plan, "fit")
    fit = {
        "fingerprint": session.source.fingerprint,
        "settings": settings.public(),
        "needed_float64": needs.float64,
        "needed_solver": needs.solver,
    }
    try:
        return job.publish(
            projection, fit=fit, change=earlier and drift.turning(earlier, fitted.model), **facts
        )
    except AccuracyError:
        if not fitted.plan.single:
            raise
    monitor().note("Changing to float64: the scores did not bear out the float32 products.")
    return _refit(session, job, settings, earlier, replace(needs, float64=True), facts)


def fit(data: Any, file: Location | None, settings: FitSettings) -> Model:
    """Fit, and save the model if there is a `file` for it."""
    with reading(partial(open_source, data, settings), settings) as session:
        if file is not None:
            check_apart(session.source.location, file)
            replaceable_model(file)
        model = session.fit(settings, None, Needs()).model
        session.stage("Check", session.check_source)
        if file is not None and (backup := session.stage("Save", partial(model.save, file))):
            monitor().note(f"The model that was at {file} is now {backup}.")
        return model


def transform(data: Any, dest: Location, model: Model, settings: TransformSettings) -> Result:
    """Project the rows that need it with a given model, and publish."""
    opening = partial(open_source, data, settings, Expected(model.features))
    with reading(opening, settings) as session, writing(session, dest, settings) as job:
        return job.publish(job.project_with(model))


def reconstruct(data: Any, dest: Location, model: Model, settings: ReconstructSettings) -> Result:
    """Publish the rows that scores stand for, or what the model makes of raw rows."""
    opening = partial(open_scores_or_rows, data, model, settings)
    with (
        reading(opening, settings) as session,
        writing(session, dest, settings, "reconstructed") as job,
    ):
        return job.publish(job.reconstruct(model, holds_scores(session.source)))
