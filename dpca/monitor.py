"""How a run tells whoever is watching what it is doing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Monitor:
    """Logs to the `dpca` logger. The command line and the Prefect flows each have their own."""

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Run one stage of the pipeline. `work` is safe to call again after it has failed."""
        return work()

    def note(self, text: str) -> None:
        logging.getLogger("dpca").info("%s", text)

    @contextmanager
    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> Iterator[Callable[[int], None]]:
        """Follow a pass over `total` rows, through a function that is told of each few done."""
        yield lambda done: None


_watcher: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def monitor() -> Monitor:
    return _watcher.get() or Monitor()


@contextmanager
def watched_by(watcher: Monitor) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
