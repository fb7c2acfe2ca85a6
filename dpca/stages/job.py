"""A held destination, and the stages that write to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from dpca.errors import AccuracyError, InputError, counted
from dpca.model import Model
from dpca.monitor import monitor
from dpca.passes.summarizing import without_rows
from dpca.planner import Plan
from dpca.settings import WriteSettings
from dpca.stages import reuse
from dpca.stages.checking import check_scores
from dpca.stages.projecting import Projection, Projector, output_format
from dpca.stages.publishing import publish
from dpca.stages.session import Session
from dpca.storage import Location
from dpca.store.destination import Destination, check_apart
from dpca.store.result import Result
from dpca.store.writer import writer_type


@contextmanager
def writing(
    session: Session, location: Location, settings: WriteSettings, stem: str = "scores"
) -> Iterator[Job]:
    """Hold `location`, for versions that store `stem`: scores, or reconstructed rows."""
    dest, source, context = Destination(location), session.source, session.context
    check_apart(source.location, location)
    dest.check()
    writer_type(output_format(source, settings)).check(source, settings.vector_column)
    context.shelf, context.scratch = dest.summaries, dest.scratch
    session.witnesses["DEST"] = dest.witness
    # The workers stop before the destination is let go.
    with dest.held(), closing(context.executor):
        dest.summaries.upgrade(without_rows)
        dest.progress.upgrade(lambda _: None)
        job = Job(session, dest, settings)
        if job.previous and job.previous.stem != stem:
            raise InputError(
                f"{location} holds {job.previous.values_location.name}, which its readers "
                "expect. Use another DEST."
            )
        try:
            yield job
        except InputError:
            session.check_source()  # a writer at work is the likelier cause
            raise


class Job:
    def __init__(self, session: Session, dest: Destination, settings: WriteSettings) -> None:
        self._session, self._dest, self._settings = session, dest, settings
        self.previous = Result.find(dest.location)
        covered = self.previous and self.previous.run["source"]["fingerprint"]
        self._projector = Projector(session.context, settings, dest, covered)

    def _standing(self, model: Model) -> Result | None:
        """The previous version, if it holds what this run would write for the same rows."""
        previous, source = self.previous, self._session.source
        stands = previous and reuse.scores_stand(source, self._settings, model, previous)
        return previous if stands else None

    def project_with(self, model: Model) -> Projection | Result:
        """Project with a kept model: only the new rows if that is enough.

        With no new rows, the result is the previous version.
        """
        session, source = self._session, self._session.source
        base = standing = self._standing(model)
        if base and base.run["source"]["fingerprint"] == source.fingerprint:
            return _up_to_date(base)
        plan = session.context.plan_writing(model.n_components)
        old = base.manifest["source"] if base else []
        if base and not (session.holds(old, plan) and source.put_first(old)):
            monitor().note(f"Rows of {base.version} have changed, so all are projected anew.")
            base = None
        if base and base.rows == source.rows:
            return _up_to_date(base)
        if base:
            monitor().note(
                f"Appending {counted(source.rows - base.rows, 'row')} to {base.version}."
            )
        plan = replace(plan, layout=source.layout)
        session.begin(plan)
        return self.project(model, plan, "append" if base else "project", standing)

    def project(
        self, model: Model, plan: Plan, action: str, standing: Result | None = None
    ) -> Projection:
        return self._session.stage(
            "Project", partial(self._projector.project, model, plan, action, standing)
        )

    def reconstruct(self, model: Model, from_scores: bool) -> Projection | Result:
        session, base = self._session, self._standing(model)
        is_same_job = base and (base.run["action"] == "reconstruct") == from_scores
        if base and is_same_job and base.run["source"]["fingerprint"] == session.source.fingerprint:
            return _up_to_date(base)
        session.begin(plan := session.context.plan_writing(model.n_features))
        return session.stage(
            "Reconstruct", partial(self._projector.reconstruct, model, plan, from_scores)
        )

    def publish(self, outcome: Projection | Result, **facts: Any) -> Result:
        """Check the draft, and commit it. `facts` join the record of the run."""
        if isinstance(outcome, Result):
            return outcome
        session = self._session
        facts |= {
            "checks": session.stage("Check", partial(self._check, outcome)),
            "seconds": session.seconds,
        }
        arguments = (session.context, self._settings, self._dest, outcome, session.mark, facts)
        return replace(session.stage("Publish", partial(publish, *arguments)), is_new=True)

    def _check(self, projection: Projection) -> dict[str, Any]:
        self._session.check_source()
        try:
            return check_scores(projection, self._session.source)
        except AccuracyError:
            self._dest.summaries.keep_only(())  # they may be what is wrong
            raise


def _up_to_date(result: Result) -> Result:
    monitor().note(f"The source and the settings are unchanged: {result.version} is up to date.")
    return result
