"""The figures, as the plain JSON that Plotly draws."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.model import Model
from dpca.model.meaning import telling_features
from dpca.sources import Features
from dpca.sources.names import is_time

Figure = dict[str, Any]

BLUE, ORANGE, GREY = "#2f6db5", "#d9730d", "#c3cad4"
_DIVERGING = [[0, "#1f5fa8"], [0.5, "#f7f7f5"], [1, "#b2402c"]]
_ABOVE = {"orientation": "h", "y": 1.12}
_MOST_BARS = 200
_COLOUR_BAR: Figure = {"thickness": 10, "outlinewidth": 0}
_MOST_SHOWN, _MOST_MAPS = 12, 6
_PICTURE_SIDE = 96
_ARROWS = 10
_MOST_CATEGORIES = 20


def label(value: object, most: int = 40) -> str:
    """Plotly reads some HTML in any label. Escaped, it stays text."""
    text = str(value)
    return html.escape(text if len(text) <= most else f"{text[: most - 1]}…", quote=False)


def _short(values: Array) -> Any:
    """Four digits are all that a figure shows. NaN leaves a gap."""
    cells = [None if value != value else float(f"{value:.4g}") for value in values.ravel().tolist()]
    return np.array(cells, object).reshape(values.shape).tolist()


def _axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **options}


def scree(model: Model, threshold: float | None) -> Figure:
    shares = model.spectrum / model.total_variance
    shown = np.unique(
        np.linspace(0, min(len(shares), max(2 * model.n_components, 20)) - 1, _MOST_BARS)
        .round()
        .astype(int)
    )
    numbers = (shown + 1).tolist()
    colours = [BLUE if number <= model.n_components else GREY for number in numbers]
    data = [
        {
            "type": "bar",
            "name": "contribution",
            "x": numbers,
            "y": _short(shares[shown]),
            "marker": {"color": colours},
        },
        {
            "type": "scatter",
            "name": "cumulative",
            "x": numbers,
            "y": _short(np.cumsum(shares)[shown]),
            "line": {"color": ORANGE},
            "mode": "lines+markers",
            "marker": {"size": 5},
        },
    ]
    if threshold is not None:
        data.append(_level(f"threshold {threshold:.4g}", threshold, 0.5, numbers[-1] + 0.5))
    share = _axis("share of the variance", tickformat=".0%", hoverformat=".2%", range=[0, 1.03])
    return {
        "data": data,
        "layout": {
            "height": 340,
            "xaxis": _axis("component", dtick=1 if numbers[-1] <= 20 else None),
            "yaxis": share,
            "legend": _ABOVE,
        },
    }


def recall(found: Mapping[str, Any]) -> Figure:
    sizes, shares, errors = (
        [p[key] for p in found["curve"]] for key in ("bytes", "recall", "uncertainty")
    )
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
        "xaxis": _axis(f"bytes a row, as {found['dtype']}"),
        "yaxis": _axis("recall", range=[0, 1.03]),
    }
    return {"data": [measured, target], "layout": {"height": 340, "legend": _ABOVE, **axes}}


def _level(name: str, height: float, *across: float) -> Figure:
    line = {"color": "#59636e", "dash": "dot", "width": 1}
    return {
        "type": "scatter",
        "name": name,
        "mode": "lines",
        "x": across,
        "y": [height] * 2,
        "line": line,
    }


def heat_map(model: Model) -> Figure:
    features = sorted(telling_features(model))
    correlations = model.correlations[:_MOST_SHOWN, features].T
    names = [label(model.features.title(j)) for j in features]
    trace = {
        "type": "heatmap",
        "z": _short(correlations),
        "x": model.component_names[:_MOST_SHOWN],
        "zmin": -1,
        "zmax": 1,
        "colorscale": _DIVERGING,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "x+z",
        "colorbar": _COLOUR_BAR,
    }
    rows = {
        "tickvals": list(range(len(names))),
        "ticktext": names,
        "autorange": "reversed",
        "showgrid": False,
        "zeroline": False,
    }
    return {
        "data": [trace],
        "layout": {
            "height": max(260, 70 + 18 * len(names)),
            "yaxis": rows,
            "xaxis": {"showgrid": False},
        },
    }


def _upright(components: Array, features: Features) -> tuple[Array, list[Array]]:
    """As images, whose first row is the top; and of a map, its latitudes and longitudes."""
    shape, dims = features.shape, features.dims or ("",) * len(features.shape)
    by_size = sorted(range(len(shape)), key=lambda axis: (shape[axis], -axis), reverse=True)
    north, east = (
        next((a for a in by_size if shape[a] > 1 and word in dims[a].lower()), None)
        for word in ("lat", "lon")
    )
    if north is None:
        shown = sorted(by_size[:2])
    else:
        shown = [north, next(a for a in [east, *by_size] if a is not None and a != north)]
    grids = np.moveaxis(components.reshape(-1, *shape), [1 + axis for axis in shown], [1, 2])
    grids = grids.reshape(*grids.shape[:3], -1)[..., 0]  # of channels or levels, the first
    labels = {
        dim: values for dim, values in features.labels().items() if values.dtype.kind in "iuf"
    }
    if north is None or dims[north] not in labels:
        return grids, []
    step = -1 if (latitudes := labels[dims[north]])[0] < latitudes[-1] else 1
    across = labels.get(dims[shown[1]], np.zeros(2))
    is_map = shown[1] == east and np.all(np.diff(across) > 0)
    return grids[:, ::step], [latitudes[::step], across] if is_map else []


def pictures(model: Model) -> Figure | None:
    """The first components as images, if a row is a grid. Each is scaled to its largest value."""
    features = model.all_inputs
    if sum(size > 1 for size in features.shape) < 2:
        return None
    components = np.where(model.empty, np.nan, model.components[:_MOST_SHOWN])
    grids, degrees = _upright(model.over_all_inputs(components, np.nan), features)
    down, across = (-(-size // _PICTURE_SIDE) for size in grids.shape[1:])
    grids = grids[: _MOST_MAPS if degrees else None, ::down, ::across]
    columns = min(len(grids), 2 if degrees else 6 if grids.shape[2] <= 1.3 * grids.shape[1] else 3)
    lines = math.ceil(len(grids) / columns)
    layout: Figure = {
        "height": (260 if degrees else 175) * lines + 10,
        "annotations": [],
        "margin": {"l": 0, "r": 0, "t": 24, "b": 0},
        "grid": {
            "rows": lines,
            "columns": columns,
            "pattern": "independent",
            "xgap": 0.14,
            "ygap": 0.25,
        },
    }
    data, axis = (
        [],
        {"visible": bool(degrees), "constrain": "domain", "showgrid": False, "zeroline": False},
    )
    for index, grid in enumerate(grids):
        n, limit = str(index + 1) if index else "", np.nanmax(np.abs(grid), initial=1e-12)
        trace: Figure = {
            "type": "heatmap",
            "z": _short(np.round(grid / limit, 2)),
            "zmin": -1,
            "zmax": 1,
        }
        trace |= {"colorscale": _DIVERGING, "hoverinfo": "skip", "xaxis": f"x{n}", "yaxis": f"y{n}"}
        trace |= {
            "showscale": bool(degrees) and not index,
            "colorbar": _COLOUR_BAR | {"len": 1 / lines},
        }
        if degrees:
            trace |= {"y": degrees[0][::down].tolist(), "x": degrees[1][::across].tolist()}
        data.append(trace)
        layout[f"xaxis{n}"] = axis | {"ticksuffix": "°"}
        upward = {"scaleanchor": f"x{n}", "autorange": bool(degrees) or "reversed"}
        layout[f"yaxis{n}"] = layout[f"xaxis{n}"] | upward
        title = {
            "text": f"pc{index + 1} · {model.explained_variance_ratio[index]:.1%}",
            "showarrow": False,
        }
        place = {
            "xref": f"x{n} domain",
            "yref": f"y{n} domain",
            "x": 0.5,
            "y": 1,
            "yanchor": "bottom",
        }
        layout["annotations"].append(title | place)
    return {"data": data, "layout": layout}


def series(model: Model, rows: Sequence[Mapping[str, Any]]) -> Figure | None:
    """The first scores of a grid, against a carried time."""
    times = [name for name in (rows[0]["carried"] if rows else ()) if is_time(name)]
    if not times or len(model.all_inputs.shape) < 2:
        return None
    rows, titles = sorted(rows, key=lambda row: row["row"]), score_titles(model)
    cells = (row["carried"][times[0]] for row in rows)
    line: Figure = {"type": "scatter", "mode": "lines", "line": {"color": BLUE, "width": 1}}
    line["x"] = [cell if isinstance(cell, int | float | None) else label(cell) for cell in cells]
    scores, numbers = np.array([row["scores"] for row in rows]).T, ["", "2", "3"][: len(titles)]
    data = [
        line | {"y": _short(scores[at]), "yaxis": f"y{n}", "name": titles[at]}
        for at, n in enumerate(numbers)
    ]
    layout: Figure = {f"yaxis{n}": _axis(titles[at]) for at, n in enumerate(numbers)}
    layout |= {"grid": {"rows": len(titles), "columns": 1}, "showlegend": False}
    return {"data": data, "layout": layout | {"height": 60 + 130 * len(titles)}}


def score_titles(model: Model) -> list[str]:
    return [
        f"pc{i + 1} ({share:.1%})" for i, share in enumerate(model.explained_variance_ratio[:3])
    ]


def biplot(model: Model, rows: Sequence[Mapping[str, Any]]) -> Figure | None:
    """Scores in standard deviations, under the features' correlations drawn three times as long."""
    if model.n_components < 2 or not rows or not model.explained_variance[1]:
        return None
    points = (
        np.array([row["scores"][:2] for row in rows])
        * model.score_scale[:2]
        / np.sqrt(model.explained_variance[:2])
    )
    arrows = 3 * model.correlations[:2]
    longest = np.argsort(-np.hypot(*arrows), kind="stable")[:_ARROWS].tolist()
    data: list[dict[str, Any]] = [
        {
            "type": "scatter",
            "mode": "markers",
            "x": _short(points[:, 0]),
            "y": _short(points[:, 1]),
            "marker": {"color": GREY, "size": 4},
            "hoverinfo": "skip",
        }
    ]
    for j in longest:
        x, y = arrows[:, j].tolist()
        data.append(
            {
                "type": "scatter",
                "mode": "lines+markers+text",
                "x": [0, x],
                "y": [0, y],
                "text": ["", label(model.features.title(j), 24)],
                "textposition": f"{'top' if y > 0 else 'bottom'} {'right' if x > 0 else 'left'}",
                "line": {"color": ORANGE, "width": 1.5},
                "marker": {"symbol": "arrow", "angleref": "previous", "size": [0, 10]},
                "hoverinfo": "text",
                "cliponaxis": False,
            }
        )
    across, up = score_titles(model)[:2]
    return {
        "data": data,
        "layout": {
            "height": 500,
            "showlegend": False,
            "xaxis": _axis(across, range=[-3.4, 3.4]),
            "yaxis": _axis(up, range=[-3.4, 3.4]),
        },
    }


def points(model: Model, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The sample's scores, and the ways to colour them, best first. The page draws them."""
    colourings: list[tuple[float, dict[str, Any]]] = []
    for name in rows[0]["carried"] if rows else ():
        cells = [row["carried"][name] for row in rows]
        kinds = set(cells)
        if 1 < len(kinds) <= _MOST_CATEGORIES and len(kinds) < len(cells):
            order = sorted(
                kinds,
                key=lambda cell: (
                    isinstance(cell, str),
                    cell is None,
                    cell or 0 if not isinstance(cell, str) else cell,
                ),
            )
            colourings.append(
                (
                    0,
                    {
                        "name": name,
                        "categories": list(map(label, order)),
                        "values": list(map(order.index, cells)),
                    },
                )
            )
        elif len(kinds) > 1 and all(isinstance(cell, int | float | None) for cell in cells):
            values = [cell if cell is not None and math.isfinite(cell) else None for cell in cells]
            colourings.append(
                (2 if name.lower().endswith("id") else 1, {"name": name, "values": values})
            )
    colourings.append((1.5, {"name": "row number", "values": [row["row"] for row in rows]}))
    scores = np.array([row["scores"] for row in rows]).reshape(
        len(rows), min(model.n_components, 3)
    )
    return {
        "titles": score_titles(model),
        "scores": _short(scores.T),
        "rows": [row["row"] for row in rows],
        "hover": [
            "<br>".join(
                [
                    f"row {row['row']}",
                    *(f"{label(k, 20)}: {label(v)}" for k, v in list(row["carried"].items())[:4]),
                ]
            )
            for row in rows
        ],
        "colourings": [colouring for _, colouring in sorted(colourings, key=lambda pair: pair[0])],
    }
