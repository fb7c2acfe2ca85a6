"""One run: its source, its workers, its DEST, and what it has learned of them so far."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from dpca.dest.destination import Destination, check_apart
from dpca.dest.formats import vector_column, writer_type
from dpca.dest.run_log import LogEntry
from dpca.dest.version import Version
from dpca.engine import Passes, Plan, executor_for
from dpca.errors import InputError, SourceChangedError
from dpca.fs import Location
from dpca.model import anomalies
from dpca.monitor import monitor
from dpca.settings import ReadSettings, WriteSettings
from dpca.solvers import Shortfall, without_rows
from dpca.sources import Snapshot, Source
from dpca.sources.source import AS_ID

T = TypeVar("T")


class Run:
    dest: Destination
    line: LogEntry
    previous: Version | None = None
    """The newest version of `dest` when the run began."""

    def __init__(self, opening: Callable[[], Source], settings: ReadSettings) -> None:
        self.seconds: dict[str, float] = {}
        self.opened = self.stage("Open", opening)
        """The source in its own order of rows. An append may read it in another."""
        _describe(self.opened)
        self.passes = Passes(self.opened, executor_for(settings))
        self.snapshot: Snapshot = []
        """The rows that this run is about."""
        self._probe_files = {"source": self.opened.probe_file}
        self._plan: Plan | None = None

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.passes.close()

    @property
    def source(self) -> Source:
        return self.passes.source

    def stage(self, name: str, work: Callable[[], T]) -> T:
        def attempt() -> T | Shortfall:
            try:
                return work()
            except Shortfall as shortfall:  # to whoever watches, falling back is no failure
                return shortfall

        began = time.perf_counter()
        value = monitor().stage(name, attempt)
        spent = self.seconds.get(name.lower(), 0) + time.perf_counter() - began
        self.seconds[name.lower()] = round(spent, 3)
        if isinstance(value, Shortfall):
            raise value
        return value

    def look_at(self, location: Location, settings: WriteSettings) -> None:
        """Refuse, before any work, a DEST that this run could not write."""
        check_apart(self.source.location, location)
        self.dest = Destination(location)
        self.dest.check()
        if self.source.usual_format == "delta" and (last := Version.find(location)):
            # Its readers expect the format that it has.
            self.opened = self.passes.source = replace(self.opened, usual_format=last.format)
        taken = [name for name in self.source.carried_names if name.casefold() in anomalies.COLUMNS]
        if taken and getattr(settings, "anomaly", False):
            raise InputError(
                f"Column {taken[0]!r} of {self.source.label} would clash with that of `anomaly`. "
                "Rename it, or choose the columns to carry with `keep`."
            )
        vector = vector_column(self.source, settings, cosine=getattr(settings, "cosine", False))
        writer_type(self.source, settings).check(self.source, vector)

    @contextmanager
    def holding(
        self, location: Location, settings: WriteSettings, stem: str, line: LogEntry
    ) -> Iterator[None]:
        """Hold `location`, for versions that store `stem`: scores, or reconstructed rows."""
        self.line = line
        line.add(source_version=self.source.version, source_rows=self.source.rows)
        self.look_at(location, settings)
        dest = self.dest
        passes = self.passes
        passes.summaries = dest.summaries
        passes.scratch = dest.scratch
        self._probe_files["DEST"] = dest.probe_file
        # The workers stop before the DEST is let go.
        with dest.held(), closing(passes.executor):
            dest.summaries.upgrade(without_rows)
            dest.progress.upgrade(lambda _: None)
            self.previous = previous = Version.find(location)
            if previous:
                line.add_current(previous)
            line.write()  # it stays, as unfinished, if the run is killed
            if previous and previous.stem != stem:
                raise InputError(
                    f"{location} holds {previous.values_location.name}, which its readers "
                    "expect. Use another DEST."
                )
            dest.remember(self.opened.memo)
            try:
                yield
            except InputError:
                self.check_source()  # a writer at work is the likelier cause
                raise

    def say(self, text: str) -> None:
        """Tell whoever is watching, and the history."""
        monitor().note(text)
        self.line.add_reason(text)

    def ended(self, outcome: str, result: Version) -> Version:
        if (
            (last := self.previous)
            and last.record.model != result.record.model
            and last.stem == "scores"
        ):
            self.say(
                f"The scores of {result.version} are in a new space, and cannot be compared with "
                f"those of {last.version}: rebuild any index or model that rests on those."
            )
        self.dest.held_rows.keep_only(())
        return self.line.end(outcome, result)

    def begin(self, plan: Plan) -> None:
        """Before a first pass: note which rows there are."""
        self.snapshot = self.source.snapshot(plan.batch_rows, self._on_a_worker(plan))
        self._plan = plan

    def is_unchanged(self, snapshot: Snapshot, plan: Plan) -> bool:
        return self.source.is_unchanged(snapshot, plan.batch_rows, self._on_a_worker(plan))

    def check_source(self) -> None:
        if self._plan is not None and not self.is_unchanged(self.snapshot, self._plan):
            raise SourceChangedError(
                f"{self.source.label} changed while it was being read, so nothing was published. "
                "Run again once the job that writes it has finished."
            )

    def _on_a_worker(self, plan: Plan) -> Callable[[Callable[[], T]], T]:
        for what, file in self._probe_files.items():
            self.passes.executor.check_sees(plan, what, file)
        self._probe_files = {}
        return partial(self.passes.executor.call, plan)


def _describe(source: Source) -> None:
    for note in source.describe():
        monitor().note(note)
    if set(source.set_aside.values()) - {AS_ID}:
        monitor().warn(
            f"{source.describe_set_aside()} Name the features with `columns` to fit any of them, "
            "or name them in `exclude` to confirm."
        )
    elif source.set_aside:
        monitor().note(source.describe_set_aside())
