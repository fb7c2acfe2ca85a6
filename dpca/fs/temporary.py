"""Room on the local disk for the length of a run."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from dpca.fs.local import LocalLocation

_PREFIX = "dpca-staged-"


class TemporaryFolder:
    """This is a folder that goes with this object, or with the next run if this one is killed."""

    def __init__(self) -> None:
        from filelock import FileLock

        for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
            with suppress(OSError), FileLock(lock, timeout=0):
                shutil.rmtree(lock.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.location = LocalLocation(str(self.path), f"$TMPDIR/{self.path.name}")
        self._lock = FileLock(self.path / "lock", thread_local=False).acquire()
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
