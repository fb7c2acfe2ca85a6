"""Runs in real processes that are killed at a chosen moment."""

import itertools
import multiprocessing
import os
import signal

import dpca.api
from dpca.dest import locks
from dpca.engine import sizing
from dpca.fs.local import LocalLocation
from dpca.fs.remote import RemoteLocation

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "crashing",
        "zarr",
        "s3fs",
        "filelock",
        "dpca.sources.tables.parquet",
        "dpca.dest.parquet_writer",
    ]
)


def _run(step, folder, source, dest, options):
    os.chdir(folder)
    sizing.BLOCK_BYTES = 1
    locks.BEAT_SECONDS, locks.LEASE_SECONDS = 0.1, 0.5
    steps = itertools.count()

    def dying(operation):
        def wrapped(self, *arguments, **keywords):
            if "/lock/" not in self.path and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(self, *arguments, **keywords)

        return wrapped

    for kind in (LocalLocation, RemoteLocation):
        for name in ("write", "move_to", "remove", "flush"):
            setattr(kind, name, dying(getattr(kind, name)))
    dpca.api.reduce(source, dest, **options)


def killed_at(step, source, dest, **options):
    """Run until the `step`-th change to storage, then kill -9. False if the run finished first."""
    process = _context.Process(target=_run, args=(step, os.getcwd(), source, dest, options))
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
