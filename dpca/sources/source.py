"""The one protocol behind every format."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from bisect import bisect_right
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

if TYPE_CHECKING:
    import pyarrow as pa

AS_ID = "an id"
"""The one reason for setting a column aside that surprises nobody."""

LOG_VERSION = "\0version"
"""Stands in a snapshot like the name of a file."""

_MOST_LISTED = 10**5
_SPAN_ROWS = 64
_MOST_SPANS = 64

Snapshot = Sequence[Sequence[Any]]
"""Plain values by which a source knows the rows that it once had: an entry a file or an array."""
Runner = Callable[[Callable[[], Any]], Any]
"""Calls a function where the data is read: on a worker."""


def files_in(snapshot: Snapshot) -> dict[str, str]:
    """Give the stamp of each file of a table, by its name. The snapshot of an array has none."""
    entries = (entry for entry in snapshot if isinstance(entry[0], str))
    return {name: stamp for name, stamp, *_ in entries if name != LOG_VERSION}


def digest(*parts: object) -> bytes:
    """A 128-bit fingerprint of bytes, arrays and anything that JSON can spell."""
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
    """A run of files is cut in two before the one of the highest rank, whatever comes or goes."""
    return int.from_bytes(digest(part)[:7])


class Shift(NamedTuple):
    """So many rows that began at `old` now begin at `new`."""

    old: int
    new: int
    rows: int


class Span(NamedTuple):
    """Rows start:stop, of one file of a table, or of a few chunks of an array."""

    start: int
    stop: int
    file: str = ""
    partition: str = ""
    is_band: bool = False
    """Whether it is a stretch within its file."""


@dataclass(frozen=True, slots=True)
class Block:
    """Rows start:stop of a source: the unit of work."""

    start: int
    stop: int
    part: str
    """The file that it begins in. An array is a single part."""
    index: int
    """Its place among the blocks of that part."""
    stamp: bytes
    """Changes whenever the stored rows do, and not when other rows come or go."""
    is_first: bool = False
    """Whether it is the first that its pass reads."""


@dataclass(frozen=True)
class Batch:
    """Decoded rows. `values` (n, d) may be overwritten by this thread's next read."""

    start: int
    values: Any
    """An array, or `Sparse`."""
    carried: pa.Table | None = None
    partitions: Sequence[tuple[int, str]] = ()
    """The hive folders of the rows, such as `day=2026-01-01`, each with its first row."""
    absent_chunks: int = 0
    dropped: Array | None = None
    """A mask of the rows that are NaN because their chunk is absent and is to be dropped."""
    auxiliary: pa.Table | None = None
    """The columns of the source's `AuxiliaryColumns`, in its order."""
    totals: Array | None = None
    """The sums of the rows before a mask, if they are wanted."""

    def between(self, start: int, stop: int) -> Batch:
        span = slice(start - self.start, stop - self.start)
        carried = None if self.carried is None else self.carried[span]
        absent = self.absent_chunks if stop == self.start + len(self.values) else 0
        dropped = None if self.dropped is None else self.dropped[span]
        auxiliary = None if self.auxiliary is None else self.auxiliary[span]
        totals = None if self.totals is None else self.totals[span]
        return Batch(
            start, self.values[span], carried, self.partitions, absent, dropped, auxiliary, totals
        )


class Reader(ABC):
    """Reads one block. It is small and picklable, so a worker opens the source itself."""

    @property
    def batch_count(self) -> int:
        return 1

    @abstractmethod
    def batches(self, *, carry: bool) -> Iterator[Batch]: ...

    @abstractmethod
    def describe_row(self, row: int) -> str:
        """Where a person finds row `row` of the source."""

    def matching(self, condition: Condition) -> Iterator[Array]:
        """The numbers of the rows that meet `condition`, in order."""
        for batch in self.batches(carry=False):
            yield batch.start + np.flatnonzero(condition.holds(batch.auxiliary))


@dataclass(frozen=True)
class SourceInfo:
    """What is known of some rows without holding them."""

    label: str
    features: Features
    dtype: np.dtype[Any]
    layout: Layout
    auxiliary: AuxiliaryColumns = AuxiliaryColumns()  # noqa: RUF009
    mask: Array | None = None
    """Which of the `unmasked` features it has, if not all."""
    unmasked: Features | None = None

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def is_table(self) -> bool:
        return self.layout.is_table


@dataclass(frozen=True, kw_only=True)
class Source(SourceInfo, ABC):
    """A matrix of features, one row per sample, and the columns that are carried beside it."""

    location: Location | None = None
    """None for an object in memory, which has no fingerprint."""
    origin: str | None = None
    """Where it was first read, if it has moved since."""
    identity: object = None
    """Everything but the stored bytes that decides what the rows are."""
    carried: pa.Schema | None = None
    partition_keys: tuple[str, ...] = ()
    version: int | None = None
    """Of a table that has a log."""
    usual_format: str = "zarr"
    """Of its results."""
    sample_dim: str = "row"
    take: list[int] | None = None
    """Which of the decoded columns are the features, if not all of them in order."""
    set_aside: Mapping[str, str] = field(default_factory=dict)
    """Columns of numbers that were judged not to be features, each with the reason."""
    keep_alive: object = None
    """Whatever must last as long as its rows may be read, such as a folder of staged files."""
    memo: Mapping[str, object] = field(default_factory=dict)
    """Plain values, none of them a cell, that would spare the next opening some work."""
    notes: tuple[str, ...] = ()

    @property
    def carried_names(self) -> list[str]:
        return [] if self.carried is None else list(self.carried.names)

    @property
    def metadata(self) -> Mapping[bytes, bytes]:
        """What the writer of a table has put in its first file."""
        return {}

    def narrowed(self, columns: list[int], features: Features) -> Self:
        """With only `columns`, in that order, as `features`."""
        take = columns if self.take is None else [self.take[i] for i in columns]
        row_bytes = self.layout.row_bytes + len(columns) * max(self.dtype.itemsize, 4)
        layout = replace(self.layout, features=len(columns), row_bytes=row_bytes)
        if layout.stored:  # only what is taken is held
            stored = min(layout.stored, len(columns))
            row_bytes = self.layout.row_bytes - SPARSE_VALUE_BYTES * (layout.stored - stored)
            layout = replace(layout, stored=stored, row_bytes=row_bytes)
        return replace(self, take=take, features=features, layout=layout)

    def conformed(self, wanted: Features) -> Self:
        """With its features in a model's order. It is an error if they are not the model's."""
        columns = self.features.positions(wanted, self.label)
        if columns is not None and self.features.is_renamed(wanted):
            own, other = (next(iter(each.by_column())) for each in (self.features, wanted))
            note = [f"Column {own!r} stands for the model's {other!r}."] * (
                own.casefold() != other.casefold()
            )
            return replace(self, features=wanted).noting(*note)
        return self if columns is None else self.narrowed(columns, wanted)

    def for_condition(self) -> Self:
        """Itself without what need not be read to evaluate the condition."""
        return self

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def describe(self) -> list[str]:
        """What a user should know of how this source was understood."""
        grid = f" ({self.features.grid()})" if len(self.features.shape) > 1 else ""
        size = f"{counted(self.rows, 'row')} x {counted(len(self.features), 'feature')}"
        kind = "sparse " * bool(self.layout.stored) + self.dtype.name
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
        """Every one by name, however many there are."""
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
        """A fingerprint of how the stored bytes become rows."""
        place = self.origin or (self.location and self.location.canonical)
        return digest(place, self.identity, self.take).hex()

    def _stamp_of_all(self) -> bytes:
        return self.stamp(0, self.rows)

    def blocks(self, edges: Sequence[int]) -> list[Block]:
        blocks: list[Block] = []
        for start, stop in pairwise(edges):
            part = self.part_at(start)
            index = blocks[-1].index + 1 if blocks and blocks[-1].part == part else 0
            blocks.append(Block(start, stop, part, index, self.stamp(start, stop)))
        return blocks

    def blocks_within(self, edges: Sequence[int], runs: Sequence[int]) -> list[Block]:
        """The blocks between `edges`, cut down to `runs`: starts and stops, in turn."""
        blocks = self.blocks(sorted({*edges, *runs}))
        return [block for block in blocks if bisect_right(runs, block.start) % 2]

    def graph(self, blocks: Sequence[Block], batch_rows: int) -> tuple[dict[Any, Any], list[Any]]:
        """For each block a Dask node that gives its `Reader`, and the graph that they need."""
        from dask.task_spec import DataNode

        return {}, [DataNode(None, self.reader(b.start, b.stop, batch_rows)) for b in blocks]

    def staged(
        self, blocks: Sequence[Block], batch_rows: int, folder: Location
    ) -> tuple[Self, Location | None, list[Callable[[], None]]]:
        """Itself reading `blocks` from a copy, a file of that copy, and the tasks that make it."""
        return self, None, []

    def part_at(self, row: int) -> str:
        return ""

    def rows_by_file(self, snapshot: Snapshot) -> dict[str, int]:
        """If that is the snapshot of a table."""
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
        """A fingerprint of the files that held the features of rows start:stop at opening."""

    @abstractmethod
    def snapshot(self, batch_rows: int, run: Runner) -> Snapshot:
        """Of the rows seen at opening."""

    @abstractmethod
    def is_unchanged(self, snapshot: Snapshot, batch_rows: int, run: Runner) -> bool:
        """Whether those rows are stored as they were, right now. More may have been added."""

    @abstractmethod
    def unseen(self, snapshot: Snapshot, is_unchanged: bool) -> list[int]:
        """The starts and stops, in turn, of the runs of rows that are new or rewritten since."""

    @abstractmethod
    def shifts(self, snapshot: Snapshot, is_unchanged: bool) -> list[Shift]:
        """The runs of those rows that are still stored as they were, in their old order."""

    def continuing(self, snapshot: Snapshot) -> Self | None:
        """With those rows as its first, unless that would part scores from their rows."""
        return self

    @property
    @abstractmethod
    def probe_file(self) -> Location | None:
        """A file that whoever can read this source can read."""


def taken_columns(values: Any, columns: Sequence[int] | Array) -> Any:
    places = np.asarray(columns, np.intp)
    return values.take(places) if isinstance(values, Sparse) else values.take(places, axis=1)


def wide_float(*columns: Array) -> np.dtype[Any]:
    """float64, or a longer float if that would round an integer in `columns`."""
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
