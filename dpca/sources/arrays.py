"""What all arrays share: the sample axis, flattening, unpacking and coordinates."""

from __future__ import annotations

import itertools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array, is_single
from dpca.planner import Layout
from dpca.settings import ReadSettings
from dpca.sources.base import (
    Batch,
    Block,
    Features,
    Mark,
    Reader,
    Runner,
    Source,
    digest,
    wide_float,
)
from dpca.sources.names import find_names
from dpca.storage import Location, crc32c

if TYPE_CHECKING:
    import pyarrow as pa

ATTRIBUTES_KEY = b"dpca:attributes"
"""Where an Arrow field keeps the attributes of the variable that it came from."""
_PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Stored(ABC):
    """An array of any shape, read in slabs along one axis."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    """The smallest piece that can be decoded."""
    dims: tuple[str, ...] | None = None
    attributes: Mapping[str, Any] = {}
    location: Location | None = None
    witness: Location | None = None
    identity: object = None
    restageable = False
    may_gain_nan = False
    """Whether a slab can hold NaN where `dtype` cannot."""

    @abstractmethod
    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        """A picklable function that reads start:stop of `axis`, with that axis first."""

    def graph(
        self, axis: int, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]] | None:
        """For an array that is itself a Dask graph: that graph, and the key of each block."""
        return None

    def decode_bytes(self, axis: int) -> int:
        return 0

    def rows_per_file(self, axis: int) -> int:
        return 1

    def stamps(self, axis: int) -> Array:
        """For each row of files along `axis`, a number that changes when it is written."""
        return np.zeros(0, np.uint64)

    def reopened(self) -> Stored:
        return self

    def restaged(self, axis: int, batch_rows: int, folder: Location) -> Any:
        """If it is `restageable`: a copy in `folder`, to be filled as its rows are needed."""
        return None

    def whole(self) -> Array:
        return self.slab(0, 0, self.shape[0])().copy()


@dataclass(frozen=True)
class Packing:
    """The CF conventions by which xarray packs and masks a variable."""

    scale: float | None
    offset: float | None
    missing: tuple[Any, ...]
    unsigned: bool

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Packing | None:
        scale, offset, fill, missing, unsigned = map(attributes.get, _PACKING_KEYS)
        marks = [mark for given in (fill, missing) if given is not None for mark in np.ravel(given)]
        packing = cls(scale, offset, tuple(m for m in marks if m == m), unsigned in ("true", True))
        return None if packing == cls(None, None, (), False) else packing

    def dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return stored if self.scale is None and self.offset is None else np.dtype(np.float64)

    def decode(self, values: Array, stored: np.dtype[Any]) -> Array:
        absent = np.isin(values, np.array(self.missing).astype(stored))
        dtype = self.dtype(values.dtype)
        decoded = values.astype(dtype if dtype.kind == "f" else wide_float(values))
        if self.unsigned and stored.kind == "i":
            decoded[decoded < 0] += 2.0 ** (8 * stored.itemsize)
        if self.scale is not None:
            decoded *= self.scale
        if self.offset is not None:
            decoded += self.offset
        decoded[absent] = np.nan
        return decoded


@dataclass(frozen=True)
class ArrayReader(Reader):
    label: str
    start: int
    read: Callable[[], Array]
    stored: np.dtype[Any]
    packing: Packing | None
    take: list[int] | None
    schema: pa.Schema | None
    carried: Sequence[Callable[[], Array]]

    def holding(self, values: Array) -> ArrayReader:
        return replace(self, read=lambda: values)

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        carried = self._carried() if carry and self.schema is not None else None
        values = self.read()
        if np.ma.is_masked(values):
            values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
        values = np.asarray(values).reshape(len(values), -1)
        if self.take is not None:
            values = values.take(self.take, axis=1)
        if self.packing is not None:
            values = self.packing.decode(values, self.stored)
        absent, dropped = getattr(self.read, "absence", (0, None))
        yield Batch(self.start, values, carried, "", absent, dropped)

    def _carried(self) -> pa.Table:
        import pyarrow as pa

        columns = [_for_arrow(read().copy()) for read in self.carried]
        return pa.table(columns, schema=self.schema)

    def place(self, row: int) -> str:
        return f"row {row} of {self.label}"


@dataclass(kw_only=True)
class ArraySource(Source):
    array: Stored
    axis: int
    beside: Sequence[Stored]
    _stamps: list[Array] = field(init=False)
    _copy: Any = None

    def __post_init__(self) -> None:
        self._stamps = [array.stamps(axis) for array, axis in self._arrays()]

    def _arrays(self) -> list[tuple[Stored, int]]:
        return [(self.array, self.axis), *((array, 0) for array in self.beside)]

    def reader(self, start: int, stop: int, batch_rows: int) -> ArrayReader:
        is_copied = self._copy is not None and self._copy.covers(start, stop)
        return ArrayReader(
            self.label,
            start,
            (self._copy.array if is_copied else self.array).slab(self.axis, start, stop),
            self.array.dtype,
            Packing.of(self.array.attributes),
            self.take,
            self.carried,
            [array.slab(0, start, stop) for array in self.beside],
        )

    def graph(self, blocks: Sequence[Block], batch_rows: int) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import Task, TaskRef

        if (lazy := self.array.graph(self.axis, blocks, batch_rows)) is None:
            return super().graph(blocks, batch_rows)
        graph, keys = lazy
        readers = (self.reader(block.start, block.stop, batch_rows) for block in blocks)
        pairs = zip(readers, keys, strict=True)
        return graph, [Task(None, reader.holding, TaskRef(key)) for reader, key in pairs]

    def restage(
        self, blocks: Sequence[Block], batch_rows: int, folder: Location
    ) -> tuple[Location | None, list[Callable[[], None]]]:
        self._copy = self._copy or self.array.restaged(self.axis, batch_rows, folder)
        return self._copy.array.witness, self._copy.copies((b.start, b.stop) for b in blocks)

    def restaged(self, blocks: Sequence[Block]) -> None:
        self._copy.finished((block.start, block.stop) for block in blocks)

    def stamp(self, start: int, stop: int) -> bytes:
        per_file = self.array.rows_per_file(self.axis)
        return digest(start, stop, self._stamps[0][start // per_file : -(-stop // per_file)])

    def _stamp_of_all(self) -> bytes:
        return digest(self.rows, *self._stamps)

    def mark(self, batch_rows: int, run: Runner) -> Mark:
        # An append rewrites the files that were partly filled, so those are known by content.
        return [
            [
                self.rows,
                digest(array.identity, stamps[: self.rows // array.rows_per_file(axis)]).hex(),
                digest(stamps).hex(),
                run(partial(_tail_digest, array, axis, self.rows, batch_rows)),
            ]
            for (array, axis), stamps in zip(self._arrays(), self._stamps, strict=True)
            if array.location is not None
        ]

    def holds(self, mark: Mark, batch_rows: int, run: Runner) -> bool:
        for (opened, axis), (rows, full, every, tail) in zip(self._arrays(), mark, strict=False):
            array = opened.reopened()
            others = [n for a, n in enumerate(array.shape) if a != axis]
            if array.shape[axis] < rows or others != [
                n for a, n in enumerate(opened.shape) if a != axis
            ]:
                return False
            stamps = array.stamps(axis)
            if digest(array.identity, stamps[: rows // array.rows_per_file(axis)]).hex() != full:
                return False
            touched = digest(stamps).hex() != every
            if touched and run(partial(_tail_digest, array, axis, rows, batch_rows)) != tail:
                return False
        return True

    @property
    def witness(self) -> Location | None:
        return self.array.witness


def _tail_digest(array: Stored, axis: int, rows: int, batch_rows: int) -> int:
    """A checksum of those of the first `rows` rows that lie in partly filled files."""
    checksum = 0
    step = batch_rows if len(array.shape) > 1 else max(batch_rows, array.chunks[axis])
    for start in range(rows - rows % array.rows_per_file(axis), rows, step):
        values = array.slab(axis, start, min(start + step, rows))()
        if values.dtype.kind in "OT":
            values = np.frombuffer("".join(map(repr, values.tolist())).encode(), np.uint8)
        checksum = crc32c(values, checksum)
    return checksum


def array_source(
    array: Stored,
    settings: ReadSettings,
    others: Mapping[str, Stored] | None = None,
    location: Location | None = None,
) -> ArraySource:
    """`array` as a source. `others` are its neighbours in a group, coordinates among them."""
    others = others or {}
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{array.label} holds {array.dtype} values, and PCA needs real numbers. Convert them."
        )
    axis = _sample_axis(array, settings)
    rows, features = array.shape[axis], _features(array, axis, others)
    if not (rows and len(features)):
        raise InputError(
            f"{array.label} has no {'features' if rows else 'rows'}: its shape is {array.shape}. "
            "Check the job that writes it."
        )
    beside = _beside(array, axis, others, settings)
    packing = Packing.of(array.attributes)
    chosen = None
    if settings.columns:
        names = [features.name(column) for column in range(len(features))]
        index = {name: column for column, name in enumerate(names)}
        chosen = [index[n] for n in find_names(settings.columns, names, "--columns", array.label)]

    dtype = packing.dtype(array.dtype) if packing else array.dtype
    widened = packing is not None or array.may_gain_nan
    source = ArraySource(
        label=array.label,
        features=features,
        dtype=dtype,
        layout=Layout(
            rows,
            len(features),
            row_bytes=len(features) * (array.dtype.itemsize + 9 * widened) + 16 * len(beside),
            chunk_rows=array.chunks[axis],
            decode_bytes=array.decode_bytes(axis) + sum(a.decode_bytes(0) for a in beside.values()),
            remote=bool(array.location and array.location.is_remote),
            is_single=is_single(dtype),
            restageable=array.restageable,
        ),
        location=location or array.location,
        identity=[
            array.identity,
            settings.absent_chunks,
            axis,
            features.shape,
            features.names,
            {n: a.identity for n, a in beside.items()},
        ],
        carried=_schema(beside),
        sample_dim=array.dims[axis] if array.dims else "row",
        array=array,
        axis=axis,
        beside=list(beside.values()),
    )
    if chosen is not None:
        source.narrow(chosen, features.subset(chosen))
    return source


def _sample_axis(array: Stored, settings: ReadSettings) -> int:
    if not array.shape:
        raise InputError(f"{array.label} is a single number. PCA needs rows of features.")
    numbers = [str(axis) for axis in range(len(array.shape))]
    if settings.sample_dim is None:
        return len(numbers) - 1 if settings.features_in_rows else 0
    names = [*(array.dims or ()), *numbers]
    name = find_names([settings.sample_dim], names, "--sample-dim", array.label)[0]
    return names.index(name) % len(numbers)


def _features(array: Stored, axis: int, others: Mapping[str, Stored]) -> Features:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    if not (array.dims and shape):
        return Features(shape or (1,))
    dims = array.dims[:axis] + array.dims[axis + 1 :]
    coords = {
        dim: others[dim].whole()
        for dim, size in zip(dims, shape, strict=True)
        if dim in others and others[dim].shape == (size,)
    }
    if not coords:
        return Features(shape, dims=dims)
    labels = {dim: [_text(value) for value in values] for dim, values in coords.items()}
    stored = json.dumps(
        {d: v.tolist() if v.dtype.kind in "iuf" else labels[d] for d, v in coords.items()}
    )
    if len(dims) == 1:
        return Features(shape, tuple(labels[dims[0]]), dims, stored)
    # Sorted by dimension, so that a transposed grid has the same names.
    axes = [[f"{d}={v}" for v in labels.get(d, range(n))] for d, n in zip(dims, shape, strict=True)]
    names = tuple(",".join(sorted(at)) for at in itertools.product(*axes))
    return Features(shape, names, dims, stored)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _beside(
    array: Stored, axis: int, others: Mapping[str, Stored], settings: ReadSettings
) -> dict[str, Stored]:
    """The arrays with one value per row."""
    dim, rows = array.dims[axis] if array.dims else None, array.shape[axis]
    found = {}
    for name, other in others.items():
        named = dim is not None and other.dims is not None
        if other.dims == (dim,) if named else other.shape == (rows,):
            found[name] = other
    if settings.keep is not None:
        kept = find_names(settings.keep, list(found), "--keep", array.label)
        found = {name: other for name, other in found.items() if name in kept or name == dim}
    if uneven := [name for name, other in found.items() if other.shape != (rows,)]:
        raise InputError(
            f"{array.label} has {rows:,} rows, but {listed(uneven)} beside it has "
            f"{math.prod(found[uneven[0]].shape):,}. Let the job that appends to it finish."
        )
    return found


def _schema(beside: Mapping[str, Stored]) -> pa.Schema | None:
    if not beside:
        return None
    import pyarrow as pa

    fields = []
    for name, array in beside.items():
        try:
            kind = pa.array(_for_arrow(array.slab(0, 0, 1)().copy())).type
        except pa.ArrowException:
            raise InputError(
                f"{array.label} holds {array.dtype} values, which cannot be carried beside the "
                "scores. Name the arrays to carry with --keep."
            ) from None
        attributes = json.dumps(dict(array.attributes), default=_plain)
        kind = pa.string() if pa.types.is_null(kind) else kind
        fields.append(pa.field(name, kind, metadata={ATTRIBUTES_KEY: attributes}))
    return pa.schema(fields)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _for_arrow(values: Array) -> Array:
    if values.dtype.kind in "UT":
        return values.astype(object)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
