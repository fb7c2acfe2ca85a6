"""The passes of the wide solvers: products with the centred and scaled rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.linalg import Array, Mean, Rows, add_outer
from dpca.sources import Batch, Block, Reader


@dataclass(frozen=True)
class Centring:
    """How the first pass found the rows."""

    mean: Mean
    weights: Array
    """(d,) one over the scale, and zero for a column that does not vary."""
    fill: Array | None
    """(d,) what stands for a missing value, if any value is missing."""
    needed: Array | None
    """(d,) a mask of the columns that a row needs, if any row is left out."""
    needs_all: bool
    """Whether it needs them all, or one is enough."""
    tile_rows: int

    def complete(self, batch: Batch) -> Array | None:
        """The indices of the rows that count, unless all do."""
        if self.needed is None:
            return None
        present = ~np.isnan(batch.values[:, self.needed])
        return np.flatnonzero(present.all(axis=1) if self.needs_all else present.any(axis=1))

    def tiles(self, batch: Batch, origin: Array) -> Iterator[tuple[Array, Array]]:
        """Tiles of complete rows minus `origin`, each with the numbers of its rows."""
        keep = self.complete(batch)
        numbers = batch.start + (np.arange(len(batch.values)) if keep is None else keep)
        tiles = Rows(batch.values, keep, self.fill).tiles(origin, self.tile_rows)
        return zip(
            np.split(numbers, range(self.tile_rows, len(numbers), self.tile_rows)),
            tiles,
            strict=False,
        )


class _Summing:
    def merge(self, first: Array, second: Array) -> Array:
        total: Array = first + second
        return total

    def may_be_saved(self, result: Array) -> bool:
        return True

    def still_stands(self, saved: Array) -> bool:
        return True


@dataclass(frozen=True)
class Multiplying(_Summing):
    """Y' X, (m, d), for the centred and scaled rows X.

    Y is X V' for the `vectors` V (m, d), which applies the scatter to them. Or it is `left` (n, m).
    """

    centring: Centring
    dtype: Any
    vectors: Array | None = None
    left: Array | None = None

    def on_block(self, reader: Reader, block: Block) -> Array:
        mean = self.centring.mean
        origin = mean.origin.astype(self.dtype)
        # What the origin misses of the mean is taken out of the products instead of the rows.
        offset = (mean.origin - origin) + mean.offset
        shift = None if self.vectors is None else self.vectors @ offset
        width = len(self.vectors) if self.vectors is not None else np.asarray(self.left).shape[1]
        total, sums = np.zeros((width, len(origin))), np.zeros(width)
        for batch in reader.batches(carry=False):
            for numbers, tile in self.centring.tiles(batch, origin):
                if self.vectors is None:
                    left = np.asarray(self.left)[numbers]
                else:
                    left = (tile @ self.vectors.T - shift).astype(self.dtype)
                total += left.T @ tile
                sums += left.sum(axis=0, dtype=float)
        add_outer(total, -sums, offset)
        total *= self.centring.weights
        return total


@dataclass(frozen=True)
class WholeSource(Reader):
    """Every row, for a task that takes only some of the columns."""

    readers: Sequence[Reader]

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        for reader in self.readers:
            yield from reader.batches(carry=carry)

    def place(self, row: int) -> str:
        return self.readers[0].place(row)


@dataclass(frozen=True)
class Pairing(_Summing):
    """X X', (n, n), summed over panels of columns: a block's start and stop are columns here."""

    centring: Centring
    rows: int

    def on_block(self, reader: Reader, block: Block) -> Array:
        centring, span = self.centring, slice(block.start, block.stop)
        fill = None if centring.fill is None else centring.fill[span]
        panel = np.zeros((self.rows, block.stop - block.start))
        for batch in reader.batches(carry=False):
            keep = centring.complete(batch)
            rows = Rows(batch.values[:, span], keep, fill)
            for tile in rows.tiles(centring.mean.origin[span], len(batch.values)):
                tile -= centring.mean.offset[span]
                tile *= centring.weights[span]
                panel[batch.start : batch.start + len(batch.values)][
                    slice(None) if keep is None else keep
                ] = tile
        product: Array = panel @ panel.T
        return product
