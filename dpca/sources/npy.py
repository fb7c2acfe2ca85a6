"""A .npy file, read by byte range, so that it is never mapped or held whole."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib import format as npy

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources.stored import Stored
from dpca.storage import Location, Request, Scratch

_slab = Scratch()


class NpyArray(Stored):
    location: Location

    def __init__(self, location: Location) -> None:
        self.location, self.witness, self.label = location, location, str(location)
        self._entry = location.entry()
        head = io.BytesIO(location.read(0, 2**16) or b"")
        try:
            old = npy.read_magic(head) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(head)
        except ValueError as error:
            raise InputError(f"{location} is not a .npy file: {error}. Save it again.") from None
        self._data_start = head.tell()
        self.chunks = (1,) * len(self.shape)
        self.identity = [self.dtype.str, self._entry and self._entry.stamp]

    def reopened(self) -> NpyArray:
        return NpyArray(self.location)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(self._read, axis, start, stop)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        shape = self.shape[::-1] if self._fortran else self.shape
        along = len(shape) - 1 - axis if self._fortran else axis
        step = math.prod(shape[along + 1 :]) * self.dtype.itemsize
        runs, run_bytes = math.prod(shape[:along]), (stop - start) * step
        firsts = [self._data_start + (run * shape[along] + start) * step for run in range(runs)]
        requests = [Request(self.location.name, first, first + run_bytes) for first in firsts]
        out = _slab.take(runs * run_bytes).reshape(runs, run_bytes)
        for run, data in zip(out, self.location.parent.read_each(requests), strict=True):
            if data is None or len(data) != run_bytes:
                raise InputError(f"{self.label} is cut short before row {stop}. Copy it again.")
            run[:] = np.frombuffer(data, np.uint8)
        values = out.view(self.dtype).reshape(*shape[:along], stop - start, *shape[along + 1 :])
        return np.moveaxis(values.T if self._fortran else values, axis, 0)
