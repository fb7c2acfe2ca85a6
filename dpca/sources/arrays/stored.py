"""An array of any shape as a format stores it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location
from dpca.linalg import Array
from dpca.sources.features import ExpectedSchema
from dpca.sources.layout import Reading
from dpca.sources.source import Block

if TYPE_CHECKING:
    from dpca.settings import ReadSettings

Absence = tuple[int, Array | None]
"""This holds how many chunks of a slab were absent, and a mask of the rows dropped for that."""


def absence_of(slab: Callable[[], Any]) -> Absence:
    """Tell what was absent from a slab that has been read.

    One that reads through others passes theirs on.
    """
    return getattr(slab, "absence", (0, None))


class Wanted(NamedTuple):
    """This says what a file is opened for.

    It travels with a source, so that the file can be opened again.
    """

    variable: str | None = None
    absent_chunks: str = "error"
    counts: bool = False
    """It is true if the values will be scaled to a total or logged, as counts are."""

    @classmethod
    def of(cls, settings: ReadSettings, expected: ExpectedSchema | None) -> Wanted:
        if expected and expected.is_for_model:
            counts = expected.has_totals or expected.is_logged
        else:
            counts = any(getattr(settings, name, None) for name in ("normalize_total", "log1p"))
        return cls(settings.variable, settings.absent_chunks, counts)


class Copy(Protocol):
    """A copy of an array is filled as its rows are needed."""

    @property
    def array(self) -> StoredArray: ...

    def covers(self, start: int, stop: int) -> bool: ...

    def extended(self, spans: Iterable[tuple[int, int]]) -> tuple[Self, list[Callable[[], None]]]:
        """Give the copy as it will be with the rows `spans`, and the tasks that fill it."""


class StoredArray(ABC):
    """This is an array of any shape, read in slabs along one axis."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    """This is the smallest piece that can be decoded."""
    dims: tuple[str, ...] | None = None
    attributes: Mapping[str, Any] = {}
    location: Location | None = None
    probe_file: Location | None = None
    identity: object = None
    restageable = False
    in_memory = False
    reading = Reading.PLAIN
    may_gain_nan = False
    """It is true if a slab can hold NaN where `dtype` cannot."""
    by_position = False
    """It is true of labels that were told apart by their order, and so cannot match others."""
    opener: Callable[[], StoredArray] | None = None
    """This gives it as it is stored now."""

    @abstractmethod
    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        """Give a picklable function that reads start:stop of `axis`, with that axis first.

        Of a sparse array it gives what `pieces_of` takes.
        """

    def stored(self, axis: int) -> int | None:
        """Give the `stored_per_row` of a sparse array, and None for a dense one."""
        return None

    @property
    def units(self) -> str:
        units = self.attributes.get("units")
        return units.strip() if isinstance(units, str) else ""

    def units_by_variable(self) -> dict[str, str]:
        """Give the units that are stated. Those of a lone variable stand under no name."""
        return {"": self.units} if self.units else {}

    @property
    def is_pickled(self) -> bool:
        return False

    def graph(
        self, axis: int, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]] | None:
        """Give the Dask graph of an array that is one, and the key of each block."""
        return None

    def decode_bytes(self, axis: int) -> int:
        return 0

    def rows_per_file(self, axis: int) -> int:
        return 1

    def stamps(self, axis: int) -> Array:
        """Give for each row of files along `axis` a number that changes when it is written."""
        return np.zeros(0, np.uint64)

    def reopened(self) -> StoredArray:
        return self.opener() if self.opener else self

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Copy:
        """Start an empty copy of a `restageable` array, with chunks a batch tall."""
        raise NotImplementedError

    def whole(self) -> Array:
        return self.slab(0, 0, self.shape[0])().copy()


class NoColumns(StoredArray):
    """This stands in for an array of which only the neighbours are wanted."""

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(np.zeros, (stop - start, 0))


class Unreadable(StoredArray):
    """This is an array that a file lists and dpca cannot read.

    It stays in the list, so that no other array is taken for the data in its place.
    """

    def __init__(self, label: str, shape: tuple[int, ...], problem: str) -> None:
        self.label = label
        self.shape = shape
        self.dtype = np.dtype(np.void)
        self.error = InputError(f"{label} {problem}")

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        raise self.error


class Labels(StoredArray):
    """This is a coordinate that is not stored as such."""

    def __init__(self, names: Sequence[str], *, by_position: bool = False) -> None:
        self._names = np.array(names, object)
        self.by_position = by_position
        self.shape = self._names.shape
        self.dtype = self._names.dtype
        self.dims = ("",)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return self._names[start:stop].copy
