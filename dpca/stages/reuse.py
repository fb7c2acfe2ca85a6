"""How much of the newest version still stands, given tonight's source and settings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dpca.errors import InputError, listed
from dpca.model import Model
from dpca.planner import Needs
from dpca.settings import (
    FEATURE_OPTIONS,
    MODEL_OPTIONS,
    ROLE_OPTIONS,
    SCORE_OPTIONS,
    Settings,
    WriteSettings,
)
from dpca.sources import Expected, Source
from dpca.storage import Location
from dpca.store.result import Result


def _changed(names: Iterable[str], settings: WriteSettings, before: dict[str, object]) -> list[str]:
    now = settings.public()
    return [name for name in names if name in now and now[name] != before.get(name, now[name])]


def _changed_features(settings: Settings, previous: Result) -> list[str]:
    before = dict.fromkeys(FEATURE_OPTIONS) | previous.run["settings"]
    return _changed(FEATURE_OPTIONS, settings, before)


def expected(dest: Location, settings: Settings) -> Expected | None:
    """A DEST goes on with the features that it was fitted on, whatever the defaults are now."""
    if (previous := Result.find(dest)) is None:
        return None
    if set(changed := _changed_features(settings, previous)) - set(ROLE_OPTIONS):
        return None
    return Expected(previous.model.features, () if changed else previous.run["source"]["carried"])


def align(source: Source, settings: Settings, previous: Result | None) -> Model | None:
    """The previous model, with the source's features put in its order.

    None if there is none, or if the user has asked for other features.
    """
    if previous is None:
        return None
    model = previous.model
    changed = _changed_features(settings, previous)
    if changed and source.features != model.features:
        _refuse_if_never(changed, settings, previous)
        return None
    now, before = source.features.names, model.feature_names
    if now and before:
        differences = {"lacks": _absent(before, now), "has gained": _absent(now, before)}
        problem = " and ".join(
            f"{verb} {listed(names)}" for verb, names in differences.items() if names
        )
    else:
        problem = f"has {source.features.grid()} features" * (
            source.features.shape != model.feature_shape
        )
    if problem:
        raise InputError(
            f"The columns of {source.label} are not those of {previous.location}: it {problem}. "
            "Restore them, choose the features with --columns or --exclude, or use a new DEST."
        )
    source.conform(model.features)
    return model


def _absent(names: Sequence[str], among: Sequence[str]) -> list[str]:
    known = {name.casefold() for name in among}
    return [name for name in names if name.casefold() not in known]


def _refuse_if_never(changed: list[str], settings: Settings, previous: Result) -> None:
    if changed and settings.refit == "never":
        raise InputError(
            f"The model of {previous.location} was fitted with another {listed(changed)}, and "
            "--refit never keeps it. Run once with --refit always, or restore the setting."
        )


def inherited(settings: Settings, previous: Result | None) -> Settings:
    """Where a model is being kept, the options that were left out are that model's."""
    if settings.refit == "always" or not (previous and previous.run["fit"]):
        return settings
    before = previous.run["fit"]["settings"]
    return Settings.parse({name: before.get(name) for name in MODEL_OPTIONS}, settings.given())


def model_stands(source: Source, settings: Settings, previous: Result) -> bool:
    """Whether tonight's rows are to be projected with the previous model."""
    fit = previous.run["fit"]
    if settings.refit == "always":
        same_rows = (
            fit is not None and source.fingerprint and fit["fingerprint"] == source.fingerprint
        )
        return bool(same_rows) and not _changed(
            [*MODEL_OPTIONS, "missing"], settings, fit["settings"]
        )
    changed = _changed(MODEL_OPTIONS, settings, fit["settings"]) if fit else []
    _refuse_if_never(changed, settings, previous)
    is_stale = settings.refit == "on-drift" and previous.drift and previous.drift["drifted"]
    return not changed and not is_stale


def scores_stand(source: Source, settings: WriteSettings, model: Model, previous: Result) -> bool:
    """Whether the previous scores are all there, as this run would write them for those rows."""
    run = previous.run
    if source.location is None or (run["model"], run["source"]["meaning"]) != (
        model.id,
        source.meaning,
    ):
        return False
    if _changed(SCORE_OPTIONS, settings, run["settings"]):
        return False
    sizes = {entry.name: entry.size for entry in previous.location.files()}
    return all(sizes.get(name) == size for name, (size, *_) in previous.manifest["files"].items())


def needs(settings: Settings, previous: Result | None) -> Needs:
    """Where a refit begins: at the step on which the last fit ended, and left its summaries."""
    if not (fit := previous and previous.run["fit"]):
        return Needs()
    is_same_job = not _changed(MODEL_OPTIONS, settings, fit["settings"])
    return Needs(fit["needed_float64"], fit.get("needed_solver") if is_same_job else None)
