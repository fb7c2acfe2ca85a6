"""An array that is stored as its plain bytes. It is read by range, never mapped or held whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.fs import Bytes, Entry, Location, Request, Scratch
from dpca.linalg import Array
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.source import digest

_SAMPLES = 32
_SAMPLE_BYTES = 4096

_slab = Scratch()


def identity_of(file: Location, entry: Entry | None) -> list[object]:
    """Identify a file by its stamp.

    A local one is sampled too, since writing through a memory map does not change the stamp.
    """
    if file.is_remote or entry is None:
        return [entry and entry.stamp]
    starts = np.unique(np.linspace(0, max(entry.size - _SAMPLE_BYTES, 0), _SAMPLES).astype(int))
    requests = (Request(file.name, at, at + _SAMPLE_BYTES) for at in starts.tolist())
    return [entry.stamp, digest(*(bytes(d or b"") for d in file.parent.read_each(requests))).hex()]


class RawArray(StoredArray):
    location: Location

    def __init__(
        self,
        file: Location,
        label: str,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        fortran: bool = False,
    ) -> None:
        self.location = file
        self.probe_file = file
        self.label = label
        self.shape = shape
        self.dtype = dtype
        self.chunks = (1,) * len(shape)
        self._start = start
        self._stored = dtype
        self._fortran = fortran

    @property
    def is_pickled(self) -> bool:
        return self.dtype.hasobject

    @property
    def _bytes(self) -> int:
        return math.prod(self.shape) * self._stored.itemsize

    def check_within(self, size: int) -> None:
        if size < self._start + self._bytes:
            raise InputError(f"{self.label} is cut short of its shape {self.shape}. Copy it again.")

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        return partial(self._read, axis, start, stop)

    def _ranges(self, firsts: Iterable[int], size: int) -> Iterator[Bytes | None]:
        requests = [Request(self.location.name, first, first + size) for first in firsts]
        return self.location.parent.read_each(requests)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        shape = self.shape[::-1] if self._fortran else self.shape
        along = len(shape) - 1 - axis if self._fortran else axis
        step = math.prod(shape[along + 1 :]) * self._stored.itemsize
        runs = math.prod(shape[:along])
        run_bytes = (stop - start) * step
        firsts = [self._start + (run * shape[along] + start) * step for run in range(runs)]
        out = _slab.take(runs * run_bytes).reshape(runs, run_bytes)
        for run, data in enumerate(self._ranges(firsts, run_bytes)):
            if data is None or len(data) != run_bytes:
                raise InputError(f"{self.label} is cut short before row {stop}. Copy it again.")
            if runs == 1:  # it can stay in the read buffer
                out = np.frombuffer(data, np.uint8)
            else:
                out[run] = np.frombuffer(data, np.uint8)
        values = out.view(self._stored).reshape(*shape[:along], stop - start, *shape[along + 1 :])
        return np.moveaxis(values.T if self._fortran else values, axis, 0)
