"""Filling gaps with means that are not known until every row has been summarized.

A gap holds any value for now, and a column of zeros and ones marks it. Filling it otherwise is
then linear in those columns, and so can be done to the summary.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from dpca.linalg.products import Array
from dpca.linalg.rows import Rows
from dpca.linalg.summaries import Summary

S = TypeVar("S", bound=Summary)

_MOST_INFLATION = 100


@dataclass(frozen=True)
class Filling:
    """How the gaps in the numeric columns of a summary are filled for now."""

    values: Array
    """The gaps of each column hold this."""
    marked: Array
    """These columns have both gaps and values. The summary ends with a mark for each."""
    empty: Array
    """This mask is of the columns that have only gaps."""

    @classmethod
    def summarized(cls, kind: S, rows: Rows, gaps: Array, tile_rows: int) -> tuple[Filling, S]:
        """Give a filling and a summary of `rows`, which have so many `gaps` in each column."""
        empty = gaps == len(rows)
        marked = np.flatnonzero((gaps > 0) & ~empty)
        values = np.zeros(len(gaps))
        if len(marked) and isinstance(rows.values, np.ndarray):  # else zero is typical
            values[marked] = _typical(rows, marked)
        filling = cls(values, marked, empty)
        if gaps.any():
            rows = replace(rows, fill=values, gapped=marked)
        summary = kind.of(rows, tile_rows)
        if len(marked):
            # What is far from the mean costs digits when it is taken out again.
            means, better = filling.settled(summary)
            before = summary.squares()[marked]
            after = better.squares()[marked]
            if np.any(before > _MOST_INFLATION * after):
                filling = replace(filling, values=means)
                summary = kind.of(replace(rows, fill=means), tile_rows)
        return filling, summary

    def _observed(self, summary: Summary) -> tuple[Array, Array]:
        """Give the weight of the values that each column has, and their mean."""
        origin = summary.mean.origin
        offset = summary.mean.offset
        width = len(self.values)
        shares = 1.0 * ~self.empty
        marks = slice(len(origin) - len(self.marked), None)
        shares[self.marked] = np.maximum((1 - origin[marks]) - offset[marks], 0)
        start = np.where(shares < 1, self.values, origin[:width])
        moved = (origin[:width] - start) + offset[:width]
        return summary.weight * shares, start + moved / np.where(shares > 0, shares, np.inf)

    def shared(self, own: Summary, other: Filling, others: Summary) -> Filling:
        """Give the filling for the rows of two summaries together, with their joint means."""
        weight, mean = self._observed(own)
        other_weight, other_mean = other._observed(others)
        share = other_weight / np.where(other_weight > 0, weight + other_weight, 1)
        means = np.where(weight > 0, mean + (other_mean - mean) * share, other_mean)
        is_partly_empty = np.flatnonzero(self.empty != other.empty)
        marked = np.unique(np.concatenate([self.marked, other.marked, is_partly_empty]))
        return Filling(means, marked, self.empty & other.empty)

    def changed(self, summary: S, wanted: Filling, unmarked: Array) -> S:
        """Give `summary` with the `wanted` filling, whose marks follow the columns `unmarked`."""
        marks = np.full(len(self.values), -1)
        marks[self.marked] = np.arange(-len(self.marked), 0) + len(summary.mean.origin)
        constants = np.append(np.zeros(len(unmarked)), self.empty[wanted.marked])
        summary = summary.rearranged(np.append(unmarked, marks[wanted.marked]), constants)
        return summary.refilled(
            wanted.marked, self.values[wanted.marked], wanted.values[wanted.marked]
        )

    def settled(self, summary: S) -> tuple[Array, S]:
        """Give the means, and the summary of the rows with those in their gaps and no marks."""
        means = self._observed(summary)[1]
        marked = self.marked
        filled = summary.refilled(marked, self.values[marked], means[marked])
        return means, filled.rearranged(np.arange(len(summary.mean.origin) - len(marked)))


def _typical(rows: Rows, columns: Array) -> Array:
    """Give, for each of `columns`, a value that it has near its middle."""
    ordered = np.sort(rows.values[rows.spread(15).positions][:, columns], axis=0)  # NaN comes last
    middle = np.maximum(np.sum(~np.isnan(ordered), axis=0) - 1, 0) // 2
    found: Array = ordered[middle, np.arange(len(columns))].astype(float)
    unmet = np.flatnonzero(np.isnan(found))
    if len(unmet):
        found[unmet] = np.fmax.reduce(rows.values[:, columns[unmet]][rows.positions], axis=0)
    return found
