"""An fsspec file system, made safe for many threads and rid of its cache of listings."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

_CLOUDS = ("AWS_", "AZURE_", "GOOGLE_")

_turns: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)


class Connection:
    """This is the way to one file system.

    `shared` is the instance that the user's own code gets too.
    """

    def __init__(self, shared: Any) -> None:
        self.shared = shared
        settings = sorted(item for item in os.environ.items() if item[0].startswith(_CLOUDS))
        self.access = (shared, hash(tuple(settings)))
        """This differs whenever the options, or the credentials in the environment, do."""
        is_shareable = shared.async_impl and shared.cachable
        self._fs = _without_cache(*self.access) if is_shareable else shared

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.shared,)

    @contextmanager
    def request(self) -> Iterator[Any]:
        """Lend the file system for one request."""
        if self.shared.async_impl:
            yield self._fs
            return
        # The others, such as SFTP and FTP, may have one channel on which answers get mixed up.
        with _turns[hash(self.shared)]:
            self._fs.invalidate_cache()
            yield self._fs

    def renew(self) -> None:
        """Connect anew after a failure, since a channel that has broken stays broken."""
        if not self.shared.async_impl:
            with suppress(Exception):  # the next request will tell
                self._fs = _another(self.shared)


@lru_cache(maxsize=32)
def _without_cache(shared: Any, environment: int) -> Any:
    """Give a twin of `shared` that caches no listings. A new `environment` makes a new one."""
    fs = _another(shared)
    fs.dircache.use_listings_cache = False
    return fs


def _another(fs: Any) -> Any:
    return type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)
