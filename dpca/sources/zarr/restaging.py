"""An uncompressed copy of an array whose chunks are taller than a block can be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from dpca.sources.zarr.array import ZarrArray
from dpca.storage import Location


class Restaged:
    """Its chunks are a block tall, and as wide as lets one task hold a stored chunk's height."""

    def __init__(self, array: ZarrArray, axis: int, batch_rows: int, folder: Location) -> None:
        self._source, self._axis, self._rows = array, axis, batch_rows
        self._tall = min(array.chunks[axis], array.shape[axis])
        chunks = [self._tall + batch_rows if a == axis else n for a, n in enumerate(array.chunks)]
        room = batch_rows * math.prod(array.shape) // array.shape[axis]
        for other in reversed(range(len(chunks))):
            if other != axis:
                times = max(1, room // math.prod(chunks))
                chunks[other] = min(chunks[other] * times, array.shape[other])
        chunks[axis] = batch_rows
        metadata = {
            "zarr_format": 2,
            "shape": array.shape,
            "chunks": chunks,
            "dtype": array.dtype.str,
        }
        metadata |= {"order": "C", "compressor": None, "filters": None, "fill_value": None}
        (folder / ".zarray").write_json(metadata)
        self.array = ZarrArray(folder, {**metadata, "attributes": {}}, "error")
        self._done: set[int] = set()

    def _bands(self, spans: Iterable[tuple[int, int]]) -> set[int]:
        return {
            b for start, stop in spans for b in range(start // self._rows, -(-stop // self._rows))
        }

    def copies(self, spans: Iterable[tuple[int, int]]) -> list[Callable[[], None]]:
        """The tasks that copy whatever the row ranges `spans` still lack."""
        wanted, shape, chunks = (
            sorted(self._bands(spans) - self._done),
            self.array.shape,
            self.array.chunks,
        )
        tasks: list[Callable[[], None]] = []
        for _, together in itertools.groupby(wanted, lambda band: band * self._rows // self._tall):
            bands = list(together)
            grid = [
                [-1] if a == self._axis else range(-(-n // chunks[a])) for a, n in enumerate(shape)
            ]
            tasks += [
                partial(_copy, self._source, self.array, self._axis, bands, at)
                for at in itertools.product(*grid)
            ]
        return tasks

    def finished(self, spans: Iterable[tuple[int, int]]) -> None:
        self._done |= self._bands(spans)

    def covers(self, start: int, stop: int) -> bool:
        return self._bands([(start, stop)]) <= self._done


def _copy(
    source: ZarrArray, copy: ZarrArray, axis: int, bands: list[int], at: tuple[int, ...]
) -> None:
    rows = copy.chunks[axis]
    bounds = [
        (i * n, min((i + 1) * n, size))
        for i, n, size in zip(at, copy.chunks, copy.shape, strict=True)
    ]
    bounds[axis] = (bands[0] * rows, min((bands[-1] + 1) * rows, copy.shape[axis]))
    values, chunk = source.read(axis, bounds)[0], np.zeros(copy.chunks, copy.dtype)
    for band in bands:
        part = values[(band - bands[0]) * rows :][:rows]
        np.moveaxis(chunk, axis, 0)[tuple(map(slice, part.shape))] = part
        name = ".".join(str(band if a == axis else i) for a, i in enumerate(at))
        (copy.location / name).write(chunk.reshape(-1).view(np.uint8).data)
