"""The story of a run: open, plan, summarize, solve, select, project, check, publish."""

from __future__ import annotations

from functools import partial
from typing import Any

from dpca import drift
from dpca.model import Model, replaceable_model
from dpca.monitor import monitor
from dpca.settings import FitSettings, Settings, TransformSettings
from dpca.stages import reuse
from dpca.stages.job import writing
from dpca.stages.session import reading
from dpca.storage import Location
from dpca.store.destination import check_apart
from dpca.store.result import Result


def reduce(data: Any, dest: Location, settings: Settings) -> Result:
    """Fit unless the last model still stands, project the rows that need it, and publish."""
    with reading(data, settings) as session, writing(session, dest, settings) as job:
        previous, facts = job.previous, {}
        earlier = reuse.align(session.source, settings, previous)
        if previous and earlier and reuse.model_stands(session.source, settings, previous):
            outcome = job.project_with(earlier)
            if isinstance(outcome, Result):
                return outcome
            if not (settings.refit == "on-drift" and outcome.drift and outcome.drift["drifted"]):
                return job.publish(outcome, fit=previous.run["fit"])
            monitor().note(f"{outcome.drift['verdict']} Refitting.")
            facts["drift_before_refit"] = outcome.drift

        fitted = session.fit(settings, earlier)
        projection = job.project(fitted.model, fitted.plan, is_own_fit=True)
        return job.publish(
            projection,
            fit={"fingerprint": session.source.fingerprint, "settings": settings.public()},
            change=earlier and drift.turning(earlier, fitted.model),
            **facts,
        )


def transform(data: Any, dest: Location, model: Model, settings: TransformSettings) -> Result:
    """Project the rows that need it with a given model, and publish."""
    with (
        reading(data, settings, model.features) as session,
        writing(session, dest, settings) as job,
    ):
        outcome = job.project_with(model)
        return outcome if isinstance(outcome, Result) else job.publish(outcome)


def fit(data: Any, file: Location | None, settings: FitSettings) -> Model:
    """Fit, and save the model if there is a `file` for it."""
    with reading(data, settings) as session:
        if file is not None:
            check_apart(session.source.location, file)
            replaceable_model(file)
        model = session.fit(settings, None).model
        session.stage("Check", session.check_source)
        if file is not None and (backup := session.stage("Save", partial(model.save, file))):
            monitor().note(f"The model that was at {file} is now {backup}.")
        return model
