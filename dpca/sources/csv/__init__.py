"""CSV and TSV files: parsed once, typed on the evidence of every cell, and staged as Parquet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from dpca.errors import InputError, counted, listed
from dpca.settings import ReadSettings
from dpca.sources.csv import numbers
from dpca.sources.csv.text import LINE, ParsedFile, parse
from dpca.sources.features import Features
from dpca.sources.files import Listing
from dpca.sources.parquet import ParquetFile, ParquetPart, parquet_part
from dpca.sources.roles import Roles, is_identifier
from dpca.sources.tables import TableSource, assigner, table_source
from dpca.storage import Entry, LocalLocation
from dpca.storage.temporary import TemporaryFolder


@dataclass(frozen=True, kw_only=True)
class StagedPart(ParquetPart):
    def place(self, row: int) -> str:
        return f"line {next(self.read([LINE], row, row + 1, 2**16))[LINE][0]} of {self.label}"


def open_csv(listing: Listing, settings: ReadSettings, expected: Features | None) -> TableSource:
    label, staging = str(listing.location), TemporaryFolder()
    assign = assigner(settings, expected, label)
    with staging.location.explaining("write"):
        parsed = {}
        for index, entry in enumerate(listing.files):
            if file := parse(listing.root / entry.name, entry, settings, staging.path / str(index)):
                parsed[entry] = file
        evidence: dict[str, list[numbers.Evidence]] = {}
        for file in parsed.values():
            for name, column in file.evidence.items():
                evidence.setdefault(name, []).append(column)
        kinds = {name: numbers.apparent_type(columns) for name, columns in evidence.items()}
        if all(map(pa.types.is_null, kinds.values())):
            raise InputError(f"{label} has no rows. Check the job that writes it.")
        keys = list(listing.partition(listing.files[0])[1])
        roles = assign(kinds | {key: pa.string() for key in keys if key not in kinds}, keys)
        parts = list(_parts(listing, parsed, roles, _types(roles, evidence), settings))

    source = table_source(label, parts, lambda kinds, keys: roles, listing)
    source.keep_alive = staging
    source.identity = [source.identity, settings.decimal, settings.header, settings.delimiter]
    dialects = [file.dialect for file in parsed.values()]
    if not all(dialect.has_header for dialect in dialects):
        source.notes.append("The first row holds numbers, so it is data. If not, pass --header.")
    if titles := max(dialect.titles for dialect in dialects):
        source.notes.append(f"Passed over {counted(titles, 'line')} above the table.")
    if blank := [name for name in roles.carried if kinds.get(name) == pa.null()]:
        source.notes.append(f"No values, so left out of the features: {listed(blank)}.")
    return source


def _parts(
    listing: Listing,
    parsed: dict[Entry, ParsedFile],
    roles: Roles,
    types: dict[str, pa.DataType],
    settings: ReadSettings,
) -> Iterator[StagedPart]:
    features = set(roles.features)
    evidence = {
        e: {n: c for n, c in file.evidence.items() if n in features} for e, file in parsed.items()
    }
    everywhere = numbers.evident_mark(
        [c for columns in evidence.values() for c in columns.values()]
    )
    schemas: dict[tuple[str, ...], pa.Schema] = {}
    for entry, file in parsed.items():
        decimal = settings.decimal or numbers.evident_mark(evidence[entry].values()) or everywhere
        decimal = decimal or numbers.assumed_mark(
            evidence[entry], file.dialect.delimiter, file.label
        )
        fields = parquet_part(_stage(file, types, features, decimal))
        schema = fields["schema"].remove(fields["schema"].get_field_index(LINE))
        fields["schema"] = schemas.setdefault(tuple(schema.names), schema)
        partition, keys = listing.partition(entry)
        stamp = f"{entry.stamp}:{decimal}"
        yield StagedPart(
            label=file.label, name=entry.name, stamp=stamp, partition=partition, keys=keys, **fields
        )


def _types(roles: Roles, evidence: dict[str, list[numbers.Evidence]]) -> dict[str, pa.DataType]:
    carried = {
        name: numbers.carried_type(evidence[name], identifies=is_identifier(name))
        for name in roles.carried
        if name in evidence
    }
    return carried | {
        name: pa.int64() if all(column.whole for column in evidence[name]) else pa.float64()
        for name in roles.features
    }


def _stage(
    file: ParsedFile, types: dict[str, pa.DataType], features: set[str], decimal: str
) -> ParquetFile:
    types = {name: types[name] for name in file.evidence if name in types} | {LINE: pa.int64()}
    path = file.cells.with_suffix(".parquet")

    def typed(batch: pa.RecordBatch, name: str) -> pa.Array:
        if name not in features:
            return batch[name].cast(types[name])
        return numbers.parse_numbers(batch[name], types[name], decimal, partial(place, batch, name))

    def place(batch: pa.RecordBatch, name: str, row: int) -> str:
        return f"Line {batch[LINE][row]} of {file.label}, column {name!r},"

    schema = pa.schema(types.items())
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as out:
        for batch in file.batches():
            if len(batch):
                out.write_batch(pa.record_batch([typed(batch, name) for name in types], schema))
    file.cells.unlink()
    staged = LocalLocation(str(path), f"{path} (staged from {file.label}; TMPDIR sets where)")
    entry = staged.entry()
    assert entry is not None
    return ParquetFile(staged, entry)
