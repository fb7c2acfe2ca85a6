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
from dpca.planner import Plan
from dpca.settings import TransformSettings
from dpca.stages import reuse
from dpca.stages.projecting import Projection, check_scores, output_format, project
from dpca.stages.publishing import publish
from dpca.stages.session import Session
from dpca.storage import Location
from dpca.store.destination import Destination, check_apart
from dpca.store.result import Result
from dpca.store.writer import writer_type


@contextmanager
def writing(session: Session, location: Location, settings: TransformSettings) -> Iterator[Job]:
    dest, source = Destination(location), session.source
    check_apart(source.location, location)
    dest.check()
    writer_type(output_format(source, settings)).check(source, settings.vector_column)
    session.context.shelf, session.witnesses["DEST"] = dest.summaries, dest.witness
    # The workers stop before the destination is let go.
    with dest.held(), closing(session.context.executor):
        try:
            yield Job(session, dest, settings)
        except InputError:
            session.check_source()  # a writer at work is the likelier cause
            raise


class Job:
    def __init__(self, session: Session, dest: Destination, settings: TransformSettings) -> None:
        self._session, self._dest, self._settings = session, dest, settings
        self.previous = Result.find(dest.location)

    def project_with(self, model: Model) -> Projection | Result:
        """Project with a kept model: only the new rows if that is enough.

        With no new rows, the result is the previous version.
        """
        session, source, base = self._session, self._session.source, self.previous
        if base and not reuse.scores_stand(source, self._settings, model, base):
            base = None
        if base and base.run["source"]["fingerprint"] == source.fingerprint:
            return _up_to_date(base)
        plan = session.context.plan(None, model.n_components)
        if base and not (
            session.holds(old := base.manifest["source"], plan) and source.put_first(old)
        ):
            monitor().note(
                f"Rows of {base.version} have changed or moved, so all are projected anew."
            )
            base = None
        if base and base.rows == source.rows:
            return _up_to_date(base)
        if base:
            monitor().note(
                f"Appending {counted(source.rows - base.rows, 'row')} to {base.version}."
            )
        plan = replace(plan, layout=source.layout)
        session.begin(plan)
        return self.project(model, plan, is_own_fit=False, base=base)

    def project(
        self, model: Model, plan: Plan, *, is_own_fit: bool, base: Result | None = None
    ) -> Projection:
        arguments = (
            self._session.context,
            self._settings,
            self._dest,
            model,
            plan,
            is_own_fit,
            base,
        )
        return self._session.stage("Project", partial(project, *arguments))

    def publish(self, projection: Projection, **facts: Any) -> Result:
        """Check the draft, and commit it. `facts` join the record of the run."""
        session = self._session
        facts |= {
            "checks": session.stage("Check", partial(self._check, projection)),
            "seconds": session.seconds,
        }
        arguments = (session.context, self._settings, self._dest, projection, session.mark, facts)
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
