"""The one rule by which labelled things are matched: grids, masks, weights and units.

Joining files, applying a model and laying a mask over the features all ask the same question:
where is each cell of one grid in another? A list of names is a grid with one axis.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpca.errors import listed
from dpca.linalg import Array

ABSENT = -1
"""This stands for the position of a label that is not there."""

_FLOAT32_ROUNDING = 2e-7
_DECIMAL_ROUNDING = 0.005
_SHARE_OF_SPACING = 0.01
_DIRECTIONS = {
    "latitude": (r"lat(itude)?s?(_?\d*)", r"degrees?_?n(orth)?"),
    "longitude": (r"lon(g|gitude)?s?(_?\d*)", r"degrees?_?e(ast)?"),
}
"""For each, the names that a dimension has, and the units by which it is known otherwise."""
_UNIT_SPELLINGS = {
    r"\*\*|\^": "",
    r"\.(?=[A-Za-z])": " ",
    r"\s*/\s*([A-Za-z]+)(\d+)": r" \1-\2",
    r"\s*/\s*([A-Za-z]+)": r" \1-1",
    r"(?i)^(deg(rees?)?[ _]?|°)?(k|kelvins?)$": "K",
    r"(?i)^(deg(rees?)?[ _]?|°)?(c|celsius)$": "degC",
    r"(?i)\bmet(er|re)s?\b": "m",
    r"(?i)\b(sec|seconds?)\b": "s",
    r"(?i)\b(hr|hours?)\b": "h",
    r"(?i)\bdays?\b": "d",
    r"(?i)^pascals?$": "Pa",
    r"(?i)^psu$": "psu",
    r"(?i)^(dimensionless|unitless)$": "1",
    r"(?i)^percent$": "%",
    r"^(mb|mbar|millibars?)$": "hPa",
}


class Mismatch(Exception):
    """Two grids cannot be laid over each other. Its text completes a sentence about the first."""


@dataclass(frozen=True)
class Axis:
    """An axis is one dimension of a grid.

    Its labels are numbers, or else text as Python objects.
    """

    name: str | None
    size: int
    labels: Array | None = None
    units: str = ""

    @property
    def texts(self) -> list[str]:
        return [] if self.labels is None else list(map(str, self.labels))

    @property
    def direction(self) -> str | None:
        """Say whether it is latitude or longitude, if its name or its units tell."""
        for direction, (names, units) in _DIRECTIONS.items():
            is_named = re.fullmatch(names, self.name or "", re.IGNORECASE)
            if is_named or re.fullmatch(units, self.units, re.IGNORECASE):
                return direction
        return None


def counterpart(axis: Axis, among: Sequence[Axis]) -> int | None:
    """Find the axis that stands for the same dimension, as `lat` does for `latitude`."""
    name = (axis.name or "").casefold()
    found = [at for at, other in enumerate(among) if (other.name or "").casefold() == name]
    if not found and axis.direction:
        found = [at for at, other in enumerate(among) if other.direction == axis.direction]
    return found[0] if len(found) == 1 else None


def cell_order(own: Sequence[Axis], wanted: Sequence[Axis]) -> Array:
    """Give, for each cell of the grid `wanted`, its place in the flattened grid `own`, or ABSENT.

    Where `own` lacks a dimension, its cells are repeated along it.
    """
    sizes = [axis.size for axis in wanted]
    order = np.zeros(math.prod(sizes), np.intp)
    is_absent = np.zeros(len(order), bool)
    for axis, partner in zip(own, _partners(own, wanted), strict=True):
        positions = positions_on(axis, wanted[partner])
        positions = np.tile(
            positions.repeat(math.prod(sizes[partner + 1 :])), math.prod(sizes[:partner])
        )
        order = order * axis.size + positions
        is_absent |= positions == ABSENT
    return np.where(is_absent, ABSENT, order)


def first_absent(own: Sequence[Axis], wanted: Sequence[Axis]) -> str:
    """Name a label of `wanted` that `own` lacks, where `cell_order` has found one."""
    for axis, partner in zip(own, _partners(own, wanted), strict=True):
        other = wanted[partner]
        if other.labels is not None:
            absent = other.labels[positions_on(axis, other) == ABSENT]
            if len(absent):
                return f"{other.name}={absent[0]}" if other.name else str(absent[0])
    return ""


def _partners(own: Sequence[Axis], wanted: Sequence[Axis]) -> list[int]:
    """Pair each axis of `own` with one of `wanted`: by name, or without names by position."""
    are_named = all(axis.name for axis in (*own, *wanted))
    if len(own) == len(wanted) and (len(own) == 1 or not are_named):
        return list(range(len(own)))
    found = [counterpart(axis, wanted) if axis.name else None for axis in own]
    partners = [at for at in found if at is not None]
    if len(set(partners)) < len(own):
        raise Mismatch(f"is over {_in_words(own)}, and not over {_in_words(wanted)}")
    return partners


def _in_words(axes: Sequence[Axis]) -> str:
    return " x ".join(f"{axis.size} {axis.name or ''}".strip() for axis in axes)


def positions_on(own: Axis, wanted: Axis) -> Array:
    """Give, for each label of `wanted`, its place along `own`, or ABSENT."""
    if own.labels is None or wanted.labels is None:
        if own.size != wanted.size:
            raise Mismatch(f"has {_in_words([own])} in place of {_in_words([wanted])}")
        return np.arange(own.size)
    if own.size == wanted.size and np.all(own.labels == wanted.labels):
        return np.arange(own.size)
    if own.labels.dtype == object or wanted.labels.dtype == object:
        return _places_of_texts(own.labels, wanted.labels)
    positions = _positions_of_numbers(own.labels, wanted.labels)
    if wanted.direction == "longitude":
        for turn in (360, -360):
            turned = _positions_of_numbers(own.labels, wanted.labels.astype(float) + turn)
            positions = np.where(positions == ABSENT, turned, positions)
    return positions


def _places_of_texts(own: Array, wanted: Array) -> Array:
    positions = {str(label): at for at, label in enumerate(own)}
    if len(positions) < len(own):
        raise _repeating(own.astype(str))
    return np.array([positions.get(str(label), ABSENT) for label in wanted], np.intp)


def _positions_of_numbers(own: Array, wanted: Array) -> Array:
    values, positions = np.unique(own, return_index=True)
    if len(values) < len(own):
        raise _repeating(own)
    above = np.minimum(np.searchsorted(values, wanted), len(values) - 1)
    if own.dtype.kind != "f" and wanted.dtype.kind != "f":
        return np.where(values[above] == wanted, positions[above], ABSENT)
    below = np.maximum(above - 1, 0)
    is_below_nearer = np.abs(values[below] - wanted) < np.abs(values[above] - wanted)
    nearest = np.where(is_below_nearer, below, above)
    # Far from zero, as in UTM, the rounding of float32 may be wider than a cell.
    step = np.diff(values.astype(float)).min(initial=np.inf)
    is_in_cell = np.abs(values[nearest] - wanted) < step / 4
    return np.where(is_in_cell & are_same(values[nearest], wanted), positions[nearest], ABSENT)


def are_same(own: Array, wanted: Array) -> Array:
    """Tell which labels are equal, but for a writer's rounding to float32 or to a few decimals."""
    if own.dtype.kind not in "iuf" or wanted.dtype.kind not in "iuf":
        return np.asarray(own == wanted)
    distinct = np.unique(wanted[np.isfinite(wanted)])
    spacing = np.median(np.diff(distinct) if len(distinct) > 1 else np.abs(wanted))
    decimals = np.fmin(_DECIMAL_ROUNDING, _SHARE_OF_SPACING * spacing)
    return np.asarray(np.isclose(own, wanted, _FLOAT32_ROUNDING, decimals, equal_nan=True))


def _repeating(labels: Array) -> Mismatch:
    values, counts = np.unique(labels, return_counts=True)
    return Mismatch(f"repeats names, such as {listed(values[counts > 1].tolist(), 3)}")


def are_same_units(first: str, second: str) -> bool:
    """Tell whether two spellings, such as `m/s` and `m s-1`, name one unit."""
    return _unit_terms(first) == _unit_terms(second)


def _unit_terms(unit: str) -> list[str]:
    unit = unit.strip()
    for pattern, replacement in _UNIT_SPELLINGS.items():
        unit = re.sub(pattern, replacement, unit)
    return sorted(re.split(r"[\s*]+", unit))


def made_unique(names: Sequence[str]) -> list[str]:
    """Number the names that repeat, as AnnData does: a second TP53 is TP53-1."""
    taken = set(names)
    repeats = Counter[str]()
    found = []
    for name in names:
        unique = name
        while name in repeats and unique in taken:
            unique = f"{name}-{repeats[name]}"
            repeats[name] += 1
        repeats.setdefault(name, 1)
        taken.add(unique)
        found.append(unique)
    return found
