"""The columns beside the numbers that a fit reads: categories, weights, those of a condition."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeGuard

from dpca.errors import InputError, listed
from dpca.sources.condition import Condition
from dpca.sources.features import ExpectedSchema
from dpca.sources.names import find_names

if TYPE_CHECKING:
    import pyarrow as pa

    from dpca.settings import FitSettings, ReadSettings

_CELL_BYTES = 64


def _are_for_a_fit(settings: ReadSettings) -> TypeGuard[FitSettings]:
    return hasattr(settings, "fit_where")


@dataclass(frozen=True)
class AuxiliaryColumns:
    """Each column goes by the name that the source has for it. The categorical ones come first."""

    categorical: tuple[str, ...] = ()
    weights: str | None = None
    condition: Condition | None = None
    schema: pa.Schema | None = None

    @staticmethod
    def is_wanted(settings: ReadSettings, expected: ExpectedSchema | None) -> bool:
        if _are_for_a_fit(settings):
            return bool(settings.categorical or settings.weights or settings.fit_where)
        return bool(expected and expected.categorical)

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        excluded: Collection[str],
        settings: ReadSettings,
        expected: ExpectedSchema | None,
        label: str,
    ) -> AuxiliaryColumns:
        """Find among the columns `names` those that a fit's settings ask for, or else a model."""
        if not _are_for_a_fit(settings):
            wanted = expected.categorical if expected else ()
            return cls(tuple(find_names(wanted, names, "The model", label)))
        weights = find_names(filter(None, [settings.weights]), names, "`weights`", label)
        if len(weights) > 1:
            raise InputError(f"`weights` matches {listed(weights)} in {label}. Name one column.")
        categorical = find_names(settings.categorical or (), names, "`categorical`", label)
        for setting, others in (("`weights`", weights), ("`exclude`", excluded)):
            if both := set(others).intersection(settings.categorical or ()):
                raise InputError(
                    f"`categorical` and {setting} both name {listed(sorted(both))}. Choose one."
                )
        return cls(
            tuple(name for name in categorical if name not in [*weights, *excluded]),
            next(iter(weights), None),
            Condition.parse(settings.fit_where, names, label) if settings.fit_where else None,
        )

    @property
    def taken(self) -> list[str]:
        """List the columns that cannot be numeric features too."""
        return [*self.categorical, *filter(None, [self.weights])]

    @property
    def names(self) -> list[str]:
        return list(
            dict.fromkeys([*self.taken, *(self.condition.columns if self.condition else ())])
        )

    @property
    def row_bytes(self) -> int:
        return _CELL_BYTES * len(self.names)

    def for_condition(self) -> AuxiliaryColumns:
        import pyarrow as pa

        auxiliary = replace(self, categorical=())
        schema = self.schema
        assert schema is not None
        return replace(auxiliary, schema=pa.schema(map(schema.field, auxiliary.names)))

    def typed(self, fields: Sequence[pa.Field], label: str) -> AuxiliaryColumns:
        """Add the `fields` of the columns, and refuse a type that does not suit."""
        if not fields:
            return self
        import pyarrow as pa

        from dpca.sources.arrow import can_be_feature, can_be_level, item_type

        schema = pa.schema(fields)
        for name in self.categorical:
            kind = schema.field(name).type
            if not can_be_level(kind):
                raise InputError(
                    f"Column {name!r} of {label} holds {kind}, and a category is one value: text, "
                    "a number or a date. Convert it to text, or leave it out of `categorical`."
                )
        if self.weights:
            kind = schema.field(self.weights).type
            if not can_be_feature(kind) or item_type(kind) != kind:
                raise InputError(
                    f"Column {self.weights!r} of {label} holds {kind}, and a weight is a number. "
                    "Convert it, or name another in `weights`."
                )
        return replace(self, schema=schema)
