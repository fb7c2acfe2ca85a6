"""The report's figures, one at a time."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import plotly.graph_objects as go

from dpca.dest import reading
from dpca.dest.report_rows import SAMPLED_ROWS
from dpca.dest.version import Version
from dpca.errors import InputError, counted
from dpca.model import Model, quantize
from dpca.report import curves, maps, points
from dpca.report.colouring import by_category, colourings
from dpca.report.drawing import TEMPLATE, Figure, label
from dpca.sources.names import find_names

_WIDTH = 760


class ModelPlots:
    """Each method gives a Plotly figure, which a notebook shows."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def scree(self) -> go.Figure:
        """Draw the share of the variance in each component. Those that were kept are blue."""
        return _figure(curves.scree(self._model))

    def patterns(self) -> go.Figure:
        """Draw the first components: as maps or images of a grid, else along the features."""
        draw = maps.pictures if maps.is_grid(self._model) else maps.along_features
        return _figure(draw(self._model))

    def biplot(self, x: int | str = 1, y: int | str = 2) -> go.Figure:
        """Draw the leading features' correlations with two components, as arrows.

        Args:
            x, y: The components, such as 1 or "pc1".
        """
        return _figure(points.biplot(self._model, None, self._pair(x, y)))

    def _pair(self, *chosen: int | str) -> list[int]:
        """Give the positions of the components that a user has named."""
        count = int((self._model.explained_variance > 0).sum())
        positions = {str(at + 1): at for at in range(count)}
        for each in chosen:
            if str(each).removeprefix("pc") not in positions:
                raise InputError(
                    f"Cannot plot component {each!r}. The model has {counted(count, 'component')}: "
                    f"choose from 1 to {count}, or fit more."
                )
        return [positions[str(each).removeprefix("pc")] for each in chosen]


class ResultPlots(ModelPlots):
    """Each method gives a Plotly figure. Of many rows it shows 2,000, from all over the results."""

    def __init__(self, version: Version) -> None:
        super().__init__(version.model)
        self._version = version

    @cached_property
    def _points(self) -> points.Points:
        rows, scores, carried = reading.sample_rows(self._version.values_source(), SAMPLED_ROWS)
        return points.Points(rows, quantize.unrounded(scores, scores.dtype, self._model), carried)

    def scores(self, x: int | str = 1, y: int | str = 2, color: str | None = None) -> go.Figure:
        """Draw the rows on two components.

        Args:
            x, y: The components, such as 1 or "pc1".
            color: A carried column. By default the one that tells the rows apart best.

        Example:
            >>> result.plot.scores(1, 3, color="species")
        """
        pair = self._pair(x) if (self._model.n_components, y) == (1, 2) else self._pair(x, y)
        figure = points.scatter(self._model, self._points, pair)
        choices = colourings(self._points)
        if color is None:
            color, groups = next(iter(choices.items()))
        elif not isinstance(color, str):
            raise InputError("`color` is the name of a column that was carried beside the scores.")
        else:
            color = find_names([color], list(self._points.carried), "`color`", "the plot")[0]
            groups = choices.get(color) or by_category(self._points.carried[color])
        (whole,) = figure["data"]
        data = [
            whole
            | {key: [whole[key][at] for at in group["at"]] for key in ("x", "y", "hovertext")}
            | {"name": group.get("name"), "marker": whole["marker"] | _valid(group["marker"])}
            for group in groups
        ]
        return _figure(figure | {"data": data}).update_layout(legend_title_text=label(color))

    def biplot(self, x: int | str = 1, y: int | str = 2) -> go.Figure:
        """Draw the rows on two components, under arrows for the leading features.

        Args:
            x, y: The components, such as 1 or "pc1".
        """
        return _figure(points.biplot(self._model, self._points, self._pair(x, y)))

    def series(self) -> go.Figure:
        """Draw the first scores over a carried time, or else in the order of the rows."""
        return _figure(points.series(self._model, self._points))


def _valid(marker: Figure) -> dict[str, Any]:
    """Turn the gaps among a marker's colours from JSON's null into the NaN that Plotly wants."""
    colours = marker["color"]
    if isinstance(colours, str):
        return marker
    return marker | {"color": [float("nan") if c is None else float(c) for c in colours]}


def _figure(figure: Figure) -> go.Figure:
    return go.Figure(figure["data"], {"template": TEMPLATE, "width": _WIDTH, **figure["layout"]})
