"""A matrix that is stored as the three arrays of CSR or CSC, in any format that holds arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dpca.fs import Location
from dpca.linalg import Array, Sparse, float_dtype
from dpca.sources.arrays.sparse.checks import BAND, broken, check_ends, check_indices
from dpca.sources.arrays.sparse.transposing import Transposed, rows_of_entries, sorted_entries
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.layout import Reading, stored_per_row
from dpca.sources.limits import check_limit
from dpca.sources.source import digest

PARTS = ("data", "indices", "indptr")
_PIECE_VALUES = 2**20
_SCANNED = 2**10 * BAND


class Compressed(StoredArray):
    """A line is a row of CSR, or a column of CSC. `major` is the axis that counts the lines."""

    def __init__(
        self, label: str, shape: Sequence[int], major: int, parts: Mapping[str, StoredArray]
    ) -> None:
        if lacking := [name for name in PARTS if name not in parts]:
            raise broken(label, f"it has no {lacking[0]}")
        data, indices, indptr = (parts[name] for name in PARTS)
        self._data = data
        self._indices = indices
        self._indptr = indptr
        if len(shape) != 2 or min(shape) < 0 or indptr.shape != (shape[major] + 1,):
            raise broken(label, f"its shape is {tuple(shape)}, and its indptr's {indptr.shape}")
        if data.shape != indices.shape or len(data.shape) != 1:
            raise broken(label, f"its data is of shape {data.shape}, its indices {indices.shape}")
        if {indices.dtype.kind, indptr.dtype.kind} - set("iu"):
            raise broken(label, "its indices or its indptr are not integers")
        check_limit(label, max(shape), "rows", "Check the job that writes it")
        self.label = label
        self.shape = (int(shape[0]), int(shape[1]))
        self.dtype = data.dtype
        self.major_axis = major
        self._width = self.shape[1 - major]
        self._line = ("row", "column")[major]
        self.chunks = (max(self.shape[0], 1), 1) if major else (1, max(self.shape[1], 1))
        self.location = data.location
        self.probe_file = data.probe_file
        self.restageable = True
        self.reading = max(Reading.DECODED, data.reading, indices.reading)
        self.identity = [*(part.identity for part in (data, indices, indptr)), self._width, major]
        self._piece_values = max(_PIECE_VALUES, 2 * data.chunks[0], 2 * indices.chunks[0])

    def _ends(self, start: int, stop: int) -> Array:
        ends = self._indptr.slab(0, start, stop + 1)().astype(np.int64)
        check_ends(self.label, ends, start, self._data.shape[0], self._line)
        return ends

    def _bands(self) -> Iterator[Array]:
        lines = self.shape[self.major_axis]
        for start in range(0, lines, _SCANNED):
            ends = self._ends(start, min(start + _SCANNED, lines))
            yield from (ends[at : at + BAND + 1] for at in range(0, len(ends) - 1, BAND))

    def stored(self, axis: int) -> int:
        counts = [ends[-1] - ends[0] for ends in self._bands()]
        lines = self.shape[axis]
        if sum(counts) != self._data.shape[0]:
            raise broken(
                self.label, f"its indptr covers {sum(counts)} of {self._data.shape[0]} values"
            )
        if axis != self.major_axis:  # only a pass would tell how they are spread
            return stored_per_row(2 * sum(counts) / max(lines, 1))
        return stored_per_row(np.divide(counts, min(BAND, max(lines, 1))))

    def decode_bytes(self, axis: int) -> int:
        values = min(self._piece_values, self._data.shape[0])
        return values * (32 if axis == self.major_axis else 64) + self._data.decode_bytes(0)

    def rows_per_file(self, axis: int) -> int:
        return BAND if axis == self.major_axis else max(self.shape[axis], 1)

    def stamps(self, axis: int) -> Array:
        files = [(part.stamps(0), part.rows_per_file(0)) for part in (self._data, self._indices)]
        bands = [
            digest(ends, *(stamps[ends[0] // per : -(-ends[-1] // per)] for stamps, per in files))
            for ends in self._bands()
        ]
        bands = bands if axis == self.major_axis else [digest(*bands)]
        return np.frombuffer(b"".join(band[:8] for band in bands), np.uint64)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        return partial(self._lines if axis == self.major_axis else self._across, start, stop)

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """Yield the first line of each stretch, and its indptr."""
        ends = self._ends(start, stop)
        cuts = np.searchsorted(ends, np.arange(ends[0], ends[-1], self._piece_values))
        for low, high in pairwise(sorted({0, *cuts.tolist(), stop - start})):
            yield start + low, ends[low : high + 1]

    def _piece(self, first: int, ends: Array) -> Sparse:
        low = int(ends[0])
        high = int(ends[-1])
        data: Array = np.zeros(0, float_dtype(self.dtype))
        indices: Array = np.zeros(0, np.int32)
        if low < high:  # the second read overwrites the first
            data = self._data.slab(0, low, high)().astype(data.dtype)
            indices = self._indices.slab(0, low, high)()
        check_indices(self.label, Sparse(data, indices, ends - low, self._width), first, self._line)
        kind = np.int32 if self._width < 2**31 else np.int64
        return Sparse(data, indices.astype(kind), ends - low, self._width)

    def _lines(self, start: int, stop: int) -> Iterator[Sparse]:
        return (self._piece(*stretch) for stretch in self._stretches(start, stop))

    def _entries(self, first: int, ends: Array, start: int = 0, stop: int | None = None) -> Array:
        return sorted_entries(self._piece(first, ends), first, start, stop)

    def _across(self, start: int, stop: int) -> Iterator[Sparse]:
        """Read across the stored lines.

        All are searched, which is why all but a few blocks are read from a copy.
        """
        lines = self.shape[self.major_axis]
        entries = [self._entries(*stretch, start, stop) for stretch in self._stretches(0, lines)]
        yield rows_of_entries(entries, start, stop, lines)

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Transposed:
        stretches = self._stretches(0, self.shape[self.major_axis])
        stripes = [partial(self._entries, *stretch) for stretch in stretches]
        return Transposed.begun(self, axis, stripes, folder, batch_rows)
