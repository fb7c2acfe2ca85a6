"""The one type and width of each column, across the parts of a table."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dpca.errors import InputError, listed, suggestion
from dpca.sources.matrix import list_lengths
from dpca.sources.roles import (
    can_be_feature,
    is_list,
    is_numeric,
    item_type,
    stored_index,
)

if TYPE_CHECKING:
    from dpca.sources.tables import Part

_PROBE_ROWS = 256


class Kinds:
    """The types that each column has across the parts, each with a part that has it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._samples = list({id(part.schema): part for part in reversed(parts)}.values())[::-1]
        self._kinds: dict[str, dict[pa.DataType, Part]] = {}
        for part in self._samples:
            if repeated := sorted(
                {n for n in part.schema.names if part.schema.get_field_index(n) < 0}
            ):
                raise InputError(f"{part.label} repeats column {listed(repeated)}. Rename it.")
            for column in part.schema:
                self._kinds.setdefault(column.name, {}).setdefault(column.type, part)
        self._keys = {key: _key_type([part.keys[key] for part in parts]) for key in parts[0].keys}

    def telling(self) -> dict[str, pa.DataType]:
        """One type per column: a numeric one if any part has it, so that none hides as text."""
        return {
            name: max(kinds, key=lambda kind: (is_numeric(kind), not pa.types.is_null(kind)))
            for name, kinds in self._kinds.items()
        } | {key: pa.string() for key in self._keys if key not in self._kinds}

    def of(self, name: str) -> dict[pa.DataType, Part]:
        kinds = self._kinds[name]
        for part in self._samples:
            if part.schema.get_field_index(name) < 0:
                raise InputError(
                    f"{part.label} lacks column {name!r}, which {next(iter(kinds.values())).label} "
                    f"has.{suggestion(name, set(part.schema.names) - {name})} Give every part the "
                    "same columns, or choose the shared ones with --columns and --keep."
                )
        return kinds

    def widest(self, name: str) -> pa.Field:
        if name in self._keys:
            return pa.field(name, self._keys[name])
        kinds = self.of(name)
        try:
            schemas = [
                pa.schema([(name, _ordinary(kind, alone=len(kinds) == 1))]) for kind in kinds
            ]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise _mixed_types(name, kinds) from None


def _ordinary(kind: pa.DataType, *, alone: bool) -> pa.DataType:
    """The same values in a type that Arrow can pick rows from, and widen to another part's."""
    if pa.types.is_dictionary(kind) and not alone:
        return kind.value_type
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _mixed_types(name: str, kinds: Mapping[pa.DataType, Part]) -> InputError:
    found = listed([f"{kind} in {part.label}" for kind, part in kinds.items()])
    return InputError(f"Column {name!r} holds {found}. Write every part with one type.")


def _key_type(values: Sequence[str | None]) -> pa.DataType:
    whole = all(
        v and v.isascii() and v.isdecimal() and len(v) < 19 and str(int(v)) == v for v in values
    )
    return pa.int64() if whole else pa.string()


def are_lists(name: str, kinds: Mapping[pa.DataType, Part]) -> bool:
    typed = [kind for kind in kinds if not pa.types.is_null(item_type(kind))]
    if not all(map(can_be_feature, typed)) or len(set(map(is_list, typed))) > 1:
        raise _mixed_types(name, kinds)
    return any(map(is_list, typed))


def list_width(name: str, parts: Sequence[Part]) -> int:
    """The usual length among the first lists of a column."""
    for part in parts:
        if is_list(part.schema.field(name).type):
            for batch in part.read([name], 0, part.edges[-1], _PROBE_ROWS):
                lengths = list_lengths(batch.column(name))
                if len(filled := lengths[lengths > 0]):
                    counts = np.bincount(filled)
                    return int(filled[np.argmax(counts[filled])])
    raise InputError(f"Column {name!r} holds no values in any row. Leave it out with --columns.")


def carried_schema(names: Sequence[str], kinds: Kinds, first: Part) -> pa.Schema | None:
    if not names:
        return None
    schema = pa.schema([kinds.widest(name) for name in names])
    if (described := first.schema.pandas_metadata) is None:
        return schema
    # What pandas needs to restore its index and its nullable types.
    same = {
        n
        for n in names
        if n not in first.keys and first.schema.field(n).type == schema.field(n).type
    }
    described = {
        **described,
        "index_columns": [name for name in stored_index(first.schema) if name in same],
        "columns": [column for column in described["columns"] if column["field_name"] in same],
        "column_indexes": [],
    }
    return schema.with_metadata({"pandas": json.dumps(described)})
