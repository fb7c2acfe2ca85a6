"""Arrays that are read as one. Each is unpacked by its own attributes."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location, Scratch
from dpca.linalg import Array, Sparse
from dpca.sources.arrays.cf import Packing, without_packing
from dpca.sources.arrays.sparse.checks import pieces_of
from dpca.sources.arrays.stored import Absence, Copy, StoredArray, absence_of
from dpca.sources.features import VARIABLE, Features
from dpca.sources.source import digest

_files = Scratch()
_variables = Scratch()


@dataclass(frozen=True)
class JoinedPart:
    """A part is one of the arrays that are joined end to end."""

    array: StoredArray
    axis: int
    start: int = 0
    """This is its first row among all."""
    packing: Packing | None = None
    order: Array | None = None
    """This says which of its features stands in each position."""
    kept: Array | None = None
    """These are the rows that count, unless all do."""

    @property
    def stop(self) -> int:
        return self.start + (self.array.shape[self.axis] if self.kept is None else len(self.kept))

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self.packing.dtype if self.packing else self.array.dtype
        may_be_nan = self.packing or self.array.may_gain_nan
        return np.dtype(float) if may_be_nan and dtype.kind != "f" else dtype

    def own(self, start: int, stop: int) -> tuple[int, int]:
        """Give the stretch of its array that holds its share of the rows start:stop."""
        low, high = self._share(start, stop)
        if self.kept is None or low >= high:
            return low, high
        return int(self.kept[low]), int(self.kept[high - 1]) + 1

    def _share(self, start: int, stop: int) -> tuple[int, int]:
        return max(start, self.start) - self.start, min(stop, self.stop) - self.start

    def slab(self, start: int, stop: int) -> Callable[[], Any]:
        low, high = self.own(start, stop)
        rows = None if self.kept is None else self.kept[slice(*self._share(start, stop))] - low
        return _Conformed(self.array.slab(self.axis, low, high), self.packing, self.order, rows)


@dataclass(frozen=True)
class _Conformed:
    """This reads a slab of one part, with its features in the common order."""

    read: Callable[[], Any]
    packing: Packing | None
    order: Array | None
    rows: Array | None

    def __call__(self) -> Any:
        values = self.read()
        if not isinstance(values, np.ndarray):
            return self._of_sparse(pieces_of(values))
        if self.rows is not None:
            values = values[self.rows]
        if self.packing is not None:
            values = self.packing.decode(values)
        if self.order is not None:
            values = values.reshape(len(values), -1).take(self.order, axis=1)
        return values

    def _of_sparse(self, pieces: Iterator[Sparse]) -> Iterator[Sparse]:
        if self.rows is not None:
            pieces = iter([Sparse.joined(list(pieces))[self.rows]])
        return pieces if self.order is None else (piece.take(self.order) for piece in pieces)

    @property
    def absence(self) -> Absence:
        count, dropped = absence_of(self.read)
        return count, dropped if dropped is None or self.rows is None else dropped[self.rows]


@dataclass
class JoinedSlab:
    """These are slabs one after another, or else `side_by_side` along the second axis."""

    reads: Sequence[Callable[[], Array]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    side_by_side: bool = False
    absence: Absence = (0, None)

    def __call__(self) -> Array:
        if len(self.reads) == 1 and not self.side_by_side:
            values = self.reads[0]()
            self.absence = absence_of(self.reads[0])
            return values.astype(self.dtype, copy=False).reshape(self.shape)
        if self.dtype.hasobject:
            out = np.empty(self.shape, self.dtype)
        else:  # two buffers, since one kind of slab may be read through the other
            out = (_variables if self.side_by_side else _files).array(self.shape, self.dtype)
        absent = 0
        dropped = np.zeros(len(out), bool)
        row = 0
        for at, read in enumerate(self.reads):
            values = read()
            count, lost = absence_of(read)
            if self.side_by_side:
                rows = slice(None)
                out[:, at] = values
            else:
                rows = slice(row, row + len(values))
                out[rows] = values.reshape(out[rows].shape)
                row = rows.stop
            absent += count
            if lost is not None:
                dropped[rows] |= lost
        self.absence = absent, dropped if dropped.any() else None
        if dropped.any():
            out[dropped] = np.nan
        return out


class Joined(StoredArray):
    def __init__(self, parts: Sequence[JoinedPart]) -> None:
        first = parts[0].array
        self.parts = parts
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.probe_file = first.probe_file
        self.reading = max(p.array.reading for p in parts)
        self.attributes = (
            without_packing(first.attributes) if parts[0].packing else first.attributes
        )
        self.restageable = any(part.array.restageable for part in parts)

    def overlapping(self, start: int, stop: int) -> range:
        """Give the positions of the parts that hold any of those rows."""
        low = bisect_right(self.parts, start, key=lambda part: part.stop)
        return range(low, bisect_left(self.parts, stop, key=lambda part: part.start))

    def decode_bytes(self, axis: int) -> int:
        def of(part: JoinedPart) -> int:
            own = min(math.prod(part.array.shape) * self.dtype.itemsize, 2**25)
            return own + part.array.decode_bytes(part.axis)

        return max(map(of, self.parts))

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Copy:
        (folder / "begun").write(b"\n")
        return _Copies(self, self, folder, batch_rows, {})


@dataclass(frozen=True)
class _Copies:
    """These are the copies of the parts whose chunks are taller than a batch."""

    original: Joined
    array: Joined
    folder: Location
    batch_rows: int
    copies: Mapping[int, Copy]

    def _wanted(self, start: int, stop: int) -> Iterator[tuple[int, JoinedPart]]:
        for at in self.original.overlapping(start, stop):
            part = self.original.parts[at]
            if part.array.restageable and part.array.chunks[part.axis] > self.batch_rows:
                yield at, part

    def covers(self, start: int, stop: int) -> bool:
        return all(
            at in self.copies and self.copies[at].covers(*part.own(start, stop))
            for at, part in self._wanted(start, stop)
        )

    def extended(self, spans: Iterable[tuple[int, int]]) -> tuple[Self, list[Callable[[], None]]]:
        own: dict[int, list[tuple[int, int]]] = {}
        for span in spans:
            for at, part in self._wanted(*span):
                own.setdefault(at, []).append(part.own(*span))
        copies = dict(self.copies)
        parts = list(self.array.parts)
        tasks = []
        for at, rows in own.items():
            part = self.original.parts[at]
            folder = self.folder / str(at)
            begun = copies.get(at) or part.array.copy_in(folder, part.axis, self.batch_rows)
            copies[at], more = begun.extended(rows)
            parts[at] = replace(part, array=copies[at].array)
            tasks += more
        array = copy.copy(self.array)
        array.parts = parts
        array.probe_file = self.folder / "begun"
        return replace(self, array=array, copies=copies), tasks


def chained(reads: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    for read in reads:
        yield from pieces_of(read())


class Variables(Joined):
    """These are several arrays on one grid, side by side. The samples are its first axis."""

    def __init__(self, arrays: Mapping[str, StoredArray], axis: int) -> None:
        first = next(iter(arrays.values()))
        self._arrays = dict(arrays)
        self._axis = axis
        for array in arrays.values():
            is_alike = array.shape == first.shape and array.dims == first.dims
            if not is_alike or array.dtype.kind not in "biuf":
                raise InputError(
                    f"{array.label} is {array.dtype} over {_grid(array)}, and {first.label} is "
                    f"over {_grid(first)}. Reduce only numbers on the same grid together."
                )
        super().__init__(
            [JoinedPart(a, axis, 0, Packing.of(a.attributes, a.dtype)) for a in arrays.values()]
        )
        dims = first.dims or tuple(f"dim_{at}" for at in range(len(first.shape)))

        def arranged(along: tuple[Any, ...], added: Any) -> tuple[Any, ...]:
            return along[axis], added, *along[:axis], *along[axis + 1 :]

        self.shape = arranged(first.shape, len(arrays))
        self.dims = arranged(dims, VARIABLE)
        self.chunks = arranged(max((a.chunks for a in arrays.values()), key=lambda c: c[axis]), 1)
        self.label = f"{first.label} with {', '.join([*arrays][1:])}"
        self.location = first.location
        self.identity = {name: array.identity for name, array in arrays.items()}

    def units_by_variable(self) -> dict[str, str]:
        return {name: array.units for name, array in self._arrays.items() if array.units}

    def reopened(self) -> StoredArray:
        return Variables({name: a.reopened() for name, a in self._arrays.items()}, self._axis)

    def rows_per_file(self, axis: int) -> int:
        return max(array.rows_per_file(self._axis) for array in self._arrays.values())

    def stamps(self, axis: int) -> Array:
        each = [(a.stamps(self._axis), a.rows_per_file(self._axis)) for a in self._arrays.values()]
        first_stamps, _ = each[0]
        if not len(first_stamps):
            return np.zeros(0, np.uint64)
        step = self.rows_per_file(axis)
        bands = (
            digest(*(stamps[start // per : -(-(start + step) // per)] for stamps, per in each))[:8]
            for start in range(0, self.shape[0], step)
        )
        return np.frombuffer(b"".join(bands), np.uint64)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        reads = [part.slab(start, stop) for part in self.parts]
        return JoinedSlab(reads, (stop - start, *self.shape[1:]), self.dtype, side_by_side=True)


def _grid(array: StoredArray) -> str:
    return Features(array.shape, dims=array.dims).grid()
