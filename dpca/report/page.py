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
from dpca.linalg import Array
from dpca.model import Model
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
    """Give `text` as HTML, with the settings that it names as code."""
    return re.sub(r"`([\w=]+)`", r"<code>\1</code>", html.escape(text))


def _plotly() -> bytes:
    spec = find_spec("plotly")  # found, not imported, which takes as long as the whole report
    assert spec is not None
    assert spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


def _has_telling_names(model: Model) -> bool:
    """Tell whether features are worth listing. Positions in a grid or a vector are not."""
    names = model.schema.all_inputs.names or ()
    if len(model.schema.all_inputs.shape) > 1:
        return False
    is_vector = all(name.endswith("]") or name.isdecimal() for name in names)
    return model.n_features <= _MOST_NUMBERED or not is_vector or bool(model.categories)


def summary(model: Model, run: Mapping[str, Any] | None = None, path: str = "") -> str:
    """Give the HTML for a notebook: of a model, or of the version at `path` with that `run`."""
    facts = explain(model)
    recall = facts["recall"] and of_recall(facts["recall"], model.n_components)
    return _template("summary.html").render(
        facts=facts, run=run, path=path, recall=recall, is_named=_has_telling_names(model)
    )


def _kind(model: Model, run: Mapping[str, Any], shown: points.Points) -> str:
    """Name the kind of data, which decides the figures."""
    if "obs" in run["source"]["carried"] and _has_telling_names(model):
        return "cells"
    if maps.is_grid(model):
        return "field" if shown.times or model.schema.all_inputs.coords else "images"
    return "table" if _has_telling_names(model) else "vectors"


def _figures(model: Model, kind: str, shown: points.Points, recall: Any) -> dict[str, Any]:
    """Draw the figures that suit the data, by their names in the page."""
    count = shown.scores.shape[1]
    figures = {"scree": curves.scree(model)}
    if recall:
        figures["recall"] = curves.recall(recall)
    if kind in ("field", "images"):
        figures["pictures"] = maps.pictures(model)
    if shown.rows and kind == "field" and shown.times:
        figures["series"] = points.series(model, shown)
    elif shown.rows:
        figures["flat"] = points.scatter(model, shown)
        if count > 2 and kind in ("table", "images") and not shown.names:
            figures["deep"] = points.in_depth(model, shown)
    if kind == "table" and count > 1 and model.explained_variance[1] > 0:
        figures["biplot"] = points.biplot(model, shown)
    return figures


def _loadings(model: Model) -> list[tuple[str, list[float]]]:
    correlations = model.correlations[:MOST_FACTORS].T
    return [
        (model.schema.features.title(j), correlations[j].tolist())
        for j in sorted(telling_features(model))
    ]


def _ends(model: Model) -> list[list[list[str]]]:
    """Name, for each first component, the features that weigh most at its high and its low end."""

    def heaviest(weights: Array) -> list[str]:
        order = np.argsort(-weights)[:_LEADING_GENES].tolist()
        return [model.schema.features.title(j) for j in order if weights[j] > 0]

    return [[heaviest(axis), heaviest(-axis)] for axis in model.components[:MOST_FACTORS]]


def render(model: Model, run: Mapping[str, Any], sample: Sequence[Mapping[str, Any]]) -> bytes:
    """Give report.html for a version with the record `run`, and a `sample` of its rows."""
    facts = explain(model)
    shown = points.Points.of(sample)
    kind = _kind(model, run, shown)
    figures = _figures(model, kind, shown, facts["recall"])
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
