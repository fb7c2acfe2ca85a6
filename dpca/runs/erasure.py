"""Keeping the levels of rows that were deleted out of what a DEST shows.

A level may be a name. A kept model must hold it, but no report, record or history need say it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from dpca.dest.version import Version
from dpca.model import Model


def absent_levels(model: Model, seen: Collection[int], base: Version | None) -> list[int]:
    """List the features that are levels which no published row is known to have.

    `seen` are the levels of the rows that this run read, and `base` the version that it adds to.
    """
    width = len(model.schema.inputs)
    unknown = base.record.absent_levels if base else range(width, model.n_features)
    return [feature for feature in unknown if feature - width not in seen]


def without_levels(model: Model, absent: Sequence[int]) -> Model:
    """Give the model as a report may show it, with a number in place of each absent level."""
    if not absent:
        return model
    hidden = set(absent)
    names = list(model.schema.inputs.names or ())
    shown_levels: dict[str, list[str]] = {}
    feature = len(model.schema.inputs)
    for column, levels in model.categories.items():
        shown_levels[column] = []
        for number, level in enumerate(levels, 1):
            shown = f"(level {number})" if feature in hidden else level
            shown_levels[column].append(shown)
            names.append(f"{column}={shown}")
            feature += 1
    return replace(model, feature_names=tuple(names), levels=json.dumps(shown_levels))


def censored(verdict: dict[str, Any] | None, model: Model) -> dict[str, Any] | None:
    """Give a drift verdict that names only the column of each level that `model` does not show."""
    if not (verdict and model.categories):
        return verdict
    known = set(model.feature_names or ())
    text = verdict["verdict"]
    features = []
    for feature in verdict["features"]:
        name = feature["name"]
        column = next((c for c in model.categories if name.startswith(f"{c}=")), None)
        if column is not None and name not in known:
            text = text.replace(repr(name), repr(column))
            name = column
        features.append(feature | {"name": name})
    return verdict | {"verdict": text, "features": features}
