"""The ways to colour points by their carried columns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpca.report.drawing import BLUE, COLOUR_BAR, Figure, label
from dpca.report.points import Points
from dpca.sources.names import is_identifier

_PALETTE = (
    *("#2f6db5", "#e8820c", "#2e9e5b", "#d1403a", "#8a5fc0", "#8c5a44", "#e06fb8"),
    *("#6b7580", "#b5b520", "#1cb3c8", "#9dbfe6", "#f7c083", "#98d8ac", "#f0a09b"),
    *("#c6b1e0", "#c4a193", "#f3bfde", "#9edae5", "#dcdc8f", "#c3cad4"),
)


def colourings(points: Points) -> dict[str, list[Figure]]:
    """Give, for each column and the best first, groups of points with a `marker` each.

    A group's points lie at the positions in its `at`.
    """
    ranked = []
    for name, cells in [*points.carried.items(), ("row number", points.rows)]:
        kinds = len(set(cells))
        is_numeric = all(isinstance(cell, int | float | None) for cell in cells)
        is_few = kinds <= (len(_PALETTE) if is_numeric else len(cells) / 2)
        if is_few and 1 < kinds < len(cells):
            groups = by_category(cells)
            ranked.append((-_told_apart(points, groups), name, groups))
        elif is_numeric and kinds > 1:
            # A measure comes after any category, then the row number, and an id last.
            rank = 2 if cells is points.rows else 1
            ranked.append((3 if is_identifier(name) else rank, name, _by_value(cells)))
    plain = [{"at": list(range(len(points.rows))), "marker": {"color": BLUE}}]
    ranked.append((0.5 if points.names else 1.5, "nothing", plain))
    return {name: groups for _, name, groups in sorted(ranked, key=lambda each: each[0])}


def _told_apart(points: Points, groups: Sequence[Figure]) -> float:
    """Measure how much of the spread of the first two scores lies between the groups."""
    scores = points.scores[:, :2] / (np.abs(points.scores[:, :2]).max() or 1)
    scores = scores - scores.mean(axis=0)
    return float(sum(np.sum(scores[g["at"]].sum(axis=0) ** 2) / len(g["at"]) for g in groups))


def by_category(cells: Sequence[Any]) -> list[Figure]:
    """Make a group of each category. Of too many for the colours, the rarest share one."""
    counts = Counter(cells)
    own_colours = len(_PALETTE) - 1 if len(counts) > len(_PALETTE) else len(_PALETTE)
    common = [cell for cell, _ in counts.most_common(own_colours)]
    common.sort(key=_in_order)
    groups = [{"name": "missing" if cell is None else label(cell), "at": []} for cell in common]
    group_of: dict[Any, Figure] = dict(zip(common, groups, strict=True))
    others: Figure = {"name": "others", "at": []}
    for at, cell in enumerate(cells):
        group_of.get(cell, others)["at"].append(at)
    coloured = zip([*groups, others], _PALETTE, strict=False)
    return [group | {"marker": {"color": colour}} for group, colour in coloured if group["at"]]


def _in_order(cell: Any) -> tuple[int, float, str]:
    """Rank numbers first, also those that are held as text, as the names of clusters are."""
    is_number = isinstance(cell, int | float) or str(cell).isdecimal()
    return (0, float(cell), "") if is_number else (1, 0, str(cell))


def _by_value(cells: Sequence[Any]) -> list[Figure]:
    """Make one group, coloured along a scale."""
    values = [cell if cell is not None and math.isfinite(cell) else None for cell in cells]
    marker = {"color": values, "colorscale": "Viridis", "showscale": True, "colorbar": COLOUR_BAR}
    return [{"at": list(range(len(cells))), "marker": marker}]
