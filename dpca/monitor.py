"""How a run tells whoever is watching what it is doing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

from dpca.secrets import redact_url

T = TypeVar("T")


class Monitor:
    """Logs to the `dpca` logger. The command line and the Prefect flows each have their own."""

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Run one stage of the pipeline. `work` is safe to call again after it has failed."""
        return work()

    def note(self, text: str) -> None:
        logging.getLogger("dpca").info("%s", text)

    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Follow a pass over `total` rows, through a function that is told of each few done."""
        return nullcontext(lambda done: None)


class _Discreet(Monitor):
    """Stands before any other monitor, so that none is told a credential."""

    def __init__(self, watcher: Monitor) -> None:
        self._watcher = watcher

    def stage(self, name: str, work: Callable[[], T]) -> T:
        return self._watcher.stage(name, work)

    def note(self, text: str) -> None:
        self._watcher.note(redact_url(text))

    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._watcher.progress(label, total, unit)


_watcher: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def monitor() -> Monitor:
    return _Discreet(_watcher.get() or Monitor())


@contextmanager
def watched_by(watcher: Monitor) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
