"""Any stored array as a source: rows along one axis, flattened and unpacked."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location, crc32c
from dpca.linalg import Array, Sparse, float_dtype, is_single
from dpca.settings import ReadSettings
from dpca.sources.arrays.cf import Packing
from dpca.sources.arrays.coordinates import (
    arrays_beside,
    carried_arrays,
    carried_schema,
    features_of,
)
from dpca.sources.arrays.grids import named_like
from dpca.sources.arrays.joining import Variables
from dpca.sources.arrays.masks import FeatureMask, find_mask
from dpca.sources.arrays.reader import ArrayReader, RowTotals
from dpca.sources.arrays.sparse.checks import pieces_of
from dpca.sources.arrays.stored import Copy, Labels, NoColumns, StoredArray
from dpca.sources.auxiliary import AuxiliaryColumns
from dpca.sources.choice import ColumnChoice
from dpca.sources.features import VARIABLE, ExpectedSchema, Features, check_order
from dpca.sources.labels import Axis, counterpart
from dpca.sources.layout import SPARSE_VALUE_BYTES, Layout, Reading
from dpca.sources.limits import check_limit, check_matrix
from dpca.sources.names import find_names, is_time
from dpca.sources.ranges import RowRanges
from dpca.sources.source import Block, Runner, Shift, Snapshot, Source, digest

_MOST_BANDS = 256


@dataclass(frozen=True, kw_only=True)
class ArraySource(Source):
    array: StoredArray
    axis: int
    packing: Packing | None
    beside: Mapping[str, StoredArray]
    inner: Mapping[str, int]
    """These columns of the array itself are carried or auxiliary."""
    stamps: Sequence[Array]
    """These are the stamps of the array and of each beside it, at opening."""
    copy: Copy | None = None
    totals: RowTotals | None = None

    def masked(self, mask: FeatureMask) -> Self:
        whole = self.conformed(mask.of)
        used = np.flatnonzero(mask.flags).tolist()
        source = whole.narrowed(used, mask.of.subset(used))
        # What is left of a row is far quicker to read from a cache.
        reading = Reading.SLOW if 4 * len(used) < len(mask.of) else source.layout.reading
        return replace(
            source.noting(*mask.notes),
            mask=mask.flags,
            unmasked=mask.of,
            totals=RowTotals(whole.take) if mask.has_totals else None,
            identity=[self.identity, whole.take],
            layout=replace(source.layout, reading=reading),
        )

    def _arrays(self) -> list[tuple[StoredArray, int]]:
        return [(self.array, self.axis), *((array, 0) for array in self.beside.values())]

    def reader(self, start: int, stop: int, batch_rows: int) -> ArrayReader:
        array = self.copy.array if self.copy and self.copy.covers(start, stop) else self.array
        return ArrayReader(
            label=self.label,
            start=start,
            read=array.slab(self.axis, start, stop),
            packing=self.packing,
            take=self.take,
            carried=self.carried,
            auxiliary=self.auxiliary.schema,
            beside={name: array.slab(0, start, stop) for name, array in self.beside.items()},
            inner=self.inner,
            is_sparse=self.layout.stored is not None,
            totals=self.totals,
        )

    def for_condition(self) -> Self:
        auxiliary = self.auxiliary.for_condition()
        if self.inner.keys() & auxiliary.names:
            return replace(self, auxiliary=auxiliary)
        layout = Layout(self.rows, 0, auxiliary.row_bytes, remote=self.layout.remote)
        nothing: dict[str, Any] = dict.fromkeys(["take", "packing", "copy", "totals"])
        return replace(self, array=NoColumns(), auxiliary=auxiliary, layout=layout, **nothing)

    def graph(self, blocks: Sequence[Block], batch_rows: int) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import Task, TaskRef

        if (lazy := self.array.graph(self.axis, blocks, batch_rows)) is None:
            return super().graph(blocks, batch_rows)
        graph, keys = lazy
        readers = (self.reader(block.start, block.stop, batch_rows) for block in blocks)
        pairs = zip(readers, keys, strict=True)
        return graph, [Task(None, reader.holding, TaskRef(key)) for reader, key in pairs]

    def staged(
        self, blocks: Sequence[Block], batch_rows: int, folder: Location
    ) -> tuple[Self, Location | None, list[Callable[[], None]]]:
        begun = self.copy or self.array.copy_in(folder, self.axis, batch_rows)
        copy, tasks = begun.extended((block.start, block.stop) for block in blocks)
        return replace(self, copy=copy), copy.array.probe_file, tasks

    def stamp(self, start: int, stop: int) -> bytes:
        found = []
        every = zip([None, *self.beside], self._arrays(), self.stamps, strict=True)
        for name, (array, axis), stamps in every:
            if name is None or name in self.auxiliary.names:
                per_file = array.rows_per_file(axis)
                found.append(stamps[start // per_file : -(-stop // per_file)])
        return digest(start, stop, *found)

    def _stamp_of_all(self) -> bytes:
        return digest(self.rows, *self.stamps)

    def snapshot(self, batch_rows: int, run: Runner) -> Snapshot:
        # An append rewrites the files that were partly filled, so those are known by content.
        return [
            [
                self.rows,
                digest(array.identity, stamps[: self.rows // array.rows_per_file(axis)]).hex(),
                digest(stamps).hex(),
                run(partial(_tail_digest, array, axis, self.rows, batch_rows)),
                self._bands(self.rows)[1] if array is self.array else [],
            ]
            for (array, axis), stamps in zip(self._arrays(), self.stamps, strict=True)
            if array.location is not None
        ]

    def _bands(self, rows: int) -> tuple[list[int], list[str]]:
        """Cut the full files of the first `rows` rows into a few bands, and give their edges and
        fingerprints.
        """
        per_file = self.array.rows_per_file(self.axis)
        files = rows // per_file if len(self.stamps[0]) else 0
        edges = [*range(0, files, files // _MOST_BANDS + 1), files]
        stamps = [digest(self.stamps[0][a:b])[:4].hex() for a, b in pairwise(edges)]
        return [edge * per_file for edge in edges], stamps

    def is_unchanged(self, snapshot: Snapshot, batch_rows: int, run: Runner) -> bool:
        pairs = zip(self._arrays(), snapshot, strict=False)
        for (opened, axis), (rows, full, every, tail, *_) in pairs:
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

    def new_rows(self, snapshot: Snapshot, is_unchanged: bool) -> RowRanges:
        old_rows, *_, old_stamps = snapshot[0]
        if is_unchanged:
            return RowRanges.between(old_rows, self.rows)
        if not isinstance(old_stamps, list):  # a manifest of format 1 has no bands
            old_stamps = []
        edges, stamps = self._bands(old_rows)
        edges = [min(edge, self.rows) for edge in edges]
        bands = zip(pairwise(edges), stamps, old_stamps, strict=False)
        unchanged = RowRanges.of(rows for rows, stamp, old_stamp in bands if stamp == old_stamp)
        return self.all_rows - unchanged

    def shifts(self, snapshot: Snapshot, is_unchanged: bool) -> list[Shift]:
        return [Shift(0, 0, snapshot[0][0])] if is_unchanged else []

    @property
    def probe_file(self) -> Location | None:
        return self.array.probe_file


def _tail_digest(array: StoredArray, axis: int, rows: int, batch_rows: int) -> int:
    """Give a checksum of those of the first `rows` rows that lie in partly filled files."""
    checksum = 0
    step = batch_rows if len(array.shape) > 1 else max(batch_rows, array.chunks[axis])
    for start in range(rows - rows % array.rows_per_file(axis), rows, step):
        values = array.slab(axis, start, min(start + step, rows))()
        if not isinstance(values, np.ndarray):
            some = Sparse.joined(list(pieces_of(values)))
            values = np.frombuffer(digest(some.data, some.indices, some.indptr), np.uint8)
        if values.dtype.kind in "OT":
            values = np.frombuffer("".join(map(repr, values.tolist())).encode(), np.uint8)
        checksum = crc32c(values, checksum)
    return checksum


def array_source(
    chosen: StoredArray | Mapping[str, StoredArray],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
    others: Mapping[str, StoredArray] | None = None,
    location: Location | None = None,
) -> ArraySource:
    """Make a source of one array, or of several by name.

    `others` are its neighbours, coordinates among them.
    """
    arrays = {"": chosen} if isinstance(chosen, StoredArray) else chosen
    array = next(iter(arrays.values()))
    others = others or {}
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{array.label} holds {array.dtype} values, and PCA needs real numbers. Convert them."
        )
    check_limit(array.label, len(array.shape), "dimensions", "Flatten its rows")
    axis = sample_axis(array, settings, expected)
    if len(arrays) > 1:
        array = Variables(arrays, axis)
        axis = 0
        others = {**others, VARIABLE: Labels(list(arrays))}
    rows = array.shape[axis]
    stored = array.stored(axis)
    check_matrix(array.label, rows, math.prod(array.shape[:axis] + array.shape[axis + 1 :]), stored)
    features = _named_features(array, axis, others, expected)
    if not (rows and len(features)):
        raise InputError(
            f"{array.label} has no {'features' if rows else 'rows'}: its shape is {array.shape}. "
            "Check the job that writes it."
        )

    beside = arrays_beside(array, axis, others)
    columns, excluded, inner, auxiliary = _choose(
        features, list(beside), settings, expected, array.label
    )
    beside = carried_arrays(array, axis, beside, settings, [*excluded, *auxiliary.names])
    # The cells of a grid are left out, not carried: each would become an array of its own.
    moved = {n: inner[n] for n in excluded if n in inner and len(features.shape) == 1}

    packing = Packing.of(array.attributes, array.dtype)
    dtype = packing.dtype if packing else array.dtype
    is_widened = packing is not None or array.may_gain_nan
    inner_type = float_dtype(dtype) if stored else dtype
    if is_widened:
        inner_type = np.dtype(float)
    inner_types = dict.fromkeys(inner, inner_type)
    if auxiliary.names:
        schema: Any = carried_schema(beside, inner_types)
        auxiliary = auxiliary.typed(list(map(schema.field, auxiliary.names)), array.label)
    value_bytes = array.dtype.itemsize
    if is_widened:
        value_bytes += 9  # a float64 copy, and a mask of the gaps
    feature_bytes = SPARSE_VALUE_BYTES * stored if stored else len(features) * value_bytes
    row_bytes = feature_bytes + auxiliary.row_bytes
    is_remote = bool(array.location and array.location.is_remote)
    source = ArraySource(
        label=array.label,
        features=features,
        dtype=dtype,
        layout=Layout(
            rows,
            len(features),
            row_bytes=row_bytes + 16 * len(beside),
            chunk_rows=array.chunks[axis],
            decode_bytes=array.decode_bytes(axis) + sum(a.decode_bytes(0) for a in beside.values()),
            remote=is_remote,
            in_memory=array.in_memory,
            reading=Reading.SLOW if is_remote else array.reading,
            is_single=is_single(dtype),
            restageable=array.restageable,
            stored=stored,
        ),
        location=location or array.location,
        identity=[
            array.identity,
            settings.absent_chunks,
            axis,
            features.shape,
            features.names,
            {n: a.identity for n, a in beside.items()} | moved,
            *auxiliary.categorical,
        ],
        carried=carried_schema(beside, {name: inner_types[name] for name in moved}),
        auxiliary=auxiliary,
        sample_dim=array.dims[axis] if array.dims else "row",
        array=array,
        axis=axis,
        packing=packing,
        beside=beside,
        inner=inner,
        stamps=[array.stamps(axis), *(other.stamps(0) for other in beside.values())],
    )
    if packing and packing.valid:
        source = source.noting(
            "Values outside its valid_range, valid_min or valid_max are missing."
        )
    source = source if columns is None else source.narrowed(columns, features.subset(columns))
    mask = find_mask(source, features, others, settings, expected)
    return source if mask is None else source.masked(mask)


def _named_features(
    array: StoredArray,
    axis: int,
    others: Mapping[str, StoredArray],
    expected: ExpectedSchema | None,
) -> Features:
    """Name an array's features by its coordinates, in the spelling of any model that exists."""
    if expected is None:
        return features_of(array, axis, others, decode=True)
    features = features_of(array, axis, others, decode=not expected.has_raw_names)
    if not expected.has_raw_names:
        features = named_like(features, expected.all_features)
    fitted = expected.all_features.names
    if fitted and any(other.by_position for other in others.values()):
        check_order(features.names or (), fitted, array.label)
    return features


class _Columns(NamedTuple):
    """These are the roles of an array's columns."""

    features: list[int] | None
    """These are the positions of the features. None stands for all."""
    excluded: list[str]
    """These are only carried."""
    inner: dict[str, int]
    """Each column that is excluded or auxiliary has this position in a row."""
    auxiliary: AuxiliaryColumns


def _choose(
    features: Features,
    beside: list[str],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
    label: str,
) -> _Columns:
    """Give an array's columns their roles. Unless the user says otherwise, all are features."""
    if not (settings.columns or settings.exclude or AuxiliaryColumns.is_wanted(settings, expected)):
        return _Columns(None, [], {}, AuxiliaryColumns())
    names = [features.name(column) for column in range(len(features))]
    index = {name: column for column, name in enumerate(names)}
    choice = ColumnChoice.of(names, settings, expected, label, beside)
    auxiliary = choice.auxiliary
    if auxiliary.categorical and len(features.shape) > 1:
        raise InputError(f"A row of {label} is a grid, which levels cannot join. Flatten it.")
    candidates = [index[name] for name in choice.wanted] or range(len(names))
    chosen = [column for column in candidates if names[column] not in choice.taken]
    if not (chosen or auxiliary.categorical):
        raise InputError(f"`exclude` leaves {label} with no features. Name fewer columns.")
    is_all = not settings.columns and len(chosen) == len(names)
    others = [*choice.excluded, *auxiliary.names]
    return _Columns(
        features=None if is_all else chosen,
        excluded=[*choice.excluded, *filter(None, [auxiliary.weights])],
        inner={name: index[name] for name in others if name not in beside},
        auxiliary=auxiliary,
    )


def sample_axis(array: StoredArray, settings: ReadSettings, expected: ExpectedSchema | None) -> int:
    if not array.shape:
        raise InputError(f"{array.label} is a single number. PCA needs rows of features.")
    dims = array.dims or ()
    numbers = [str(axis) for axis in range(len(array.shape))]
    if settings.features_in_rows:
        return len(numbers) - 1
    if settings.sample_dim is not None:
        name = find_names([settings.sample_dim], [*dims, *numbers], "`sample_dim`", array.label)[0]
        return [*dims, *numbers].index(name) % len(numbers)
    if expected and expected.all_features.dims:
        grid = [Axis(dim, 0) for dim in expected.all_features.dims]
        spare = [dim for dim in dims if counterpart(Axis(dim, 0), grid) is None]
        if len(spare) == 1:
            return dims.index(spare[0])
    times = [dim for dim in dims if is_time(dim)]
    if times and times[0] != dims[0] and (expected is None or expected.is_for_model):
        raise InputError(
            f"{array.label} has the dimensions {', '.join(dims)}, and {times[0]} is not the first. "
            f"Say which holds the samples: `sample_dim={times[0]!r}`, or `sample_dim={dims[0]!r}`."
        )
    return 0
