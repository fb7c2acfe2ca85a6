"""A table's columns as they are now, and as each of its files stored them at the time."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dpca.sources.arrow import from_texts, is_list

FIELD_ID = b"PARQUET:field_id"
STORED_NAMES = b"stored names"
"""These are keys in a field's metadata. The names are JSON, and count where a file has no ids."""
DEFAULT = b"default"
"""This is a key for the value, as text, that a field has in the files from before it was added."""
_ORDINARY = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def described(field: pa.Field, describe: Callable[[pa.Field], Any]) -> pa.Field:
    """Add the metadata that `describe` gives for a field, and for each field inside it."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct([described(child, describe) for child in kind])
    elif pa.types.is_map(kind):
        kind = pa.map_(*(described(f, describe).type for f in (kind.key_field, kind.item_field)))
    elif is_list(kind):
        kind = pa.list_(pa.field("element", described(kind.value_field, describe).type))
    kind = _ORDINARY.get(kind, kind) if kind.num_fields == 0 else kind
    return pa.field(field.name, kind, metadata=describe(field) or None)


def _plain(field: pa.Field) -> pa.Field:
    return described(field, lambda _: None)


class Match(NamedTuple):
    """A match says how some columns are had from one kind of file."""

    schema: pa.Schema
    fields: Sequence[pa.Field]
    stored: Sequence[str | None]
    """Each column has this name in the file, or None if it is not there."""
    is_same: bool

    def conformed(
        self, cells: pa.RecordBatch | None, rows: int, constants: Mapping[str, str | None]
    ) -> pa.RecordBatch:
        if cells is not None and self.is_same:
            return cells
        columns = []
        for field, kind, name in zip(self.fields, self.schema.types, self.stored, strict=True):
            if cells is not None and name is not None:
                columns.append(_conformed(cells.column(name), field, kind))
            else:
                columns.append(_repeated(constants.get(field.name, _default(field)), kind, rows))
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def _default(field: pa.Field) -> str | None:
    text: bytes | None = (field.metadata or {}).get(DEFAULT)
    return None if text is None else text.decode()


def _repeated(text: str | None, kind: pa.DataType, rows: int) -> pa.Array:
    if text is None:
        return pa.nulls(rows, kind)
    return pa.repeat(from_texts([text]).cast(kind)[0], rows)


class LakeColumns:
    """The metadata of `fields` says how each is stored. Those in `from_log` never are."""

    def __init__(self, fields: Sequence[pa.Field], from_log: Sequence[str] = ()) -> None:
        self._fields = {field.name: field for field in fields}
        self._from_log = from_log
        self.schema = pa.schema(map(_plain, fields))
        self._matches: dict[object, tuple[pa.Schema, Match]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LakeColumns, (list(self._fields.values()), self._from_log)

    def meaning(self, name: str) -> str:
        """Identify a column, so that one that was dropped and added again is another."""
        return str(sorted((self._fields[name].metadata or {}).items()))

    def match(self, stored: pa.Schema, names: Sequence[str]) -> Match:
        key = (id(stored), *names)
        if key not in self._matches:
            fields = [self._fields[name] for name in names]
            finder = _finder(stored)
            found = [None if f.name in self._from_log else finder(f) for f in fields]
            schema = pa.schema(self.schema.field(name) for name in names)
            is_same = all(
                f is not None
                and (f.name, f.type) == (own.name, own.type)
                and not _has_struct(f.type)
                for f, own in zip(found, schema, strict=True)
            )
            match = Match(schema, fields, [None if f is None else f.name for f in found], is_same)
            self._matches[key] = stored, match  # which keeps its id from being used again
        return self._matches[key][1]


def _finder(stored: Any) -> Callable[[pa.Field], pa.Field | None]:
    """Make a function that finds a stored field among those of a schema or a struct."""
    by_id = {f.metadata[FIELD_ID]: f for f in stored if FIELD_ID in (f.metadata or {})}
    by_name = {f.name.casefold(): f for f in stored} | {f.name: f for f in stored}

    def find(field: pa.Field) -> pa.Field | None:
        metadata = field.metadata or {}
        if by_id and FIELD_ID in metadata:
            return by_id.get(metadata[FIELD_ID])
        names = json.loads(metadata[STORED_NAMES]) if STORED_NAMES in metadata else [field.name]
        spellings = (spelling for name in names for spelling in (name, name.casefold()))
        return next((by_name[name] for name in spellings if name in by_name), None)

    return find


def _has_struct(kind: pa.DataType) -> bool:
    if pa.types.is_map(kind):
        return _has_struct(kind.key_type) or _has_struct(kind.item_type)
    return pa.types.is_struct(kind) or (is_list(kind) and _has_struct(kind.value_type))


def _conformed(cells: pa.Array, field: pa.Field, kind: pa.DataType) -> pa.Array:
    """Convert a stored column.

    The fields of a struct are renamed, added and dropped just as columns are.
    """
    if not _has_struct(kind) or pa.types.is_null(cells.type):
        return cells.cast(kind, safe=not pa.types.is_timestamp(kind))
    if pa.types.is_struct(kind):
        finder = _finder(cells.type)
        children = []
        for child, plain in zip(field.type, kind, strict=True):
            found = finder(child)
            if found is None:
                children.append(_repeated(_default(child), plain.type, len(cells)))
            else:
                children.append(_conformed(cells.field(found.name), child, plain.type))
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=cells.is_null())
    cells = pa.concat_arrays([cells])  # a mask cannot be put on a slice
    ends = cells.offsets.cast(pa.int32())
    mask = cells.is_null()
    if pa.types.is_map(kind):
        keys = _conformed(cells.keys, field.type.key_field, kind.key_type)
        items = _conformed(cells.items, field.type.item_field, kind.item_type)
        return pa.MapArray.from_arrays(ends, keys, items, kind, mask=mask)
    values = _conformed(cells.values, field.type.value_field, kind.value_type)
    return pa.ListArray.from_arrays(ends, values, kind, mask=mask)
