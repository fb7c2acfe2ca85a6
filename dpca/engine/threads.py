"""A pool of threads in which one that has no block left helps with another's batches."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from dpca.blas import one_blas_thread

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()


class Pool(ThreadPoolExecutor):
    """This is a thread pool that knows how many of its threads are idle."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "dpca", lambda: setattr(_this_thread, "pool", self))
        self.size = size
        self._jobs: set[Future[Any]] = set()

    def submit(self, function: Callable[..., R], /, *args: Any, **options: Any) -> Future[R]:
        job = super().submit(function, *args, **options)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Count the calling thread as one of the pool's, and as busy."""
        job = Future[None]()
        self._jobs.add(job)
        before = getattr(_this_thread, "pool", None)
        _this_thread.pool = self
        try:
            yield
        finally:
            _this_thread.pool = before
            self._jobs.discard(job)

    @property
    def idle(self) -> int:
        """Count the idle threads. That is negative while jobs wait."""
        return self.size - len(self._jobs)


def helped_map(function: Callable[[T], R], items: Iterable[T], count: int) -> Generator[R]:
    """Do as `map` over `count` items, with the help of the pool's idle threads.

    Whichever thread takes an item also passes it to `function`. So an item may lie in a buffer that
    its thread reuses, but a result must not.
    """
    if (pool := getattr(_this_thread, "pool", None)) is None or count == 1:
        yield from map(function, items)
        return
    taking = threading.Lock()
    remaining = iter(items)
    results: deque[Future[R]] = deque()
    helpers: list[Future[None]] = []

    def take_one(is_helper: bool) -> bool:
        result: Future[R] = Future()
        try:
            with taking:
                results.append(result)
                item = next(remaining)
            if not is_helper:
                for _ in range(min(pool.idle, count - 1)):
                    helpers.append(pool.submit(help_while_idle))
            result.set_result(function(item))
        except BaseException as error:  # raised in its turn, as is the end of the items
            result.set_exception(error)
        return result.exception() is None

    def help_while_idle() -> None:
        with one_blas_thread():
            while pool.idle >= 0 and take_one(is_helper=True):
                pass

    try:
        while True:
            has_more = take_one(is_helper=False)
            while results and (results[0].done() or not has_more):
                if isinstance(results[0].exception(), StopIteration):
                    return
                yield results.popleft().result()
    finally:
        with taking:
            remaining = iter(())
        wait([helper for helper in helpers if not helper.cancel()])
