"""Arrow IPC files and streams, and the folders that Hugging Face datasets saves of them.

Arrow does all the reading. It tells the length of a batch only by reading the batch, so a DEST
remembers those lengths, and a file on a disk is mapped, which spares its values.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from dpca.errors import DpcaError, InputError, listed
from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.arrow import is_list
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing
from dpca.sources.source import digest
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import Table, TablePart, groups_holding, rows_between

_FILE_MAGIC = b"ARROW1"


class _Batch(NamedTuple):
    """This is a record batch.

    Only that of a stream has a place: a file has its own index of them.
    """

    rows: int
    size: int
    """It takes so many bytes once it is read."""
    start: int = 0
    """The dictionaries that come just before it begin here."""
    body: int = 0
    stop: int = 0


@contextmanager
def _opened(file: Location, entry: Entry, *, mapped: bool = False) -> Iterator[pa.NativeFile]:
    try:
        if file.is_remote:
            stream = pa.PythonFile(file.open(entry.size, 2**12), "r")
        else:
            stream = pa.memory_map(file.path) if mapped else pa.OSFile(file.path)
        with stream:
            yield stream
    except (DpcaError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, StopIteration) as error:
        reason = next(iter(str(error).splitlines()), "it is cut short").rstrip(". ")
        raise InputError(f"Cannot read {file}: {reason}. Write it again.") from None


@dataclass(frozen=True, kw_only=True)
class IpcPart(TablePart):
    file: Location
    entry: Entry
    is_stream: bool
    batches: Sequence[_Batch]

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        held = groups_holding(self.edges, start, stop)
        batches = self._read_batches(held, columns)
        for batch in rows_between(batches, self.edges[held.start], start, stop, self.label):
            for first in range(0, len(batch), batch_rows):
                yield batch.slice(first, batch_rows)

    def _read_batches(self, numbers: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted(map(self.schema.get_field_index, columns))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with _opened(self.file, self.entry) as stream:
            if self.is_stream:
                batches = (self._from_stream(stream, number, options) for number in numbers)
            else:
                file = pa.ipc.open_file(stream, options=options)
                batches = (file.get_batch(number) for number in numbers)
            for batch in batches:
                batch.validate(full=True)  # it has no checksums, and Arrow would follow an offset
                yield batch.cast(_without_views(batch.schema))

    def _from_stream(self, stream: pa.NativeFile, number: int, options: Any) -> pa.RecordBatch:
        """Give Arrow a stream of the schema, the dictionaries so far, and this one batch."""
        *earlier, batch = self.batches[: number + 1]
        spans = [(0, self.batches[0].start)]
        spans += [(each.start, each.body) for each in earlier if each.start < each.body]
        spans.append((batch.start, batch.stop))
        data = b"".join(stream.read_at(stop - start, start) for start, stop in spans)
        return pa.ipc.open_stream(data, options=options).read_next_batch()

    @property
    def probe_file(self) -> Location:
        return self.file

    def row_bytes(self, columns: Sequence[str]) -> int:
        return 16 * len(columns)

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return 3 * max(batch.size for batch in self.batches)


def _without_views(schema: pa.Schema) -> pa.Schema:
    """Replace the views in which polars stores categories, since Arrow cannot take from them."""
    return pa.schema((_field_without_views(field) for field in schema), schema.metadata)


def _field_without_views(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.value_type == pa.string_view():
        return field.with_type(pa.dictionary(kind.index_type, pa.large_string(), kind.ordered))
    if kind.num_fields and "values=string_view" in str(kind):
        inner = [_field_without_views(kind.field(at)) for at in range(kind.num_fields)]
        return field.with_type(pa.large_list(inner[0]) if is_list(kind) else pa.struct(inner))
    return field


def open_ipc(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    listing = _as_saved(listing)
    remembered = listing.remembered()
    keys = {entry: digest(listing.root.canonical, entry).hex() for entry in listing.files}
    parts = listing.each(lambda entry: _part(listing, entry, remembered.get(keys[entry])))
    schemas: dict[pa.Schema, pa.Schema] = {}
    parts = [replace(part, schema=schemas.setdefault(part.schema, part.schema)) for part in parts]
    label = str(listing.location)
    assign = partial(Roles.assign, settings=settings, expected=expected, label=label)
    source = table_source(Table.of_files(listing, parts), assign)
    if remembered.keys() >= set(keys.values()):
        return source
    return replace(source, memo={keys[part.entry]: part.batches for part in parts})


def _as_saved(listing: Listing) -> Listing:
    """Keep the files that `datasets` lists.

    It stores the results of `map` and `filter` beside them.
    """
    root = listing.root
    files: list[Entry] = []
    if listing.is_one_file:
        return listing
    splits = list(((root / "dataset_dict.json").read_json() or {}).get("splits") or ())
    if len(splits) > 1 and root == listing.location:
        raise InputError(
            f"{root} holds the splits {listed(splits)}. Give one, such as {root / str(splits[0])}, "
            f"or all as '{root / '*'}'."
        )
    for folder, entries in itertools.groupby(listing.files, lambda e: posixpath.dirname(e.name)):
        if splits and folder not in splits:  # left by an earlier save
            continue
        found = {posixpath.basename(entry.name): entry for entry in entries}
        state = ((root / folder if folder else root) / "state.json").read_json() or {}
        saved = [str(file["filename"]) for file in state.get("_data_files", ())]
        if lost := [n for n in saved if n not in found and not (root / folder / n).entry()]:
            raise InputError(f"{root / folder / lost[0]} is missing from its dataset. Restore it.")
        names = saved or [name for name in found if not name.startswith("cache-")]
        files += [found[name] for name in names if name in found]
    return replace(listing, files=tuple(files or listing.files))


def _part(listing: Listing, entry: Entry, remembered: Sequence[Sequence[int]] | None) -> IpcPart:
    file = listing.root / entry.name
    with _opened(file, entry, mapped=True) as stream:
        is_stream = stream.read_at(len(_FILE_MAGIC), 0) != _FILE_MAGIC
        stream.seek(0)
        reader = pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(stream)
        if remembered is not None:
            batches = [_Batch(*batch) for batch in remembered]
        elif is_stream:
            batches = list(_batches_of_stream(reader, stream, entry.size))
        else:
            found = map(reader.get_batch, range(reader.num_record_batches))
            batches = [_Batch(len(batch), batch.get_total_buffer_size()) for batch in found]
    partition, keys = listing.partition(entry)
    return IpcPart(
        label=str(file),
        schema=_without_views(reader.schema),
        edges=[0, *itertools.accumulate(batch.rows for batch in batches)],
        name=entry.name,
        stamp=entry.stamp,
        partition=partition,
        keys=keys,
        file=file,
        entry=entry,
        is_stream=is_stream,
        batches=batches,
    )


def _batches_of_stream(reader: Any, stream: pa.NativeFile, size: int) -> Iterator[_Batch]:
    start = stream.tell()
    dictionaries = 0
    for batch in reader:
        stop = stream.tell()
        stream.seek(start)
        for _ in range(reader.stats.num_dictionary_batches - dictionaries):
            pa.ipc.read_message(stream)
        yield _Batch(len(batch), batch.get_total_buffer_size(), start, stream.tell(), stop)
        start = stream.seek(stop)
        dictionaries = reader.stats.num_dictionary_batches
    if stream.tell() < size:  # zeros in place of a batch read as the end
        raise ValueError(f"it is damaged after byte {start:,}")
