"""The one type and shape of each column, across the parts of a table."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence

import pyarrow as pa

from dpca.errors import InputError, listed, suggestion
from dpca.sources.arrow import can_be_feature, is_numeric, is_text, item_type, stored_index
from dpca.sources.tables.measures import could_be_ids, may_count_rows
from dpca.sources.tables.table import PROBE_ROWS, TablePart
from dpca.sources.tables.vectors import Shape, usual_shape, without_blanks

_SEARCHED_PARTS = 4
_SEARCHED_ROWS = 2**16
"""So many rows are searched for the first value of a column that may have none."""
_PROBED_COLUMNS = 32
_MOST_PROBES = 16
"""Probes are few, since each opens the file anew, at a cost that grows with its columns."""


class Kinds:
    """These are the types that each column has across the parts, each with a part that has it."""

    def __init__(self, parts: Sequence[TablePart]) -> None:
        self._parts = parts
        self._samples = list({id(part.schema): part for part in reversed(parts)}.values())[::-1]
        self._kinds: dict[str, dict[pa.DataType, TablePart]] = {}
        for part in self._samples:
            if repeated := sorted(
                {n for n in part.schema.names if part.schema.get_field_index(n) < 0}
            ):
                raise InputError(f"{part.label} repeats column {listed(repeated)}. Rename it.")
            for column in part.schema:
                self._kinds.setdefault(column.name, {}).setdefault(column.type, part)
        self._keys = {key: _key_type([part.keys[key] for part in parts]) for key in parts[0].keys}
        self.keys: Collection[str] = {*stored_index(parts[0].schema), *parts[0].index, *self._keys}
        # A numeric type if any part has it, so that none hides as text.
        self.types = {
            name: max(kinds, key=lambda kind: (is_numeric(kind), not pa.types.is_null(kind)))
            for name, kinds in self._kinds.items()
        } | {key: pa.string() for key in self._keys if key not in self._kinds}
        self.rows = sum(part.edges[-1] for part in parts)

    @property
    def padded_keys(self) -> list[str]:
        """List the partition keys that are whole numbers, but are text for their leading zeros."""
        texts = (key for key, kind in self._keys.items() if kind == pa.string())
        return [key for key in texts if all(_is_digits(p.keys[key] or "0") for p in self._parts)]

    def heads(self, names: Sequence[str]) -> dict[str, pa.Array]:
        """Look into a few parts, and in each read many columns at once."""
        parts = self._parts
        spread = [*parts[:: max(len(parts) // (_SEARCHED_PARTS - 1), 1)], parts[-1]]
        found: dict[str, pa.Array] = {}
        step = max(_PROBED_COLUMNS, len(names) // _MOST_PROBES)
        for part in {id(part): part for part in [*spread, *self._samples]}.values():
            lacking = [name for name in names if name not in found and _has(part, name)]
            for start in range(0, len(lacking), step):
                found |= _heads(part, lacking[start : start + step])
        return {name: found.get(name, pa.nulls(0, pa.string())) for name in names}

    def may_count_rows(self, names: Sequence[str]) -> list[str]:
        ranges = self._parts[0].first_ranges(names)
        return [name for name in names if name not in ranges or may_count_rows(*ranges[name])]

    def repeats(self, name: str) -> bool:
        part = self._having(name)[0]
        batches = part.probe([name], min(part.edges[-1], _SEARCHED_ROWS))
        values = pa.concat_arrays([batch.column(name) for batch in batches])
        return not is_text(values.type) and not could_be_ids(values)

    def _having(self, name: str) -> list[TablePart]:
        schemas = {id(part.schema) for part in self._samples if _has(part, name)}
        return [part for part in self._parts if id(part.schema) in schemas]

    def of_feature(self, name: str) -> dict[pa.DataType, TablePart]:
        kinds = self._kinds[name]
        for part in self._samples:
            if part.schema.get_field_index(name) < 0:
                raise InputError(
                    f"{part.label} lacks column {name!r}, which {next(iter(kinds.values())).label} "
                    f"has.{suggestion(name, set(part.schema.names) - {name})} Give every part the "
                    "same features, or name this column in `exclude`."
                )
        return kinds

    def shape(self, name: str, known: Shape | None) -> Shape:
        """Give the shape of a feature's cells: () for a number, else that of its first vectors.

        A column with no values has the shape that it is `known` to have.
        """
        if known and next(_values(name, self._having(name)), None) is None:
            return known
        kinds = self._kinds[name]
        typed = [kind for kind in kinds if item_type(kind) != pa.null()]
        are_vectors = {is_text(kind) or item_type(kind) != kind for kind in typed}
        if len(are_vectors) > 1 or not all(is_text(k) or can_be_feature(k) for k in typed):
            raise _mixed_types(name, kinds)
        if not any(are_vectors):
            return ()
        if shape := next(filter(None, map(usual_shape, _values(name, self._having(name)))), None):
            return shape
        raise InputError(f"Column {name!r} holds no values in any row. Name it in `exclude`.")

    def widest(self, name: str) -> pa.Field:
        if name in self._keys:
            return pa.field(name, self._keys[name])
        kinds = self._kinds[name]
        try:
            schemas = [
                pa.schema([(name, _ordinary(kind, alone=len(kinds) == 1))]) for kind in kinds
            ]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise _mixed_types(name, kinds) from None


def _has(part: TablePart, name: str) -> bool:
    at = part.schema.get_field_index(name)
    return bool(at >= 0 and part.schema.field(at).type != pa.null())


def _values(name: str, parts: Sequence[TablePart]) -> Iterator[pa.Array]:
    """Give the values of a column that are not null, a few at a time."""
    for part in parts:
        for batch in part.probe([name], part.edges[-1]):
            values = without_blanks(batch.column(name)).drop_null()
            if len(values):
                yield values


def _heads(part: TablePart, names: Sequence[str]) -> dict[str, pa.Array]:
    """Give the first values of those of the columns that have any among the first rows."""
    found: dict[str, list[pa.Array]] = {}
    rows = 0
    for batch in part.probe(names, min(part.edges[-1], _SEARCHED_ROWS)):
        for name in names if rows < PROBE_ROWS else [n for n in names if n not in found]:
            values = without_blanks(batch.column(name)).drop_null()
            if len(values):
                found.setdefault(name, []).append(values)
        rows += len(batch)
        if rows >= PROBE_ROWS and len(found) == len(names):
            break
    return {name: pa.concat_arrays(pieces) for name, pieces in found.items()}


def _ordinary(kind: pa.DataType, *, alone: bool) -> pa.DataType:
    """Give an equivalent type that Arrow can pick rows from, and widen to another part's."""
    if pa.types.is_dictionary(kind) and not alone:
        return kind.value_type
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _mixed_types(name: str, kinds: Mapping[pa.DataType, TablePart]) -> InputError:
    found = listed([f"{kind} in {part.label}" for kind, part in kinds.items()])
    return InputError(f"Column {name!r} holds {found}. Write every part with one type.")


def _key_type(values: Sequence[str | None]) -> pa.DataType:
    are_whole = all(value and _is_digits(value) and str(int(value)) == value for value in values)
    return pa.int64() if are_whole else pa.string()


def _is_digits(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 19


def carried_schema(names: Sequence[str], kinds: Kinds, first: TablePart) -> pa.Schema | None:
    if not names:
        return None
    schema = pa.schema([kinds.widest(name) for name in names])
    same = set(names) & set(first.schema.names) - set(first.keys)
    return with_pandas_metadata(
        schema,
        first.schema,
        {n for n in same if first.schema.field(n).type == schema.field(n).type},
    )


def joinable(kind: pa.DataType, *, is_nested: bool = False) -> pa.DataType:
    """Give a type that holds the categories of many files together. pandas allows only for those of
    one.
    """
    if pa.types.is_dictionary(kind):
        return (
            kind.value_type
            if is_nested
            else pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
        )
    if pa.types.is_struct(kind):
        return pa.struct(f.with_type(joinable(f.type, is_nested=True)) for f in kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(joinable(kind.value_type, is_nested=True))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return kind


def with_pandas_metadata(schema: pa.Schema, origin: pa.Schema, names: Collection[str]) -> pa.Schema:
    """Add what pandas needs to restore the index and the nullable types among `names`."""
    if (described := origin.pandas_metadata) is None:
        return schema
    described = {
        **described,
        "index_columns": [name for name in stored_index(origin) if name in names],
        "columns": [column for column in described["columns"] if column["field_name"] in names],
        "column_indexes": [],
    }
    return schema.with_metadata({"pandas": json.dumps(described)})
