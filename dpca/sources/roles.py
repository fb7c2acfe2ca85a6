"""Which columns of a table are features, and which are carried beside the scores."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.arrow import (
    as_text,
    can_be_feature,
    holds_numbers,
    is_numeric,
    is_text,
    item_type,
    to_numpy,
)
from dpca.sources.base import AS_ID
from dpca.sources.features import Expected, column_of
from dpca.sources.names import find_names, is_identifier, is_label
from dpca.sources.vectors import looks_like_vector, usual_shape, without_blanks

_FEWEST_COUNTED = 20
_QUANTITY = re.compile(
    r"[-+(<>~ ]*(?P<before>[A-Z]{0,2}[^\w\s#.,+-])?[-+ ]*[.,]?\d(?:[\d.,' ]*\d)?(?:[eE][-+]?\d+)?"
    r"\s?(?P<after>[^][(){}\d\s.,:+*-]{1,4})?\)?"
)


class Columns(Protocol):
    """What there is to go by."""

    types: dict[str, pa.DataType]
    keys: Collection[str]
    """The index and the partition keys: they identify rows, whatever their names."""

    def head(self, name: str) -> pa.Array:
        """Some of a column's first values, without nulls."""


@dataclass(frozen=True)
class Roles:
    features: list[str]
    carried: list[str]
    set_aside: dict[str, str]
    """Columns of numbers that dpca itself judged not to be features, each with the reason."""

    @classmethod
    def assign(
        cls, columns: Columns, settings: ReadSettings, expected: Expected | None, label: str
    ) -> Roles:
        for name in ("features_in_rows", "sample_dim", "variable"):
            if getattr(settings, name):
                raise InputError(
                    f"{label} is a table, and --{name.replace('_', '-')} is for arrays. "
                    "Choose its features with --columns."
                )
        names = list(columns.types)
        kept = find_names(settings.keep or (), names, "--keep", label)
        excluded = set(find_names(settings.exclude or (), names, "--exclude", label))
        defaults = _Defaults(columns, {*kept, *excluded, *columns.keys})
        set_aside: dict[str, str] = {}
        if settings.columns:
            chosen = find_names(settings.columns, names, "--columns", label)
        elif expected and expected.features.names and expected.carried is None:
            chosen = _holding(expected.features.names, names)
        else:
            chosen = defaults.given(expected) if expected else defaults.checked(label)
            set_aside = {n: why for n, why in defaults.reasons.items() if n not in set(chosen)}
        features = [name for name in chosen if name not in excluded]
        _check(features, columns, expected, label)

        rest = set(names) - set(features)
        if settings.keep is not None:
            rest = {n for n in rest if n in excluded or n in columns.keys or defaults.is_id(n)}
        return cls(features, [n for n in names if n in rest or n in kept], set_aside)


@dataclass(frozen=True)
class _Defaults:
    """The features of a table whose user has not named them."""

    columns: Columns
    taken: Collection[str]
    """Columns that have a role already."""

    def is_id(self, name: str) -> bool:
        kinds = self.columns.types
        is_first = name == next(iter(kinds)) and _is_scalar(kinds[name])
        return is_identifier(name) or (is_first and _counts_rows(self.columns.head(name)))

    @cached_property
    def _cells(self) -> dict[str, list[str]]:
        """Of the text columns that may hold features."""
        return {
            name: _text_cells(self.columns.head(name))
            for name, kind in self.columns.types.items()
            if is_text(kind) and not (name in self.taken or is_identifier(name) or is_label(name))
        }

    @cached_property
    def _numeric(self) -> list[str]:
        return [
            name
            for name, kind in self.columns.types.items()
            if name not in self.taken
            and (is_numeric(kind) or _mostly_vectors(self._cells.get(name, [])))
        ]

    @cached_property
    def features(self) -> list[str]:
        measures = [name for name in self._numeric if not (self.is_id(name) or is_label(name))]
        return [name for name in measures if not _is_scalar(self.columns.types[name])] or measures

    @cached_property
    def reasons(self) -> dict[str, str]:
        """For each column that looks numeric, why it would not be a feature."""
        reasons, numeric, features = {}, set(self._numeric), set(self.features)
        for name, kind in self.columns.types.items():
            if name in features:
                reasons[name] = "not among the features of the DEST's model"
            elif name in numeric and self.is_id(name):
                reasons[name] = AS_ID if is_identifier(name) else "counts the rows"
            elif name in numeric:
                reasons[name] = "named as a label or date" if is_label(name) else "beside a vector"
            elif (cells := self._cells.get(name)) and 10 * len(_units(cells)) >= len(cells):
                reasons[name] = "stored as text"
            elif name not in self.taken and holds_numbers(kind):
                reasons[name] = "stored in a struct, a map or a category"
        return reasons

    def checked(self, label: str) -> list[str]:
        """The features, unless a column that was meant to be one has units in its cells."""
        if all(_is_scalar(self.columns.types[name]) for name in self.features):
            for name, cells in self._cells.items():
                if (unit := _common_unit(cells)) is not None:
                    example = next(cell for cell in cells if unit in cell)
                    raise InputError(
                        f"Column {name!r} of {label} holds numbers with the unit sign {unit!r}, "
                        f"such as {example[:40]!r}. Remove the sign to make it a feature, or name "
                        "the column in --exclude."
                    )
        return self.features

    def given(self, expected: Expected) -> list[str]:
        """The features, as far as a model that exists tells them."""
        if expected.features.names is None:  # it takes every number, if only that makes its count
            every = [name for name in self._numeric if not is_identifier(name)]
            fits = (c for c in (self.features, every) if self._width(c) == len(expected.features))
            return next(fits, self.features)
        # Columns that the DEST has not met are offered too, and refused as a change.
        fitted = _holding(expected.features.names, list(self.columns.types))
        chosen = {*fitted, *(set(self.features) - set(expected.carried or ()))}
        spoken_for = set(self.taken) - set(self.columns.keys)
        return [name for name in self.columns.types if name in chosen and name not in spoken_for]

    def _width(self, names: Sequence[str]) -> int:
        vectors = [name for name in names if not _is_scalar(self.columns.types[name])]
        shapes = (usual_shape(self.columns.head(name)) or () for name in vectors)
        return len(names) - len(vectors) + sum(map(math.prod, shapes))


def _check(features: list[str], columns: Columns, expected: Expected | None, label: str) -> None:
    kinds = columns.types
    if not features:
        names = expected and expected.features.names
        wanted = f"none of the model's features ({listed(names)})" if names else None
        raise InputError(
            f"{label} has {wanted or 'no numeric features'}. Its columns are: "
            f"{listed([f'{name} ({kind})' for name, kind in kinds.items()], 20)}. "
            "Name the features with --columns."
        )
    for name in (name for name in features if not can_be_feature(kinds[name])):
        cells = _text_cells(columns.head(name)) if is_text(kinds[name]) else []
        if not _mostly_vectors(cells):
            found = f"text, such as {cells[0][:40]!r}" if cells else f"{kinds[name]} values"
            raise InputError(
                f"Column {name!r} of {label} holds {found}, not numbers. Convert it, or leave it "
                "out of the features."
            )


def _counts_rows(head: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):
        steps = np.diff(to_numpy(head.cast(pa.float64(), safe=False)))
        return len(head) >= _FEWEST_COUNTED and bool(np.all(steps == 1))
    return False


def _is_scalar(kind: pa.DataType) -> bool:
    return is_numeric(kind) and item_type(kind) == kind


def _text_cells(head: pa.Array) -> list[str]:
    cells: list[str] = without_blanks(as_text(head)).drop_null().to_pylist()
    return cells


def _mostly_vectors(cells: list[str]) -> bool:
    return 2 * sum(map(looks_like_vector, cells[:16])) > len(cells[:16])


def _units(cells: list[str]) -> list[str]:
    """For each cell that is a number, the sign before or after it, if any."""
    matches = (_QUANTITY.fullmatch(cell) for cell in cells if len(cell) < 40)
    return [match["before"] or match["after"] or "" for match in matches if match]


def _common_unit(cells: list[str]) -> str | None:
    """Letters must follow nearly every number, or they are part of a label such as 3rd."""
    for unit, count in Counter(filter(None, _units(cells))).most_common(1):
        is_symbol = unit[-1] in "%‰°" or unicodedata.category(unit[-1]) == "Sc"
        if count >= (0.25 if is_symbol else 0.8) * len(cells):
            return unit
    return None


def _holding(features: tuple[str, ...], names: list[str]) -> list[str]:
    """The columns that hold `features`, as far as there are any."""
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    columns = (name if name in known else column_of(name) for name in features)
    found = (known.get(name, known.get(name.casefold())) for name in columns)
    return [name for name in dict.fromkeys(found) if name is not None]
