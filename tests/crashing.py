"""Runs in real processes that are killed or stalled at a chosen moment."""

import itertools
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress

import psutil

import dpca.api
from dpca.dest import locks
from dpca.engine import sizing
from dpca.errors import BusyError, HeldError
from dpca.fs.local import LocalLocation
from dpca.fs.remote import RemoteLocation
from dpca.fs.systems import BucketLocation

STRIDE = 1 if os.environ.get("DPCA_TEST_EVERYTHING") else 5
"""CI stops a run at every step, and `make test` at some."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "crashing",
        "zarr",
        "s3fs",
        "filelock",
        "dpca.dest.formats.delta_log",
        "dpca.sources.tables.parquet",
        "dpca.dest.formats.parquet",
    ]
)


def _run(step, stop, folder, arguments, options):
    os.chdir(folder)
    sizing.BLOCK_BYTES = 1
    locks.BEAT_SECONDS, locks.LEASE_SECONDS = 0.1, 0.5
    steps = itertools.count()

    def stopping(operation):
        def wrapped(self, *arguments, **keywords):
            if "/lock/" not in self.path and next(steps) == step:
                os.kill(os.getpid(), stop)
            return operation(self, *arguments, **keywords)

        return wrapped

    for name in ("write", "move_to", "remove", "flush"):
        setattr(LocalLocation, name, stopping(getattr(LocalLocation, name)))
    for kind, name in [
        (RemoteLocation, "_put"),
        (RemoteLocation, "_delete"),
        (BucketLocation, "_copy_to"),
    ]:
        setattr(kind, name, stopping(getattr(kind, name)))
    try:
        getattr(dpca.api, options.pop("command", "reduce"))(*arguments, **options)
    except HeldError:
        pass
    except BusyError as error:
        sys.exit(10 + ("published nothing" in str(error)))


def _start(step, stop, arguments, options):
    process = _context.Process(target=_run, args=(step, stop, os.getcwd(), arguments, options))
    process.start()
    return process


def killed_at(step, *arguments, **options):
    """Run until the `step`-th change to storage, then kill -9. False if the run finished first."""
    process = _start(step, signal.SIGKILL, arguments, options)
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@contextmanager
def stalled_at(step, *arguments, **options):
    """As `killed_at`, but yields a function that lets the run go on; None if it finished first.

    That function returns whether the run says that it published nothing.
    """
    process = _start(step, signal.SIGSTOP, arguments, options)

    def wake():
        os.kill(process.pid, signal.SIGCONT)
        process.join(120)
        assert process.exitcode in (0, 10, 11)
        return process.exitcode == 11

    try:
        while process.is_alive() and not _is_stopped(process.pid):
            process.join(0.01)
        assert process.exitcode in (None, 0)
        yield wake if process.is_alive() else None
    finally:
        process.kill()


def _is_stopped(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
