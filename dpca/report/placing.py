"""Putting names beside points so that none covers another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dpca.linalg import Array
from dpca.report.drawing import GREY, Figure, label

_LETTER = 6.6
_LINE = 14
"""In a font of 11, a letter is at most so many pixels wide, and a line so many high."""
_ANGLES = np.radians([0, 30, -30, 60, -60, 90, -90, 120, -120, 150, -150, 180])


def placed(
    points: Array, pixels: Array, box: Array, names: Sequence[str], gaps: Sequence[int], colour: str
) -> list[Figure]:
    """Give annotations for `points` (n, 2), which lie those `pixels` from the centre of a `box`.

    A name goes outward, at the first of `gaps` that has room. One that finds none is left out.
    """
    centres = pixels
    halves = np.full(pixels.shape, 3.0)
    found = []
    for at, name in enumerate(names):
        half = np.array([len(name) * _LETTER, _LINE]) / 2
        angles = np.arctan2(*pixels[at, ::-1]) + _ANGLES
        ways = np.column_stack([np.cos(angles), np.sin(angles)])
        edge = ways / np.abs(ways).max(axis=1, keepdims=True)
        shifts = np.concatenate([edge * (half + gap) for gap in gaps])
        spots = pixels[at] + shifts
        is_apart = np.any(np.abs(spots[:, None] - centres) >= half + halves, axis=2).all(axis=1)
        is_inside = np.all(np.abs(spots) + half <= box / 2, axis=1)
        free = np.flatnonzero(is_apart & is_inside)
        if not len(free):
            continue
        centres = np.vstack([centres, spots[free[0]]])
        halves = np.vstack([halves, half])
        x, y = points[at].tolist()
        right, up = shifts[free[0]].round().tolist()
        is_far = free[0] >= len(_ANGLES)
        line = {"arrowcolor": GREY if is_far else "rgba(0,0,0,0)", "arrowwidth": 1, "arrowhead": 0}
        text = {"text": label(name), "font": {"size": 11, "color": colour}, "borderpad": 0}
        text["bgcolor"] = "rgba(255,255,255,0.75)"
        found.append({"x": x, "y": y, "ax": right, "ay": -up, **line, **text})
    return found
