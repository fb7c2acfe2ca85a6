"""Figures of the components themselves: as maps, as images, or along the features."""

from __future__ import annotations

import math

import numpy as np

from dpca.linalg import Array
from dpca.model import Model
from dpca.model.explain import telling_features
from dpca.report.drawing import ABOVE, COLOUR_BAR, Figure, axis, label, short, title_of
from dpca.sources import Features

_DIVERGING = [[0, "#1f5fa8"], [0.5, "#f7f7f5"], [1, "#b2402c"]]
_BLANK = "#d9dde2"
_MOST_IMAGES = 12
_MOST_MAPS = 6
_MOST_LINES = 3
_PICTURE_SIDE = 96


def _upright(components: Array, features: Features) -> tuple[Array, list[Array]]:
    """Give the components as images with the top row first, and a map's coordinates."""
    shape = features.shape
    dims = features.dims or ("",) * len(features.shape)
    by_size = sorted(range(len(shape)), key=lambda axis: (shape[axis], -axis), reverse=True)
    long_axes = [axis for axis in by_size if shape[axis] > 1]
    north = next((axis for axis in long_axes if "lat" in dims[axis].lower()), None)
    east = next((axis for axis in long_axes if "lon" in dims[axis].lower()), None)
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
    latitudes = labels[dims[north]]
    step = -1 if latitudes[0] < latitudes[-1] else 1
    across = labels.get(dims[shown[1]], np.zeros(2))
    is_map = shown[1] == east and np.all(np.diff(across) > 0)
    return grids[:, ::step], [latitudes[::step], across] if is_map else []


def is_grid(model: Model) -> bool:
    return sum(size > 1 for size in model.schema.all_inputs.shape) > 1


def pictures(model: Model) -> Figure:
    """Draw the first components of a grid, each scaled to its largest value."""
    components = np.where(model.empty, np.nan, model.components[:_MOST_IMAGES])
    grids, degrees = _upright(
        model.schema.over_all_inputs(components, np.nan), model.schema.all_inputs
    )
    down, across = (math.ceil(size / _PICTURE_SIDE) for size in grids.shape[1:])
    grids = grids[: _MOST_MAPS if degrees else None, ::down, ::across]
    data: list[Figure] = []
    layout: Figure = {"annotations": [], "plot_bgcolor": _BLANK}
    for index, grid in enumerate(grids):
        n = str(index + 1) if index else ""
        limit = np.nanmax(np.abs(grid), initial=1e-12)
        trace = {"type": "heatmap", "z": short(np.round(grid / limit, 2)), "coloraxis": "coloraxis"}
        if degrees:
            trace |= {"y": degrees[0][::down].tolist(), "x": degrees[1][::across].tolist()}
        data.append(trace | {"hoverinfo": "skip", "xaxis": f"x{n}", "yaxis": f"y{n}"})
        layout = _with_panel(layout, n, title_of(model, index), is_map=bool(degrees))
    bar = COLOUR_BAR | {"orientation": "h", "len": 220, "lenmode": "pixels"}
    bar |= {"yref": "container", "y": 0, "yanchor": "bottom"}
    layout["coloraxis"] = {"colorscale": _DIVERGING, "cmin": -1, "cmax": 1, "colorbar": bar}
    # So many panels stand side by side, on a wide screen and on a narrow one.
    if degrees:
        tall = np.ptp(degrees[0]) / np.ptp(degrees[1])
        wide = 2
    else:
        tall = grids.shape[1] / grids.shape[2]
        wide = 6 if tall > 0.75 else 3
    narrow = math.ceil(wide / 2)
    return {
        "data": data,
        "layout": layout | _in_columns(len(grids), wide, 960 / wide * tall, bool(degrees)),
        "narrow": layout | _in_columns(len(grids), narrow, 320 / narrow * tall, bool(degrees)),
    }


def _with_panel(layout: Figure, n: str, title: str, *, is_map: bool) -> Figure:
    """Add the axes and the title of the panel whose axes have the suffix `n`."""
    across = {"visible": is_map, "constrain": "domain", "showgrid": False, "zeroline": False}
    across |= {"ticksuffix": "°", "ticks": "outside"}
    up = across | {"scaleanchor": f"x{n}", "autorange": is_map or "reversed"}
    position = {
        "xref": f"x{n} domain",
        "yref": f"y{n} domain",
        "x": 0.5,
        "y": 1,
        "yanchor": "bottom",
    }
    titles = [*layout["annotations"], {"text": title, "showarrow": False, **position}]
    return layout | {f"xaxis{n}": across, f"yaxis{n}": up, "annotations": titles}


def _in_columns(count: int, columns: int, height: float, has_axes: bool) -> Figure:
    """Lay out `count` panels of about that `height`."""
    lines = math.ceil(count / columns)
    height = min(max(0.9 * height, 60), 340)
    gap = 64 if has_axes else 34
    grid = {"rows": lines, "columns": min(count, columns), "pattern": "independent"}
    return {
        "height": round((height + gap) * lines) + 50,
        "margin": {"l": 40 if has_axes else 0, "r": 0, "t": 24, "b": 74 if has_axes else 50},
        "grid": grid | {"xgap": 0.12, "ygap": gap / (height + gap)},
    }


def along_features(model: Model) -> Figure:
    """Draw the first components of rows that are no grid: bars if named, else lines."""
    is_named = bool(model.feature_names and model.feature_coords is None)
    shown = sorted(telling_features(model)) if is_named else list(range(model.n_features))
    data = [
        {
            "type": "bar" if is_named else "scatter",
            "name": title_of(model, index),
            "y": short(row[shown]),
        }
        for index, row in enumerate(model.components[:_MOST_LINES])
    ]
    ticks = list(range(0, len(shown), 1 if is_named else math.ceil(len(shown) / 10)))
    names = [label(model.schema.features.title(shown[at]), 24) for at in ticks]
    across = axis("feature", tickvals=ticks, ticktext=names)
    return {"data": data, "layout": {"xaxis": across, "yaxis": axis("weight"), "legend": ABOVE}}
