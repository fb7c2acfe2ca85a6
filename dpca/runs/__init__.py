"""The story of a run: open the source, decide, fit, project, check, publish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dpca.dest.destination import Destination, check_apart
from dpca.dest.records import FitRecord
from dpca.dest.run_log import LogEntry
from dpca.dest.version import Version
from dpca.drift import profile
from dpca.errors import AccuracyError
from dpca.fs import Location
from dpca.model import Projection, files
from dpca.monitor import monitor
from dpca.runs import fit as fitting
from dpca.runs import project as projecting
from dpca.runs import screen
from dpca.runs.changes import decision_for, last_of
from dpca.runs.check import check
from dpca.runs.decide import Decision, expected, inherited
from dpca.runs.flagging import project_with_flags
from dpca.runs.job import Run
from dpca.runs.publish import publish
from dpca.runs.reconstruct import open_scores_or_rows
from dpca.settings import (
    FitSettings,
    ReconstructSettings,
    Settings,
    TransformSettings,
    WriteSettings,
)
from dpca.solvers import Shortfall, with_sample
from dpca.sources import Source, open_source


def reduce(data: Any, dest: Location, settings: Settings, line: LogEntry) -> Version:
    """Fit unless the last model still stands, project the rows that need it, and publish."""
    with (
        Run(partial(open_for, data, dest, settings), settings) as run,
        run.holding(dest, settings, "scores", line),
    ):
        decision = _decided(run, settings, None)
        if decision.action == "up to date":
            return _unchanged(run, decision)
        verdict = screen.before_work(run, decision)
        if decision.action == "fit":
            return _refit(run, decision, verdict)
        assert run.previous is not None
        projected = _project_unless_held(run, decision)
        verdict = projected.drift
        if decision.may_refit and verdict and verdict["drifted"]:
            monitor().note(reason := f"{verdict['verdict']} Refitting.")
            refit = replace(
                decision, action="fit", reason=reason, same_scores=False, kept=None, is_judged=False
            )
            return _refit(run, refit, verdict)
        checks = check(run, projected)
        fit = run.previous.record.fit
        if fit and decision.fits_the_same:
            fit = fit.model_copy(update={"fingerprint": run.source.fingerprint})
        return publish(run, decision, projected, checks=checks, fit=fit)


def _project_unless_held(run: Run, decision: Decision) -> projecting.Projected:
    projected = projecting.project_with_kept_model(run, decision)
    if finding := projected.finding:
        run.line.add(verdict=finding.verdict["verdict"])
        screen.hold_if_drifted(run, decision, finding)
    return projected


def _unchanged(run: Run, decision: Decision) -> Version:
    """Publish nothing, but still delete what `keep_versions` does not keep."""
    current = run.previous
    assert current is not None
    if keep := decision.settings.keep_versions:
        commit = run.dest.commit_for(current.version, current.rows, keep)
        run.dest.amend(commit)
        run.dest.drop_drafts()
        current = replace(current, versions=tuple(commit.versions))
        if keep == 1:
            run.dest.erase_traces()
    call = {
        "action": decision.action,
        "reason": decision.reason,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "passes": run.passes.count,
        "rows_read": {"fit": 0, "scores": 0},
        "seconds": dict(run.seconds),
        "scores": current.run["scores"] | {"rows_added": 0},
    }
    return run.ended("up to date", replace(current, call=call))


def _refit(run: Run, decision: Decision, verdict: dict[str, Any] | None) -> Version:
    """`verdict` is that of the last model on the new rows, if they were judged."""
    earlier = decision.model
    settings = decision.settings
    facts = {"drift_before_refit": verdict} if verdict else {}
    run.line.add(verdict=verdict and verdict["verdict"])

    def project_and_publish(fit: fitting.Fit) -> Version:
        model = fit.model
        plan = fit.solver.plan
        selection = fit.solver.selection

        def project(model: Projection) -> projecting.Projected:
            return projecting.project(run, replace(decision, model=model), plan, selection)

        is_flagged = settings.anomaly
        projected = (
            project_with_flags(run, model, fit.solver, project) if is_flagged else project(model)
        )
        try:
            checks = check(run, projected, fit.solver)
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
            matching=selection.matching,
            population=projected.written.tally.measured.of_population(model),
        )
        change = earlier and profile.turning(earlier, model)
        return publish(run, decision, projected, checks=checks, fit=record, change=change, **facts)

    return fitting.fit(run, settings, project_and_publish, earlier, decision.needs)


def fit_only(data: Any, file: Location | None, settings: FitSettings) -> Projection:
    """Fit, and save the model if there is a `file` for it."""
    with Run(partial(open_source, data, settings), settings) as run:
        if file is not None:
            check_apart(run.source.location, file)
            files.replaceable_model(file)
        model = fitting.fit(
            run, settings, lambda fit: with_sample(fit.model, fit.statistics), samples=4
        )
        run.stage("Check", run.check_source)
        if file is not None and (backup := run.stage("Save", partial(files.save, model, file))):
            monitor().note(f"The model that was at {file} is now {backup}.")
        return model


def transform(
    data: Any, dest: Location, model: Projection, settings: TransformSettings, line: LogEntry
) -> Version:
    """Project the rows that need it with a given model, and publish."""

    def project(run: Run, decision: Decision) -> projecting.Projected:
        screen.before_work(run, decision)
        return _project_unless_held(run, decision)

    model = _unless_pinned(model, dest)
    remembered = Destination(dest).remembered
    settings = settings.parse(model.transform_defaults, settings.given())
    opening = partial(open_source, data, settings, model.expected, remembered)
    return _with_model(opening, dest, model, settings, "scores", project, line)


def reconstruct(
    data: Any, dest: Location, model: Projection, settings: ReconstructSettings, line: LogEntry
) -> Version:
    """Publish the rows that scores stand for, or what the model makes of raw rows."""
    model = _unless_pinned(model, dest)
    settings = settings.parse({"missing": model.missing}, settings.given())
    opening = partial(open_scores_or_rows, data, model, settings)

    def write(run: Run, decision: Decision) -> projecting.Projected:
        screen.refuse_shrunk(run, decision)
        return projecting.reconstruct(run, decision)

    return _with_model(opening, dest, model, settings, "reconstructed", write, line)


def _unless_pinned(model: Projection, dest: Location) -> Projection:
    current = Version.find(dest)
    return current.model if current and current.pinned else model


def _with_model(
    opening: Callable[[], Source],
    dest: Location,
    model: Projection,
    settings: WriteSettings,
    stem: str,
    write: Callable[[Run, Decision], projecting.Projected],
    line: LogEntry,
) -> Version:
    with Run(opening, settings) as run, run.holding(dest, settings, stem, line):
        decision = _decided(run, settings, model)
        if decision.action == "up to date":
            return _unchanged(run, decision)
        projected = write(run, decision)
        return publish(run, decision, projected, checks=check(run, projected))


def open_for(data: Any, dest: Location | None, settings: Settings) -> Source:
    """The source of a `reduce` into `dest`."""
    last = last_of(Version.find(dest)) if dest else None
    remembered = Destination(dest).remembered if dest else dict
    settings = inherited(last, settings)
    return open_source(data, settings, expected(last, settings), remembered)


def _decided(run: Run, settings: WriteSettings, model: Projection | None) -> Decision:
    decision = decision_for(run, settings, model)
    run.line.add(reason=decision.reason if run.previous else "The first run.")
    if run.previous:
        unless = ", unless the new rows have drifted" * getattr(settings, "hold_on_drift", False)
        monitor().note(decision.reason + f" Refitting{unless}." * (decision.action == "fit"))
    return decision
