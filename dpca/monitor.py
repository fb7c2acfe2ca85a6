"""How a run tells whoever is watching what it is doing."""

from __future__ import annotations

import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import takewhile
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

    def warn(self, text: str) -> None:
        """A remark that the user should not miss."""
        warnings.warn(text, UserWarning, stacklevel=_outside_dpca())

    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Follow a pass over `total` rows, through a function that is told of each few done."""
        return nullcontext(lambda done: None)


def _outside_dpca() -> int:
    """The stack level, for whoever calls this, of the user's own line."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    inner = takewhile(lambda name: name.partition(".")[0] in ("dpca", "contextlib"), modules)
    return len(list(inner)) + 1


class _Discreet(Monitor):
    """Stands before any other monitor, so that none is told a credential."""

    def __init__(self, watcher: Monitor) -> None:
        self._watcher = watcher

    def stage(self, name: str, work: Callable[[], T]) -> T:
        return self._watcher.stage(name, work)

    def note(self, text: str) -> None:
        self._watcher.note(redact_url(text))

    def warn(self, text: str) -> None:
        self._watcher.warn(redact_url(text))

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
