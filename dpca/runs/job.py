"""What one run works with, and how it comes by that: opening the source, and taking the DEST."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from dpca.dest import migrate
from dpca.dest.destination import Destination, check_apart
from dpca.dest.formats import output_format
from dpca.dest.formats.base import OutputFormat
from dpca.dest.run_log import LogEntry
from dpca.dest.version import Version
from dpca.engine import Meter, Passes, Plan, executor_for
from dpca.errors import InputError
from dpca.fs import Location
from dpca.model import Model, anomalies
from dpca.monitor import monitor
from dpca.runs.changes import column_changes, under_first_name
from dpca.runs.inherit import expected_schema, inherited
from dpca.settings import ReadSettings, ReconstructSettings, Settings, TransformSettings
from dpca.solvers import plan_projecting
from dpca.sources import Source, open_source
from dpca.sources.source import AS_ID

S = TypeVar("S", bound=TransformSettings | ReconstructSettings)
S_co = TypeVar("S_co", bound=TransformSettings | ReconstructSettings, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Job(Generic[S_co]):
    """A job is the source, the DEST and the settings of one run.

    None of them changes while it lasts.
    """

    passes: Passes
    """This has the source and the workers, and counts what they read."""
    dest: Destination
    previous: Version | None
    """This was the newest version of `dest` when the run took it."""
    settings: S_co
    """These include the options that a kept model hands on."""
    format: OutputFormat
    log: LogEntry

    @property
    def source(self) -> Source:
        return self.passes.source

    def reordered(self, source: Source) -> Job[S_co]:
        """Give the same job on the same rows in another order."""
        if source is self.source:
            return self
        return replace(self, passes=self.passes.reordered(source))

    def plan_for(self, columns: int) -> Plan:
        """Plan a pass that fits nothing, and makes so many `columns` of results."""
        machine = self.passes.executor.machine()
        return plan_projecting(self.source.layout, columns, self.settings, machine)

    def say(self, text: str) -> None:
        """Tell whoever is watching, and the run log."""
        monitor().note(text)
        self.log.add_reason(text)


ScoringJob = Job[TransformSettings]
"""This is a job that writes scores: a `reduce` or a `transform`."""
AnyJob = Job[TransformSettings | ReconstructSettings]


@contextmanager
def reading(opener: Callable[[], Source], settings: ReadSettings) -> Iterator[Passes]:
    """Open a source and describe it to the user. On leaving, stop any workers."""
    meter = Meter()
    with meter.timing("Open"):
        source = monitor().stage("Open", opener)
    for note in source.describe():
        monitor().note(note)
    if set(source.set_aside.values()) - {AS_ID}:
        monitor().warn(
            f"{source.describe_set_aside()} Name the features with `columns` to fit any of them, "
            "or name them in `exclude` to confirm."
        )
    elif source.set_aside:
        monitor().note(source.describe_set_aside())
    with closing(Passes(source, executor_for(settings), meter=meter)) as passes:
        yield passes


def open_for_reduce(data: Any, location: Location | None, settings: Settings) -> Source:
    """Open the source of a `reduce`, with the features that the DEST at `location` has."""
    previous = Version.find(location) if location else None
    remembered = Destination(location).remembered if location else dict
    settings = inherited(previous, settings)
    return open_source(data, settings, expected_schema(previous, settings), remembered)


def opener_for_transform(
    data: Any, location: Location, model: Model, settings: TransformSettings
) -> Callable[[], Source]:
    """Give the function that opens the source of a `transform`."""
    remembered = Destination(location).remembered
    return partial(open_source, data, settings, model.schema.expected, remembered)


def unless_pinned(model: Model, location: Location) -> Model:
    """Give the pinned model of the DEST at `location`, or `model` if none is pinned."""
    current = Version.find(location)
    return current.model if current and current.pinned else model


@contextmanager
def started(
    opener: Callable[[], Source], location: Location, settings: S, log: LogEntry
) -> Iterator[Job[S]]:
    """Open the source, take the DEST at `location`, and give the job."""
    with reading(opener, settings) as opened:
        source = opened.source
        log.add(source_version=source.version, source_rows=source.rows)
        dest = Destination(location)
        results_format = check_dest(dest, source, settings)
        # The workers stop before the DEST is let go.
        with dest.held(), closing(opened.executor):
            migrate.upgrade_saved_work(dest.summaries, dest.progress)
            previous = Version.find(location)
            if previous:
                log.add_current(previous)
            log.write()  # it stays, as unfinished, if the run is killed
            stem = "reconstructed" if isinstance(settings, ReconstructSettings) else "scores"
            if previous and previous.stem != stem:
                raise InputError(
                    f"{location} holds {previous.values_location.name}, which its readers "
                    "expect. Use another DEST."
                )
            dest.remember(source.memo)
            job = job_for(opened, dest, previous, settings, results_format, log, is_held=True)
            with closing(job.passes):
                yield job


def check_dest(
    dest: Destination, source: Source, settings: TransformSettings | ReconstructSettings
) -> OutputFormat:
    """Refuse, before any work, a DEST that this run could not write, and give its format."""
    check_apart(source.location, dest.location)
    dest.check()
    chosen = output_format(settings.format or source.usual_format)
    # A DEST does not turn into a shared table unasked, since its readers expect what it has.
    if chosen.is_shared and not settings.format and (current := Version.find(dest.location)):
        chosen = current.format
    taken = [name for name in source.carried_names if name.casefold() in anomalies.COLUMNS]
    if taken and getattr(settings, "anomaly", False):
        raise InputError(
            f"Column {taken[0]!r} of {source.label} would clash with that of `anomaly`. "
            "Rename it, or choose the columns to carry with `keep`."
        )
    cosine = getattr(settings, "cosine", False)
    chosen.check(source, chosen.vector_column(settings.vector_column, cosine=cosine))
    return chosen


def job_for(
    opened: Passes,
    dest: Destination,
    previous: Version | None,
    settings: S,
    results_format: OutputFormat,
    log: LogEntry,
    *,
    is_held: bool,
) -> Job[S]:
    """Make the job, with its source and settings lined up with the `previous` version.

    Unless the DEST `is_held`, as for `dpca plan`, the job's passes write nothing to it.
    """
    source = opened.source
    if previous:
        previous.check_records()
        _ = previous.is_whole  # this refuses, before any work, a table that cannot be written
        if isinstance(settings, Settings) and not column_changes(source, previous.model):
            source = source.conformed(previous.model.schema.inputs)
        source = under_first_name(source, previous.record.source)
    passes = Passes(source, opened.executor, meter=opened.meter)
    if is_held:
        passes = Passes(
            source,
            opened.executor,
            meter=opened.meter,
            summaries=dest.summaries,
            scratch=dest.scratch,
            probe_files={"source": source.probe_file, "DEST": dest.probe_file},
        )
    own_settings: Any = settings
    if isinstance(settings, Settings):
        own_settings = inherited(previous, settings)
    return Job(
        passes=passes,
        dest=dest,
        previous=previous,
        settings=own_settings,
        format=results_format,
        log=log,
    )
