"""Tuning that only the command may do, since it owns its process."""

from __future__ import annotations

import gc
import os

_DEFAULT_THRESHOLDS = gc.get_threshold()


def begin() -> None:
    """Get ready for the imports."""
    gc.set_threshold(1_000_000)  # or importing spends a tenth of its time on collections
    # Idle OpenBLAS threads spin for 2^28 cycles, on cores that the workers need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def end() -> None:
    """Say that the imports are done.

    What they made is never garbage, so no collection need visit it.
    """
    if gc.get_threshold() != _DEFAULT_THRESHOLDS:
        gc.freeze()
        gc.set_threshold(*_DEFAULT_THRESHOLDS)
