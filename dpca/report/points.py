"""Figures of some rows: their scores, against each other, under the features, and in time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.model import Model
from dpca.report.drawing import (
    BLUE,
    DARK,
    GREY,
    ORANGE,
    Figure,
    axis,
    label,
    short,
    shortened,
    title_of,
)
from dpca.report.placing import placed
from dpca.sources.names import MOST_NAMED_ROWS, is_time

_ARROWS = 12
_MOST_SERIES = 6
_BOXES = {"layout": np.array([640, 480]), "narrow": np.array([300, 330])}
"""A plot with names has so many pixels, in the least width at which it is shown."""
_MARGIN = {"l": 50, "r": 10, "t": 10, "b": 40, "autoexpand": False}
_ARROW_LENGTH = 3


@dataclass(frozen=True)
class Points:
    """These are rows by their numbers, with their first scores (n, any) and their carried cells."""

    rows: Sequence[int]
    scores: Array
    carried: Mapping[str, Sequence[Any]]

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Points:
        records = sorted(records, key=lambda record: record["row"])
        width = min((len(record["scores"]) for record in records), default=0)
        scores = np.array([record["scores"][:width] for record in records])
        columns = records[0]["carried"] if records else ()
        return cls(
            rows=[record["row"] for record in records],
            scores=scores.reshape(len(records), width),
            carried={name: [record["carried"][name] for record in records] for name in columns},
        )

    @cached_property
    def names(self) -> Sequence[str] | None:
        """Give the rows' names, if the rows are few and a column tells them apart."""
        if len(self.rows) > MOST_NAMED_ROWS:
            return None
        for column, cells in self.carried.items():
            is_text = all(isinstance(cell, str) for cell in cells) and not is_time(column)
            if is_text and len(set(cells)) == len(cells):
                return cells
        return None

    @property
    def times(self) -> Sequence[Any] | None:
        """Give the first column that is named as a time, looks like one, and seldom repeats."""
        for name, cells in self.carried.items():
            are_times = all(not isinstance(cell, str) or cell[:1].isdecimal() for cell in cells)
            if is_time(name) and are_times and 2 * len(set(cells)) > len(cells):
                return cells
        return None

    @cached_property
    def hover(self) -> list[str]:
        shown = [(label(name, 20), cells) for name, cells in list(self.carried.items())[:4]]
        return [
            "<br>".join([f"row {row}", *(f"{name}: {label(cells[at])}" for name, cells in shown)])
            for at, row in enumerate(self.rows)
        ]


def scatter(model: Model, points: Points, pair: Sequence[int] = (0, 1)) -> Figure:
    """Draw the rows on two components, as one trace that a colouring splits into its groups."""
    is_flat = points.scores.shape[1] < 2  # the row number stands in for a second component
    at = np.c_[points.scores[:, :1], points.rows] if is_flat else points.scores[:, list(pair)]
    titles = [title_of(model, pair[0]), "row" if is_flat else title_of(model, pair[1])]
    trace = {"type": "scatter", "mode": "markers", "x": short(at[:, 0]), "y": short(at[:, 1])}
    trace |= {"hovertext": points.hover, "hoverinfo": "text"}
    trace |= {"marker": {"size": 7 if len(at) <= MOST_NAMED_ROWS else 5, "opacity": 0.8}}
    layout = {"height": 460, "xaxis": axis(titles[0]), "yaxis": axis(titles[1])}
    below = {
        "orientation": "h",
        "itemsizing": "constant",
        "yref": "container",
        "y": 0,
        "yanchor": "bottom",
        "maxheight": 130,
    }
    figure = {
        "layout": layout | {"legend": {"itemsizing": "constant"}},
        "narrow": layout | {"legend": below},
    }
    if points.names:
        middle = (at.max(axis=0) + at.min(axis=0)) / 2
        span = 1.25 * np.ptp(at, axis=0)
        span = np.where(span > 0, span, 1)
        figure = _with_names(titles, at, points.names, middle, span, gaps=(4, 14, 28), colour=DARK)
    return {"data": [trace], **figure}


def in_depth(model: Model, points: Points) -> Figure:
    """Draw the rows on three components."""
    (trace,) = scatter(model, points)["data"]
    trace |= {"type": "scatter3d", "z": short(points.scores[:, 2]), "marker": {"size": 2.2}}
    scene: Figure = {f"{name}axis": axis(title_of(model, at)) for at, name in enumerate("xyz")}
    camera = {"eye": {"x": 1.5, "y": -1.5, "z": 0.9}, "center": {"x": 0, "y": 0, "z": -0.22}}
    layout = {"height": 460, "showlegend": False, "margin": dict.fromkeys("lrtb", 0)}
    return {
        "data": [trace],
        "layout": layout | {"scene": scene | {"aspectmode": "cube", "camera": camera}},
    }


def _with_names(
    titles: Sequence[str],
    at: Array,
    names: Sequence[str],
    middle: Array,
    span: Array,
    *,
    gaps: Sequence[int],
    colour: str,
    is_square: bool = False,
) -> Figure:
    """Lay out a plot of that `span` about its `middle`. The outermost points are named first."""
    layouts = {}
    order = np.argsort(-np.hypot(*((at - middle) / span).T), kind="stable")
    for key, box in _BOXES.items():
        reach = span * box / box.min() if is_square else span
        shown = [shortened(names[index], 32 if key == "layout" else 20) for index in order]
        ranges = (middle + np.outer([-0.5, 0.5], reach)).T.tolist()
        layouts[key] = {
            "height": int(box[1]) + _MARGIN["t"] + _MARGIN["b"],
            "margin": _MARGIN,
            "legend": {"x": 0, "y": 1, "bgcolor": "rgba(255,255,255,0.6)"},
            "xaxis": axis(titles[0], range=ranges[0], automargin=False),
            "yaxis": axis(titles[1], range=ranges[1], automargin=False)
            | ({"scaleanchor": "x"} if is_square else {}),
            "annotations": placed(
                at[order], (at[order] - middle) / reach * box, box, shown, gaps, colour
            ),
        }
    return layouts


def biplot(model: Model, points: Points | None, pair: Sequence[int] = (0, 1)) -> Figure:
    """Draw scores in standard deviations, under the features' correlations three times as long."""
    both = list(pair)
    data = []
    if points is not None and len(points.rows):
        deviations = np.sqrt(model.explained_variance[both])
        x, y = (points.scores[:, both] * model.score_scale[both] / deviations).T
        trace = {"type": "scatter", "mode": "markers", "x": short(x), "y": short(y)}
        data.append(
            trace
            | {"marker": {"color": GREY, "size": 5}, "hovertext": points.hover, "hoverinfo": "text"}
        )
    length = 1 if points is None else _ARROW_LENGTH
    arrows = length * model.correlations[both].T
    longest = np.argsort(-np.hypot(*arrows.T), kind="stable")[:_ARROWS].tolist()
    names = [model.schema.features.title(j) for j in longest]
    for name, (right, up) in zip(names, arrows[longest].tolist(), strict=True):
        trace = {"type": "scatter", "mode": "lines+markers", "x": [0, right], "y": [0, up]}
        head = {"symbol": "arrow", "angleref": "previous", "size": [0, 10]}
        style = {"line": {"color": ORANGE, "width": 1.5}, "marker": head}
        data.append(trace | style | {"hovertext": label(name), "hoverinfo": "text"})
    span = np.full(2, 2.5 * length)
    titles = [title_of(model, index) for index in both]
    layouts = _with_names(
        titles,
        arrows[longest],
        names,
        np.zeros(2),
        span,
        gaps=range(4, 160, 14),
        colour="#8a4500",
        is_square=True,
    )
    circle = {"type": "circle", "x0": -length, "y0": -length, "x1": length, "y1": length}
    more = {"showlegend": False, "shapes": [circle | {"line": {"color": GREY, "width": 1}}]}
    return {"data": data, **{key: layout | more for key, layout in layouts.items()}}


def series(model: Model, points: Points) -> Figure:
    """Draw the first scores against a carried time, or else the row number."""
    cells = points.times or points.rows
    count = min(points.scores.shape[1], _MOST_SERIES)
    order = sorted((at for at, cell in enumerate(cells) if cell is not None), key=cells.__getitem__)
    line: Figure = {"type": "scatter", "mode": "lines", "line": {"color": BLUE, "width": 1}}
    in_order = (cells[at] for at in order)
    line["x"] = [cell if isinstance(cell, int | float) else label(cell) for cell in in_order]
    data = []
    layout = {"grid": {"rows": count, "columns": 1}, "showlegend": False}
    for at in range(count):
        n = str(at + 1) if at else ""
        data.append(
            line | {"y": short(points.scores[order, at]), "yaxis": f"y{n}", "name": f"pc{at + 1}"}
        )
        layout[f"yaxis{n}"] = axis(f"pc{at + 1}")
    return {"data": data, "layout": layout | {"height": 60 + 110 * count}}
