"""Running a Dask graph on this process's threads."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import dask.threaded
import psutil
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task

from dpca.engine.plan import Machine, Plan
from dpca.engine.threads import Pool
from dpca.fs import Location

_CONTAINER_LIMITS = ("memory.max", "memory.high", "memory/memory.limit_in_bytes")


@cache
def this_machine() -> Machine:
    """Give the cores and memory that this process may use, in a container or a batch job too."""
    limits = [psutil.virtual_memory().total]
    groups = {Path("/")}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2])
            groups |= {group, *group.parents}
    for group in groups:
        for name in map(Path, _CONTAINER_LIMITS):
            with suppress(OSError, ValueError):
                folder = Path("/sys/fs/cgroup", name.parent, *group.parts[1:])
                limits.append(int((folder / name.name).read_text()))
    return Machine(CPU_COUNT, min(limits))


class Executor:
    """This runs tasks on threads. They last the whole run, and so do their buffers."""

    blocks_per_task = 1
    is_local = True
    """The tasks run in this process."""

    def __init__(self) -> None:
        self._pool: Pool | None = None

    def machine(self) -> Machine:
        return this_machine()

    def check_sees(self, plan: Plan, what: str, file: Location | None) -> None:
        """Fail unless every worker reads the same `file` as this process."""

    def share(self, plan: Plan, value: object) -> Any:
        """Give a reference to `value` that any number of tasks can hold."""
        return DataNode(None, value)

    def compute(
        self,
        plan: Plan,
        graph: Mapping[Any, Any],
        keys: Sequence[Any],
        weights: Mapping[Any, int],
        advance: Callable[[int], None],
    ) -> list[Any]:
        """Give the values of `keys`. `advance` is told the weight of each task that ends."""
        if self._pool is None or self._pool.size != plan.workers * plan.lanes:
            self.close()
            self._pool = Pool(plan.workers * plan.lanes)

        def after(key: Any, *_: object) -> None:
            if key in weights:
                advance(weights[key])

        try:
            if len(graph) == 1:  # handing it to another thread can take longer than it does
                with self._pool.joined():
                    value = graph[keys[0]]({})
                after(keys[0])
                return [value]
            callbacks = [(None, None, None, after, None)]
            return list(dask.threaded.get(graph, list(keys), pool=self._pool, callbacks=callbacks))
        except BaseException:
            self.close()  # nothing may still be writing when the failure is handled
            raise

    def map(
        self, plan: Plan, function: Callable[..., Any], shared: Any, items: Sequence[Any]
    ) -> list[Any]:
        """Give `function(shared, item)` for each of `items`, computed by the workers."""
        name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        graph = {
            (name, index): Task((name, index), function, shared, DataNode(None, item))
            for index, item in enumerate(items)
        }
        return self.compute(plan, graph, list(graph), {}, lambda _: None)

    def call(self, plan: Plan, function: Callable[[], Any]) -> Any:
        """Call `function` on a worker."""
        return self.call_each(plan, [function])[0]

    def call_each(self, plan: Plan, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call each of `functions` on some worker."""
        return self.map(plan, _call, None, functions)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def _call(_: None, function: Callable[[], Any]) -> Any:
    return function()
