"""The page around the figures. Jinja escapes every value, so names stay text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dpca.errors import byte_size, counted, listed
from dpca.model import Model
from dpca.model.meaning import explain
from dpca.model.wording import of_recall, of_turning, of_unseen
from dpca.report import figures

_MOST_NUMBERED = 32
_LIBRARY = b"/* plotly.js */"


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"bytes": byte_size, "counted": counted, "listed": listed, "as": format}
    return pages.get_template("report.html")


def _plotly() -> bytes:
    spec = find_spec("plotly")  # found, not imported, which takes as long as the whole report
    assert spec is not None
    assert spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


def _has_telling_names(model: Model) -> bool:
    """Places in a grid or in a long vector mean nothing as a list."""
    names = model.all_inputs.names or ()
    if len(model.all_inputs.shape) > 1:
        return False
    is_vector = all(name.endswith("]") or name.isdecimal() for name in names)
    return model.n_features <= _MOST_NUMBERED or not is_vector or bool(model.categories)


def render(model: Model, run: Mapping[str, Any], sample: Sequence[Mapping[str, Any]]) -> bytes:
    """`run` is the version's record, and `sample` some of its rows."""
    threshold, facts = model.options.get("threshold"), explain(model)
    is_named = _has_telling_names(model)
    drawn = {
        "scree": figures.scree(model, threshold),
        "recall": facts["recall"] and figures.recall(facts["recall"]),
        "pictures": figures.pictures(model),
        "series": figures.series(model, sample),
        "heat": is_named and figures.heat_map(model),
        "biplot": is_named and figures.biplot(model, sample),
    }
    rows, source, scores = run["source"]["rows"], run["source"], run["scores"]
    page = _template().render(
        run=run,
        facts=facts,
        digits=int(-np.log10(max(run["checks"].get("variance_error", 1), 1e-15))),
        recall=facts["recall"] and of_recall(facts["recall"], model.n_components),
        drift=run["drift"] or run.get("drift_before_refit"),
        turning=run["change"] and of_turning(run["change"]),
        unseen="unseen_levels" in run and of_unseen(run["unseen_levels"]),
        size_before=rows * model.n_features * np.dtype(source["dtype"]).itemsize,
        size_after=rows * model.n_components * np.dtype(scores["dtype"]).itemsize,
        figures={name: figure for name, figure in drawn.items() if figure},
        points=figures.points(model, sample),
    )
    before, _, after = page.encode(errors="replace").partition(_LIBRARY)
    return b"".join([before, _plotly(), after])
