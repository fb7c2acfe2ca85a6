"""What the formats of the stored scores share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from dpca.linalg import Array
from dpca.sources import Features, Source
from dpca.storage import Location
from dpca.store.manifest import Files

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Piece:
    """The rows of one stored chunk or file. Only one task writes it, always with the same bytes."""

    start: int
    values: Array
    carried: pa.Table | None
    partition: str

    @classmethod
    def of(cls, start: int, values: Array, carried: Sequence[Any], partition: str) -> Piece:
        if carried[0] is None:
            return cls(start, values, None, partition)
        import pyarrow as pa

        return cls(start, values, pa.concat_tables(carried), partition)


@dataclass(frozen=True)
class Writer(ABC):
    """Writes a matrix and its carried columns as `folder / name`."""

    folder: Location
    stem: str
    columns: Features
    dtype: np.dtype[Any]
    piece_rows: int
    carried: pa.Schema | None
    partition_keys: tuple[str, ...]
    sample_dim: str
    vector_column: str | None
    may_lack_rows: bool
    """Whether a row can be missing."""

    FORMAT: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.stem}.{self.FORMAT}"

    @property
    def chunk_rows(self) -> int:
        """Pieces begin at multiples of this."""
        return 1

    @property
    @abstractmethod
    def own_names(self) -> Sequence[str]:
        """Of what it stores beside the carried columns."""

    def clashes(self) -> list[str]:
        own = set(map(str.casefold, self.own_names))
        return [column.name for column in self.carried or () if column.name.casefold() in own]

    def without(self, names: Sequence[str]) -> Self:
        import pyarrow as pa

        from dpca.sources.kinds import with_pandas_metadata

        schema = pa.schema(column for column in self.carried or () if column.name not in names)
        return replace(self, carried=with_pandas_metadata(schema, self.carried, schema.names))

    def room(self, rows: int) -> Array:
        """An array for the values of a piece, laid out as they will be stored."""
        return np.empty((rows, len(self.columns)), self.dtype)

    @classmethod
    @abstractmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        """Refuse, before any work is done, carried columns that this format cannot hold."""

    @abstractmethod
    def write(self, piece: Piece) -> Files: ...

    def finish(self, rows: int) -> Files:
        """Write what describes the whole, in the order in which readers may see it."""
        return {}


def writer_type(name: str) -> type[Writer]:
    if name == "zarr":
        from dpca.store.zarr_writer import ZarrWriter

        return ZarrWriter
    from dpca.store.parquet_writer import ParquetWriter

    return ParquetWriter
