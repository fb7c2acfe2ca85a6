"""Parquet files, read by row group and only for the columns that are needed."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import DpcaError, InputError
from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.arrow import from_numpy, longest_cell, stored_index
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing
from dpca.sources.layout import Reading
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.spill import by_runs, has_room
from dpca.sources.tables.table import (
    LONG_TEXT_BYTES,
    PROBE_ROWS,
    Table,
    TablePart,
    groups_holding,
    rows_between,
)

_SMALL_BYTES = 2**20
_SMALL_CHUNK_BYTES = 2**12
"""A column chunk is small up to this size, where setting out to read it costs more than decoding
it.
"""
_BUFFER_BYTES = 8 * 2**20
_PAGE_BYTES = 2 * 2**20
_HELD_BYTES = 32 * 2**20
_FEW_COLUMNS = 8
_MOST_RUNS = 64
_MOST_METADATA = 256


@dataclass(frozen=True)
class ParquetFile:
    """This reads one Parquet file, here or in a store."""

    location: Location
    entry: Entry

    @property
    def is_small(self) -> bool:
        """Tell whether one read of it all beats several of its parts."""
        return self.entry.size <= _SMALL_BYTES

    @contextmanager
    def opened(self, *, whole: bool = False, **options: Any) -> Iterator[pq.ParquetReader]:
        """Open it with the reader behind Arrow's ParquetFile, which is itself slow to open a small
        file.
        """
        location = self.location
        reader = pq.ParquetReader()
        try:
            handle: Any
            if not location.is_remote:
                handle = pa.OSFile(location.path).read_buffer() if whole else location.path
            elif whole:
                handle = pa.py_buffer(location.read() or b"")
            else:  # Arrow has buffers, and another would split each request in two
                handle = location.open(self.entry.size, 0)
            # In nanoseconds, the default, dates before 1677 or after 2262 wrap around.
            options |= {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
            reader.open(handle, arrow_extensions_enabled=True, **{"pre_buffer": False} | options)
            with closing(reader):
                yield reader
        except (DpcaError, MemoryError):
            raise
        except (pa.ArrowException, OSError) as error:
            reason = str(error).splitlines()[0].rstrip(". ")
            raise InputError(
                f"Cannot read {location}: {reason}. Restore it or write it again."
            ) from None


@lru_cache(maxsize=16)
def _footer(file: ParquetFile) -> pq.FileMetaData:
    """Read a footer once, since every block of a file needs it and it grows with the file."""
    with file.opened() as opened:
        return opened.metadata


@dataclass(frozen=True, kw_only=True)
class ParquetPart(TablePart):
    file: ParquetFile
    leaves: Mapping[str, Sequence[int]]
    """Each column has these stored column chunks behind it."""
    counter: tuple[str, int, int] | None = None
    """These are the name, start and step of a pandas index that is stored as a formula."""

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        counted = self.counter is not None and self.counter[0] in columns
        groups = groups_holding(self.edges, start, stop)
        runs = self._column_sets(columns, groups)
        if len(runs) == 1:
            batches = self._batches(columns, groups, batch_rows)
        else:
            batches = by_runs(self._batches(run, groups, batch_rows) for run in runs)
        for batch in rows_between(batches, self.edges[groups[0]], start, stop, self.label):
            yield self._counted(batch, start) if counted else batch
            start += len(batch)

    def bounds(self, column: str, group: int) -> tuple[Any, Any] | None:
        is_trifling = self.file.is_small and len(self.edges) == 2
        if column in self.keys or len(self._leaves([column])) != 1 or is_trifling:
            return super().bounds(column, group)
        (chunk,) = self._chunks([column], group).values()
        with suppress(OverflowError, ValueError):  # a date that Python does not have
            if (found := chunk.statistics) and found.has_min_max:
                low = found.min
                high = found.max
                return None if isinstance(low, bytes) else (low, high)
        return None

    def first_ranges(self, columns: Sequence[str]) -> dict[str, tuple[Any, Any, int]]:
        group = _footer(self.file).row_group(0)
        found = {}
        for name in columns:
            for leaf in self.leaves.get(name, ()):
                statistics = group.column(leaf).statistics
                if statistics and statistics.has_min_max:
                    found[name] = statistics.min, statistics.max, statistics.num_values
        return found

    def _leaves(self, columns: Sequence[str]) -> list[int]:
        return [leaf for name in columns for leaf in self.leaves.get(name, ())]

    def _batches(
        self, columns: Sequence[str], groups: Sequence[int], rows: int
    ) -> Iterator[pa.RecordBatch]:
        leaves = self._leaves(columns)
        options: dict[str, Any] = {}
        if self.file.is_small:  # its footer is not worth keeping, nor a request of its own
            options = {"whole": True}
        # From a server, a few large requests beat one for each page of each column.
        elif self.is_remote and sum(self._size(columns, g) for g in groups) <= _HELD_BYTES:
            options = {"metadata": _footer(self.file), "pre_buffer": True}
        else:
            buffer = max(_BUFFER_BYTES // max(len(leaves), 1), 2**16)
            options = {"metadata": _footer(self.file), "buffer_size": buffer}
        with self.file.opened(**options) as file:
            rows = min(rows, self.edges[-1])  # Arrow would make room for them all
            yield from file.iter_batches(rows, groups, leaves, use_threads=False)

    def _size(self, columns: Sequence[str], group: int | None) -> int:
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(columns, group).values())

    def _column_sets(
        self, columns: Sequence[str], groups: Sequence[int]
    ) -> Sequence[Sequence[str]]:
        """Group the columns that are read together. Arrow holds a page and a dictionary of each."""
        if self.file.is_small or len(columns) == 1:
            return [columns]
        stored = [name for name in columns if name in self.leaves]
        sizes = [sum(self._size([name], group) for group in groups) for name in stored]
        pages = [min(2 * size // len(groups), _PAGE_BYTES) for size in sizes]
        is_fetched_whole = self.is_remote and len(stored) > _FEW_COLUMNS
        held = sizes if is_fetched_whole else pages
        limit = _HELD_BYTES if is_fetched_whole else 4 * _HELD_BYTES
        if sum(held) <= limit or not has_room(sum(sizes)):
            return [columns]
        step = max(_HELD_BYTES // 2, sum(held) // _MOST_RUNS)
        numbered = zip(itertools.accumulate(held), stored, strict=True)
        return [
            [n for _, n in run] for _, run in itertools.groupby(numbered, lambda p: p[0] // step)
        ]

    def reading(self, columns: Sequence[str]) -> Reading:
        is_small = self.file.entry.size <= _SMALL_CHUNK_BYTES * len(self.leaves) * len(self.edges)
        is_spilled = len(self._column_sets(columns, [self._longest])) > 1
        return Reading.SLOW if is_small or is_spilled else Reading.DECODED

    @property
    def _longest(self) -> int:
        return int(np.argmax(np.diff(self.edges)))

    @property
    def probe_file(self) -> Location:
        return self.file.location

    def _counted(self, batch: pa.RecordBatch, row: int) -> pa.RecordBatch:
        assert self.counter is not None
        name, start, step = self.counter
        return batch.append_column(
            name, from_numpy(start + step * np.arange(row, row + len(batch)))
        )

    def _chunks(self, columns: Sequence[str], at: int | None = None) -> dict[int, Any]:
        """List the stored column chunks behind `columns` in a row group, by default the longest."""
        group = _footer(self.file).row_group(self._longest if at is None else at)
        return {leaf: group.column(leaf) for leaf in self._leaves(columns)}

    def row_bytes(self, columns: Sequence[str]) -> int:
        return int(8 * len(columns) + self._size(columns, None) // np.diff(self.edges).max())

    def text_bytes(self, columns: Sequence[str], group: int) -> int:
        start, stop = self.edges[group : group + 2]
        chunks = self._chunks(columns, group)
        texts = [at for at, chunk in chunks.items() if chunk.physical_type == "BYTE_ARRAY"]
        leaves = [chunks[at] for at in texts]
        stored = int(sum(leaf.total_uncompressed_size for leaf in leaves) // max(stop - start, 1))
        # In these encodings a value that repeats is stored once, so the footer tells too little.
        deltas = [c.path_in_schema for c in leaves if "DELTA_BYTE_ARRAY" in c.encodings]
        coded = {c.path_in_schema for c in leaves if "DICTIONARY" in str(c.encodings)} - {*deltas}
        if start == stop or not (coded or deltas):
            return stored
        options = {"metadata": _footer(self.file), "buffer_size": 2**16}
        with self.file.opened(read_dictionary=list(coded), **options) as file:
            first = next(file.iter_batches(PROBE_ROWS, [group], texts, use_threads=False))
        if (most := sum(map(longest_cell, first.columns))) <= max(LONG_TEXT_BYTES, 2 * stored):
            return stored
        batches = self.read(first.schema.names, start, stop, max(_BUFFER_BYTES // most, PROBE_ROWS))
        cells = (column for batch in batches for column in batch.columns)
        sizes = ((c.dictionary_decode() if hasattr(c, "dictionary") else c).nbytes for c in cells)
        return int(sum(sizes) // (stop - start))

    def decode_bytes(self, columns: Sequence[str]) -> int:
        held = []
        for run in self._column_sets(columns, [self._longest]):
            sizes = [leaf.total_uncompressed_size for leaf in self._chunks(run).values()]
            fetched = 2 * min(sum(sizes), _HELD_BYTES) if self.is_remote else 0
            pages = sum(min(2 * size, _PAGE_BYTES) for size in sizes)
            held.append(max(fetched, min(_BUFFER_BYTES, sum(sizes))) + pages)
        return int(max(held))


class _KnownSchema(NamedTuple):
    """This is what the footers of files with one Parquet schema say of their columns."""

    stored: pq.ParquetSchema
    paths: list[list[str]]
    leaves: dict[str, list[int]]
    text_leaves: list[int]
    by_metadata: dict[object, pa.Schema]
    """The Arrow schema also depends on the file's metadata."""


class _Schemas:
    """This works out what a footer says of the columns, once for all the files that agree."""

    def __init__(self) -> None:
        self._known: deque[_KnownSchema] = deque(maxlen=4)

    def of(self, file: pq.ParquetReader) -> tuple[pa.Schema, dict[str, list[int]], list[int]]:
        """Give the schema, the leaves of each column, and the leaves of text."""
        footer = file.metadata
        stored = pq.ParquetSchema(footer)  # `footer.schema` makes a cycle, which keeps it in memory
        paths = file.column_paths  # `equals` compares only the leaves, and not what they lie in
        alike = (
            old for old in list(self._known) if old.paths == paths and old.stored.equals(stored)
        )
        known = next(alike, None)
        if known is None or len(known.by_metadata) >= _MOST_METADATA:
            leaves: dict[str, list[int]] = {}
            for leaf, path in enumerate(paths):
                leaves.setdefault(path[0], []).append(leaf)
            text_leaves = list(_of_type(footer, "BYTE_ARRAY").values())
            known = _KnownSchema(stored, paths, leaves, text_leaves, by_metadata={})
            self._known.appendleft(known)
        metadata = tuple((footer.metadata or {}).items())
        if metadata not in known.by_metadata:
            known.by_metadata[metadata] = with_instants(file.schema_arrow, footer)
        return known.by_metadata[metadata], known.leaves, known.text_leaves


_schemas = _Schemas()


def parquet_part(file: ParquetFile) -> dict[str, Any]:
    """Give the fields of a `ParquetPart` that its footer tells."""
    with file.opened(metadata=None if file.is_small else _footer(file)) as opened:
        footer = opened.metadata
        schema, leaves, texts = _schemas.of(opened)
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    edges = [0, *itertools.accumulate(group.num_rows for group in groups)]
    sizes = [
        sum(group.column(at).total_uncompressed_size for at in texts) // max(group.num_rows, 1)
        for group in (groups if texts else ())
    ]
    return {"file": file, "schema": schema, "leaves": leaves, "edges": edges, "stored_text": sizes}


def staged_part(file: Location) -> dict[str, Any]:
    """Give the fields of a `ParquetPart` for a file that this run has just written."""
    if (entry := file.entry()) is None:
        raise InputError(f"{file} was deleted while this run needed it. Run again.")
    return parquet_part(ParquetFile(file, entry))


def int96_columns(footer: pq.FileMetaData) -> list[str]:
    return list(_of_type(footer, "INT96"))


def _of_type(footer: pq.FileMetaData, physical: str) -> dict[str, int]:
    leaves = enumerate(map(footer.schema.column, range(footer.num_columns)))
    return {leaf.path: at for at, leaf in leaves if leaf.physical_type == physical}


def with_instants(schema: pa.Schema, footer: pq.FileMetaData) -> pa.Schema:
    """Mark Spark's INT96 time stamps as instants, in UTC. Those of other writers are local."""
    if b"org.apache.spark.version" in (footer.metadata or {}):
        for index in map(schema.get_field_index, set(int96_columns(footer)) & set(schema.names)):
            schema = schema.set(index, schema.field(index).with_type(pa.timestamp("us", "UTC")))
    return schema


def open_parquet(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    shared: dict[bytes, pa.Schema] = {}
    by_identity: dict[int, pa.Schema] = {}

    def part(entry: Entry) -> ParquetPart:
        file = listing.root / entry.name
        partition, keys = listing.partition(entry)
        fields = parquet_part(ParquetFile(file, entry))
        return ParquetPart(
            label=str(file),
            name=entry.name,
            stamp=entry.stamp,
            partition=partition,
            keys=keys,
            **fields,
        )

    def sharing_schema(part: ParquetPart) -> ParquetPart:
        if (schema := by_identity.get(id(part.schema))) is None:
            key = part.schema.remove_metadata().serialize().to_pybytes()
            schema = by_identity[id(part.schema)] = shared.setdefault(key, part.schema)
        return part if schema is part.schema else replace(part, schema=schema)

    found = listing.each(part)
    parts = [(_range_index(part), sharing_schema(part)) for part in found]
    label = str(listing.location)
    assign = partial(Roles.assign, settings=settings, expected=expected, label=label)
    return table_source(Table.of_files(listing, _with_range_index(parts)), assign)


def _range_index(part: ParquetPart) -> dict[str, Any] | None:
    described = (part.schema.pandas_metadata or {}).get("index_columns", [])
    index = next((index for index in described if isinstance(index, dict)), None)
    is_whole = index and len(range(index["start"], index["stop"], index["step"])) == part.edges[-1]
    return index if is_whole else None


def _with_range_index(
    parts: Sequence[tuple[dict[str, Any] | None, ParquetPart]],
) -> list[ParquetPart]:
    """Give a pandas index that is stored as a formula a column, unless it only counts rows."""
    starts = itertools.accumulate((part.edges[-1] for _, part in parts), initial=0)
    is_telling = any(
        index
        and part.edges[-1]
        and (index["name"] or index["step"] != 1 or index["start"] not in (0, start))
        for (index, part), start in zip(parts, starts, strict=False)
    )
    distinct = {id(part.schema): part.schema for _, part in parts}
    if not (is_telling or any(map(stored_index, distinct.values()))):
        return [part for _, part in parts]
    schemas: dict[int, pa.Schema] = {}
    found = []
    for index, part in parts:
        name = index and str(index["name"] or "__index_level_0__")
        if index and name and name not in part.schema.names:
            if id(part.schema) not in schemas:
                described = {**part.schema.pandas_metadata, "index_columns": [name]}
                column = {"name": index["name"], "field_name": name, "metadata": None}
                column |= {"pandas_type": "int64", "numpy_type": "int64"}
                described["columns"] = [*described["columns"], column]
                schema = part.schema.append(pa.field(name, pa.int64()))
                schemas[id(part.schema)] = schema.with_metadata({"pandas": json.dumps(described)})
            part = replace(
                part, schema=schemas[id(part.schema)], counter=(name, index["start"], index["step"])
            )
        found.append(part)
    return found
