"""Decoded blocks, kept for a run's later passes in temporary files that have no names."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import IO, Any

import numpy as np
from dask.task_spec import DataNode, Task

from dpca.fs import Scratch
from dpca.sources import Batch, Block, Reader, Source

_ALIGNMENT = 64

Entry = tuple[IO[bytes], bytes, list[int], list[int]]
"""This is a file, a pickled batch, and the start and size of each of its buffers there."""

_loaded = Scratch()


class BlockCache:
    """This keeps blocks while they fit `room` and half the free disk. Others are decoded again."""

    def __init__(self, room: int, *, carry: bool) -> None:
        self.carry = carry
        self.blocks: dict[Any, list[Entry]] = {}
        self._files: dict[int, IO[bytes]] = {}  # by thread, since writers of one file take turns
        self._lock = threading.Lock()
        self._room = 0
        with suppress(OSError):
            self._room = min(room, shutil.disk_usage(tempfile.gettempdir()).free // 2)

    def store(self, batch: Batch) -> Entry | None:
        """Write a batch to this thread's file, or give None if there is no room."""
        if self._room <= 0:
            return None
        # NumPy would pickle a view that has gaps by copying it into the outline.
        if isinstance(batch.values, np.ndarray) and not batch.values.flags.forc:
            batch = replace(batch, values=batch.values.copy())
        found: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(batch, 5, buffer_callback=found.append)
        buffers = [buffer.raw() for buffer in found]
        steps = [len(buffer) + -len(buffer) % _ALIGNMENT for buffer in buffers]
        with self._lock:
            self._room -= sum(steps)
        with suppress(OSError):  # someone else has filled the disk
            if (thread := threading.get_ident()) not in self._files:
                self._files[thread] = tempfile.TemporaryFile()  # noqa: SIM115
            file = self._files[thread]
            *starts, _ = accumulate(steps, initial=file.seek(0, os.SEEK_END))
            pairs = zip(buffers, starts, strict=True)
            if starts and all(os.pwrite(file.fileno(), b, at) == len(b) for b, at in pairs):
                return file, outline, starts, list(map(len, buffers))
        return None

    def load(self, entry: Entry) -> Batch:
        """Read a batch back, into a buffer that this thread's next call overwrites."""
        file, outline, starts, sizes = entry
        room = _loaded.take(starts[-1] + sizes[-1] - starts[0]).data
        os.preadv(file.fileno(), [room], starts[0])
        buffers = [room[at - starts[0] :][:size] for at, size in zip(starts, sizes, strict=True)]
        batch: Batch = pickle.loads(outline, buffers=buffers)
        return batch

    def graph(
        self, source: Source, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]]:
        """Do as `source.graph`, with readers that go through this cache."""
        keys = {block: (block.start, block.stamp, batch_rows) for block in blocks}
        unread = [block for block in blocks if keys[block] not in self.blocks]
        graph, nodes = source.graph(unread, batch_rows) if unread else ({}, [])
        readers = dict(zip(unread, nodes, strict=True))
        for block in keys.keys() - readers.keys():
            readers[block] = DataNode(None, source.reader(block.start, block.stop, batch_rows))
        return graph, [
            Task(None, partial(CachingReader, self, keys[block]), readers[block])
            for block in blocks
        ]

    def close(self) -> None:
        for file in self._files.values():
            file.close()


@dataclass(frozen=True)
class CachingReader(Reader):
    """This reads a block from the cache, or from its `reader` and into the cache."""

    cache: BlockCache
    key: object
    reader: Reader

    @property
    def batch_count(self) -> int:
        return self.reader.batch_count

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        if self.key in self.cache.blocks:
            yield from map(self.cache.load, self.cache.blocks[self.key])
            return
        entries = []
        is_last_pass = carry  # only the pass that writes carries columns
        for batch in self.reader.batches(carry=self.cache.carry):
            entries.append(None if is_last_pass else self.cache.store(batch))
            yield batch
        if all(entries):
            self.cache.blocks[self.key] = list(filter(None, entries))

    def describe_row(self, row: int) -> str:
        return self.reader.describe_row(row)
