"""An open source, and the stages that only read it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from dpca.engine import Executor, executor_for
from dpca.errors import SourceChangedError
from dpca.model import Model
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.planner import Plan, first_solver
from dpca.settings import FitSettings, ReadSettings
from dpca.sources import Features, Mark, open_source
from dpca.stages.fitting import Fit, check_shape, fit_model
from dpca.storage import Location

T = TypeVar("T")


@contextmanager
def reading(
    data: Any, settings: ReadSettings, expected: Features | None = None
) -> Iterator[Session]:
    with closing(executor_for(settings)) as executor:
        yield Session(data, settings, expected, executor)


class Session:
    def __init__(
        self, data: Any, settings: ReadSettings, expected: Features | None, executor: Executor
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.source = self.stage("Open", partial(open_source, data, settings, expected))
        for note in self.source.describe():
            monitor().note(note)
        self.context = Context(self.source, settings, executor)
        self.witnesses: dict[str, Location | None] = {"source": self.source.witness}
        """Files that every worker must see, until that has been checked."""
        self.mark: Mark = []
        """The rows that this run is about."""
        self._plan: Plan | None = None

    def stage(self, name: str, work: Callable[[], T]) -> T:
        began = time.perf_counter()
        value = monitor().stage(name, work)
        spent = self.seconds.get(name.lower(), 0) + time.perf_counter() - began
        self.seconds[name.lower()] = round(spent, 3)
        return value

    def plan_fit(self, settings: FitSettings) -> tuple[Plan, str]:
        """What a fit would try first, and why."""
        check_shape(self.source, settings, self.source.rows, len(self.source.features))
        solver, reason = first_solver(self.source.layout, settings.solver)
        return self.context.plan(solver, settings.components), reason

    def fit(self, settings: FitSettings, earlier: Model | None) -> Fit:
        def work() -> Fit:
            self.source.put_first([])
            self.begin(self.plan_fit(settings)[0])
            return fit_model(self.context, settings, earlier)

        return self.stage("Fit", work)

    def begin(self, plan: Plan) -> None:
        """Before a first pass: make sure of the workers, and note which rows there are."""
        self._prepare(plan)
        self.mark = self.source.mark(plan.batch_rows, partial(self.context.executor.call, plan))

    def holds(self, mark: Mark, plan: Plan) -> bool:
        self._prepare(plan)
        return self.source.holds(mark, plan.batch_rows, partial(self.context.executor.call, plan))

    def _prepare(self, plan: Plan) -> None:
        for what, file in self.witnesses.items():
            self.context.executor.check_sees(plan, what, file)
        self._plan, self.witnesses = plan, {}

    def check_source(self) -> None:
        if self._plan is not None and not self.holds(self.mark, self._plan):
            raise SourceChangedError(
                f"{self.source.label} changed while it was being read, so nothing was published. "
                "Run again once the job that writes it has finished."
            )
