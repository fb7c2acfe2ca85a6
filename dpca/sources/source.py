"""The one protocol behind every format."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dpca.errors import InputError, counted, listed
from dpca.fs import Location
from dpca.linalg import Array, Sparse
from dpca.sources.auxiliary import AuxiliaryColumns
from dpca.sources.condition import Condition
from dpca.sources.features import Features
from dpca.sources.layout import SPARSE_VALUE_BYTES, Layout
from dpca.sources.ranges import RowRanges

if TYPE_CHECKING:
    import pyarrow as pa

AS_ID = "an id"
"""A column that is set aside for this reason gets only a note. Any other reason is a warning."""

LOG_VERSION = "\0version"
"""This stands in a snapshot like the name of a file."""

_MOST_LISTED = 10**5
_SPAN_ROWS = 64
_MOST_SPANS = 64

Snapshot = Sequence[Sequence[Any]]
"""By these plain values, an entry for each file or array, a later run tells what has changed."""
Runner = Callable[[Callable[[], Any]], Any]
"""This calls a function where the data is read: on a worker."""


def files_in(snapshot: Snapshot) -> dict[str, str]:
    """Give the stamp of each file of a table, by its name. The snapshot of an array has none."""
    entries = (entry for entry in snapshot if isinstance(entry[0], str))
    return {name: stamp for name, stamp, *_ in entries if name != LOG_VERSION}


def digest(*parts: object) -> bytes:
    """Give a 128-bit fingerprint of bytes, arrays and anything that JSON can spell."""
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.ravel().view(np.uint8).data  # the stamps of many chunks are not copied
        elif not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True, default=str).encode()
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()


def rank_of(part: str) -> int:
    """Give a file's priority in the merge tree, which splits files before the highest.

    It depends on the name alone, so the tree keeps its shape as other files come and go.
    """
    return int.from_bytes(digest(part)[:7])


class Shift(NamedTuple):
    """So many rows that began at `old` now begin at `new`."""

    old: int
    new: int
    rows: int


class Span(NamedTuple):
    """These are rows start:stop, of one file of a table, or of a few chunks of an array."""

    start: int
    stop: int
    file: str = ""
    partition: str = ""
    is_band: bool = False
    """It is true of a stretch within a file."""


@dataclass(frozen=True, slots=True)
class Block:
    """A block is rows start:stop of a source: the unit of work."""

    start: int
    stop: int
    part: str
    """It begins in this file. An array is a single part."""
    index: int
    """This is its position among the blocks of that part."""
    stamp: bytes
    """This changes whenever the stored rows do, and not when other rows come or go."""
    is_first: bool = False
    """It is true of the first block that a pass reads."""


@dataclass(frozen=True)
class Batch:
    """A batch is some decoded rows.

    `values` (n, d) may be overwritten by this thread's next read.
    """

    start: int
    values: Any
    """The features are an array, or `Sparse`."""
    carried: pa.Table | None = None
    partitions: Sequence[tuple[int, str]] = ()
    """These are the hive folders of the rows, such as `day=2026-01-01`, each with its first row."""
    absent_chunks: int = 0
    dropped: Array | None = None
    """This masks the rows that are NaN because their chunk is absent and is to be dropped."""
    auxiliary: pa.Table | None = None
    """This holds the source's `AuxiliaryColumns`, in their order."""
    totals: Array | None = None
    """These are the sums of the rows before a mask, if they are wanted."""

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def between(self, start: int, stop: int) -> Batch:
        """Give the rows start:stop of the source, which this batch must hold."""
        own = slice(start - self.start, stop - self.start)

        def cut(values: Any) -> Any:
            return None if values is None else values[own]

        return Batch(
            start=start,
            values=self.values[own],
            carried=cut(self.carried),
            partitions=self.partitions,
            absent_chunks=self.absent_chunks if stop == self.stop else 0,  # so that they count once
            dropped=cut(self.dropped),
            auxiliary=cut(self.auxiliary),
            totals=cut(self.totals),
        )


class Reader(ABC):
    """A reader reads one block. It is small and picklable, so a worker opens the source itself."""

    @property
    def batch_count(self) -> int:
        return 1

    @abstractmethod
    def batches(self, *, carry: bool) -> Iterator[Batch]: ...

    @abstractmethod
    def describe_row(self, row: int) -> str:
        """Say where a person finds row `row` of the source."""

    def matching(self, condition: Condition) -> Iterator[Array]:
        """Yield the numbers of the rows that meet `condition`, in order."""
        for batch in self.batches(carry=False):
            yield batch.start + np.flatnonzero(condition.holds(batch.auxiliary))


@dataclass(frozen=True)
class SourceInfo:
    """This is what is known of some rows without holding them."""

    label: str
    features: Features
    dtype: np.dtype[Any]
    layout: Layout
    auxiliary: AuxiliaryColumns = AuxiliaryColumns()  # noqa: RUF009
    mask: Array | None = None
    """This marks which of the `unmasked` features it has, if not all."""
    unmasked: Features | None = None

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def is_table(self) -> bool:
        return self.layout.is_table


@dataclass(frozen=True, kw_only=True)
class Source(SourceInfo, ABC):
    """A source is a matrix of features, a row per sample, with the columns carried beside it."""

    location: Location | None = None
    """An object in memory has no location, and no fingerprint."""
    origin: str | None = None
    """This is where it was first read, if it has moved since."""
    identity: object = None
    """This is everything but the stored bytes that decides what the rows are."""
    carried: pa.Schema | None = None
    partition_keys: tuple[str, ...] = ()
    version: int | None = None
    """A table that has a log was read at this version."""
    usual_format: str = "zarr"
    """Its scores are written in this format, unless the user asks for another."""
    sample_dim: str = "row"
    take: list[int] | None = None
    """These of the decoded columns are the features. None stands for all of them, in order."""
    set_aside: Mapping[str, str] = field(default_factory=dict)
    """These are columns of numbers that were judged not to be features, each with the reason."""
    keep_alive: object = None
    """This must last as long as the rows may be read, as a folder of staged files must."""
    memo: Mapping[str, object] = field(default_factory=dict)
    """These are plain values, none of them a cell, that would spare the next opening some work."""
    notes: tuple[str, ...] = ()

    @property
    def carried_names(self) -> list[str]:
        return [] if self.carried is None else list(self.carried.names)

    @property
    def metadata(self) -> Mapping[bytes, bytes]:
        """Give what the writer of a table has put in its first file."""
        return {}

    def narrowed(self, columns: list[int], features: Features) -> Self:
        """Keep only `columns`, in that order, as `features`."""
        take = columns if self.take is None else [self.take[i] for i in columns]
        row_bytes = self.layout.row_bytes + len(columns) * max(self.dtype.itemsize, 4)
        layout = replace(self.layout, features=len(columns), row_bytes=row_bytes)
        if layout.stored:  # only what is taken is held
            stored = min(layout.stored, len(columns))
            row_bytes = self.layout.row_bytes - SPARSE_VALUE_BYTES * (layout.stored - stored)
            layout = replace(layout, stored=stored, row_bytes=row_bytes)
        return replace(self, take=take, features=features, layout=layout)

    def conformed(self, wanted: Features) -> Self:
        """Put the features in a model's order. It is an error if they are not the model's."""
        columns = self.features.positions(wanted, self.label)
        if columns is not None and self.features.is_renamed(wanted):
            own, other = (next(iter(each.by_column())) for each in (self.features, wanted))
            renamed = replace(self, features=wanted)
            if own.casefold() == other.casefold():
                return renamed
            return renamed.noting(f"Column {own!r} stands for the model's {other!r}.")
        return self if columns is None else self.narrowed(columns, wanted)

    def for_condition(self) -> Self:
        """Leave out whatever need not be read to evaluate the condition."""
        return self

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def describe(self) -> list[str]:
        """Say what a user should know of how this source was understood."""
        grid = f" ({self.features.grid()})" if len(self.features.shape) > 1 else ""
        size = f"{counted(self.rows, 'row')} x {counted(len(self.features), 'feature')}"
        kind = f"sparse {self.dtype.name}" if self.layout.stored else self.dtype.name
        lines = [f"Source: {self.label}, {size}{grid}, {kind}"]
        if (
            self.features.names
            and len(self.features) <= _MOST_LISTED
            and (self.is_table or not grid)
        ):
            shown = [
                f"{name} (list of {' x '.join(map(str, shape))})" if shape else name
                for name, (_, shape) in self.features.by_column().items()
            ]
            more = ". The model's feature_names and a loadings.csv from dpca export have all"
            lines.append(f"Features: {listed(shown, 12)}{more if len(shown) > 12 else ''}")
        if self.auxiliary.categorical:
            lines.append(f"Categorical: {listed(self.auxiliary.categorical, 12)}")
        if self.carried_names:
            lines.append(f"Carried: {listed(self.carried_names, 40)}")
        return [*lines, *self.notes]

    def describe_set_aside(self) -> str:
        """Name every column that was set aside, however many there are."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.set_aside.items():
            by_reason.setdefault(reason, []).append(name)
        groups = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        return f"Numbers set aside: {'; '.join(groups)}."

    @cached_property
    def fingerprint(self) -> str | None:
        if self.location is None:
            return None
        return digest(self.meaning, self._stamp_of_all()).hex()

    @property
    def meaning(self) -> str:
        """Give a fingerprint of how the stored bytes become rows."""
        origin = self.origin or (self.location and self.location.canonical)
        return digest(origin, self.identity, self.take).hex()

    def _stamp_of_all(self) -> bytes:
        return self.stamp(0, self.rows)

    def blocks(self, edges: Sequence[int]) -> list[Block]:
        blocks: list[Block] = []
        for start, stop in pairwise(edges):
            part = self.part_at(start)
            index = blocks[-1].index + 1 if blocks and blocks[-1].part == part else 0
            blocks.append(Block(start, stop, part, index, self.stamp(start, stop)))
        return blocks

    def blocks_within(self, edges: Sequence[int], rows: RowRanges) -> list[Block]:
        """Give the blocks between `edges`, cut down to those `rows`."""
        blocks = self.blocks(sorted({*edges, *rows.edges}))
        return [block for block in blocks if block.start in rows]

    @property
    def all_rows(self) -> RowRanges:
        return RowRanges.between(0, self.rows)

    def graph(self, blocks: Sequence[Block], batch_rows: int) -> tuple[dict[Any, Any], list[Any]]:
        """Give for each block a Dask node that makes its `Reader`, and the graph that they need."""
        from dask.task_spec import DataNode

        return {}, [DataNode(None, self.reader(b.start, b.stop, batch_rows)) for b in blocks]

    def staged(
        self, blocks: Sequence[Block], batch_rows: int, folder: Location
    ) -> tuple[Self, Location | None, list[Callable[[], None]]]:
        """Give this source reading `blocks` from a copy, a file of that copy, and the tasks that
        make it.
        """
        return self, None, []

    def part_at(self, row: int) -> str:
        return ""

    def rows_by_file(self, snapshot: Snapshot) -> dict[str, int]:
        """Count the rows of each file in a snapshot, if that is the snapshot of a table."""
        return {entry[0]: entry[2] for entry in snapshot if len(entry) == 3}

    def spans(self, start: int, stop: int) -> list[Span]:
        chunk = max(self.layout.chunk_rows, 1)
        step = chunk * -(-max(_SPAN_ROWS, (stop - start) // _MOST_SPANS) // chunk)
        edges = [start, *range(start - start % chunk + step, stop, step), stop]
        return [Span(*rows) for rows in pairwise(edges)]

    @abstractmethod
    def reader(self, start: int, stop: int, batch_rows: int) -> Reader: ...

    @abstractmethod
    def stamp(self, start: int, stop: int) -> bytes:
        """Give a fingerprint of the files that held the features of rows start:stop at opening."""

    @abstractmethod
    def snapshot(self, batch_rows: int, run: Runner) -> Snapshot:
        """Take a snapshot of the rows that were seen at opening."""

    @abstractmethod
    def is_unchanged(self, snapshot: Snapshot, batch_rows: int, run: Runner) -> bool:
        """Tell whether a snapshot's rows are stored as they were, right now.

        More may have been added.
        """

    @abstractmethod
    def new_rows(self, snapshot: Snapshot, is_unchanged: bool) -> RowRanges:
        """Give the rows that are new or rewritten since the snapshot."""

    @abstractmethod
    def shifts(self, snapshot: Snapshot, is_unchanged: bool) -> list[Shift]:
        """Find the runs of a snapshot's rows that are still stored as they were, in their old
        order.
        """

    def with_old_rows_first(self, snapshot: Snapshot) -> Self | None:
        """Put a snapshot's rows first, unless that would part scores from their rows."""
        return self

    @property
    @abstractmethod
    def probe_file(self) -> Location | None:
        """Give a file that whoever can read this source can read."""


def taken_columns(values: Any, columns: Sequence[int] | Array) -> Any:
    positions = np.asarray(columns, np.intp)
    return values.take(positions) if isinstance(values, Sparse) else values.take(positions, axis=1)


def wide_float(*columns: Array) -> np.dtype[Any]:
    """Choose float64, or a longer float if that would round an integer in `columns`."""
    for column in columns:
        is_long = column.dtype.kind in "iu" and column.itemsize == 8 and column.size
        if is_long and max(int(column.max()), -int(column.min())) > 2**53:
            if np.finfo(np.longdouble).nmant < 63:
                raise InputError(
                    "A feature holds integers beyond 2^53, which this platform's floats would "
                    "round. Subtract a constant from it, or name it in `exclude`."
                )
            return np.dtype(np.longdouble)
    return np.dtype(np.float64)
