"""An open source, and the stages that only read it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from dpca.engine import Executor, executor_for, one_blas_thread
from dpca.errors import SourceChangedError
from dpca.model import Model
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.planner import Needs, Plan, ladder
from dpca.settings import FitSettings, ReadSettings
from dpca.solvers import check_shape
from dpca.sources import Mark, Source
from dpca.sources.base import AS_ID
from dpca.stages.fitting import Fit, fit_model
from dpca.storage import Location

T = TypeVar("T")

_THREADS_PAY_FROM_FEATURES = 1000
"""In the decomposition, which runs here and not on the workers."""


@contextmanager
def reading(opening: Callable[[], Source], settings: ReadSettings) -> Iterator[Session]:
    with closing(executor_for(settings)) as executor:
        yield Session(opening, settings, executor)


class Session:
    def __init__(
        self, opening: Callable[[], Source], settings: ReadSettings, executor: Executor
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.source = self.stage("Open", opening)
        for note in self.source.describe():
            monitor().note(note)
        if set(self.source.set_aside.values()) - {AS_ID}:
            monitor().warn(
                f"{self.source.describe_set_aside()} Name the features with --columns to fit any "
                "of them, or name them in --exclude to confirm."
            )
        elif self.source.set_aside:
            monitor().note(self.source.describe_set_aside())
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

    def ladder(self, settings: FitSettings, needs: Needs) -> list[Plan]:
        """What a fit would try, in turn."""
        check_shape(self.source, settings, self.source.rows, len(self.source.features))
        return ladder(self.source.layout, settings, self.context.executor.machine(), needs)

    def fit(self, settings: FitSettings, earlier: Model | None, needs: Needs) -> Fit:
        """Signs follow `earlier`."""

        def work() -> Fit:
            self.source.put_first([])
            plans = self.ladder(settings, needs)
            self.begin(plans[0])
            is_small = len(self.source.features) < _THREADS_PAY_FROM_FEATURES
            with one_blas_thread() if is_small else nullcontext():
                return fit_model(self.context, settings, plans, earlier)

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
