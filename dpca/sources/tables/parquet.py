"""Parquet files, read by row group and only for the columns that are needed."""

from __future__ import annotations

import itertools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import DpcaError, InputError
from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.features import Expected
from dpca.sources.files import Listing
from dpca.sources.tables.arrow import longest_cell, stored_index
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import LONG_TEXT_BYTES, PROBE_ROWS, Part, Table

_BUFFER_BYTES = 8 * 2**20
_PAGE_BYTES = 2 * 2**20
_FETCH_WHOLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ParquetFile:
    location: Location
    entry: Entry

    @contextmanager
    def opened(self, **options: Any) -> Iterator[pq.ParquetFile]:
        location = self.location
        try:
            handle = location.open(self.entry.size, 2**12) if location.is_remote else location.path
            # In nanoseconds, the default, dates before 1677 or after 2262 wrap around.
            options |= {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
            with pq.ParquetFile(handle, **options) as file:
                yield file
        except (DpcaError, MemoryError):
            raise
        except (pa.ArrowException, OSError) as error:
            reason = str(error).splitlines()[0].rstrip(". ")
            raise InputError(
                f"Cannot read {location}: {reason}. Restore it or write it again."
            ) from None


@lru_cache(maxsize=16)
def _footer(file: ParquetFile) -> pq.FileMetaData:
    """Kept, since every block of a file needs it and it grows with the file."""
    with file.opened() as opened:
        return opened.metadata


@dataclass(frozen=True, kw_only=True)
class ParquetPart(Part):
    file: ParquetFile
    counter: tuple[str, int, int] | None = None
    """The name, start and step of a pandas index that is stored as a formula."""

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        counted = self.counter is not None and self.counter[0] in columns
        stored = [name for name in columns if not (self.counter and name == self.counter[0])]
        groups = range(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop))
        footer = _footer(self.file)
        size = sum(footer.row_group(group).total_byte_size for group in groups)
        # From a server, a few large requests beat one for each page of each column.
        whole = self.file.location.is_remote and size <= _FETCH_WHOLE_BYTES
        buffer = 0 if whole else max(_BUFFER_BYTES // max(len(stored), 1), 2**16)
        with self.file.opened(metadata=footer, pre_buffer=whole, buffer_size=buffer) as file:
            batches = file.iter_batches(batch_rows, groups, stored, use_threads=False)
            for batch in rows_between(batches, self.edges[groups[0]], start, stop, self.label):
                yield self._counted(batch, start) if counted else batch
                start += len(batch)

    @property
    def probe_file(self) -> Location:
        return self.file.location

    def _counted(self, batch: pa.RecordBatch, row: int) -> pa.RecordBatch:
        assert self.counter is not None
        name, start, step = self.counter
        return batch.append_column(name, pa.array(start + step * np.arange(row, row + len(batch))))

    def _leaves(self, columns: Sequence[str], at: int | None = None) -> list[Any]:
        """The stored column chunks behind `columns` in a row group, by default the longest."""
        group = _footer(self.file).row_group(np.argmax(np.diff(self.edges)) if at is None else at)
        leaves, wanted = map(group.column, range(group.num_columns)), set(columns)
        return [
            leaf
            for leaf in leaves
            if {leaf.path_in_schema, leaf.path_in_schema.split(".")[0]} & wanted
        ]

    def row_bytes(self, columns: Sequence[str]) -> int:
        stored = sum(leaf.total_uncompressed_size for leaf in self._leaves(columns))
        return int(8 * len(columns) + stored // np.diff(self.edges).max())

    def text_bytes(self, columns: Sequence[str], group: int) -> int:
        start, stop = self.edges[group : group + 2]
        leaves = [c for c in self._leaves(columns, group) if c.physical_type == "BYTE_ARRAY"]
        stored = int(sum(leaf.total_uncompressed_size for leaf in leaves) // max(stop - start, 1))
        # In these encodings a value that repeats is stored once, so the footer tells too little.
        deltas = [c.path_in_schema for c in leaves if "DELTA_BYTE_ARRAY" in c.encodings]
        coded = {c.path_in_schema for c in leaves if "DICTIONARY" in str(c.encodings)} - {*deltas}
        if start == stop or not (coded or deltas):
            return stored
        options = {"metadata": _footer(self.file), "buffer_size": 2**16}
        with self.file.opened(read_dictionary=list(coded), **options) as file:
            paths = [leaf.path_in_schema for leaf in leaves]
            first = next(file.iter_batches(PROBE_ROWS, [group], paths, use_threads=False))
        if (most := sum(map(longest_cell, first.columns))) <= max(LONG_TEXT_BYTES, 2 * stored):
            return stored
        batches = self.read(first.schema.names, start, stop, max(_BUFFER_BYTES // most, PROBE_ROWS))
        cells = (column for batch in batches for column in batch.columns)
        sizes = ((c.dictionary_decode() if hasattr(c, "dictionary") else c).nbytes for c in cells)
        return int(sum(sizes) // (stop - start))

    def decode_bytes(self, columns: Sequence[str]) -> int:
        sizes = [leaf.total_uncompressed_size for leaf in self._leaves(columns)]
        fetched = min(2 * sum(sizes), 2 * _FETCH_WHOLE_BYTES) if self.file.location.is_remote else 0
        return int(
            max(fetched, min(_BUFFER_BYTES, sum(sizes)))
            + sum(min(2 * s, _PAGE_BYTES) for s in sizes)
        )


def rows_between(
    batches: Iterable[pa.RecordBatch], row: int, start: int, stop: int, label: str
) -> Iterator[pa.RecordBatch]:
    """Rows start:stop of a file, from `batches` that begin at `row`."""
    for batch in batches:
        first, last = max(start - row, 0), min(stop - row, len(batch))
        if first < last:
            yield batch.slice(first, last - first)
        if (row := row + len(batch)) >= stop:
            return
    raise InputError(f"{label} holds fewer rows than it says. Write it again.")


def parquet_part(file: ParquetFile) -> dict[str, Any]:
    """The fields of a `ParquetPart` that its footer gives."""
    footer = _footer(file)
    with file.opened(metadata=footer) as opened:
        schema = with_instants(opened.schema_arrow, footer)
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    edges = [0, *itertools.accumulate(group.num_rows for group in groups)]
    texts = list(_of_type(footer, "BYTE_ARRAY").values())
    stored_text = [
        sum(group.column(at).total_uncompressed_size for at in texts) // max(group.num_rows, 1)
        for group in (groups if texts else ())
    ]
    return {"file": file, "schema": schema, "edges": edges, "stored_text": stored_text}


def staged_part(file: Location) -> dict[str, Any]:
    """The same, of a file that this run has just written."""
    entry = file.entry()
    assert entry is not None
    return parquet_part(ParquetFile(file, entry))


def int96_columns(footer: pq.FileMetaData) -> list[str]:
    return list(_of_type(footer, "INT96"))


def _of_type(footer: pq.FileMetaData, physical: str) -> dict[str, int]:
    leaves = enumerate(map(footer.schema.column, range(footer.num_columns)))
    return {leaf.path: at for at, leaf in leaves if leaf.physical_type == physical}


def with_instants(schema: pa.Schema, footer: pq.FileMetaData) -> pa.Schema:
    """Spark's INT96 time stamps are instants, which Parquet marks as UTC. Others' are local."""
    if b"org.apache.spark.version" in (footer.metadata or {}):
        for index in map(schema.get_field_index, set(int96_columns(footer)) & set(schema.names)):
            schema = schema.set(index, schema.field(index).with_type(pa.timestamp("us", "UTC")))
    return schema


def open_parquet(
    listing: Listing, settings: ReadSettings, expected: Expected | None
) -> TableSource:
    schemas: dict[bytes, pa.Schema] = {}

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
        key = part.schema.remove_metadata().serialize().to_pybytes()
        return replace(part, schema=schemas.setdefault(key, part.schema))

    with ThreadPoolExecutor(16 if listing.root.is_remote else 1) as pool:
        parts = [(_range_index(p), sharing_schema(p)) for p in pool.map(part, listing.files)]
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
    if not (is_telling or any(stored_index(part.schema) for _, part in parts)):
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
