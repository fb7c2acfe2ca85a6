"""Figures of what more components give: variance, and recall."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpca.model import Model
from dpca.report.drawing import ABOVE, BLUE, DARK, GREY, ORANGE, Figure, axis, short

_MOST_BARS = 200


def scree(model: Model) -> Figure:
    """Draw each component's share of the variance, and their running sum."""
    shares = model.spectrum / model.total_variance
    last = min(len(shares), max(2 * model.n_components, 20)) - 1
    shown = np.unique(np.linspace(0, last, _MOST_BARS).round().astype(int))
    numbers = (shown + 1).tolist()
    colours = [BLUE if number <= model.n_components else GREY for number in numbers]
    data = [
        {
            "type": "bar",
            "name": "contribution",
            "x": numbers,
            "y": short(shares[shown]),
            "marker": {"color": colours},
        },
        {
            "type": "scatter",
            "name": "cumulative",
            "x": numbers,
            "y": short(np.cumsum(shares)[shown]),
            "line": {"color": ORANGE},
            "mode": "lines+markers",
            "marker": {"size": 5},
        },
    ]
    if threshold := model.options.get("threshold"):
        data.append(_level(f"threshold {threshold:.4g}", threshold, 0.5, numbers[-1] + 0.5))
    share = axis("share of the variance", tickformat=".0%", hoverformat=".2%", range=[0, 1.03])
    return {
        "data": data,
        "layout": {
            "height": 340,
            "xaxis": axis(
                "component", dtick=1 if numbers[-1] <= 12 else None, range=[0.4, numbers[-1] + 0.6]
            ),
            "yaxis": share,
            "legend": ABOVE,
        },
    }


def recall(found: Mapping[str, Any]) -> Figure:
    """Draw the measured recall against the bytes of a row."""
    sizes = [point["bytes"] for point in found["curve"]]
    shares = [point["recall"] for point in found["curve"]]
    errors = [point["uncertainty"] for point in found["curve"]]
    measured: Figure = {
        "type": "scatter",
        "name": "recall",
        "x": sizes,
        "y": shares,
        "mode": "lines+markers",
    }
    measured |= {"line": {"color": BLUE}, "error_y": {"array": errors, "thickness": 1, "width": 2}}
    target = _level(f"target {found['target']:g}", found["target"], 0, sizes[-1] * 1.05)
    axes = {
        "xaxis": axis(f"bytes a row, as {found['dtype']}"),
        "yaxis": axis("recall", range=[0, 1.03]),
    }
    return {"data": [measured, target], "layout": {"height": 340, "legend": ABOVE, **axes}}


def _level(name: str, height: float, *across: float) -> Figure:
    """Draw a dotted line at that `height`."""
    line = {"color": DARK, "dash": "dot", "width": 1}
    return {
        "type": "scatter",
        "name": name,
        "mode": "lines",
        "x": across,
        "y": [height] * 2,
        "line": line,
    }
