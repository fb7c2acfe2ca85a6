"""What a DEST hands on to the next run's settings, and how those differ from the last run's."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpca.dest.version import Version
from dpca.errors import InputError, shortened
from dpca.linalg import reaching
from dpca.model import Model
from dpca.settings import (
    FEATURE_OPTIONS,
    MODEL_OPTIONS,
    ROLE_OPTIONS,
    SELECTION,
    Labelled,
    Settings,
)
from dpca.sources import ExpectedSchema
from dpca.sources.arrays.grids import over_features

Changed = dict[str, str]
"""Each setting that has changed has its old and its new value in words."""


def inherited(previous: Version | None, settings: Settings) -> Settings:
    """Fill in the options that were left out with the model's own, if the model is to be kept."""
    if previous is None or (settings.refit == "always" and not previous.pinned):
        return settings
    model = previous.model
    given = settings.given()
    features = _feature_options(previous, given)
    if previous.pinned:
        overruling = model.options | {"refit": "never"}
        return Settings.parse(model.transform_defaults, features, given, overruling)
    return Settings.parse(model.transform_defaults, features, _chosen_options(model), given)


def _chosen_options(model: Model) -> dict[str, Any]:
    """Give the options of a model that someone chose, without defaults and what those implied."""
    unchosen = {name: field.default for name, field in Settings.model_fields.items()}
    if model.cosine:
        unchosen["center"] = False
    return {name: value for name, value in model.options.items() if value != unchosen[name]}


def _feature_options(previous: Version, given: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options by which the last run chose its features, but for those now overruled."""
    overruled = {"exclude"} if "columns" in given else set()
    if given.keys() & {"features_in_rows", "sample_dim"}:
        overruled |= {"features_in_rows", "sample_dim"}
    names = [name for name in FEATURE_OPTIONS if name not in (*overruled, *MODEL_OPTIONS)]
    return {name: previous.record.settings.get(name) for name in names}


def expected_schema(previous: Version | None, settings: Settings) -> ExpectedSchema | None:
    """Give the features that a DEST goes on with, whatever the defaults are now.

    That is None for a new DEST, and for settings that choose the features in another way.
    """
    if previous is None:
        return None
    changed = changed_feature_options(previous, settings)
    if changed.keys() - set(ROLE_OPTIONS):
        return None
    source = previous.record.source
    known_columns = () if changed else {*source.carried, *source.set_aside}
    return replace(previous.model.schema.expected, carried=known_columns)


def changed_options(
    names: Iterable[str], before: Mapping[str, Any], now: Mapping[str, Any]
) -> Changed:
    """Compare the settings of those `names` that both runs have."""
    return {
        name: f"{_spelled(before[name])} (now {_spelled(now[name])})"
        for name in names
        if name in before and name in now and before[name] != now[name]
    }


def _spelled(value: object) -> str:
    return "unset" if value is None else shortened(json.dumps(value, ensure_ascii=False))


def changed_feature_options(previous: Version, settings: Settings) -> Changed:
    """Compare the settings that decide which features a source has."""
    before = dict.fromkeys(FEATURE_OPTIONS) | previous.model.options | previous.record.settings
    return changed_options(FEATURE_OPTIONS, before, settings.public())


def changed_model_options(model: Model, settings: Settings) -> Changed:
    """Compare the settings that decide a model with those that gave `model`."""
    own = {name: Settings.model_fields[name].default for name in MODEL_OPTIONS}
    own |= {name: value for name, value in model.options.items() if value is not None}
    wanted = settings.of_model()
    if model.settings is None:  # it does not say how it was asked for, so any way will do
        own["solver"] = settings.solver if settings.solver == model.solver else "auto"
        if model.n_components == reaching(model.spectrum, model.total_variance, settings.share):
            own["threshold"] = settings.share
    for name in SELECTION:
        if not wanted[name]:
            own[name] = None  # the one way that is asked for now is enough to name
    if settings.recall:  # it was measured in that type
        own["dtype"] = model.dtype
        wanted["dtype"] = settings.dtype
    names = [
        name
        for name, value in wanted.items()
        if value != own[name] and _by_feature(value, model) != _by_feature(own[name], model)
    ]
    before = dict.fromkeys(names) | model.options | {"dtype": model.dtype}
    return changed_options(names, before, settings.public())


def _by_feature(value: Any, model: Model) -> Any:
    """Give a labelled mask or weights as a list over the features, so that their order is moot."""
    if not (isinstance(value, dict) and isinstance(value.get("values"), list)):
        return value
    with suppress(InputError):
        return over_features(Labelled(**value), model.schema.all_inputs, "", "").tolist()
    return value
