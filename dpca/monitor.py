"""How a run tells whoever is watching what it is doing."""

from __future__ import annotations

import logging
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from itertools import takewhile
from typing import TypeVar

from dpca.secrets import redact_url

T = TypeVar("T")

_NOTEBOOK_SECONDS = 0.5


class Monitor:
    """This logs to the `dpca` logger.

    The command line and the Prefect flows each have their own.
    """

    def stage(self, name: str, work: Callable[[], T]) -> T:
        """Run one stage of the pipeline. `work` is safe to call again after it has failed."""
        return work()

    def note(self, text: str) -> None:
        """Say something that helps a user follow the run."""
        logging.getLogger("dpca").info("%s", text)

    def warn(self, text: str) -> None:
        """Say something that the user should not miss."""
        warnings.warn(text, UserWarning, stacklevel=_outside_dpca())

    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Follow a pass over `total` rows, through a function that is told of each few done."""
        return nullcontext(lambda done: None)


def throttled(
    total: int, unit: str, seconds: float, show: Callable[[float, str], None]
) -> Callable[[int], None]:
    """Give a function that counts what is done, and shows the share every so many `seconds`."""
    done = 0
    began = time.monotonic()
    shown = began

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        if now - shown > seconds and 0 < done < total:
            rate = done / (now - began)
            shown = now
            left = timedelta(seconds=round((total - done) / rate))
            show(done / total, f"{done / total:.0%}, {rate:,.0f} {unit}/s, {left} left")

    return advance


class _Notebook(Monitor):
    """This draws a bar under the cell, once a pass has lasted a moment. It needs no widgets."""

    @contextmanager
    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> Iterator[Callable[[int], None]]:
        display = sys.modules["IPython"].display.display
        began = time.monotonic()
        bar = None

        def show(share: float, text: str) -> None:
            nonlocal bar
            html = f'<progress value="{share:.3f}"></progress> {label}: {text}'
            output = {"text/html": html, "text/plain": f"{label}: {text}"}
            if bar is None:
                bar = display(output, raw=True, display_id=True)
            else:
                bar.update(output, raw=True)

        yield throttled(total, unit, _NOTEBOOK_SECONDS, show)
        if bar is not None:
            show(1, f"{total:,} {unit} in {time.monotonic() - began:.1f} s")


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _outside_dpca() -> int:
    """Give the stack level of the user's own line, as seen from whoever calls this."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    inner = takewhile(lambda name: name.partition(".")[0] in ("dpca", "contextlib"), modules)
    return len(list(inner)) + 1


class _Discreet(Monitor):
    """This stands before any other monitor, and takes credentials out of what that is told."""

    def __init__(self, watcher: Monitor) -> None:
        self._watcher = watcher
        self.stage = watcher.stage  # type: ignore[method-assign]
        self.progress = watcher.progress  # type: ignore[method-assign]

    def note(self, text: str) -> None:
        self._watcher.note(redact_url(text))

    def warn(self, text: str) -> None:
        self._watcher.warn(redact_url(text))


_watcher: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def monitor() -> Monitor:
    """Give the monitor of the run that this thread is in."""
    return _Discreet(_watcher.get() or (_Notebook() if _is_in_notebook() else Monitor()))


@contextmanager
def watched_by(watcher: Monitor) -> Iterator[None]:
    """Have the runs within report to `watcher`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
