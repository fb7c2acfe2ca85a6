"""How a source's rows are stored: all that is needed to cut it into blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from dpca.linalg import MANY_LEVELS

_MOST_FILES = 512
_FEWEST_BLOCKS = 16
"""A block of small files is read again when one is added, so it is a small share of them all."""
_MOST_RANGES_BITS = 16


SPARSE_VALUE_BYTES = 40
"""A value and its index take so much, as they are read, prepared and centred."""


def stored_per_row(counts: Any) -> int:
    """Round the values in a sparse row up to a power of two.

    The batch size follows it, and saved summaries are found again by that.
    """
    return 1 << (math.ceil(max(np.max(counts, initial=1), 1)) - 1).bit_length()


class Reading(IntEnum):
    """To read the rows again takes about so many times as long as to cache them."""

    PLAIN = 0
    DECODED = 1
    SLOW = 3


@dataclass(frozen=True)
class Layout:
    """A layout says how the rows are stored, which decides how they are cut into blocks and
    batches.
    """

    rows: int
    features: int
    row_bytes: int
    """A row takes so much while it is being worked on, copies and carried columns included."""
    chunk_rows: int = 1
    """These are rows that can only be decoded together."""
    decode_bytes: int = 0
    """A read needs so much whatever its length."""
    groups: Sequence[Sequence[int]] | None = None
    """A source that streams gives the edges of each file's row groups, as rows of the source."""
    ranks: Sequence[int] | None = None
    """This has the `rank_of` each of those files, if small ones may share a block."""
    remote: bool = False
    in_memory: bool = False
    """It is true of a NumPy array."""
    reading: Reading = Reading.PLAIN
    is_single: bool = False
    """It is true if the values are float32 or shorter floats."""
    restageable: bool = False
    """It is true if the source can be copied into shorter chunks."""
    levels: int = 0
    """Its categorical columns will add about so many features."""
    stored: int | None = None
    """If its rows are sparse: how many values they store, at most, over a stretch of them."""

    @property
    def width(self) -> int:
        return self.features + self.levels

    @property
    def is_table(self) -> bool:
        return self.groups is not None

    @property
    def is_sparse(self) -> bool:
        return self.stored is not None or self.levels > MANY_LEVELS

    @property
    def values(self) -> int:
        """Count the values that are worked on in each row."""
        return (self.stored or self.features) + (self.levels if self.levels <= MANY_LEVELS else 8)

    def edges(self, batch_rows: int) -> list[int]:
        """Cut the rows so that block i is edges[i]:edges[i + 1].

        It holds row groups of one file, or whole small files.
        """
        if self.groups is None:
            return [*range(0, self.rows, batch_rows), self.rows]
        edges = [0]
        for file in self._joined(self.groups, batch_rows):
            for edge in file[1:]:
                if edge - edges[-1] >= batch_rows or edges[-1] < edge == file[-1]:
                    edges.append(edge)
        return edges

    def readable_ranges(self, rows: int) -> list[int]:
        """Give the edges of runs of at least about so many rows, each readable alone."""
        if self.is_table:
            return self.edges(max(rows, 1))
        rows = max(rows, 2 ** max(self.rows.bit_length() - _MOST_RANGES_BITS, 0))
        return self.edges(-(-rows // self.chunk_rows) * self.chunk_rows)

    def _joined(self, files: Sequence[Sequence[int]], most: int) -> Iterator[Sequence[int]]:
        """Join small files into runs of up to `most` rows, cutting where the merge tree cuts."""
        if self.ranks is None:
            yield from files
            return
        runs = [(0, len(files))]
        ranks = np.asarray(self.ranks)
        most_files = min(2 ** (len(files) // _FEWEST_BLOCKS).bit_length() // 2, _MOST_FILES)
        while runs:
            low, high = runs.pop()
            start = files[low][0]
            stop = files[high - 1][-1]
            if high - low == 1:
                yield files[low]
            elif stop - start <= most and high - low <= most_files:
                yield start, stop
            else:
                cut = low + 1 + int(ranks[low + 1 : high].argmax())
                runs += [(cut, high), (low, cut)]
