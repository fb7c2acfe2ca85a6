"""A failure that dpca explains needs no traceback, of which Prefect would log three."""

from __future__ import annotations

import logging
import os
import re
import sys
from types import TracebackType

from dpca import errors

_LOGGERS = ("prefect.task_runs", "prefect.flow_runs", "prefect.engine", "prefect.flow_engine")


_FAILED = re.compile(r"Finished in state Failed\(.*? an exception:? (\w+)")


def _said_once(record: logging.LogRecord) -> bool:
    """Let only the flow log an error. Its tasks, the engine and the final states repeat it."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, errors.DpcaError):
        record.msg = "%s"
        record.args = (str(error),)
        record.exc_info = None
        if record.name != "prefect.flow_runs" or error.is_logged:
            return False
        error.is_logged = True
        return True
    failed = _FAILED.match(record.getMessage())
    if failed and hasattr(errors, failed[1]):
        record.msg = "Finished in state Failed"
        record.args = ()
    return True


def install() -> None:
    """Filter Prefect's logs and, in a process that Prefect started, its tracebacks."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_said_once)
    if "PREFECT__FLOW_RUN_ID" in os.environ:  # a process that Prefect started for one run
        usual = sys.excepthook

        def show(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
            if not isinstance(error, errors.DpcaError):
                usual(kind, error, at)

        sys.excepthook = show
