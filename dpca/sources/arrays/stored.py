"""An array of any shape as a format stores it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from dpca.fs import Location
from dpca.linalg import Array
from dpca.sources.layout import Reading
from dpca.sources.source import Block

Absence = tuple[int, Array | None]
"""How many chunks of a slab were absent, and a mask of the rows that were dropped for that."""


def absence_of(slab: Callable[[], Any]) -> Absence:
    """Once it has been read. One that reads through others must pass theirs on."""
    return getattr(slab, "absence", (0, None))


class Copy(Protocol):
    """Of an array, filled as its rows are needed."""

    @property
    def array(self) -> Stored: ...

    def covers(self, start: int, stop: int) -> bool: ...

    def extended(self, spans: Iterable[tuple[int, int]]) -> tuple[Self, list[Callable[[], None]]]:
        """As it will be once it holds the rows `spans`, and the tasks that bring that about."""


class Stored(ABC):
    """An array of any shape, read in slabs along one axis."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    """The smallest piece that can be decoded."""
    dims: tuple[str, ...] | None = None
    attributes: Mapping[str, Any] = {}
    location: Location | None = None
    probe_file: Location | None = None
    identity: object = None
    restageable = in_memory = False
    reading = Reading.PLAIN
    may_gain_nan = False
    """Whether a slab can hold NaN where `dtype` cannot."""
    by_position = False
    """Of labels: whether some were told apart by their order, and so cannot match another."""
    opener: Callable[[], Stored] | None = None
    """Gives it as it is stored now."""

    @abstractmethod
    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        """A picklable function that reads start:stop of `axis`, with that axis first.

        Of a sparse array it gives what `pieces_of` takes.
        """

    def stored(self, axis: int) -> int | None:
        """If it is sparse: `stored_per_row`."""
        return None

    @property
    def is_pickled(self) -> bool:
        return False

    def graph(
        self, axis: int, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]] | None:
        """For an array that is itself a Dask graph: that graph, and the key of each block."""
        return None

    def decode_bytes(self, axis: int) -> int:
        return 0

    def rows_per_file(self, axis: int) -> int:
        return 1

    def stamps(self, axis: int) -> Array:
        """For each row of files along `axis`, a number that changes when it is written."""
        return np.zeros(0, np.uint64)

    def reopened(self) -> Stored:
        return self.opener() if self.opener else self

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Copy:
        """If it is `restageable`: an empty copy, whose chunks are a batch tall."""
        raise NotImplementedError

    def whole(self) -> Array:
        return self.slab(0, 0, self.shape[0])().copy()


class NoColumns(Stored):
    """Stands in for an array of which only the neighbours are wanted."""

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(np.zeros, (stop - start, 0))


class Labels(Stored):
    """A coordinate that is not stored as such."""

    def __init__(self, names: Sequence[str], *, by_position: bool = False) -> None:
        self._names, self.by_position = np.array(names, object), by_position
        self.shape, self.dtype, self.dims = self._names.shape, self._names.dtype, ("",)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return self._names[start:stop].copy
