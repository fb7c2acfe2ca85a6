"""The page around the figures, with those that suit the data.

Jinja escapes every value, so names stay text."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dpca.errors import byte_size, counted, listed
from dpca.model import Projection
from dpca.model.explain import MOST_FACTORS, explain, telling_features
from dpca.model.messages import of_recall, of_turning, of_unseen
from dpca.report import curves, maps, points
from dpca.report.colouring import colourings
from dpca.report.drawing import TEMPLATE

_MOST_NUMBERED = 32
_LEADING_GENES = 8
_LIBRARY = b"/* plotly.js */"


@cache
def _template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"bytes": byte_size, "counted": counted, "listed": listed, "as": format}
    pages.filters["with_code"] = _with_code
    return pages.get_template(name)


def _with_code(text: str) -> str:
    """As HTML, with the settings that it names as code."""
    return re.sub(r"`([\w=]+)`", r"<code>\1</code>", html.escape(text))


def _plotly() -> bytes:
    spec = find_spec("plotly")  # found, not imported, which takes as long as the whole report
    assert spec is not None
    assert spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


def _has_telling_names(model: Projection) -> bool:
    """Places in a grid or in a long vector mean nothing as a list."""
    names = model.all_inputs.names or ()
    if len(model.all_inputs.shape) > 1:
        return False
    is_vector = all(name.endswith("]") or name.isdecimal() for name in names)
    return model.n_features <= _MOST_NUMBERED or not is_vector or bool(model.categories)


def summary(model: Projection, run: Mapping[str, Any] | None = None, place: str = "") -> str:
    """Of a model, or of the version at `place` that has that record."""
    facts = explain(model)
    recall = facts["recall"] and of_recall(facts["recall"], model.n_components)
    return _template("summary.html").render(
        facts=facts, run=run, place=place, recall=recall, is_named=_has_telling_names(model)
    )


def _kind(model: Projection, run: Mapping[str, Any], shown: points.Points) -> str:
    if "obs" in run["source"]["carried"] and _has_telling_names(model):
        return "cells"
    if maps.is_grid(model):
        return "field" if shown.times or model.all_inputs.coords else "images"
    return "table" if _has_telling_names(model) else "vectors"


def _figures(model: Projection, kind: str, shown: points.Points, recall: Any) -> dict[str, Any]:
    count = shown.scores.shape[1]
    has_rows = bool(shown.rows)
    has_scatter = has_rows and not (kind == "field" and shown.times)
    has_plane = count > 1 and model.explained_variance[1] > 0
    drawn = {
        "scree": curves.scree(model),
        "recall": recall and curves.recall(recall),
        "pictures": kind in ("field", "images") and maps.pictures(model),
        "series": has_rows and not has_scatter and points.series(model, shown),
        "flat": has_scatter and points.scatter(model, shown),
        "deep": has_scatter
        and count > 2
        and kind in ("table", "images")
        and not shown.names
        and points.in_depth(model, shown),
        "biplot": kind == "table" and has_plane and points.biplot(model, shown),
    }
    return {name: figure for name, figure in drawn.items() if figure}


def _loadings(model: Projection) -> list[tuple[str, list[float]]]:
    correlations = model.correlations[:MOST_FACTORS].T
    return [
        (model.features.title(j), correlations[j].tolist()) for j in sorted(telling_features(model))
    ]


def _ends(model: Projection) -> list[list[list[str]]]:
    """Of each first component, the features that weigh most at its high end, and at its low."""
    return [
        [
            [
                model.features.title(j)
                for j in np.argsort(-side)[:_LEADING_GENES].tolist()
                if side[j] > 0
            ]
            for side in (axis, -axis)
        ]
        for axis in model.components[:MOST_FACTORS]
    ]


def render(model: Projection, run: Mapping[str, Any], sample: Sequence[Mapping[str, Any]]) -> bytes:
    """`run` is the version's record, and `sample` some of its rows."""
    facts = explain(model)
    shown = points.Points.of(sample)
    figures = _figures(model, kind := _kind(model, run, shown), shown, facts["recall"])
    rows = run["source"]["rows"]
    source = run["source"]
    scores = run["scores"]
    page = _template("report.html").render(
        kind=kind,
        run=run,
        facts=facts,
        digits=int(-np.log10(max(run["checks"].get("variance_error", 1), 1e-15))),
        recall=facts["recall"] and of_recall(facts["recall"], model.n_components),
        drift=run["drift"] or run.get("drift_before_refit"),
        turning=run["change"] and of_turning(run["change"]),
        unseen="unseen_levels" in run and of_unseen(run["unseen_levels"]),
        size_before=rows * model.n_features * np.dtype(source["dtype"]).itemsize,
        size_after=rows * model.n_components * np.dtype(scores["dtype"]).itemsize,
        figures=figures,
        template=TEMPLATE,
        colourings=colourings(shown) if "flat" in figures else {},
        shown=shown,
        loadings=kind == "table" and _loadings(model),
        ends=kind == "cells" and _ends(model),
    )
    before, _, after = page.encode(errors="replace").partition(_LIBRARY)
    return b"".join([before, _plotly(), after])
