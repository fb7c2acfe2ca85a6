"""Which columns of a table are features, and which are carried beside the scores."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.arrow import (
    as_text,
    can_be_feature,
    holds_numbers,
    is_bytes,
    is_numeric,
    is_text,
    item_type,
)
from dpca.sources.auxiliary import AuxiliaryColumns
from dpca.sources.choice import ColumnChoice
from dpca.sources.features import ExpectedSchema, column_of
from dpca.sources.names import find_names, is_identifier, is_label
from dpca.sources.source import AS_ID
from dpca.sources.tables import measures
from dpca.sources.tables.vectors import Shape, text_shapes, without_blanks

_LONGEST_TUPLE = 3
_LETTER = r"[^][(){}\d\s.,:+*\"-]"
_QUANTITY = re.compile(
    r"(?!\d\d?\.\d\d?\.\d)"  # a date, such as 31.12.2020
    r"[-+(<>~=\" ]*(?P<before>[A-Z]{0,2}[^\w\s#.,+-]|[A-Z]{3}(?= ))?[-+ ]*"
    r"[.,]?\d(?:[\d.,' ]*\d)?(?:[deDE][-+]?\d+)?"
    rf"(?P<after>{_LETTER}{{1,4}}|\s{_LETTER}{{1,8}})?[)\"]?"
)


class TableColumns(Protocol):
    """This is what the roles of a table's columns are judged by."""

    types: dict[str, pa.DataType]
    keys: Collection[str]
    """These are the index and the partition keys: they identify rows, whatever their names."""

    rows: int

    def heads(self, names: Sequence[str]) -> dict[str, pa.Array]:
        """Read some of the first values of each of those columns, without nulls."""

    def may_count_rows(self, names: Sequence[str]) -> list[str]:
        """Leave out those of the columns whose statistics show that they are no row numbers."""

    def repeats(self, name: str) -> bool:
        """Tell whether a long run of a column's values cannot be whole numbers that all differ."""


@dataclass(frozen=True)
class Roles:
    """The roles say which columns are features, which are carried, and which are left out."""

    features: list[str]
    carried: list[str]
    set_aside: dict[str, str]
    """These are the columns of numbers that dpca itself judged not to be features, with the
    reasons.
    """
    auxiliary: AuxiliaryColumns
    vectors: Mapping[str, Shape]
    """These are the shapes that a model knows some of the features to have, should they hold no
    values.
    """

    @property
    def read(self) -> list[str]:
        return list(dict.fromkeys([*self.features, *self.carried, *self.auxiliary.names]))

    @classmethod
    def assign(
        cls,
        columns: TableColumns,
        settings: ReadSettings,
        expected: ExpectedSchema | None,
        label: str,
    ) -> Roles:
        for name in ("features_in_rows", "sample_dim", "variable", "mask", "fill_absent"):
            if getattr(settings, name, None):
                raise InputError(
                    f"`{name}` is for arrays, and {label} has columns. Leave it out, and choose "
                    "any features with `columns`."
                )
        if expected and expected.mask is not None and expected.has_totals:
            raise InputError(
                f"{label} is a table, and the model sums each row over features that it does not "
                "use. Give an array of all of them."
            )
        names = list(columns.types)
        kept = find_names(settings.keep or (), names, "`keep`", label)
        choice = ColumnChoice.of(names, settings, expected, label)
        excluded = set(choice.excluded)
        auxiliary = choice.auxiliary
        fitted = _holding(expected.features.names or (), names) if expected else []
        defaults = _Defaults(
            columns,
            {*kept, *columns.keys, *choice.taken},
            auxiliary.condition.labels if auxiliary.condition else (),
            set(fitted),
        )
        set_aside: dict[str, str] = {}
        if settings.columns:
            chosen = choice.wanted
        elif expected and expected.features.names is not None and expected.is_for_model:
            chosen = fitted or defaults.standing_in(expected, label)
        else:
            chosen = defaults.given(expected) if expected else defaults.checked(label)
            taken = set(chosen)
            set_aside = {n: why for n, why in defaults.reasons.items() if n not in taken}
        features = [name for name in chosen if name not in choice.taken]
        vectors = _known_vectors(features, expected)
        if not auxiliary.categorical or features or (expected and expected.features.names):
            _check(features, vectors, columns, set_aside, expected, label)

        rest = set(names) - set(features) - (set(auxiliary.categorical) - set(columns.keys))
        if settings.keep is not None:
            rest = {n for n in rest if n in excluded or n in columns.keys or defaults.is_id(n)}
        carried = [name for name in names if name in rest or name in kept]
        return cls(features, carried, set_aside, auxiliary, vectors)


@dataclass(frozen=True)
class _Defaults:
    """This finds the features of a table whose user has not named them."""

    columns: TableColumns
    taken: Collection[str]
    """These are columns that have a role already."""
    labels: Collection[str]
    """These are the columns that a condition sets equal to a value."""
    fitted: Collection[str]
    """These are the features of an existing model. They are not judged again."""

    def is_id(self, name: str) -> bool:
        """Tell whether it is named as an id, or is a first column that counts the rows."""
        if is_identifier(name):
            return True
        if name != next(iter(self.columns.types)) or not _is_scalar(self.columns.types[name]):
            return False
        return self._by_values([name]).get(name) == measures.COUNTING

    @cached_property
    def _not_measures(self) -> dict[str, str]:
        """Give the reason for each column of numbers that is an id, a date or a code."""
        kinds = {
            name: kind
            for name, kind in self.columns.types.items()
            if name not in self.taken and name not in self.fitted
        }
        found = {}
        for name, kind in kinds.items():
            if reason := measures.by_name(name):
                found[name] = reason
            elif not _is_scalar(kind) and is_identifier(name):  # such as a list named ids
                found[name] = AS_ID
        scalars = [name for name in kinds if _is_scalar(kinds[name]) and name not in found]
        return found | self._by_values(scalars)

    def _by_values(self, names: Sequence[str]) -> dict[str, str]:
        judged = {*self.columns.may_count_rows(names), *filter(measures.needs_values, names)}
        # Row names that a writer put in front do not take that place from the table's own ids.
        first = next((name for name in self.columns.types if not is_identifier(name)), None)
        found = {
            name: measures.by_values(name, head, self.columns.rows, is_first=name == first)
            for name, head in self.columns.heads([n for n in names if n in judged]).items()
        }
        return {
            name: reason
            for name, reason in found.items()
            if reason and not (reason == measures.COUNTING and self.columns.repeats(name))
        }

    @cached_property
    def _heads(self) -> dict[str, pa.Array]:
        """Read the first values of the text and binary columns that may hold features."""
        return self.columns.heads(
            [
                name
                for name, kind in self.columns.types.items()
                if (is_text(kind) or is_bytes(kind))
                and not (name in self.taken or is_identifier(name) or is_label(name))
            ]
        )

    @cached_property
    def _cells(self) -> dict[str, list[str]]:
        return {n: _text_cells(head) for n, head in self._heads.items() if is_text(head.type)}

    @cached_property
    def _numeric(self) -> list[str]:
        kinds = {n: kind for n, kind in self.columns.types.items() if n not in self.taken}
        scalars = [n for n in kinds if _is_scalar(kinds[n]) and n not in self._not_measures]
        in_text = [n for n in self._cells if _mostly_vectors(self._heads[n])]
        if len(scalars) > 1:
            in_text = [name for name in in_text if not self._is_tuple(name)]
        return [name for name in kinds if is_numeric(kinds[name]) or name in in_text]

    def _is_tuple(self, name: str) -> bool:
        """Tell a short tuple or a list of tags in brackets, which does not oust a table's real
        columns.
        """
        shapes = text_shapes(self._heads[name])
        are_tags = len(shapes) > 1 and not any("." in cell for cell in self._cells[name])
        return are_tags or max(map(math.prod, shapes)) <= _LONGEST_TUPLE

    @cached_property
    def features(self) -> list[str]:
        found = [n for n in self._numeric if n not in self._not_measures and n not in self.labels]
        return [name for name in found if not _is_scalar(self.columns.types[name])] or found

    @cached_property
    def reasons(self) -> dict[str, str]:
        """Say for each column that looks numeric why it would not be a feature."""
        reasons = {}
        numeric = set(self._numeric)
        features = set(self.features)
        for name, kind in self.columns.types.items():
            if name in features:
                reasons[name] = "not among the features of the DEST's model"
            elif name in numeric and name in self._not_measures:
                reasons[name] = self._not_measures[name]
            elif name in numeric:
                reasons[name] = (
                    "chooses the rows to fit" if name in self.labels else "beside a vector"
                )
            elif name in self._heads and _looks_numeric(self._heads[name]):
                reasons[name] = f"stored as {'text' if is_text(kind) else 'bytes'}"
            elif name not in self.taken and item_type(kind) == pa.bool_():
                reasons[name] = "true or false"
            elif name not in self.taken and holds_numbers(kind):
                reasons[name] = "stored in a struct, a map or a category"
        return reasons

    def checked(self, label: str) -> list[str]:
        """Give the features, but refuse a column that was meant to be one and has units in its
        cells.
        """
        if all(_is_scalar(self.columns.types[name]) for name in self.features):
            for name, cells in self._cells.items():
                if (unit := _common_unit(cells)) is not None:
                    example = next(cell for cell in cells if unit in cell)
                    raise InputError(
                        f"Column {name!r} of {label} holds numbers with the unit sign {unit!r}, "
                        f"such as {example[:40]!r}. Remove the sign to make it a feature, or name "
                        "the column in `categorical` or `exclude`."
                    )
        return self.features

    def standing_in(self, expected: ExpectedSchema, label: str) -> list[str]:
        """Find the table's only vector column, for a model of one vector column that the table
        lacks.
        """
        shapes = [column.shape for column in expected.features.by_column().values()]
        if len(shapes) != 1 or not shapes[0]:
            return []
        vectors = [name for name in self.features if not _is_scalar(self.columns.types[name])]
        if len(vectors) > 1:
            raise InputError(
                f"{label} lacks the model's column {column_of(expected.features.name(0))!r}. "
                f"Choose which stands for it with `columns`: {listed(vectors)}."
            )
        return vectors

    def given(self, expected: ExpectedSchema) -> list[str]:
        """Give the features, as far as an existing model tells them."""
        if expected.features.names is None:
            return self.features
        # Columns that the DEST has not met are offered too, and refused as a change.
        chosen = {*self.fitted, *(set(self.features) - set(expected.carried or ()))}
        spoken_for = set(self.taken) - set(self.columns.keys)
        return [name for name in self.columns.types if name in chosen and name not in spoken_for]


def _known_vectors(features: Sequence[str], expected: ExpectedSchema | None) -> dict[str, Shape]:
    if expected is None or expected.features.names is None:
        return {}
    shapes = {name.casefold(): at.shape for name, at in expected.features.by_column().items()}
    return {name: shapes[name.casefold()] for name in features if shapes.get(name.casefold())}


def _check(
    features: list[str],
    vectors: Collection[str],
    columns: TableColumns,
    set_aside: Mapping[str, str],
    expected: ExpectedSchema | None,
    label: str,
) -> None:
    kinds = columns.types
    if not features:
        names = expected and expected.features.names
        wanted = f"none of the model's features ({listed(names)})" if names else None
        described = [f"{name} ({set_aside.get(name, kind)})" for name, kind in kinds.items()]
        raise InputError(
            f"{label} has {wanted or 'no numeric features'}. Its columns are: "
            f"{listed(described, 20)}. "
            "Name the features with `columns`."
        )
    for name in (name for name in features if not can_be_feature(kinds[name])):
        head = columns.heads([name])[name] if is_text(kinds[name]) else pa.nulls(0, pa.string())
        is_blank_vector = name in vectors and is_text(kinds[name]) and not len(head)
        if not (is_blank_vector or _mostly_vectors(head)):
            cells = sorted(_text_cells(head), key=_is_plain_number)
            found = f"text, such as {cells[0][:40]!r}" if cells else f"{kinds[name]} values"
            raise InputError(
                f"Column {name!r} of {label} holds {found}, not numbers. Convert it, name it in "
                "`categorical`, or leave it out of the features."
            )


def _is_scalar(kind: pa.DataType) -> bool:
    return is_numeric(kind) and item_type(kind) == kind


def _is_plain_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]+", cell) is not None


def _text_cells(head: pa.Array) -> list[str]:
    cells: list[str] = without_blanks(as_text(head)).drop_null().to_pylist()
    return cells


def _mostly_vectors(head: pa.Array) -> bool:
    cells = without_blanks(head).drop_null()[:16]
    return 2 * text_shapes(cells).total() > len(cells)


def _looks_numeric(head: pa.Array) -> bool:
    if is_bytes(head.type):  # as an embedding's floats are packed
        sizes = set(map(len, head.to_pylist()))
        return len(sizes) == 1 and min(sizes) >= 64 and min(sizes) % 4 == 0
    cells = _text_cells(head)
    return _mostly_vectors(head) or 10 * len(_units(cells)) >= max(len(cells), 1)


def _units(cells: list[str]) -> list[str]:
    """Give for each cell that is a number the sign before or after it, if any."""
    matches = (_QUANTITY.fullmatch(cell) for cell in cells if len(cell) < 40)
    return [(match["before"] or match["after"] or "").strip() for match in matches if match]


def _common_unit(cells: list[str]) -> str | None:
    """Find the unit of a column.

    Letters must follow nearly all of many numbers, or they are labels such as 3rd or 5G.
    """
    for unit, count in Counter(filter(None, _units(cells))).most_common(1):
        is_symbol = unit[-1] in "%‰°" or unicodedata.category(unit[-1]) == "Sc"
        is_varied = len(set(cells)) > min(len(cells) / 2, 12)
        if count >= (0.25 if is_symbol else 0.8) * len(cells) and (is_symbol or is_varied):
            return unit
    return None


def _holding(features: tuple[str, ...], names: list[str]) -> list[str]:
    """List the columns that hold `features`, as far as there are any."""
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    columns = (name if name in known else column_of(name) for name in features)
    found = (known.get(name, known.get(name.casefold())) for name in columns)
    return [name for name in dict.fromkeys(found) if name is not None]
