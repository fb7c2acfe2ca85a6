"""What one row consists of, and how it is matched with a model's."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dpca.errors import InputError, counted, listed, suggestion
from dpca.linalg import Array
from dpca.sources.labels import are_same_units

VARIABLE = "variable"
"""This is the dimension along which several variables are stacked."""
_SAME_DEGREES = 0.005
_ITEM = re.compile(r"(.+?)((?:\[[0-9]+\])*)", re.DOTALL)


class Column(NamedTuple):
    """A table's column has its features from `start` on. The shape is () unless it is a vector."""

    start: int
    shape: tuple[int, ...]

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


def item_names(column: str, shape: Sequence[int]) -> list[str]:
    """Name the features of a column: `x` itself, or `x[0]`, `x[1]` and so on, or `x[0][0]`."""
    indices = ([f"[{index}]" for index in range(size)] for size in shape)
    return list(map("".join, itertools.product([column], *indices)))


def column_of(feature: str) -> str:
    """Name the column that holds a feature, which is `x` for `x[0]`."""
    if feature.endswith("]") and (match := _ITEM.fullmatch(feature)):
        return match[1]
    return feature


@dataclass(frozen=True)
class Features:
    """The features are what one row consists of."""

    shape: tuple[int, ...]
    """This is the shape before flattening: (d,) for a matrix or a table, (height, width) for
    images.
    """
    names: tuple[str, ...] | None = None
    dims: tuple[str, ...] | None = None
    coords: str | None = None
    """This is JSON: by dimension, the labels along it, as they are stored."""
    attributes: str | None = field(default=None, compare=False)
    """This is JSON: by dimension, the attributes that decode those labels into the names."""
    units: str | None = field(default=None, compare=False)
    """This JSON gives the unit of each variable. A lone variable has no name."""
    corners: str | None = field(default=None, compare=False)
    """This JSON gives the latitudes and longitudes at the corners of a grid that only those locate.
    """

    def __len__(self) -> int:
        return math.prod(self.shape)

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Features:
        found: Any = {
            k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
        }
        return cls(**found)

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column)

    def names_where(self, mask: Array) -> list[str]:
        return [self.name(column) for column in np.flatnonzero(mask).tolist()]

    def title(self, column: int) -> str:
        """Name a feature for a reader, to whom its position in a grid says more than a number."""
        if self.names or len(self.shape) == 1:
            return self.name(column)
        return str([int(index) for index in np.unravel_index(column, self.shape)])

    def titles(self, columns: Array, none: str | None) -> Array:
        """Give the title of each feature as an object, and `none` for -1."""
        distinct, which = np.unique(columns.ravel(), return_inverse=True)
        return np.array([none if at < 0 else self.title(at) for at in distinct.tolist()], object)[
            which
        ]

    def describe(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.names else f"column {column}"

    def lacking(self, wanted: Features) -> list[str]:
        """List the names among `wanted` that these do not have, in any letter case."""
        known = {name.casefold() for name in self.names or ()}
        return [name for name in wanted.names or () if name.casefold() not in known]

    def subset(self, columns: Sequence[int]) -> Features:
        names = tuple(map(self.name, columns))
        return Features((len(names),), names, units=self.units, corners=self.corners)

    def labels(self) -> dict[str, Array]:
        """Give the coordinates of a row's dimensions."""
        if self.coords is None and self.names and self.dims and len(self.dims) == 1:
            return {self.dims[0]: np.array(self.names, object)}
        found = {dim: np.array(values) for dim, values in json.loads(self.coords or "{}").items()}
        return {dim: v.astype(object) if v.dtype.kind == "U" else v for dim, v in found.items()}

    def attributes_of(self, dim: str) -> dict[str, Any]:
        return dict(json.loads(self.attributes or "{}").get(dim, {}))

    def by_column(self) -> dict[str, Column]:
        """Group the names as columns of a table, where a run of `x[0]`, `x[1]`, ... is the vector
        `x`.
        """
        columns = {}
        start = 0
        for column, run in itertools.groupby(map(self.name, range(len(self))), column_of):
            names = list(run)
            shape = tuple(int(last) + 1 for last in re.findall(r"\d+", names[-1][len(column) :]))
            is_whole = math.prod(shape) == len(names) and names == item_names(column, shape)
            if is_whole and column not in columns:
                columns[column] = Column(start, shape)
            else:
                columns |= {name: Column(start + at, ()) for at, name in enumerate(names)}
            start += len(names)
        return columns

    def positions(self, wanted: Features, label: str) -> list[int] | None:
        """Find where each of a model's features is among these.

        Return None if they are in order.
        """
        if change := self.change_of_units(wanted):
            raise InputError(
                f"{label} {change}, as the model's rows were. Convert it. If the two are one unit, "
                "spell its `units` attribute as the model does."
            )
        if change := self.change_of_place(wanted):
            raise InputError(f"{label} {change}. Put it on the model's grid, in the same order.")
        if self.names and wanted.names and self.names != wanted.names:
            if self.is_renamed(wanted):
                return list(range(len(self)))
            _require_same_vectors(self, wanted, label)
            return _by_name(self.names, wanted.names, label)
        if len(self) != len(wanted):
            raise InputError(
                f"{label} has {counted(len(self), 'feature')}, and the model has {len(wanted):,}. "
                "Use the model that was fitted on this kind of data, with the same `columns` "
                "and `features_in_rows`."
            )
        grids = len(self.shape) > 1 and len(wanted.shape) > 1
        turned = self.dims != wanted.dims and {*(self.dims or ())} == {*(wanted.dims or ())}
        if grids and (self.shape != wanted.shape or turned):
            raise InputError(
                f"A row of {label} is a grid of {self.grid()}, and the model's is "
                f"{wanted.grid()}. Put the dimensions in the model's order."
            )
        return None

    def change_of_units(self, fitted: Features) -> str:
        """Say in which other unit these are than a model's, if both state one."""
        before = json.loads(fitted.units or "{}")
        for variable, unit in json.loads(self.units or "{}").items():
            if not are_same_units(unit, before.get(variable, unit)):
                subject = f"has {variable}" if variable else "is"
                return f"{subject} in {unit!r}, and not in {before[variable]!r}"
        return ""

    def change_of_place(self, fitted: Features) -> str:
        """Say where a corner of this grid is not that of a model's, if both know theirs."""
        before = json.loads(fitted.corners or "{}")
        for direction, corners in json.loads(self.corners or "{}").items():
            for own, wanted in zip(corners, before.get(direction, ()), strict=False):
                if abs(math.remainder(own - wanted, 360)) > _SAME_DEGREES:
                    return f"has a corner at {direction} {own:g}, in place of {wanted:g}"
        return ""

    def is_renamed(self, wanted: Features) -> bool:
        """Tell whether both are one vector column, and differ only in its name."""
        own, other = (list(each.by_column().values()) for each in (self, wanted))
        return len(own) == 1 and own == other and bool(own[0].shape)

    def grid(self) -> str:
        dims = self.dims or [""] * len(self.shape)
        return " x ".join(f"{n} {dim}".strip() for n, dim in zip(self.shape, dims, strict=True))


@dataclass(frozen=True)
class ExpectedSchema:
    """This is what an existing model says of a source that is about to be opened."""

    features: Features
    carried: Collection[str] | None = None
    """If the source is that of a DEST: the columns that it had beside the features."""
    categorical: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each categorical column has these levels."""
    mask: Array | None = None
    """This marks the model's features among all those of the source, if it does not use all."""
    unmasked: Features | None = None
    has_totals: bool = False
    """It is true if each row is summed over all the features, masked or not."""
    is_logged: bool = False
    has_bare_levels: bool = False
    """It is true if a bare NA in a CSV file was a level at the fit, as before format 3."""

    @property
    def is_for_model(self) -> bool:
        """It is true if a given model is to be applied, and false if a DEST's own fit is carried
        on.
        """
        return self.carried is None

    @property
    def all_features(self) -> Features:
        """Give the features before any mask."""
        return self.unmasked or self.features

    @property
    def has_raw_names(self) -> bool:
        """Tell whether the names come from coordinates as stored and not as decoded, as in format
        1.
        """
        return self.features.coords is not None and self.features.attributes is None


def check_order(names: Sequence[str], wanted: Sequence[str], label: str) -> None:
    """Refuse another order of `names`, of which some were repeats, numbered in their order."""
    known = set(wanted)
    if [name for name in names if name in known] != list(wanted):
        raise InputError(
            f"{label} repeats names, and its features are in another order or not the same, so "
            "they cannot be matched. Name them uniquely, such as by gene id."
        )


def _require_same_vectors(found: Features, wanted: Features, label: str) -> None:
    """Refuse a longer vector, whose first items have the right names but are other features."""
    shapes = {name.casefold(): column.shape for name, column in found.by_column().items()}
    columns = wanted.by_column()
    if len(shapes) == len(columns) == 1 and all(shapes.values()):
        shapes = {next(iter(columns)).casefold(): next(iter(shapes.values()))}  # whatever its name
    for name, (_, shape) in columns.items():
        if shape and (given := shapes.get(name.casefold(), shape)) != shape:
            sizes = [" x ".join(map(str, each)) or "1" for each in (given, shape)]
            raise InputError(
                f"Column {name!r} of {label} holds {sizes[0]} values in a row, and the model's "
                f"holds {sizes[1]}. Use the model that was fitted on these vectors."
            )


def _by_name(names: Sequence[str], wanted: Sequence[str], label: str) -> list[int]:
    spellings = Counter(name.casefold() for name in names)
    folded = {n.casefold(): i for i, n in enumerate(names) if spellings[n.casefold()] == 1}
    exact = {name: index for index, name in enumerate(names)}
    if len(exact) < len(names):
        raise InputError(f"{label} repeats feature names, so they cannot be matched. Rename them.")
    found = [exact.get(name, folded.get(name.casefold(), -1)) for name in wanted]
    if absent := [name for name, index in zip(wanted, found, strict=True) if index < 0]:
        raise InputError(
            f"{label} lacks {counted(len(absent), 'feature')} of the model: {listed(absent)}."
            f"{suggestion(absent[0], set(names) - set(wanted))} Add or rename the columns."
        )
    return found
