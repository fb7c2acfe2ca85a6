"""An array that is stored in chunks, and slabs of it assembled from them."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dpca.errors import InputError
from dpca.fs import Bytes, Scratch
from dpca.linalg import Array
from dpca.sources.arrays.stored import Absence, StoredArray
from dpca.sources.source import wide_float

Index = tuple[int, ...]
"""A chunk is named by its position along each axis."""

_slab = Scratch()
_chunk = Scratch()


class Chunks(Protocol):
    def describe(self, index: Index) -> str: ...

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        """Yield the bytes of each chunk, in any order, and None for one that is absent."""


class ChunkedArray(StoredArray):
    _files: Chunks
    _absent: str
    _fill: Any
    _fill_is_missing: bool

    @abstractmethod
    def _decoded(self, index: Index, data: Bytes, buffer: Array) -> Array:
        """Decode one chunk, perhaps into `buffer`."""

    @abstractmethod
    def _decodes_in_place(self, axis: int) -> bool: ...

    @abstractmethod
    def _refuse_absence(self, index: Index) -> None: ...

    @property
    def restageable(self) -> bool:  # type: ignore[override]
        return self._absent != "drop"  # a copy would forget which rows were absent

    @property
    def may_gain_nan(self) -> bool:  # type: ignore[override]
        return self._absent == "drop" and self.dtype.kind != "f"

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return _Slab(self, axis, start, stop)

    def read(self, axis: int, bounds: list[tuple[int, int]]) -> tuple[Array, Absence]:
        """Read the box `bounds` with `axis` first, and say what is absent from it."""
        out = self._buffer(axis, [high - low for low, high in bounds])
        grid = [
            range(lo // n, -(-hi // n)) for (lo, hi), n in zip(bounds, self.chunks, strict=True)
        ]
        dropped = np.zeros(out.shape[axis], bool)
        absent = 0
        for index, data in self._files.fetch(list(itertools.product(*grid))):
            in_out, in_chunk = _overlap(index, self.chunks, bounds)
            target = out[in_out]
            if data is None:
                if self._absent not in ("fill", "drop") and not self._fill_is_missing:
                    self._refuse_absence(index)
                target[...] = self._fill
                if in_chunk[axis].start == 0:  # so that a chunk in two slabs counts once
                    absent += 1
                if self._absent == "drop" and not self._fill_is_missing:
                    dropped[in_out[axis]] = True
            elif target.shape == self.chunks and self._decodes_in_place(axis):
                decoded = self._decode(index, data, target.reshape(-1).view(np.uint8))
                if out.shape == self.chunks:
                    out = decoded  # the only chunk, so plain bytes can stay in the read buffer
                elif not np.may_share_memory(decoded, target):
                    target[...] = decoded
            else:
                target[...] = self._decode(index, data, _chunk.take(self._chunk_bytes))[in_chunk]
        rows = np.moveaxis(out, axis, 0)
        if not dropped.any():
            return rows, (absent, None)
        rows = rows if rows.dtype.kind == "f" else rows.astype(wide_float(rows))
        rows[dropped] = np.nan
        return rows, (absent, dropped)

    def _buffer(self, axis: int, shape: list[int]) -> Array:
        """Give room for a slab, with its rows contiguous whichever axis they lie along."""
        if self.dtype.kind not in "biuf":
            return np.empty(shape, self.dtype)
        rows_first = [shape[axis], *shape[:axis], *shape[axis + 1 :]]
        return np.moveaxis(_slab.array(rows_first, self.dtype), 0, axis)

    def _decode(self, index: Index, data: Bytes, buffer: Array) -> Array:
        try:
            return self._decoded(index, data, buffer)
        except (MemoryError, InputError):
            raise
        except Exception as error:  # each codec has its own
            raise InputError(
                f"{self._files.describe(index)} is damaged: {str(error).rstrip('.')}. "
                "Restore it or write it again."
            ) from None


@dataclass
class _Slab:
    """A slab reads a range of rows when it is called, and keeps what was absent from them."""

    array: ChunkedArray
    axis: int
    start: int
    stop: int
    absence: Absence = (0, None)

    def __call__(self) -> Array:
        bounds = [(0, size) for size in self.array.shape]
        bounds[self.axis] = (self.start, self.stop)
        values, self.absence = self.array.read(self.axis, bounds)
        return values


def _overlap(
    index: Index, chunks: Index, bounds: list[tuple[int, int]]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Give what chunk `index` and the box `bounds` share, as slices of the box and of the chunk."""
    in_box = []
    in_chunk = []
    for number, size, (low, high) in zip(index, chunks, bounds, strict=True):
        corner = number * size
        first = max(corner, low)
        last = min(corner + size, high)
        in_box.append(slice(first - low, last - low))
        in_chunk.append(slice(first - corner, last - corner))
    return tuple(in_box), tuple(in_chunk)
