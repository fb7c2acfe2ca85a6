"""Tables handed over in Python: pandas, Dask, polars, and anything that speaks Arrow."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import InputError
from dpca.fs import locate
from dpca.fs.temporary import TemporaryFolder
from dpca.settings import ReadSettings
from dpca.sources.features import ExpectedSchema
from dpca.sources.logs import refuse_logs
from dpca.sources.source import Block
from dpca.sources.tables.parquet import (
    ParquetPart,
    int96_columns,
    staged_part,
    with_instants,
)
from dpca.sources.tables.reader import TableReader
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import PROBE_ROWS, Table, TablePart, groups_holding, rows_between

_GROUP_ROWS = 4096
_LABEL = "the table"


def open_frame(frame: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> TableSource:
    assign = partial(Roles.assign, settings=settings, expected=expected, label=_LABEL)
    if hasattr(type(frame), "to_frame"):
        frame = frame.to_frame()
    with _explaining():
        if hasattr(frame, "npartitions"):
            return table_source(Table(_LABEL, _partitions(frame)), assign, DaskSource)
        if hasattr(frame, "iloc"):
            return table_source(_in_memory(_from_pandas(frame)), assign)
        if hasattr(type(frame), "estimated_size"):  # polars: its own export has no views in it
            frame = frame.to_arrow()
        if isinstance(frame, pa.Table | pa.RecordBatch):
            return table_source(_in_memory(pa.table(frame)), assign)
        if (parts := _fragments(frame)) is not None:
            return table_source(Table(_LABEL, parts), assign)
        staging = TemporaryFolder()
        part = _staged(frame, staging)
        if not part.edges[-1]:
            raise InputError("The table has no rows. A stream has none left once it has been read.")
        return replace(table_source(Table(_LABEL, [part]), assign), keep_alive=staging)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, ValueError, TypeError) as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(
            f"Cannot read {_LABEL}: {reason}. Give each column its own name, and one type that "
            "Arrow has."
        ) from None


@dataclass(frozen=True, kw_only=True)
class MemoryPart(TablePart):
    table: Callable[[], pa.Table]
    size: int = 0
    """Computing the table takes so many bytes, if it is not there already."""

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        table = self.table().select(columns)
        for first in range(start, stop, batch_rows):
            rows = table.slice(first, min(batch_rows, stop - first))
            if not len(rows):
                raise InputError(f"{self.label} gave fewer rows the second time. Persist it first.")
            yield from rows.combine_chunks().to_batches()

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return self.size


def _in_memory(table: pa.Table) -> Table:
    edges = [*range(0, len(table), _GROUP_ROWS), len(table)]
    part = MemoryPart(label=_LABEL, schema=table.schema, edges=edges, table=lambda: table)
    return Table(_LABEL, [part])


def _from_pandas(frame: Any, *, is_whole: bool = True) -> pa.Table:
    import pandas as pd

    frame = pd.DataFrame(frame)
    for at, kind in enumerate(frame.dtypes):  # Parquet cannot store what pandas.cut gives
        if isinstance(kind, pd.CategoricalDtype) and isinstance(kind.categories, pd.IntervalIndex):
            frame = frame.copy(deep=False)
            frame.isetitem(at, frame.iloc[:, at].cat.rename_categories(str))
    counts_rows = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    preserve = not (counts_rows and is_whole)
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=preserve)


@dataclass(frozen=True, kw_only=True)
class Partition(MemoryPart):
    delayed: Any
    head: pa.Table
    """These are the top rows of the first partition, which is then not computed again for each
    column.
    """

    def probe(self, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        head = self.head.select(columns).to_batches()
        yield from head
        if (seen := sum(map(len, head))) < rows:
            yield from self.read(columns, seen, rows, PROBE_ROWS)


def _partitions(frame: Any) -> list[Partition]:
    """Pass over a Dask DataFrame, since only its partitions tell their lengths and types."""
    from dask.base import compute
    from dask.delayed import delayed

    def measure(table: pa.Table, is_first: bool) -> tuple[pa.Table, int, int]:
        shown = pa.array(range(min(len(table), PROBE_ROWS) if is_first else 0), pa.int64())
        return table.take(shown), len(table), table.nbytes

    tables = [delayed(_from_pandas)(part, is_whole=False) for part in frame.to_delayed()]
    measured = compute(*(delayed(measure)(table, table is tables[0]) for table in tables))
    return [
        Partition(
            label=f"partition {index} of {_LABEL}",
            name=str(index),
            schema=head.schema,
            head=head,
            edges=[0, rows],
            size=3 * size,
            table=table.compute,
            delayed=table,
        )
        for index, (table, (head, rows, size)) in enumerate(zip(tables, measured, strict=True))
    ]


class DaskSource(TableSource):
    """The frame's graph joins dpca's, so that a partition is computed once a pass, on a worker."""

    def graph(self, blocks: Sequence[Block], batch_rows: int) -> tuple[dict[Any, Any], list[Any]]:
        from dask.base import optimize
        from dask.task_spec import Task, TaskRef

        nodes = []
        wanted: dict[Any, Any] = {}
        for block in blocks:
            reader: Any = self.reader(block.start, block.stop, batch_rows)
            delayed = {part.delayed.key: part.delayed for _, part in reader.parts}
            bare = [
                (row, replace(part, table=None, delayed=None, head=None))
                for row, part in reader.parts
            ]
            holding = partial(_holding, replace(reader, parts=bare))
            nodes.append(Task(None, holding, *map(TaskRef, delayed)))
            wanted |= delayed
        return dict(optimize(*wanted.values())[0].__dask_graph__()), nodes


def _holding(reader: TableReader, *tables: pa.Table) -> TableReader:
    pairs: Any = zip(reader.parts, tables, strict=True)
    parts = [(row, replace(part, table=partial(pa.table, table))) for (row, part), table in pairs]
    return replace(reader, parts=parts)


@dataclass(frozen=True, kw_only=True)
class Fragment(TablePart):
    """This is a Parquet file of an Arrow dataset, read as the dataset would read it."""

    fragment: Any

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        held = groups_holding(self.edges, start, stop)
        groups = [group.id for group in self.fragment.row_groups[held.start : held.stop]]
        batches = self.fragment.subset(row_group_ids=groups).to_batches(
            self.schema, columns, batch_size=batch_rows, batch_readahead=0, use_threads=False
        )
        with _explaining():
            yield from rows_between(batches, self.edges[held.start], start, stop, self.label)

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return int(2 * max(group.total_byte_size for group in self.fragment.row_groups))


def _fragments(dataset: Any) -> list[Fragment] | None:
    """List the files of a Parquet dataset whose rows are all wanted.

    Return None for anything else.
    """
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    if not isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        return None
    if isinstance(dataset.filesystem, LocalFileSystem):
        paths = [os.path.abspath(path) for path in dataset.files]
        root = locate(os.path.commonpath(list(map(os.path.dirname, paths)) or ["/"]))
        refuse_logs(root, root, [os.path.relpath(path, root.path) for path in paths], None, True)
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # it has a filter
        return None
    reading = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us")
    parts = []
    schemas: dict[pa.Schema, pa.Schema] = {}
    for given in fragments:
        schema = dataset.schema
        groups = [group.id for group in given.row_groups]
        for index in map(
            schema.get_field_index, {*int96_columns(given.metadata)} & {*schema.names}
        ):
            schema = schema.set(index, schema.field(index).with_type(pa.timestamp("us")))
        schema = with_instants(schema, given.metadata)
        keys = ds.get_partition_keys(given.partition_expression)
        parts.append(
            Fragment(
                label=given.path,
                name=given.path,
                schema=schemas.setdefault(schema, schema),
                edges=[0, *itertools.accumulate(group.num_rows for group in given.row_groups)],
                index=tuple(keys),
                fragment=reading.make_fragment(
                    given.path, given.filesystem, given.partition_expression, groups
                ),
            )
        )
    return parts


def _staged(stream: Any, staging: TemporaryFolder) -> ParquetPart:
    """Run a query once, into a file, since a second run could give its rows in another order."""
    file = staging.location / "table.parquet"
    with staging.location.explaining("write"):
        if hasattr(stream, "sink_parquet"):
            stream.sink_parquet(file.path, compression="lz4", row_group_size=8 * _GROUP_ROWS)
        else:
            stream = stream.scanner() if hasattr(stream, "scanner") else stream
            stream = stream.to_reader() if hasattr(stream, "projected_schema") else stream
            reader = pa.RecordBatchReader.from_stream(stream)
            with pq.ParquetWriter(file.path, reader.schema, use_dictionary=False) as out:
                for batch in reader:
                    out.write_batch(batch, 8 * _GROUP_ROWS)
    return ParquetPart(label=_LABEL, **staged_part(file))
