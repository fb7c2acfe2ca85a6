"""An uncompressed copy of an array whose chunks are taller than a block can be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dpca.fs import Location
from dpca.sources.arrays.stored import StoredArray


def staged_metadata(array: StoredArray, axis: int, batch_rows: int) -> dict[str, Any]:
    """Describe a copy whose chunks are a block tall.

    They are narrow enough that one task can hold the whole height of a stored chunk.
    """
    chunks = list(array.chunks)
    chunks[axis] = min(chunks[axis], array.shape[axis]) + batch_rows
    room = batch_rows * math.prod(array.shape) // array.shape[axis]
    for other in reversed(range(len(chunks))):
        if other != axis:
            times = max(1, room // math.prod(chunks))
            chunks[other] = min(chunks[other] * times, array.shape[other])
    chunks[axis] = batch_rows
    plain = {"order": "C", "compressor": None, "filters": None, "fill_value": None}
    return {
        "zarr_format": 2,
        "shape": array.shape,
        "chunks": chunks,
        "dtype": array.dtype.str,
        **plain,
    }


@dataclass(frozen=True)
class Restaged:
    """This is a copy of an array in shorter chunks."""

    read: Callable[[int, list[tuple[int, int]]], tuple[Any, Any]]
    """It reads a box of the original, as `ChunkedArray.read` does."""
    tall: int
    """A chunk of the original has so many rows."""
    array: StoredArray
    folder: Location
    axis: int
    done: frozenset[int] = frozenset()

    def _bands(self, spans: Iterable[tuple[int, int]]) -> set[int]:
        rows = self.array.chunks[self.axis]
        return {band for start, stop in spans for band in range(start // rows, -(-stop // rows))}

    def covers(self, start: int, stop: int) -> bool:
        return self._bands([(start, stop)]) <= self.done

    def extended(self, spans: Iterable[tuple[int, int]]) -> tuple[Self, list[Callable[[], None]]]:
        wanted = sorted(self._bands(spans) - self.done)
        chunks = self.array.chunks
        grid = [range(-(-n // size)) for n, size in zip(self.array.shape, chunks, strict=True)]
        grid[self.axis] = range(1)
        together = itertools.groupby(wanted, lambda band: band * chunks[self.axis] // self.tall)
        tasks: list[Callable[[], None]] = [
            partial(self._copy, bands, at)
            for bands in (list(bands) for _, bands in together)
            for at in itertools.product(*grid)
        ]
        return replace(self, done=self.done.union(wanted)), tasks

    def _copy(self, bands: list[int], at: tuple[int, ...]) -> None:
        copy = self.array
        axis = self.axis
        rows = self.array.chunks[self.axis]
        sides = zip(at, copy.chunks, copy.shape, strict=True)
        bounds = [(i * n, min((i + 1) * n, size)) for i, n, size in sides]
        bounds[axis] = (bands[0] * rows, min((bands[-1] + 1) * rows, copy.shape[axis]))
        values = self.read(axis, bounds)[0]
        chunk = np.zeros(copy.chunks, copy.dtype)
        for band in bands:
            part = values[(band - bands[0]) * rows :][:rows]
            np.moveaxis(chunk, axis, 0)[tuple(map(slice, part.shape))] = part
            name = ".".join(str(band if a == axis else i) for a, i in enumerate(at))
            (self.folder / name).write(chunk.reshape(-1).view(np.uint8).data)
