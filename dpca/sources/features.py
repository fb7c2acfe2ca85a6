"""What one row consists of, and how it is matched with a model's."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpca.errors import InputError, counted, listed, suggestion
from dpca.linalg import Array


@dataclass(frozen=True)
class Features:
    """What one row consists of."""

    shape: tuple[int, ...]
    """Before flattening: (d,) for a matrix or a table, (height, width) for images."""
    names: tuple[str, ...] | None = None
    dims: tuple[str, ...] | None = None
    coords: str | None = None
    """JSON: by dimension, the labels along it."""

    def __len__(self) -> int:
        return math.prod(self.shape)

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column)

    def title(self, column: int) -> str:
        """As `name`, but the place in a grid says more than a number."""
        if self.names or len(self.shape) == 1:
            return self.name(column)
        return str([int(index) for index in np.unravel_index(column, self.shape)])

    def describe(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.names else f"column {column}"

    def subset(self, columns: Sequence[int]) -> Features:
        return Features((len(columns),), tuple(map(self.name, columns)))

    def labels(self) -> dict[str, Array]:
        """The coordinates of a row's dimensions."""
        if self.coords is None and self.names and self.dims and len(self.dims) == 1:
            return {self.dims[0]: np.array(self.names, object)}
        found = {dim: np.array(values) for dim, values in json.loads(self.coords or "{}").items()}
        return {dim: v.astype(object) if v.dtype.kind == "U" else v for dim, v in found.items()}

    def by_column(self) -> dict[str, int | slice]:
        """The names as columns of a table: a run of `x[0]`, `x[1]`, ... is the list column `x`."""
        columns: dict[str, int | slice] = {}
        for index in range(len(self)):
            name = self.name(index)
            stem, run = name.rpartition("[")[0], columns.get(name.rpartition("[")[0])
            start = run.start if isinstance(run, slice) and run.stop == index else index
            if stem and name == f"{stem}[{index - start}]":
                columns[stem] = slice(start, index + 1)
            else:
                columns[name] = index
        return columns

    def positions(self, wanted: Features, label: str) -> list[int] | None:
        """Where each of a model's features is among these: None if they are in place."""
        if self.names and wanted.names and self.names != wanted.names:
            return _by_name(self.names, wanted.names, label)
        if len(self) != len(wanted):
            raise InputError(
                f"{label} has {counted(len(self), 'feature')}, and the model has {len(wanted):,}. "
                "Use the model that was fitted on this kind of data, with the same --columns "
                "and --features-in-rows."
            )
        grids = len(self.shape) > 1 and len(wanted.shape) > 1
        turned = self.dims != wanted.dims and {*(self.dims or ())} == {*(wanted.dims or ())}
        if grids and (self.shape != wanted.shape or turned):
            raise InputError(
                f"A row of {label} is a grid of {self.grid()}, and the model's is "
                f"{wanted.grid()}. Put the dimensions in the model's order."
            )
        return None

    def grid(self) -> str:
        dims = self.dims or [""] * len(self.shape)
        return " x ".join(f"{n} {dim}".strip() for n, dim in zip(self.shape, dims, strict=True))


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
