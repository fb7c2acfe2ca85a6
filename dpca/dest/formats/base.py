"""What an output format is: how results are checked, written, committed and read back."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from dpca.dest.manifest import Files
from dpca.errors import InputError
from dpca.fs import Entry, Location
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources import Features, Source
from dpca.sources.files import Listing, SourceFormat

if TYPE_CHECKING:
    import pyarrow as pa

    from dpca.dest.commit import DraftFolder
    from dpca.dest.records import PieceRecord
    from dpca.dest.reuse import ReusedFiles
    from dpca.dest.version import Version
    from dpca.dest.write_pass import WriteResult


class Output(NamedTuple):
    """This is a typed column of results, which may hold a vector or a grid in each row."""

    name: str
    features: Features
    dtype: np.dtype[Any]
    labels: Features | None = None
    """If it is stored as text, its numbers stand for these, and -1 for a gap."""

    @classmethod
    def scalar(cls, name: str, kind: type, labels: Features | None = None) -> Output:
        """Describe a column of one value a row."""
        return cls(name, Features((), (name,)), np.dtype(kind), labels)


@dataclass(frozen=True)
class Piece:
    """A piece is the rows of one stored chunk, or of one file in each partition.

    Only one task writes them.
    """

    start: int
    values: Mapping[str, Array]
    """Each output has an array (rows, its features), under its name."""
    carried: pa.Table | None
    partitions: Sequence[tuple[int, str]]
    """These are the hive folders of the rows, each with its first row."""

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def by_partition(self) -> Iterator[tuple[str, Piece]]:
        """Yield each hive folder that has some of the rows, with those rows."""
        stop = self.start + len(self)
        partitions = self.partitions or [(0, "")]
        for (first, folder), (next_first, _) in pairwise([*partitions, (stop, "")]):
            low = max(first, self.start)
            high = min(next_first, stop)
            if low < high:
                own = slice(low - self.start, high - self.start)
                values = {name: rows[own] for name, rows in self.values.items()}
                carried = None if self.carried is None else self.carried[own]
                yield folder, Piece(low, values, carried, ())


@dataclass(frozen=True, kw_only=True)
class Writer(ABC):
    """A writer stores the outputs and the carried columns of one draft, under `folder / name`.

    It is sent to the workers. It writes each file with `manifest.put_each`, for its checksum.
    """

    folder: Location
    name: str
    """This is such as scores.zarr."""
    outputs: tuple[Output, ...]
    """The first is the scores or the reconstructed rows. `vector_column` is about that one."""
    piece_rows: int
    """No piece has more rows."""
    carried: pa.Schema | None
    partition_keys: tuple[str, ...]
    sample_dim: str
    vector_column: str | None
    may_have_gaps: bool
    """It is true if some rows may get no results."""
    model_id: str
    tag: str
    """This differs for every publication into one DEST."""
    row_column: str | None
    """If the format keeps no order, a column of this name numbers the rows."""

    @abstractmethod
    def write(self, piece: Piece) -> Files:
        """Store one piece. Pieces come in any order, and on any worker."""

    def finish(self, rows: int) -> Files:
        """Write what describes all the `rows`, in the order in which readers may see it."""
        return {}

    @property
    @abstractmethod
    def own_names(self) -> Sequence[str]:
        """List the names that it uses itself, and that a carried column therefore cannot have."""

    @property
    def chunk_rows(self) -> int:
        """Give the number at whose multiples a piece must begin."""
        return 1

    def allocate(self, rows: int, order: Any = "C") -> dict[str, Array]:
        """Make arrays for the values of a piece, laid out as they will be stored."""
        return {
            output.name: np.empty((rows, len(output.features)), output.dtype, order)
            for output in self.outputs
        }

    def rows_by_file(self, piece: Piece) -> dict[str, int]:
        """Count the rows in each of a piece's files, if later versions may reuse those."""
        return {}

    def clashes(self) -> list[str]:
        """List the carried columns that have one of its own names."""
        own = set(map(str.casefold, self.own_names))
        return [column.name for column in self.carried or () if column.name.casefold() in own]

    def without(self, names: Sequence[str]) -> Self:
        """Give a writer that does not carry those columns."""
        import pyarrow as pa

        from dpca.sources.tables.kinds import with_pandas_metadata

        schema = pa.schema(column for column in self.carried or () if column.name not in names)
        return replace(self, carried=with_pandas_metadata(schema, self.carried, schema.names))


class TableCommit(NamedTuple):
    """This is what a shared format adds to a draft."""

    file: str
    """This file of the draft is the commit, which makes the table hold the draft's rows."""
    number: int
    reused: Files
    """These files of the previous version stay in the table."""
    pieces: list[PieceRecord]
    schema: str


class OutputFormat(ABC):
    """A format is one way to store results. Nothing else in dpca asks which format it is dealing
    with.

    A plain format keeps each version's results in that version's folder, and needs only `check`,
    `open` and a `Writer`. A *shared* one keeps a single table beside the versions, and overrides
    the methods of the second group. Its suffix belongs in `records.SHARED_TABLE` too.
    """

    name: ClassVar[str]
    """This is the value of the setting `format`, and the suffix of the folder of results."""
    title: ClassVar[str]
    """A message calls the results by this name, such as "a Delta table"."""
    open_hint: ClassVar[str]
    """Users are told to call this function of another library on the results' path."""
    writer: ClassVar[type[Writer]]
    has_columns: ClassVar[bool] = False
    """It is a table, so that scores can be one vector column."""
    is_shared: ClassVar[bool] = False

    @abstractmethod
    def check(self, source: Source, vector_column: str | None) -> None:
        """Refuse, before any work is done, carried columns that this format cannot hold."""

    @abstractmethod
    def open(self, version: Version, files: Mapping[str, Entry]) -> Source:
        """Open the first `version.rows` rows at `version.values_location`.

        `files` are those that the version has there, by their names within that folder.
        """

    def strays(self, version: Version, names: Iterable[str]) -> list[str]:
        """List those files of a version's folder that are not its own, and that pass for rows."""
        pattern = rf"{version.stem}\.{self.name}/.*\.{self.name}"
        parts = (name for name in names if re.fullmatch(pattern, name) and "/._" not in name)
        return [name for name in parts if name not in version.manifest.files]

    def folder_name(self, stem: str) -> str:
        """Name the folder of the scores, or of the reconstructed rows."""
        return f"{stem}.{self.name}"

    def vector_column(self, asked_for: str | None, *, cosine: bool) -> str | None:
        """Name the one column that holds all the scores, if one does. A search needs that."""
        return asked_for or ("scores" if cosine and self.has_columns else None)

    # For shared formats.

    def row_column(self, source: Source) -> str | None:
        """Name the column that must number the rows, if nothing else joins them to the source."""
        return None

    def draft_commit(
        self,
        draft: DraftFolder,
        writer: Writer,
        written: WriteResult,
        reused: ReusedFiles | None,
        previous: Version | None,
        *,
        table: Location,
    ) -> TableCommit | None:
        """Write into `draft` the commit that makes `table` hold the written and reused files."""
        return None

    def draft_rollback(self, draft: DraftFolder, target: Version) -> list[str]:
        """Write into `draft` what brings back the rows of `target`, and list those files."""
        return []

    def is_live(self, version: Version) -> bool:
        """Tell whether other tools, opening its results, get the rows of this version."""
        return True

    def remove_leftovers(self, only: Version, confirm: Callable[[], None]) -> None:
        """Delete the files of rows that the DEST's `only` version does not hold.

        `confirm` fails if this run no longer holds the DEST.
        """
        return

    def erase_traces(self, only: Version, confirm: Callable[[], None]) -> None:
        """Do as `remove_leftovers`, and also delete whatever quotes the values of such rows."""
        return


def open_table(version: Version, files: Sequence[Entry], opener: Callable[..., Source]) -> Source:
    """Open results that are the `files` of a table, in order, with a source format's `opener`."""
    folder = version.values_location
    are_scores = version.stem == "scores"
    schema = version.model.schema
    features = schema.scores() if are_scores else schema.inputs
    vector_column = version.record.scores.vector_column
    columns = (vector_column,) if vector_column else tuple(features.by_column())
    listing = Listing(folder, folder, SourceFormat(version.format.title, ""), tuple(files), ())
    table = opener(listing, ReadSettings(columns=columns), None)
    if table.rows != version.rows:
        raise InputError(
            f"{folder} has {table.rows:,} rows of {version.rows:,}. Run dpca verify on it."
        )
    return replace(table, features=features) if are_scores else table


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
