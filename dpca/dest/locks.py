"""One run at a time on a destination. A dead run's hold lapses by itself."""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dpca.errors import BusyError, DpcaError, InputError
from dpca.fs import LocalLocation, Location
from dpca.monitor import monitor

if TYPE_CHECKING:
    from dpca.fs.remote import RemoteLocation

BEAT_SECONDS = 1.0
LEASE_SECONDS = 12.0
_FREE = b'{"create_only": true}'
"""A run leaves this on letting go, having seen the store refuse to create a file twice."""
_FREE_UNTRIED = b"{}"


def _busy(dest: Location) -> BusyError:
    return BusyError(
        f"Another dpca run is writing to {dest}. Wait for it to finish, or use another DEST."
    )


def _no_create_only(dest: Location) -> InputError:
    return InputError(
        f"{dest} cannot be a DEST: its file system has no atomic, create-only write to keep two "
        "runs apart. Use a disk, or an object store with conditional writes, and copy the results "
        "from there."
    )


@contextmanager
def file_lock(dest: Location, file: LocalLocation) -> Iterator[Callable[[], None]]:
    """Hold a DEST on a disk. The system releases that with the process, so it is never lost."""
    from filelock import FileLock, Timeout

    lock = FileLock(file.path, timeout=0, thread_local=False)
    with LocalLocation(dest.path, dest.label).explaining("write to"):
        try:
            lock.acquire()
        except Timeout:
            raise _busy(dest) from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def lease(dest: Location, folder: RemoteLocation) -> Iterator[Callable[[], None]]:
    """Hold a DEST in an object store, and yield a function that fails if the hold has been lost.

    The holder keeps rewriting a numbered file. Whoever sees that file stand still takes over by
    creating the next number, which only one can. No two clocks are ever compared. Letting go is
    creating the next number empty: numbers only grow, so a lost hold can never come back.
    """
    if not folder.creates_atomically:
        raise _no_create_only(dest)
    owner = uuid.uuid4().hex
    stop = threading.Event()

    def newest() -> int:
        return max((int(e.name) for e in folder.children() if e.name.isdecimal()), default=0)

    def beat(count: int) -> bytes:
        return json.dumps({"owner": owner, "beat": count}).encode()

    number = newest()
    last_hold = (folder / str(number)).read() if number else _FREE_UNTRIED
    if not _lapses(folder / str(number), last_hold, dest):
        raise _busy(dest)
    file = folder / str(number + 1)
    if not file.create(beat(0)):
        raise _busy(dest)
    # Some stores accept a conditional write, and ignore its condition.
    if last_hold != _FREE and file.create(beat(-1)):
        file.remove()
        raise _no_create_only(dest)

    def confirm() -> None:
        requests: list[Callable[[], object]] = [newest, file.read]
        newest_number, contents = folder.each(lambda request: request(), requests)
        if newest_number != number + 1 or owner not in str(contents):
            raise BusyError(
                f"Another dpca run took over {dest} while this one was stalled, so this one "
                "published nothing. Let the other finish."
            )

    def keep_beating() -> None:
        count = 0
        while not stop.wait(BEAT_SECONDS):
            with suppress(DpcaError):
                confirm()
                count += 1
                file.write(beat(count))

    heart = threading.Thread(target=keep_beating, name="dpca-lease", daemon=True)
    heart.start()
    try:
        confirm()
        yield confirm
    finally:
        stop.set()
        heart.join(BEAT_SECONDS)
        with suppress(DpcaError):
            if not heart.is_alive():  # else the server is away, and the lease will lapse
                confirm()
                (folder / str(number + 2)).create(_FREE)
                holds = (entry for entry in folder.children() if entry.name.isdecimal())
                folder.remove_each(hold for hold in holds if int(hold.name) <= number + 1)


def _lapses(file: Location, first: bytes | None, dest: Location) -> bool:
    """Tell whether the hold in `file`, which has just read as `first`, is free or comes to be."""
    if first in (_FREE, _FREE_UNTRIED):
        return True
    for waited in range(round(LEASE_SECONDS / BEAT_SECONDS * 2)):
        if waited == 6:
            monitor().note(f"An earlier run left its hold on {dest}. Waiting for it to lapse.")
        time.sleep(BEAT_SECONDS / 2)
        if file.read() != first:
            return False
    return True
