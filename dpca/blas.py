"""One BLAS thread per task: faster than threads within threads, and the same bits everywhere."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. Any threads may be inside at once, and leave in any order."""
    with _process_limit, _libraries().limit(limits=1):  # MKL and OpenMP have a limit per thread
        yield


def blas_threads() -> int:
    """Count the threads that BLAS would use now, which follows the user's limits."""
    return max((library.num_threads for library in _libraries().lib_controllers), default=1)


class _ProcessLimit:
    """This is the limit of a BLAS with one pool a process.

    The first in sets it, the last lifts it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with _in_control():
                    self._limit = _libraries().select(threading_layer="pthreads").limit(limits=1)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                with _in_control():
                    self._limit.restore_original_limits()


@contextmanager
def _in_control() -> Iterator[None]:
    """Let this thread set the limit. threadpoolctl silently ignores all but the first to try."""
    OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        OpenBLASController.clear_controlling_thread()


@cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


_process_limit = _ProcessLimit()
