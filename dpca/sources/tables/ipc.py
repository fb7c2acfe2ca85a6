"""Arrow IPC files and streams, and the folders that Hugging Face datasets saves of them."""

from __future__ import annotations

import itertools
import posixpath
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa

from dpca.errors import DpcaError, InputError, listed
from dpca.fs import Entry, Location
from dpca.settings import ReadSettings
from dpca.sources.features import Expected
from dpca.sources.files import Listing
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import Part, Table, groups_holding, rows_between

_MAGIC = b"ARROW1\0\0"
_DICTIONARY, _RECORDS = 2, 3
_COMPRESSION = 4
"""About how much larger a compressed batch is once it is read."""


class _Message(NamedTuple):
    kind: int
    start: int
    stop: int
    rows: int
    size: int
    """Once it is read."""
    since: int = 0
    """The first row that a dictionary holds for: in a stream what follows it, in a file all."""


@contextmanager
def _explaining(file: Location) -> Iterator[None]:
    try:
        yield
    except (DpcaError, MemoryError):
        raise
    except (pa.ArrowException, OSError, struct.error, ValueError) as error:
        reason = (
            "it is cut short" if isinstance(error, struct.error) else str(error).splitlines()[0]
        )
        raise InputError(f"Cannot read {file}: {reason.rstrip('. ')}. Write it again.") from None


@dataclass(frozen=True, kw_only=True)
class IpcPart(Part):
    file: Location
    stored: bytes
    """Its own schema, as a message."""
    batches: Sequence[_Message]
    dictionaries: Sequence[_Message]

    def read(
        self, columns: Sequence[str], start: int, stop: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        held = groups_holding(self.edges, start, stop)
        batches = (self._batch(number, columns) for number in held)
        for batch in rows_between(batches, self.edges[held.start], start, stop, self.label):
            yield from (
                batch.slice(first, batch_rows) for first in range(0, len(batch), batch_rows)
            )

    def _batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        """As a stream of its own."""
        earlier = [message for message in self.dictionaries if message.since <= self.edges[number]]
        fields = sorted(map(self.schema.get_field_index, columns))
        with _explaining(self.file):
            data = [
                self.file.read(m.start, m.stop) or b"" for m in [*earlier, self.batches[number]]
            ]
            if earlier:
                options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
                stream = b"".join([self.stored, *data])
                batch = pa.ipc.open_stream(stream, options=options).read_next_batch()
            else:
                batch = pa.ipc.read_record_batch(pa.py_buffer(data[0]), self.schema).select(fields)
            batch.validate(full=True)  # it has no checksums, and a wrong offset would be followed
            return batch.cast(_without_views(batch.schema)) if earlier else batch

    @property
    def probe_file(self) -> Location:
        return self.file

    def row_bytes(self, columns: Sequence[str]) -> int:
        return 16 * len(columns)

    def decode_bytes(self, columns: Sequence[str]) -> int:
        return 2 * max(message.size for message in self.batches) + sum(
            m.size for m in self.dictionaries
        )


def _without_views(schema: pa.Schema) -> pa.Schema:
    """polars stores its categories as views, from which Arrow cannot take."""
    for at, kind in enumerate(schema.types):
        if pa.types.is_dictionary(kind) and kind.value_type == pa.string_view():
            plain = pa.dictionary(kind.index_type, pa.large_string(), kind.ordered)
            schema = schema.set(at, schema.field(at).with_type(plain))
    return schema


def open_ipc(listing: Listing, settings: ReadSettings, expected: Expected | None) -> TableSource:
    listing, schemas = _as_saved(listing), dict[pa.Schema, pa.Schema]()
    parts = listing.each(partial(_part, listing))
    parts = [replace(part, schema=schemas.setdefault(part.schema, part.schema)) for part in parts]
    assign = partial(
        Roles.assign, settings=settings, expected=expected, label=str(listing.location)
    )
    return table_source(Table.of_files(listing, parts), assign)


def _as_saved(listing: Listing) -> Listing:
    """datasets lists its files, and keeps the results of `map` and `filter` beside them."""
    root, files = listing.root, list[Entry]()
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


def _part(listing: Listing, entry: Entry) -> IpcPart:
    file, (partition, keys) = listing.root / entry.name, listing.partition(entry)
    with _explaining(file), file.open(entry.size, 2**12) as stream:
        is_file = stream.read(8) == _MAGIC
        stream.seek(max(entry.size - 6, 0))
        if is_file and stream.read() != _MAGIC[:6]:
            raise ValueError("it is cut short")
        stream.seek(0)
        schema = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream).schema
        batches, dictionaries, edges = [], [], [0]
        for message in (_listed if is_file else _in_turn)(stream, entry.size):
            if message.kind == _DICTIONARY:
                dictionaries.append(message._replace(since=0 if is_file else edges[-1]))
            elif message.kind == _RECORDS and message.rows:
                batches.append(message)
                edges.append(edges[-1] + message.rows)
    return IpcPart(
        label=str(file),
        schema=_without_views(schema),
        stored=schema.serialize().to_pybytes(),
        edges=edges,
        name=entry.name,
        stamp=entry.stamp,
        partition=partition,
        keys=keys,
        file=file,
        batches=batches,
        dictionaries=dictionaries,
    )


def _in_turn(stream: IO[bytes], size: int) -> Iterator[_Message]:
    start = 0
    while message := _message(stream, start, size):
        yield message
        start = message.stop


def _listed(stream: IO[bytes], size: int) -> Iterator[_Message]:
    """The dictionaries and the batches in a file's footer."""
    stream.seek(size - 10)
    stream.seek(size - 10 - struct.unpack("<i", stream.read(4))[0])
    footer = stream.read()
    for at in filter(None, (_field(footer, _pointed(footer, 0), number) for number in (2, 3))):
        blocks = _pointed(footer, at)
        for number in range(struct.unpack_from("<I", footer, blocks)[0]):
            start = struct.unpack_from("<q", footer, blocks + 4 + 24 * number)[0]
            yield from filter(None, [_message(stream, start, size)])


def _message(stream: IO[bytes], start: int, end: int) -> _Message | None:
    """From its header alone. Arrow tells the length of a batch only by reading all of it."""
    stream.seek(start)
    marker, length = struct.unpack("<ii", stream.read(8))
    if marker != -1 or not 0 <= length <= end - start:
        raise ValueError("it is damaged, or from before Arrow 0.15")
    if not length:
        return None
    root = _pointed(header := stream.read(length), 0)
    kind, body = _number(header, root, 1, "B"), _number(header, root, 3, "q")
    rows, size = 0, body
    if kind == _RECORDS:
        records = _pointed(header, _field(header, root, 2))
        rows = _number(header, records, 0, "q")
        size *= 1 + _COMPRESSION * bool(_field(header, records, 3))
    if min(rows, body) < 0 or (stop := start + 8 + length + body) > end:
        raise ValueError("it is cut short")
    return _Message(kind, start, stop, rows, size)


def _field(data: bytes, table: int, number: int) -> int:
    """Where a field of a FlatBuffers table lies, or 0 if it is left out."""
    index = table - struct.unpack_from("<i", data, table)[0]
    is_listed = 4 + 2 * number < struct.unpack_from("<H", data, index)[0]
    offset: int = is_listed and struct.unpack_from("<H", data, index + 4 + 2 * number)[0]
    return offset and table + offset


def _number(data: bytes, table: int, number: int, code: str) -> int:
    return int((at := _field(data, table, number)) and struct.unpack_from(f"<{code}", data, at)[0])


def _pointed(data: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", data, at)[0])
