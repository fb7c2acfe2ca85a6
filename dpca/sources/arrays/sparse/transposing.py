"""A copy by rows of a matrix that is stored by columns.

Each stripe of columns becomes a file: where each band of rows begins, then its entries by row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location, Request
from dpca.linalg import Array, Sparse, csr, float_dtype
from dpca.sources.arrays.stored import StoredArray


def _entry(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("row", "<i8"), ("column", "<i4"), ("value", float_dtype(dtype))])


def sorted_entries(columns: Sparse, first: int, start: int, stop: int | None) -> Array:
    """Sort the entries in rows start:stop, of the columns from `first` on."""
    rows = columns.indices
    taken = np.flatnonzero((rows >= start) & (rows < (stop or columns.width)))
    taken = taken[np.argsort(rows[taken], stable=True)]
    numbers = columns.by_value(np.arange(first, first + len(columns), dtype=np.int32))
    found = [rows[taken], numbers[taken], columns.data[taken]]
    return np.rec.fromarrays(found, _entry(columns.dtype)).view(np.ndarray)


def rows_of_entries(stripes: Sequence[Array], start: int, stop: int, width: int) -> Sparse:
    row, column, value = (
        np.concatenate([s[n] for s in stripes]) for n in ("row", "column", "value")
    )
    return Sparse.of(csr((value, (row - start, column)), shape=(stop - start, width)))


class _Striped(StoredArray):
    def __init__(
        self, of: StoredArray, axis: int, folder: Location, stripes: int, band: int
    ) -> None:
        self.label = of.label
        self.shape = of.shape
        self.dtype = of.dtype
        self.probe_file = folder / "begun"
        self._folder = folder
        self._stripes = stripes
        self._band = band
        self._edges = np.arange(0, of.shape[axis] + band, band)

    def write(self, stripe: int, entries: Callable[[], Array]) -> None:
        found = entries()
        starts = np.searchsorted(found["row"], self._edges) * found.itemsize + 8 * len(self._edges)
        (self._folder / str(stripe)).write(starts.astype("<i8").tobytes() + found.tobytes())

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        return partial(self._read, start, stop, self.shape[1 - axis])

    def _each(self, ranges: Sequence[tuple[int, int]], dtype: np.dtype[Any]) -> Iterator[Array]:
        requests = [Request(str(stripe), *span) for stripe, span in enumerate(ranges)]
        for (low, high), data in zip(ranges, self._folder.read_each(requests), strict=True):
            if data is None or len(data) < high - low:
                raise InputError(f"The copy of {self.label} in {self._folder} has gone. Run again.")
            yield np.frombuffer(data[: high - low], dtype)

    def _read(self, start: int, stop: int, width: int) -> Iterator[Sparse]:
        first_band = start // self._band
        end_band = -(-stop // self._band)
        in_table = (8 * first_band, 8 * (end_band + 1))
        tables = self._each([in_table] * self._stripes, np.dtype("<i8"))
        ranges = [(int(offsets[0]), int(offsets[-1])) for offsets in tables]
        found = self._each(ranges, _entry(self.dtype))
        stripes = [
            each[slice(*np.searchsorted(each["row"], [start, stop]))].copy() for each in found
        ]
        yield rows_of_entries(stripes, start, stop, width)


@dataclass(frozen=True)
class Transposed:
    """This is a copy by rows of a matrix that is stored by columns."""

    array: _Striped
    waiting: Sequence[Callable[[], Array]]
    """These functions give the entries of each stripe, until they are written."""

    @classmethod
    def begun(
        cls,
        of: StoredArray,
        axis: int,
        stripes: Sequence[Callable[[], Array]],
        folder: Location,
        band: int,
    ) -> Self:
        (folder / "begun").write(b"\n")
        return cls(_Striped(of, axis, folder, len(stripes), band), stripes)

    def covers(self, start: int, stop: int) -> bool:
        return not self.waiting

    def extended(self, spans: Iterable[tuple[int, int]]) -> tuple[Self, list[Callable[[], None]]]:
        tasks: list[Callable[[], None]] = [
            partial(self.array.write, stripe, entries)
            for stripe, entries in enumerate(self.waiting)
        ]
        return replace(self, waiting=()), tasks
