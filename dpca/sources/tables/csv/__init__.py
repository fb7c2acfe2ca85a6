"""CSV and TSV files: parsed once, typed on the evidence of every cell, and staged as Parquet."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import InputError, counted, listed
from dpca.fs import Entry, LocalLocation
from dpca.fs.temporary import TemporaryFolder
from dpca.settings import ReadSettings
from dpca.sources.features import Expected
from dpca.sources.files import Listing
from dpca.sources.names import is_identifier
from dpca.sources.tables.csv import numbers
from dpca.sources.tables.csv.cells import LINE, ParsedFile, parse
from dpca.sources.tables.parquet import ParquetPart, staged_part
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import Table
from dpca.sources.tables.totals import Totals


@dataclass(frozen=True, kw_only=True)
class StagedPart(ParquetPart):
    def place(self, row: int) -> str:
        return f"line {next(self.read([LINE], row, row + 1, 2**16))[LINE][0]} of {self.label}"


class _Columns:
    """Those of all the files, as their cells look."""

    def __init__(self, files: Collection[ParsedFile], keys: Collection[str]) -> None:
        self.keys, self.evidence = keys, dict[str, list[numbers.Evidence]]()
        for name, column in (pair for file in files for pair in file.evidence.items()):
            self.evidence.setdefault(name, []).append(column)
        self.types = {name: numbers.apparent_type(found) for name, found in self.evidence.items()}
        self.types |= {key: pa.string() for key in keys if key not in self.types}

    def head(self, name: str) -> pa.Array:
        heads = (column.head for column in self.evidence.get(name, ()) if column.filled)
        return next(heads, pa.nulls(0, pa.string()))

    def stored_type(self, name: str, is_feature: bool) -> pa.DataType:
        if not is_feature:
            return numbers.carried_type(self.evidence[name], identifies=is_identifier(name))
        number = pa.int64() if all(column.whole for column in self.evidence[name]) else pa.float64()
        return pa.string() if self.types[name] == pa.string() else number  # vectors stay text


def open_csv(listing: Listing, settings: ReadSettings, expected: Expected | None) -> TableSource:
    label, staging = str(listing.location), TemporaryFolder()
    known = (expected and expected.features.names) or ()
    with staging.location.explaining("write"):
        parsed = {}
        for index, entry in enumerate(listing.files):
            target = staging.path / str(index)
            if file := parse(listing.root / entry.name, entry, settings, known, target):
                parsed[entry] = file
        columns = _Columns(parsed.values(), list(listing.partition(listing.files[0])[1]))
        if all(columns.types[name] == pa.null() for name in columns.evidence):
            raise InputError(f"{label} has no rows. Check the job that writes it.")
        roles = Roles.assign(columns, settings, expected, label)
        parts = list(_parts(listing, parsed, columns, roles, settings.decimal))

    source, notes = table_source(Table.of_files(listing, parts), lambda _: roles), []
    options = [
        settings.decimal,
        settings.header,
        settings.delimiter,
        *{settings.encoding} - {"utf-8"},
    ]
    if not all(file.head.has_names for file in parsed.values()):
        notes.append("The first row holds numbers, so it is data. If not, pass --header.")
    if titles := max(file.head.titles for file in parsed.values()):
        notes.append(f"Passed over {counted(titles, 'line')} above the table.")
    if blank := [name for name in roles.carried if columns.types[name] == pa.null()]:
        notes.append(f"No values, so left out of the features: {listed(blank)}.")
    return replace(source, keep_alive=staging, identity=[source.identity, *options]).noting(*notes)


def _parts(
    listing: Listing,
    parsed: dict[Entry, ParsedFile],
    columns: _Columns,
    roles: Roles,
    given: str | None,
) -> Iterator[StagedPart]:
    features, used = (
        set(roles.features),
        columns.evidence.keys() & {*roles.features, *roles.carried},
    )
    types = {name: columns.stored_type(name, name in features) for name in used}
    everywhere = numbers.evident_mark([c for name in features for c in columns.evidence[name]])
    for entry, file in parsed.items():
        evidence = {name: column for name, column in file.evidence.items() if name in features}
        decimal = given or numbers.evident_mark(evidence.values()) or everywhere
        decimal = decimal or numbers.assumed_mark(evidence, file.delimiter, file.label)
        fields = staged_part(_stage(file, types, evidence, decimal))
        fields["schema"] = fields["schema"].remove(fields["schema"].get_field_index(LINE))
        partition, keys = listing.partition(entry)
        stamp = f"{entry.stamp}:{decimal}"
        yield StagedPart(
            label=file.label, name=entry.name, stamp=stamp, partition=partition, keys=keys, **fields
        )


def _stage(
    file: ParsedFile, types: dict[str, pa.DataType], features: Collection[str], decimal: str
) -> LocalLocation:
    types = {name: types[name] for name in file.evidence if name in types} | {LINE: pa.int64()}
    path, schema, totals = file.cells.with_suffix(".parquet"), pa.schema(types.items()), Totals()

    def typed(batch: pa.RecordBatch, name: str) -> pa.Array:
        if name not in features:
            return batch[name].cast(types[name])
        return numbers.parse_numbers(batch[name], types[name], decimal, partial(place, batch, name))

    def place(batch: pa.RecordBatch, name: str, row: int) -> str:
        return f"Line {batch[LINE][row]} of {file.label}, column {name!r},"

    with (
        pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as out,
        pa.OSFile(str(file.cells)) as stream,
    ):
        for cells in pa.ipc.open_stream(stream):
            out.write_batch(batch := pa.record_batch([typed(cells, n) for n in types], schema))
            totals.add([batch[name] for name in features], batch[LINE])
    if (line := totals.find()) is not None:
        raise InputError(f"Line {line} of {file.label} holds the totals of the others. Delete it.")
    file.cells.unlink()
    return LocalLocation(str(path), f"{path} (staged from {file.label}; TMPDIR sets where)")
