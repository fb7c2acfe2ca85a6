"""The story of a run: open the source, decide, fit, project, check, publish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from dpca.dest.destination import Destination, check_apart
from dpca.dest.records import FitRecord
from dpca.dest.result import Result
from dpca.errors import AccuracyError
from dpca.fs import Location
from dpca.model import Model, drift, replaceable_model
from dpca.monitor import monitor
from dpca.runs import fitting, projecting
from dpca.runs.checking import check
from dpca.runs.deciding import decision_for, last_of
from dpca.runs.decision import Decision, expected
from dpca.runs.inputs import open_scores_or_rows
from dpca.runs.publishing import publish
from dpca.runs.run import Run
from dpca.settings import (
    FitSettings,
    ReconstructSettings,
    Settings,
    TransformSettings,
    WriteSettings,
)
from dpca.solvers import Shortfall, with_profile
from dpca.sources import Expected, Source, open_source


def reduce(data: Any, dest: Location, settings: Settings) -> Result:
    """Fit unless the last model still stands, project the rows that need it, and publish."""
    with (
        Run(partial(open_for, data, dest, settings), settings) as run,
        run.holding(dest, settings, "scores"),
    ):
        decision = _decided(run, settings, None)
        if decision.action == "fit":
            return _refit(run, decision)
        assert run.previous is not None
        if decision.action == "up to date":
            return run.previous
        projection = projecting.project_with_kept_model(run, decision)
        if settings.refit == "on-drift" and (verdict := projection.drift) and verdict["drifted"]:
            monitor().note(reason := f"{verdict['verdict']} Refitting.")
            refit = replace(decision, action="fit", reason=reason, same_scores=False, kept=None)
            return _refit(run, refit, drift_before_refit=verdict)
        checks = check(run, projection)
        return publish(run, decision, projection, checks=checks, fit=run.previous.record.fit)


def _refit(run: Run, decision: Decision, **facts: Any) -> Result:
    earlier, settings = decision.model, decision.settings

    def project_and_publish(fit: fitting.Fit) -> Result:
        projection = projecting.project(run, replace(decision, model=fit.model), fit.solver.plan)
        try:
            checks = check(run, projection, fit.solver)
        except AccuracyError:
            if not fit.solver.float32:
                raise
            raise Shortfall(
                "the scores did not bear out the float32 products", of_float32=True
            ) from None
        record = FitRecord(
            fingerprint=run.source.fingerprint,
            settings=settings.public(),
            needed_float64=fit.needs.float64,
            needed_solver=fit.needs.solver,
        )
        change = earlier and drift.turning(earlier, fit.model)
        return publish(run, decision, projection, checks=checks, fit=record, change=change, **facts)

    return fitting.fit(run, settings, project_and_publish, earlier, decision.needs)


def fit(data: Any, file: Location | None, settings: FitSettings) -> Model:
    """Fit, and save the model if there is a `file` for it."""
    with Run(partial(open_source, data, settings), settings) as run:
        if file is not None:
            check_apart(run.source.location, file)
            replaceable_model(file)
        model = fitting.fit(run, settings, lambda fit: with_profile(fit.model, fit.statistics))
        run.stage("Check", run.check_source)
        if file is not None and (backup := run.stage("Save", partial(model.save, file))):
            monitor().note(f"The model that was at {file} is now {backup}.")
        return model


def transform(data: Any, dest: Location, model: Model, settings: TransformSettings) -> Result:
    """Project the rows that need it with a given model, and publish."""
    opening = partial(
        open_source, data, settings, Expected(model.features), Destination(dest).remembered
    )
    return _with_model(opening, dest, model, settings, "scores", projecting.project_with_kept_model)


def reconstruct(data: Any, dest: Location, model: Model, settings: ReconstructSettings) -> Result:
    """Publish the rows that scores stand for, or what the model makes of raw rows."""
    opening = partial(open_scores_or_rows, data, model, settings)
    return _with_model(opening, dest, model, settings, "reconstructed", projecting.reconstruct)


def _with_model(
    opening: Callable[[], Source],
    dest: Location,
    model: Model,
    settings: WriteSettings,
    stem: str,
    write: Callable[[Run, Decision], projecting.Projected],
) -> Result:
    with Run(opening, settings) as run, run.holding(dest, settings, stem):
        decision = _decided(run, settings, model)
        if run.previous and decision.action == "up to date":
            return run.previous
        projection = write(run, decision)
        return publish(run, decision, projection, checks=check(run, projection))


def open_for(data: Any, dest: Location | None, settings: Settings) -> Source:
    """The source of a `reduce` into `dest`."""
    last = last_of(Result.find(dest)) if dest else None
    remembered = Destination(dest).remembered if dest else dict
    return open_source(data, settings, expected(last, settings), remembered)


def _decided(run: Run, settings: WriteSettings, model: Model | None) -> Decision:
    decision = decision_for(run, settings, model)
    if run.previous:
        monitor().note(decision.reason + " Refitting." * (decision.action == "fit"))
    return decision
