"""Keeping the levels of rows that were deleted out of what a DEST shows.

A level may be a name. A kept model must hold it, but no report, record or history need say it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from dpca.dest.version import Version
from dpca.model import Projection


def absent_levels(model: Projection, seen: Collection[int], base: Version | None) -> list[int]:
    """List the features that are levels which no published row is known to have.

    `seen` are the levels of the rows that this run read, and `base` the version that it adds to.
    """
    width = len(model.inputs)
    unknown = base.record.absent_levels if base else range(width, model.n_features)
    return [feature for feature in unknown if feature - width not in seen]


def without_levels(model: Projection, absent: Sequence[int]) -> Projection:
    """Give the model as a report may show it, with a number in place of each absent level."""
    if not absent:
        return model
    features = iter(range(len(model.inputs), model.n_features))
    hidden = set(absent)
    levels = {
        column: [
            f"(level {n})" if next(features) in hidden else text for n, text in enumerate(own, 1)
        ]
        for column, own in model.categories.items()
    }
    names = [f"{column}={level}" for column, own in levels.items() for level in own]
    return replace(
        model, feature_names=(*(model.inputs.names or ()), *names), levels=json.dumps(levels)
    )


def censored(verdict: dict[str, Any] | None, model: Projection) -> dict[str, Any] | None:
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
