"""What a run has spent so far."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Meter:
    """This counts seconds, passes and rows, for the record of the run."""

    seconds: dict[str, float] = field(default_factory=dict)
    """Each stage has taken so long."""
    passes: int = 0
    rows_read: Counter[str] = field(default_factory=Counter)
    """So many rows were read for the fit, and so many for the scores."""

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the time within to that of `stage`."""
        began = time.perf_counter()
        yield
        spent = self.seconds.get(stage.lower(), 0) + time.perf_counter() - began
        self.seconds[stage.lower()] = round(spent, 3)
