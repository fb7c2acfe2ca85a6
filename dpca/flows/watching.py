"""A run as Prefect sees it: tasks, logs, progress, artifacts and events."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from prefect import Task, get_run_logger
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event
from prefect.exceptions import PrefectException

from dpca.dest.run_log import log_records
from dpca.errors import DpcaError, StorageError
from dpca.fs import Location
from dpca.monitor import Monitor, monitor, throttled
from dpca.result import Result, version_of

T = TypeVar("T")

DRIFT_EVENT = "dpca.drift.detected"
RETRY_SECONDS = [5.0, 30.0, 120.0]
_PROGRESS_SECONDS = 5
_RUNS_SHOWN = 10


def _may_pass(task: object, run: object, state: Any) -> bool:
    """Tell Prefect whether a stage's failure is worth a retry."""
    return isinstance(state.result(raise_on_failure=False), StorageError)


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """Go on if Prefect does not take `what`, since what is only shown is not worth a job."""
    try:
        yield
    except (httpx.HTTPError, PrefectException) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        monitor().note(f"Prefect did not take {what}, and the run goes on: {reason}")


class FlowMonitor(Monitor):
    """This makes each stage a task, and passes everything on to whoever was already watching."""

    def __init__(self, outer: Monitor) -> None:
        self._outer = outer
        self._shows_progress = True

    def stage(self, name: str, work: Callable[[], T]) -> T:
        values: list[T] = []

        def stage() -> None:
            # Nothing goes in or out through Prefect, which would copy and search it.
            values.append(self._outer.stage(name, work))

        task: Any = Task(
            stage,
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_SECONDS),
            retry_delay_seconds=RETRY_SECONDS,
            retry_condition_fn=_may_pass,
        )
        task.task_key = f"dpca.{name.lower()}"
        task()
        return values[-1]

    def note(self, text: str) -> None:
        get_run_logger().info("%s", text)
        self._outer.note(text)

    def warn(self, text: str) -> None:
        get_run_logger().warning("%s", text)
        self._outer.warn(text)

    @contextmanager
    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> Iterator[Callable[[int], None]]:
        artifact = self._show(create_progress_artifact, 0, description=label)
        show = throttled(total, unit, _PROGRESS_SECONDS, partial(self._update, artifact))
        with self._outer.progress(label, total, unit) as advance_outer:

            def advance(amount: int) -> None:
                advance_outer(amount)
                show(amount)

            yield advance
        self._update(artifact, 1, "")

    def _update(self, artifact: Any, share: float, _: str) -> None:
        self._show(update_progress_artifact, artifact, 100 * share)

    def _show(self, request: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Send an update, unless one has failed: Prefect's client may retry each for a minute."""
        if self._shows_progress:
            with _optional("the progress"):
                return request(*arguments, **keywords)
            self._shows_progress = False
        return None


def announce(result: Result) -> None:
    """Show a new result as artifacts, and its drift as an event."""
    model = result.model
    columns = (
        model.component_names,
        model.explained_variance,
        model.explained_variance_ratio,
        model.cumulative_ratio,
    )
    rows = [
        {
            "component": name,
            "variance": f"{variance:.6g}",
            "contribution": f"{share:.2%}",
            "cumulative": f"{so_far:.2%}",
        }
        for name, variance, share, so_far in zip(*columns, strict=True)
    ]
    with _optional("the table of components"):
        create_table_artifact(rows, "dpca-contributions", f"Components of {result.version}")
    if drift := result.drift or result.run.get("drift_before_refit"):
        announce_drift(version_of(result).location.parent, result.version, drift, is_held=False)


def announce_drift(
    dest: Location, version: str | None, drift: Mapping[str, Any], *, is_held: bool
) -> None:
    """Show a verdict as an artifact and, if the rows have drifted, emit an event."""
    # A table, since Markdown would interpret the names of the user's columns.
    with _optional("the verdict on drift"):
        title = "Drift" if drift["drifted"] else "No drift"
        if is_held:
            title = "Held for drift"
        create_table_artifact([{"verdict": drift["verdict"]}], "dpca-drift", title)
    if drift["drifted"]:
        resource = {
            "prefect.resource.id": f"dpca.dest.{dest.canonical}",
            "prefect.resource.name": str(dest),
        }
        emit_event(DRIFT_EVENT, resource, payload={"version": version, "held": is_held, **drift})


def show_history(dest: Location) -> None:
    """Show the last runs on `dest` as an artifact."""
    with suppress(DpcaError), _optional("the history"):
        rows = [
            {
                "started": line.started,
                "outcome": line.outcome,
                **line.model_dump(include={"source_version", "source_rows", "version", "seconds"}),
                "model": (line.model or "")[:8],
                "why": " ".join(filter(None, (line.reason, line.verdict))),
            }
            for line in reversed(log_records(dest, _RUNS_SHOWN))
        ]
        if rows:
            create_table_artifact(rows, "dpca-history", "The last runs, newest first")
