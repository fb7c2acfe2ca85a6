"""What the settings say of a source's columns. They mean the same for arrays and for tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dpca.settings import ReadSettings
from dpca.sources.auxiliary import AuxiliaryColumns
from dpca.sources.features import ExpectedSchema
from dpca.sources.names import find_names


@dataclass(frozen=True)
class ColumnChoice:
    """These are the columns that the user has named, each as the source spells it."""

    wanted: list[str]
    """The setting `columns` names these. Without it, the list is empty."""
    excluded: list[str]
    auxiliary: AuxiliaryColumns
    taken: set[str]
    """These have another role, and so are no features."""

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        settings: ReadSettings,
        expected: ExpectedSchema | None,
        label: str,
        beside: Sequence[str] = (),
    ) -> ColumnChoice:
        """Find the named columns among `names`, and among an array's labels `beside` its rows."""
        everything = [*beside, *names]
        excluded = find_names(settings.exclude or (), everything, "`exclude`", label)
        auxiliary = AuxiliaryColumns.of(everything, excluded, settings, expected, label)
        return cls(
            wanted=find_names(settings.columns or (), names, "`columns`", label),
            excluded=excluded,
            auxiliary=auxiliary,
            # A feature that only shares its name with a label stays a feature.
            taken={*excluded, *(name for name in auxiliary.taken if name not in beside)},
        )
