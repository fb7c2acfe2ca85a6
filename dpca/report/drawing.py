"""What the figures share. Each is the plain JSON that Plotly draws.

A figure may have a second layout, `narrow`, for a phone.
"""

from __future__ import annotations

import html
import math
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.model import Model

Figure = dict[str, Any]

BLUE = "#2f6db5"
ORANGE = "#d9730d"
GREY = "#c3cad4"
DARK = "#59636e"
ABOVE = {"orientation": "h", "y": 1, "yanchor": "bottom", "itemsizing": "constant"}
COLOUR_BAR: Figure = {"thickness": 10, "outlinewidth": 0}
_AXIS = {"automargin": True, "gridcolor": "#edf0f3", "zerolinecolor": "#d5dae0"}
TEMPLATE = {
    "layout": {
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2630"},
        "margin": {"l": 50, "r": 10, "t": 20, "b": 40},
    }
}


def shortened(value: object, most: int) -> str:
    text = str(value)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def label(value: object, most: int = 48) -> str:
    """Escape `value` so that it stays text. Plotly reads some HTML in any label."""
    return html.escape(shortened(value, most), quote=False)


def short(values: Array) -> Any:
    """Round `values` to the four digits that a figure shows. NaN leaves a gap."""
    flat = values.ravel().tolist()
    cells = [None if math.isnan(value) else float(f"{value:.4g}") for value in flat]
    return np.array(cells, object).reshape(values.shape).tolist()


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **options}


def title_of(model: Model, index: int) -> str:
    """Name a component, with its share of the variance."""
    return f"pc{index + 1} ({model.explained_variance_ratio[index]:.1%})"
