"""Which columns of a table are features, and which are carried beside the scores."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.features import Features
from dpca.sources.names import find_names

_IDENTIFIER = re.compile(r"(.*[_ ])?id|__index_level_\d+__|Unnamed: 0|", re.IGNORECASE)
_LIST_ITEM = re.compile(r"\[\d+\]$")


def is_identifier(name: str) -> bool:
    return _IDENTIFIER.fullmatch(name) is not None


def plain(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(plain(kind)) for check in checks)


def item_type(kind: pa.DataType) -> pa.DataType:
    return plain(kind).value_type if is_list(kind) else kind


def is_numeric(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(item_type(kind)) for check in checks)


def can_be_feature(kind: pa.DataType) -> bool:
    return is_numeric(kind) or bool(pa.types.is_boolean(item_type(kind)))


def stored_index(schema: pa.Schema) -> list[str]:
    described = schema.pandas_metadata or {}
    return [name for name in described.get("index_columns", []) if isinstance(name, str)]


@dataclass(frozen=True)
class Roles:
    features: list[str]
    carried: list[str]

    @classmethod
    def assign(
        cls,
        kinds: dict[str, pa.DataType],
        keys: Collection[str],
        settings: ReadSettings,
        expected: Features | None,
        label: str,
    ) -> Roles:
        """`keys` identify rows, whatever their names. `expected` are a model's features."""
        names = list(kinds)
        kept = find_names(settings.keep or (), names, "--keep", label)
        keys = {*keys, *filter(is_identifier, names)}
        if settings.columns:
            features = find_names(settings.columns, names, "--columns", label)
        elif expected is not None and expected.names:
            features = _holding(expected.names, names)
        else:
            features = [
                n for n in names if is_numeric(kinds[n]) and n not in keys and n not in kept
            ]
        if not features:
            wanted = (
                f"none of the model's features ({listed(expected.names)})"
                if expected and expected.names
                else "no numeric features"
            )
            raise InputError(
                f"{label} has {wanted}. Its columns are: "
                f"{listed([f'{name} ({kinds[name]})' for name in names], 20)}. "
                "Name the features with --columns."
            )
        for name in features:
            if not (can_be_feature(kinds[name]) or pa.types.is_null(kinds[name])):
                raise InputError(
                    f"Column {name!r} of {label} holds {kinds[name]} values, not numbers. "
                    "Convert it, or leave it out of the features."
                )
        rest = set(names) - set(features)
        carried = {*kept, *(rest if settings.keep is None else rest & keys)}
        return cls(features, [name for name in names if name in carried])


def _holding(features: tuple[str, ...], names: list[str]) -> list[str]:
    """The columns that hold `features`, as far as there are any."""
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    columns = (name if name in known else _LIST_ITEM.sub("", name) for name in features)
    found = (known.get(name, known.get(name.casefold())) for name in columns)
    return [name for name in dict.fromkeys(found) if name is not None]
