"""What the formats of the stored scores share."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from dpca.dest.manifest import Files
from dpca.errors import InputError
from dpca.fs import Location
from dpca.linalg import Array
from dpca.sources import Features, Source

if TYPE_CHECKING:
    import pyarrow as pa


class Output(NamedTuple):
    """A typed column of results, which may hold a vector or a grid in each row."""

    name: str
    features: Features
    dtype: np.dtype[Any]
    labels: Features | None = None
    """If it is stored as text: what its numbers stand for. -1 is missing."""

    @classmethod
    def scalar(cls, name: str, kind: type, labels: Features | None = None) -> Output:
        return cls(name, Features((), (name,)), np.dtype(kind), labels)


@dataclass(frozen=True)
class Piece:
    """The rows of one stored chunk, or of one file a partition. Only one task writes them."""

    start: int
    values: Mapping[str, Array]
    carried: pa.Table | None
    partitions: Sequence[tuple[int, str]]
    """As in a `Batch`."""

    def by_partition(self) -> Iterator[tuple[str, Piece]]:
        stop = self.start + len(next(iter(self.values.values())))
        for (first, folder), (last, _) in pairwise([*(self.partitions or [(0, "")]), (stop, "")]):
            low = max(first, self.start)
            high = min(last, stop)
            if low < high:
                span = slice(low - self.start, high - self.start)
                values = {name: rows[span] for name, rows in self.values.items()}
                yield (
                    folder,
                    Piece(low, values, None if self.carried is None else self.carried[span], ()),
                )


def refuse_clash(source: Source, vector_column: str | None) -> None:
    """Refuse a carried column that would have the name of a score, once they are read together."""
    taken = re.escape(vector_column) if vector_column else r"pc[1-9]\d*"
    for name in source.carried_names:
        if re.fullmatch(taken, name, re.IGNORECASE):
            raise InputError(
                f"Column {name!r} of {source.label} would clash with the scores. Choose the "
                "columns to carry with `keep`, or, in a table, name the scores with "
                "`vector_column`."
            )


@dataclass(frozen=True)
class Writer(ABC):
    """Writes outputs and the carried columns as `folder / name`."""

    folder: Location
    outputs: tuple[Output, ...]
    """The first names the whole, and is the one that `vector_column` is about."""
    piece_rows: int
    carried: pa.Schema | None
    partition_keys: tuple[str, ...]
    sample_dim: str
    vector_column: str | None
    may_lack_rows: bool
    """Whether a row can be missing."""
    model: str = ""
    tag: str = ""
    """It differs for every publication into one DEST."""
    row_column: str | None = None
    """Where the order of the files is not kept, a column of this name numbers the rows."""

    FORMAT: ClassVar[str]

    @property
    def stem(self) -> str:
        return self.outputs[0].name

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

        from dpca.sources.tables.kinds import with_pandas_metadata

        schema = pa.schema(column for column in self.carried or () if column.name not in names)
        return replace(self, carried=with_pandas_metadata(schema, self.carried, schema.names))

    def room(self, rows: int, order: Any = "C") -> dict[str, Array]:
        """Arrays for the values of a piece, laid out as they will be stored."""
        return {o.name: np.empty((rows, len(o.features)), o.dtype, order) for o in self.outputs}

    @classmethod
    @abstractmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        """Refuse, before any work is done, carried columns that this format cannot hold."""

    @abstractmethod
    def write(self, piece: Piece) -> Files: ...

    def rows_by_file(self, piece: Piece) -> dict[str, int]:
        """If its files can outlive their version."""
        return {}

    def finish(self, rows: int) -> Files:
        """Write what describes the whole, in the order in which readers may see it."""
        return {}
