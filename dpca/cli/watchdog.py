"""Stopping even when a library call never returns, as some do on damaged HDF5 files.

Such a call may hold the interpreter's lock, and then no handler or thread of this process runs.
But Python's own handler, in C, still writes each signal to a pipe, which another process watches.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

DEADLINE_SECONDS = 4.5

_WATCHER = """
import os, select, sys, time
parent, seconds, message, *numbers = sys.argv[1:]
while (received := os.read(0, 1)) and str(received[0]) not in numbers:
    pass
deadline = time.monotonic() + float(seconds)
while received and select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
    received = os.read(0, 1)
if received and os.getppid() == int(parent):
    os.write(2, f"dpca: {message}\\\\n".encode())
    os.kill(int(parent), 9)
"""
"""This program ends as soon as the pipe is closed, which the end of this process does too."""


@contextmanager
def watching(message: str) -> Iterator[None]:
    """Kill this process, with `message`, if it is still in here some seconds after a signal."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    numbers = [str(signal.SIGINT.value), str(signal.SIGTERM.value)]
    arguments = [str(os.getpid()), str(DEADLINE_SECONDS), message, *numbers]
    watcher = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHER, *arguments],
        stdin=reading,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # so that Ctrl-C does not reach it
    )
    os.close(reading)
    earlier = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(writing)
        watcher.kill()
        watcher.wait()
