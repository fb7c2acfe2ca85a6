"""What all tables share: parts matched by column name, and rows streamed through them."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.fs import Location
from dpca.linalg import is_single
from dpca.sources.arrow import is_spark_vector, is_text, numpy_type
from dpca.sources.features import Features, item_names
from dpca.sources.layout import SPARSE_VALUE_BYTES, Layout, Reading, stored_per_row
from dpca.sources.limits import check_limit, check_matrix
from dpca.sources.names import is_identifier
from dpca.sources.ranges import RowRanges
from dpca.sources.source import (
    LOG_VERSION,
    Runner,
    Shift,
    Snapshot,
    Source,
    Span,
    digest,
    files_in,
    rank_of,
)
from dpca.sources.tables.kinds import Kinds, carried_schema, joinable
from dpca.sources.tables.reader import TableReader
from dpca.sources.tables.roles import Roles, TableColumns
from dpca.sources.tables.table import LONG_TEXT_BYTES, Table, TablePart, groups_holding
from dpca.sources.tables.vectors import Shape, stored_counts

_SPARSE_FROM = 256
_TEXT_COPIES = 6
"""So many are alive while text is decoded, sampled for the report, encoded and compressed."""


@dataclass(frozen=True, kw_only=True)
class TableSource(Source):
    table: Table
    parts: Sequence[TablePart]
    """These are the parts that have rows, in the order of the rows."""
    starts: Sequence[int]
    shapes: Mapping[str, Shape]

    def _covering(self, start: int, stop: int) -> list[tuple[int, TablePart]]:
        span = groups_holding(self.starts, start, stop)
        return [(self.starts[index], self.parts[index]) for index in span]

    def part_at(self, row: int) -> str:
        return self.parts[bisect_right(self.starts, row) - 1].name

    def spans(self, start: int, stop: int) -> list[Span]:
        spans = [
            Span(max(first, start), min(first + part.edges[-1], stop), part.name, part.partition)
            for first, part in self._covering(start, stop)
        ]
        return spans if self.location else super().spans(start, stop)

    def reader(self, start: int, stop: int, batch_rows: int) -> TableReader:
        return TableReader(
            parts=self._covering(start, stop),
            start=start,
            stop=stop,
            batch_rows=batch_rows,
            shapes=self.shapes,
            dtype=self.dtype,
            take=self.take,
            carried=self.carried,
            auxiliary=self.auxiliary.schema,
            is_sparse=self.layout.stored is not None,
        )

    def for_condition(self) -> Self:
        auxiliary = self.auxiliary.for_condition()
        layout = replace(
            self.layout,
            features=0,
            stored=None,
            row_bytes=auxiliary.row_bytes,
            reading=Reading.PLAIN,
        )
        return replace(self, shapes={}, take=None, auxiliary=auxiliary, layout=layout)

    def stamp(self, start: int, stop: int) -> bytes:
        stamps = []
        for first, part in self._covering(start, stop):
            low = max(start - first, 0)
            high = min(stop - first, part.edges[-1])
            stamps.append(digest(low, high - low, [(part.name, part.stamp)]))
        return b"".join(stamps)

    def snapshot(self, batch_rows: int, run: Runner) -> Snapshot:
        stamps = self.table.stamps
        parts = [(p.name, stamps[p.name], p.edges[-1]) for p in self.parts if stamps]
        return (
            parts
            if self.version is None
            else [*parts, (LOG_VERSION, f"{self.version} {self._home}", 0)]
        )

    @property
    def _home(self) -> str:
        """Name where the table lies, since a copy of it gives the same numbers to other commits."""
        return digest(self.location and self.location.canonical).hex()

    def is_unchanged(self, snapshot: Snapshot, batch_rows: int, run: Runner) -> bool:
        now = self.table.stamps_now()
        return files_in(snapshot).items() <= now.items()

    def new_rows(self, snapshot: Snapshot, is_unchanged: bool) -> RowRanges:
        old_stamps = {name: stamp for name, stamp, *_ in snapshot}
        version, _, home = old_stamps.get(LOG_VERSION, "").partition(" ")
        # A log tells a file of new rows from one that a compaction has made of old ones.
        log = self.table.log
        with_new_rows = log.fresh(int(version)) if log and home == self._home else None
        ranges = []
        for start, part in zip(self.starts, self.parts, strict=True):
            is_known = old_stamps.get(part.name) == self.table.stamps[part.name]
            if not is_known and (with_new_rows is None or part.name in with_new_rows):
                ranges.append((start, start + part.edges[-1]))
        return RowRanges.of(ranges)

    def shifts(self, snapshot: Snapshot, is_unchanged: bool) -> list[Shift]:
        pairs = zip(self.parts, self.starts, strict=True)
        starts = {(part.name, self.table.stamps[part.name]): start for part, start in pairs}
        found: list[Shift] = []
        old = 0
        for name, stamp, rows in snapshot:
            if (new := starts.get((name, stamp))) is not None:
                last = found[-1] if found else None
                if last and (last.old + last.rows, last.new + last.rows) == (old, new):
                    found[-1] = last._replace(rows=last.rows + rows)
                else:
                    found.append(Shift(old, new, rows))
            old += rows
        return found

    def with_old_rows_first(self, snapshot: Snapshot) -> Self | None:
        known = {name: position for position, (name, *_) in enumerate(snapshot)}
        parts = sorted(self.parts, key=lambda part: known.get(part.name, len(known)))
        in_place = all(a is b for a, b in zip(parts, self.parts, strict=True))
        # Without ids, a row's position is all that joins its scores back to it.
        if not (in_place or any(map(is_identifier, self.carried_names))):
            return None
        layout = replace(self.layout, groups=_groups(parts), ranks=_ranks(parts))
        return replace(self, parts=parts, starts=_starts(parts), layout=layout)

    def _stamp_of_all(self) -> bytes:
        return digest(sorted((part.name, part.stamp) for part in self.parts))

    @property
    def metadata(self) -> Mapping[bytes, bytes]:
        return self.parts[0].metadata

    @property
    def probe_file(self) -> Location | None:
        return self.parts[0].probe_file


def _starts(parts: Sequence[TablePart]) -> list[int]:
    return list(itertools.accumulate((part.edges[-1] for part in parts[:-1]), initial=0))


def _groups(parts: Sequence[TablePart]) -> list[list[int]]:
    pairs = zip(_starts(parts), parts, strict=True)
    return [[start + edge for edge in part.edges] for start, part in pairs]


def _ranks(parts: Sequence[TablePart]) -> list[int]:
    return [rank_of(part.name) for part in parts]


def _long_text(parts: Sequence[TablePart], columns: Sequence[str]) -> int:
    """Measure the bytes of text a row in the worst of a few row groups: the heaviest, and some from
    end to end.
    """
    groups = [(size, p, group) for p in parts for group, size in enumerate(p.stored_text)]
    heaviest = sorted(range(len(groups)), key=lambda at: groups[at][0])[-4:]
    spread = np.linspace(0, len(groups) - 1, min(len(groups), 4)).astype(int)
    picked = (groups[at] for at in {*heaviest, *spread})
    size = max((part.text_bytes(columns, group) for _, part, group in picked), default=0)
    # Short text must not count: saved summaries are found again by the size of a batch.
    return size if size > LONG_TEXT_BYTES else 0


def _stored(kinds: Kinds, features: Sequence[str], width: int) -> int | None:
    """Count the values in a row, if the one feature column is wide and its first vectors are
    sparse.
    """
    if len(features) != 1 or width < _SPARSE_FROM:
        return None
    if not all(map(is_spark_vector, kinds.of_feature(features[0]))):
        return None
    (head,) = kinds.heads(features).values()
    if not len(head):
        return None
    stored = stored_per_row(stored_counts(head).mean())
    return stored if 4 * stored <= width else None


def table_source(
    table: Table, assign: Callable[[TableColumns], Roles], kind: type[TableSource] = TableSource
) -> TableSource:
    """Make a source of `table`, with the roles that `assign` gives its columns."""
    label = table.label
    parts = [part for part in table.parts if part.edges[-1]]
    if not parts:
        raise InputError(f"{label} has no rows. Check the job that writes it.")
    kinds = Kinds(parts)
    roles = assign(kinds)
    types = {each for name in roles.features for each in kinds.of_feature(name)}
    shapes = {name: kinds.shape(name, roles.vectors.get(name)) for name in roles.features}
    rows = sum(part.edges[-1] for part in parts)
    width = sum(map(math.prod, shapes.values()))
    check_matrix(label, rows, width)
    check_limit(label, width, "features in its columns", "Store it as Zarr or .npy")
    dtype = np.result_type(*map(numpy_type, types or [pa.float64()]))
    for name in set(roles.auxiliary.taken) - set(parts[0].keys):
        kinds.of_feature(name)  # every part must have it
    fields = map(kinds.widest, roles.auxiliary.names)
    auxiliary = roles.auxiliary.typed(
        [field.with_type(joinable(field.type)) for field in fields], label
    )
    if auxiliary.condition:
        auxiliary = replace(
            auxiliary, condition=replace(auxiliary.condition, padded=tuple(kinds.padded_keys))
        )
    names = [feature for column in shapes.items() for feature in item_names(*column)]
    shape = shapes[roles.features[0]] if len(shapes) == 1 else ()
    carried = carried_schema(roles.carried, kinds, parts[0])
    stored = _stored(kinds, roles.features, width)
    longest = max(parts, key=lambda part: part.edges[-1])
    # A value is decoded by Arrow, with its levels, and may then be copied into the matrix.
    value_bytes = 3 * max(dtype.itemsize, 4)
    if any(map(is_text, types)):
        value_bytes += 100
    text = _long_text(parts, roles.read[len(roles.features) :])
    carried_bytes = 2 * longest.row_bytes(roles.carried) + _TEXT_COPIES * text
    # Writers end a page only every 1,024 values. One is held packed, unpacked and as a dictionary.
    pages = min(3 * 1024 * text, 2**25)
    is_remote = parts[0].is_remote
    log = table.log
    meanings = [log.id, *map(log.meaning, roles.read)] if log else []
    return kind(
        label=label,
        features=Features(shape or (len(names),), tuple(names)),
        dtype=dtype,
        layout=Layout(
            rows,
            len(names),
            row_bytes=(stored * SPARSE_VALUE_BYTES if stored else len(names) * value_bytes)
            + carried_bytes
            + auxiliary.row_bytes,
            decode_bytes=longest.decode_bytes(roles.read) + pages,
            groups=_groups(parts),
            ranks=_ranks(parts) if table.location else None,
            remote=is_remote,
            reading=Reading.SLOW if is_remote else parts[len(parts) // 2].reading(roles.features),
            is_single=is_single(dtype),
            stored=stored,
        ),
        location=table.location,
        identity=[
            names,
            dtype.str,
            None if carried is None else list(map(str, carried)),
            *meanings,
            *auxiliary.categorical,
        ],
        carried=carried
        and pa.schema((f.with_type(joinable(f.type)) for f in carried), carried.metadata),
        partition_keys=log.partition_keys if log else tuple(parts[0].keys),
        auxiliary=auxiliary,
        version=log.version if log else None,
        usual_format="parquet",
        table=table,
        parts=parts,
        starts=_starts(parts),
        shapes=shapes,
        set_aside=roles.set_aside,
    )
