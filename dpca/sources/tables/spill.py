"""Many long columns, decoded a few at a time into a temporary file and then read side by side."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from dpca.fs import LocalLocation

_MOST_BYTES = 2**31


def has_room(size: int) -> bool:
    return size <= min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 16)


def by_runs(runs: Iterable[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Read a wide table in runs, each of which gives other columns of the same rows."""
    folder = tempfile.gettempdir()
    with LocalLocation(folder, folder).explaining("write to"), tempfile.TemporaryFile() as file:
        streams = [_loaded([_stored(batch, file) for batch in run], file) for run in runs]
        file.flush()
        heads = [next(stream) for stream in streams]
        schema = pa.schema(field for head in heads for field in head.schema)
        while rows := min(map(len, heads)):
            columns = [column for head in heads for column in head[:rows].columns]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
            pairs = zip(heads, streams, strict=True)
            heads = [head[rows:] or next(stream, head[:0]) for head, stream in pairs]


def _stored(batch: pa.RecordBatch, file: IO[bytes]) -> tuple[int, int]:
    data = pa.BufferOutputStream()
    with pa.ipc.new_stream(data, batch.schema) as out:
        out.write_batch(batch)
    return file.tell(), file.write(data.getvalue())


def _loaded(extents: Iterable[tuple[int, int]], file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    for start, size in extents:
        data = pa.allocate_buffer(size)
        os.preadv(file.fileno(), [data], start)
        yield pa.ipc.open_stream(data).read_next_batch()
