"""Any stored array as a source: rows along one axis, flattened and unpacked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, is_single
from dpca.planner import Layout
from dpca.settings import ReadSettings
from dpca.sources.base import Batch, Block, Mark, Reader, Runner, Source, digest
from dpca.sources.coordinates import arrays_beside, carried_schema, features_of, to_arrow
from dpca.sources.names import find_names
from dpca.sources.stored import Packing, Stored
from dpca.storage import Location, crc32c

if TYPE_CHECKING:
    import pyarrow as pa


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

        return pa.table([to_arrow(read()) for read in self.carried], schema=self.schema)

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

    def unseen(self, mark: Mark) -> list[int]:
        return [rows, self.rows] if (rows := mark[0][0]) < self.rows else []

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
    rows, features = array.shape[axis], features_of(array, axis, others)
    if not (rows and len(features)):
        raise InputError(
            f"{array.label} has no {'features' if rows else 'rows'}: its shape is {array.shape}. "
            "Check the job that writes it."
        )
    beside = arrays_beside(array, axis, others, settings)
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
        carried=carried_schema(beside),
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
