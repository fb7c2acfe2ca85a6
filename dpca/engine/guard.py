"""Noticing that a source has changed, while a run reads it or since an earlier run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dpca.engine.executor import Executor
from dpca.engine.plan import Plan
from dpca.errors import InputError, SourceChangedError
from dpca.fs import Location
from dpca.sources import Runner, Snapshot, Source


class SourceGuard:
    """This takes a snapshot of a source before its first pass, and compares it with that."""

    def __init__(
        self, source: Source, executor: Executor, probe_files: dict[str, Location | None]
    ) -> None:
        """Before any work, the workers must show that they see the `probe_files`, by role."""
        self._source = source
        self._executor = executor
        self._probe_files = probe_files
        self._plan: Plan | None = None
        self.snapshot: Snapshot = []
        """These are the rows that the run is about, once it has begun."""

    def begin(self, plan: Plan) -> None:
        """Note which rows there are, unless that is done."""
        if self._plan is None:
            self.snapshot = self._source.snapshot(plan.batch_rows, self._on_a_worker(plan))
            self._plan = plan

    def still_has(self, snapshot: Snapshot, plan: Plan) -> bool:
        """Tell whether the rows of a snapshot are stored as they were. More may have been added."""
        return self._source.is_unchanged(snapshot, plan.batch_rows, self._on_a_worker(plan))

    def check(self) -> None:
        """Fail if the source has changed since `begin`."""
        if self._plan is not None and not self.still_has(self.snapshot, self._plan):
            raise SourceChangedError(
                f"{self._source.label} changed while it was being read, so nothing was published. "
                "Run again once the job that writes it has finished."
            )

    @contextmanager
    def suspecting_writers(self) -> Iterator[None]:
        """Blame bad input on a writer at work, if there is one: that is the likelier cause."""
        try:
            yield
        except InputError:
            self.check()
            raise

    def _on_a_worker(self, plan: Plan) -> Runner:
        for role, file in self._probe_files.items():
            self._executor.check_sees(plan, role, file)
        self._probe_files.clear()
        return partial(self._executor.call, plan)
