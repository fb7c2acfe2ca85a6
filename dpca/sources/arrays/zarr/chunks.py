"""Finding the stored bytes of each chunk, in a file of its own or inside a shard."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpca.errors import InputError
from dpca.fs import Bytes, Location, Request
from dpca.linalg import Array
from dpca.sources.arrays.chunked import Index
from dpca.sources.arrays.zarr.codecs import without_checksum

_NOT_IN_SHARD = 2**64 - 1


@dataclass(frozen=True)
class ChunkFiles:
    """These chunks are stored one to a file."""

    folder: Location
    prefix: tuple[str, ...]
    separator: str

    def key(self, index: Index) -> str:
        return self.separator.join([*self.prefix, *map(str, index)])

    def index_of(self, key: str) -> Index | None:
        words = key.split(self.separator)
        numbers = words[len(self.prefix) :]
        is_chunk = tuple(words[: len(self.prefix)]) == self.prefix
        return tuple(map(int, numbers)) if is_chunk and all(map(str.isdecimal, numbers)) else None

    def describe(self, index: Index) -> str:
        return f"Chunk {self.key(index)} of {self.folder}"

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        found = self.folder.read_each(Request(self.key(index)) for index in wanted)
        return ((index, data or None) for index, data in zip(wanted, found, strict=True))


@dataclass(frozen=True)
class ShardFiles(ChunkFiles):
    """These chunks are stored many to a file, with a table of their offsets."""

    per_shard: Index
    table_first: bool
    table_checksummed: bool
    table_dtype: str

    def _split(self, index: Index) -> tuple[Index, Index]:
        shard, inner = zip(*map(divmod, index, self.per_shard), strict=True)
        return shard, inner

    def describe(self, index: Index) -> str:
        shard, inner = self._split(index)
        return f"Chunk {inner} in shard {self.key(shard)} of {self.folder}"

    def fetch(self, wanted: Sequence[Index]) -> Iterator[tuple[Index, Bytes | None]]:
        shards: dict[str, list[Index]] = defaultdict(list)
        for index in wanted:
            shards[self.key(self._split(index)[0])].append(index)
        size = 16 * math.prod(self.per_shard)
        if self.table_checksummed:
            size += 4
        span = (0, size) if self.table_first else (-size, None)
        tables = self.folder.read_each(Request(key, *span) for key in shards)

        present: dict[Index, Request] = {}
        for (key, indices), data in zip(shards.items(), tables, strict=True):
            table = self._table(key, data) if data else None
            for index in indices:
                extent = [_NOT_IN_SHARD, 0] if table is None else table[self._split(index)[1]]
                start, length = map(int, extent)
                if start == _NOT_IN_SHARD:
                    yield index, None
                else:
                    present[index] = Request(key, start, start + length)
        for index, data in zip(present, self.folder.read_each(present.values()), strict=True):
            yield index, data or b""

    def _table(self, key: str, data: Bytes) -> Array:
        try:
            body = without_checksum(data) if self.table_checksummed else data
            return np.frombuffer(body, self.table_dtype).reshape(*self.per_shard, 2)
        except ValueError:
            raise InputError(
                f"Shard {key} of {self.folder} is damaged: its table of chunks cannot be read. "
                "Restore it or write it again."
            ) from None
