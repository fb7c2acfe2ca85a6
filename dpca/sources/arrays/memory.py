"""Arrays handed over in Python: NumPy, Dask and xarray."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, csr
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import Packing, unpacked_attributes
from dpca.sources.arrays.source import ArraySource, array_source
from dpca.sources.arrays.sparse.checks import as_csr
from dpca.sources.arrays.sparse.memory import SparseInMemory
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.arrays.variables import choose_variables
from dpca.sources.features import ExpectedSchema
from dpca.sources.formats import is_lazy
from dpca.sources.layout import Reading, stored_per_row
from dpca.sources.limits import check_limit
from dpca.sources.source import Block


class InMemory(StoredArray):
    """This is anything that slices like a NumPy array, and so may be lazy."""

    def __init__(self, values: Any, label: str) -> None:
        self.values = values
        self.label = label
        self.shape = tuple(values.shape)
        self.dtype = _widened(values.dtype)
        self.chunks = (1,) * len(self.shape)
        self.in_memory = isinstance(values, np.ndarray)
        self.may_gain_nan = np.ma.isMaskedArray(values)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        index = (slice(None),) * axis + (slice(start, stop),)
        if is_lazy(self.values):
            return _LazySlab(self.values, index, axis)
        return partial(_computed, self.values[index], axis)


@dataclass(frozen=True)
class _LazySlab:
    """This leaves slicing to the worker, since to slice such an array is to read it."""

    values: Any
    index: tuple[slice, ...]
    axis: int

    def __call__(self) -> Array:
        return _computed(self.values[self.index], self.axis)

    def __dask_tokenize__(self) -> object:
        return id(self.values), str(self.index)

    def __reduce__(self) -> tuple[Any, ...]:
        if not hasattr(self.values, "read_direct"):
            return _LazySlab, (self.values, self.index, self.axis)
        # HDF5 datasets do not pickle, and a file that is open for writing is locked.
        file = self.values.file
        if file.mode != "r" or not os.path.isfile(file.filename):
            return partial, (np.asarray, self())
        path = os.path.abspath(file.filename)
        return partial, (_from_hdf5, type(file), path, self.values.name, self.index, self.axis)


def _from_hdf5(opener: Any, path: str, name: str, index: tuple[slice, ...], axis: int) -> Array:
    with opener(path, "r") as file:
        return _computed(file[name][index], axis)


def _computed(values: Any, axis: int) -> Array:
    if hasattr(values, "compute"):
        values = values.compute(scheduler="synchronous")
    if hasattr(values, "tocsr"):
        return cast(Array, values.T if axis else values)
    rows: Array = np.moveaxis(np.asanyarray(values), axis, 0)
    return rows.astype(_widened(rows.dtype), copy=False)


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Widen the short floats of machine learning, which NumPy cannot compute with, to float32."""
    return np.dtype(np.float32) if dtype.name.startswith(("bfloat", "float8")) else dtype


class DaskArray(InMemory):
    """Its graph joins dpca's, so that a chunk is computed once a pass, on a worker."""

    def __init__(self, values: Any, label: str) -> None:
        check_limit(label, math.prod(values.numblocks), "chunks", "Give it larger chunks")
        if math.isnan(values.size):
            values = values.copy().compute_chunk_sizes()
        self._is_sparse = hasattr(values._meta, "tocsr")
        if self._is_sparse:
            values = values.map_blocks(_checked_chunk, label, meta=csr((0, 0), dtype=values.dtype))
        super().__init__(values, label)
        self.values = values.astype(self.dtype)
        self.chunks = tuple(max(size, 1) for size in values.chunksize)
        from dask.core import istask

        is_computed = istask(values.dask[(values.name, *[0] * values.ndim)])
        self.reading = Reading.SLOW if is_computed else Reading.PLAIN

    @cached_property
    def _density(self) -> float:
        """Estimate the share of stored values from the first chunk, with room to spare."""
        first = self.values.blocks[0, 0].compute(scheduler="synchronous")
        return float(2 * first.nnz / max(math.prod(first.shape), 1))

    def stored(self, axis: int) -> int | None:
        return stored_per_row(self._density * self.shape[1 - axis]) if self._is_sparse else None

    def decode_bytes(self, axis: int) -> int:
        stored = self.stored(axis)
        row_bytes = 16 * stored if stored else self.values.nbytes // max(self.shape[axis], 1)
        return int(2 * self.chunks[axis] * row_bytes)

    def graph(
        self, axis: int, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]]:
        import dask.array as da
        from dask.base import optimize
        from dask.core import flatten

        edges = sorted({0, self.shape[axis], *(row for b in blocks for row in (b.start, b.stop))})
        chunks = (tuple(np.diff(edges).tolist()), *[-1] * (len(self.shape) - 1))
        rows = da.moveaxis(self.values, axis, 0) if axis else self.values
        rows = rows.rechunk(chunks)
        starts = [block.start for block in blocks]
        (wanted,) = optimize(rows.blocks[np.searchsorted(edges, starts).tolist()])
        return dict(wanted.__dask_graph__()), list(flatten(wanted.__dask_keys__()))


def _checked_chunk(chunk: Any, label: str) -> Any:
    return csr(as_csr(chunk, f"A chunk of {label}"))


def open_array(values: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> ArraySource:
    if isinstance(values, dict) and not hasattr(values, "tocsr"):
        raise InputError("The source is a dict. Pass a table, such as pandas.DataFrame of it.")
    if isinstance(values, list | tuple) and values:
        shape = getattr(values[0], "shape", ())
        if len(shape) > 1 and not (expected and shape == expected.features.shape):
            raise InputError(
                f"The source is a list of {len(values):,} arrays, each of which could be a row or "
                "a block of rows. Pass numpy.stack of them for the one, or numpy.concatenate for "
                "the other."
            )
        if isinstance(values[0], str | os.PathLike):
            raise InputError("The source is a list of paths. Give their folder, or a pattern.")
    return array_source(in_memory(values, "the array"), settings, expected)


def in_memory(values: Any, label: str) -> StoredArray:
    if hasattr(values, "numblocks"):
        return DaskArray(values, label)
    if hasattr(values, "tocsr"):
        return SparseInMemory(values, label)
    if isinstance(values, np.matrix) or not (hasattr(values, "shape") and _has_dtype(values)):
        try:
            values = np.asarray(values)
        except ValueError:
            raise InputError("The rows differ in length. Pass rows of one length.") from None
    return InMemory(values, label)


def _has_dtype(values: Any) -> bool:
    return isinstance(getattr(values, "dtype", None), np.dtype)


def open_xarray(data: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> ArraySource:
    """Open a DataArray or a Dataset.

    Whatever xarray has already decoded has left its attributes.
    """
    is_dataset = hasattr(data, "data_vars")
    if not is_dataset:
        data = data.to_dataset(name="features" if data.name is None else data.name)
    arrays = {str(name): _variable(name, variable) for name, variable in data.variables.items()}
    names = choose_variables(arrays, map(str, data.coords), settings, expected, "the Dataset")
    for name in (name for name in names if "dtype" not in data[name].encoding):
        _refuse_stale_range(arrays[name])
    return array_source({name: arrays.pop(name) for name in names}, settings, expected, arrays)


def _refuse_stale_range(array: StoredArray) -> None:
    """Refuse a valid range that no longer holds. xarray keeps attributes through arithmetic."""
    packing = Packing.of(array.attributes, array.dtype)
    if packing and packing.valid and math.prod(array.shape):
        first = array.slab(0, 0, 1 + 2**16 * array.shape[0] // math.prod(array.shape))()
        without_range = replace(packing, valid=None)
        lost = np.isnan(packing.decode(first)) & ~np.isnan(without_range.decode(first))
        if lost.mean() > 0.1:
            raise InputError(
                f"Of the first values of {array.label}, {lost.mean():.0%} lie outside the valid "
                "range in its attributes, which may be left from before a calculation. Call "
                "drop_attrs() on it, after masking any values that are truly invalid."
            )


def _variable(name: object, variable: Any) -> StoredArray:
    from xarray.conventions import encode_cf_variable

    holds_objects = variable.ndim == 1 and variable.size and variable.dtype == object
    if holds_objects and hasattr(variable.values[0], "calendar"):  # these are cftime's dates
        variable = encode_cf_variable(variable.to_base_variable())
    values = variable.data if variable.chunks else variable.to_base_variable()
    array = in_memory(values if variable.ndim > 1 else variable.values, f"variable {str(name)!r}")
    array.dims = tuple(map(str, variable.dims))
    array.attributes = unpacked_attributes(variable.attrs, variable.encoding)
    return array
