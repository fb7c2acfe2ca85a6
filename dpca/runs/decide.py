"""What tonight's run will do, and why. Nothing here reads or writes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from dpca.dest.records import RunRecord
from dpca.dest.reuse import ReusedFiles
from dpca.errors import BusyError, InputError, counted, listed, shortened
from dpca.linalg import reaching
from dpca.model import Projection
from dpca.settings import (
    FEATURE_OPTIONS,
    MODEL_OPTIONS,
    ROLE_OPTIONS,
    SCORE_OPTIONS,
    SELECTION,
    Labelled,
    Settings,
    WriteSettings,
)
from dpca.solvers import Fallbacks, named
from dpca.sources import AuxiliaryColumns, ExpectedSchema, Features
from dpca.sources.arrays.grids import over_features


@dataclass(frozen=True)
class Last:
    """The newest version of the DEST."""

    label: str
    record: RunRecord
    model: Projection
    is_whole: bool = True
    """Whether all its files are there, and no others."""
    pinned: str | None = None


@dataclass(frozen=True)
class Tonight:
    """The source as it is now."""

    label: str
    features: Features
    rows: int
    fingerprint: str | None
    meaning: str
    usual_format: str = "zarr"
    continues: bool | None = None
    """Whether it begins with the rows of the last version. Only an append finds out."""
    kept: ReusedFiles | None = None
    """Of a Delta table, the files that still hold its scores."""
    doubt: str = ""
    """Why it counts as changed, if its rows may be the same."""
    auxiliary: AuxiliaryColumns = AuxiliaryColumns()  # noqa: RUF009
    fits_the_same: bool = False
    """Whether the rows that meet its condition are those that the last model was fitted on."""


@dataclass(frozen=True)
class Decision:
    action: Literal["up to date", "append", "project", "fit"]
    reason: str
    settings: Any
    """With those that a kept model hands on."""
    model: Projection | None = None
    """The one to project with; for a fit, the one whose signs to follow."""
    needs: Fallbacks = Fallbacks()  # noqa: RUF009
    same_scores: bool = False
    """Whether the last version holds what this run would write for the same rows."""
    kept: ReusedFiles | None = None
    fits_the_same: bool = False
    is_judged: bool = False
    """Whether this model has judged the last version's rows for drift."""

    @property
    def may_refit(self) -> bool:
        """Whether a fit follows the projection if the rows turn out to have drifted."""
        is_kept = self.action in ("append", "project")
        return is_kept and self.settings.refit == "on-drift" and not self.fits_the_same


def decide(
    last: Last | None, source: Tonight, settings: WriteSettings, model: Projection | None = None
) -> Decision:
    """`model` is the one that the user gave. Without it, `settings` are those of `reduce`."""
    decision = _decide(last, source, settings, model)
    stays = "No row that meets fit_where has changed, so the model stays." * source.fits_the_same
    remarks = [
        stays * (decision.action != "fit"),
        decision.reason,
        source.doubt * (decision.action in ("fit", "project")),
    ]
    if last and last.pinned:
        remarks.append(
            f"{last.pinned} is pinned: it is kept, and its model used, until dpca unpin."
        )
    return replace(
        decision, reason=" ".join(filter(None, remarks)), fits_the_same=source.fits_the_same
    )


def _decide(
    last: Last | None, source: Tonight, settings: WriteSettings, model: Projection | None
) -> Decision:
    is_delta = (settings.format or source.usual_format) == "delta"
    if last and last.record.scores.format == "delta" and not is_delta:
        raise InputError(
            f"{last.label} belongs to a Delta table, whose readers would be left with old scores. "
            "Pass `format='delta'`, or use another DEST."
        )
    if model is not None:
        if last and last.pinned and model.id != last.model.id:
            raise BusyError(f"{last.pinned} was pinned as this run began. Run again.")
        return _projecting(last, source, settings, model)
    assert isinstance(settings, Settings)
    named(settings.solver)
    if last is None:
        return Decision("fit", "Nothing is published yet.", settings)
    settings = inherited(last, settings)
    roles = _changed_features(settings, last)
    problem = feature_changes(source.features, source.auxiliary, last.model)
    if roles and (problem or source.features != last.model.inputs):
        return Decision("fit", _refit_for(roles, settings, last), settings)
    if problem:
        raise InputError(
            f"The columns of {source.label} are not those of {last.label}: it {problem}. "
            "Restore them, choose the features with `columns` or `exclude`, or use a new DEST."
        )
    fit = last.record.fit
    names = differences(last.model, settings)
    changed = _changed(
        names,
        settings.public(),
        dict.fromkeys(names) | last.model.options | {"dtype": last.model.dtype},
    )
    needs = (
        Fallbacks(fit.needed_float64, None if changed else fit.needed_solver)
        if fit
        else Fallbacks()
    )
    if reason := _refit_for(changed, settings, last) or _why_stale(last, source, settings):
        return Decision("fit", reason, settings, last.model, needs)
    return replace(_projecting(last, source, settings, last.model), needs=needs)


def inherited(last: Last | None, settings: Settings) -> Settings:
    """Where the model is kept, the options that were left out are its own."""
    if last is None or not (last.pinned or settings.refit != "always"):
        return settings
    transform_defaults = last.model.transform_defaults
    given = settings.given()
    own = _chosen_for(last.model)
    features = _chosen_features(last, given)
    if last.pinned:
        return Settings.parse(
            transform_defaults, features, given, last.model.options, {"refit": "never"}
        )
    return Settings.parse(transform_defaults, features, own, given)


def _chosen_for(model: Projection) -> dict[str, Any]:
    """Give the options of a model that someone chose, without defaults and what those implied."""
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    implied = {"center": False} if model.cosine else {}
    unchosen = defaults | implied
    return {name: value for name, value in model.options.items() if value != unchosen[name]}


def _chosen_features(last: Last, given: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options by which the last run chose its features, but for those now overruled."""
    overruled = {"exclude"} if "columns" in given else set()
    if given.keys() & {"features_in_rows", "sample_dim"}:
        overruled |= {"features_in_rows", "sample_dim"}
    names = [name for name in FEATURE_OPTIONS if name not in overruled]
    return {name: last.record.settings.get(name) for name in names if name not in MODEL_OPTIONS}


def differences(model: Projection, settings: Settings) -> list[str]:
    """The names of those of `settings` that ask for another model."""
    own = {name: Settings.model_fields[name].default for name in MODEL_OPTIONS}
    own |= {name: value for name, value in model.options.items() if value is not None}
    wanted = settings.of_model()
    if model.settings is None:  # any way to ask for what it is will do
        own["solver"] = settings.solver if settings.solver == model.solver else "auto"
        if model.n_components == reaching(model.spectrum, model.total_variance, settings.share):
            own["threshold"] = settings.share
    for name in SELECTION:
        own[name] = own[name] if wanted[name] else None
    if settings.recall:  # which was measured in that type
        own["dtype"] = model.dtype
        wanted["dtype"] = settings.dtype
    return [
        name
        for name, value in wanted.items()
        if value != own[name] and _by_feature(value, model) != _by_feature(own[name], model)
    ]


def _by_feature(value: Any, model: Projection) -> Any:
    """Give a labelled mask or weights as a list over the features, so that their order is moot."""
    if not (isinstance(value, dict) and isinstance(value.get("values"), list)):
        return value
    with suppress(InputError):
        return over_features(Labelled(**value), model.all_inputs, "", "").tolist()
    return value


def _refit_for(changed: Mapping[str, str], settings: Settings, last: Last) -> str:
    if changed and last.pinned:
        raise InputError(
            f"The model of {last.label} was fitted with {_in_words(changed)}, and it is pinned. "
            "Restore the setting, or run dpca unpin."
        )
    if changed and settings.refit == "never":
        raise InputError(
            f"The model of {last.label} was fitted with {_in_words(changed)}, and "
            "`refit='never'` keeps it. Run once with `refit='always'`, or restore the setting."
        )
    return f"The last model was fitted with {_in_words(changed)}." if changed else ""


def _why_stale(last: Last, source: Tonight, settings: Settings) -> str:
    record = last.record
    fit = last.record.fit
    if settings.anomaly and last.model.t2_limit is None and settings.refit != "never":
        return f"The model of {record.version} has no limits for anomalies."
    if settings.refit != "always":
        has_drifted = settings.refit == "on-drift" and record.drift and record.drift.drifted
        is_current = source.fits_the_same or (
            fit and fit.matching and fit.fingerprint == source.fingerprint
        )
        return (
            f"The last rows of {record.version} had drifted."
            if has_drifted and not is_current
            else ""
        )
    if fit is None:
        return f"The model of {record.version} was given, not fitted here."
    if source.fingerprint is None:
        return "Rows in memory cannot be recognized."
    if source.fingerprint != fit.fingerprint and not source.fits_the_same:
        return "The source has changed since the last fit."
    return _refit_for(_changed(["missing"], settings.public(), fit.settings), settings, last)


def _projecting(
    last: Last | None, source: Tonight, settings: WriteSettings, model: Projection
) -> Decision:
    if last is None:
        return Decision("project", "Nothing is published yet.", settings, model)
    record = last.record
    version = last.record.version
    now = settings.public() | {"format": settings.format or source.usual_format}
    before = {"anomaly": False, "dtype": None} | record.settings | {"format": record.scores.format}
    changed = _changed(SCORE_OPTIONS, now, before)
    for applies, reason in (
        (not _is_same_model(last, model), f"{version} was made with another model."),
        (source.fingerprint is None, "Rows in memory cannot be recognized."),
        (
            record.source.meaning != source.meaning,
            f"{version} read another source, or read it otherwise.",
        ),
        (not last.is_whole, f"Files of {version} are missing, damaged or not its own."),
    ):
        if applies:
            return Decision("project", reason, settings, model)
    if changed:
        reason = f"{version} was written with {_in_words(changed)}."
        return Decision("project", reason, settings, model, is_judged="missing" not in changed)
    added = source.rows - record.scores.rows
    same = Decision(
        "project", "", settings, model, same_scores=True, kept=source.kept, is_judged=True
    )
    if source.fingerprint == record.source.fingerprint or (source.continues and not added):
        reason = f"The source and the settings are unchanged: {version} is up to date."
        return replace(same, action="up to date", reason=reason)
    if record.scores.name != "scores":
        return replace(same, reason=f"The source has changed since {version}.")
    if source.kept and source.kept.rows and not source.continues:
        stay = counted(source.kept.rows, "row")
        return replace(same, reason=f"Rows of {version} have changed. The scores of {stay} stay.")
    if source.continues is False or added < 0:
        return replace(same, reason=f"Rows of {version} have changed, so all are projected anew.")
    return replace(same, action="append", reason=f"Appending {counted(added, 'row')} to {version}.")


def _is_same_model(last: Last, model: Projection) -> bool:
    # Ids of version 1 do not cover the scale.
    return last.record.model == model.id and last.model.int8_scale == model.int8_scale


def expected(last: Last | None, settings: Settings) -> ExpectedSchema | None:
    """A DEST goes on with the features that it was fitted on, whatever the defaults are now."""
    if last is None or set(changed := _changed_features(settings, last)) - {*ROLE_OPTIONS}:
        return None
    met = () if changed else {*last.record.source.carried, *last.record.source.set_aside}
    return replace(last.model.expected, carried=met)


def feature_changes(now: Features, auxiliary: AuxiliaryColumns, model: Projection) -> str:
    """In words; nothing if at most the numbers' order or the letter case differs."""
    before = model.inputs
    if list(map(str.casefold, auxiliary.categorical)) != list(map(str.casefold, model.categories)):
        return f"has as categorical {listed(auxiliary.categorical) or 'none'}"
    if change := now.change_of_units(before) or now.change_of_place(before):
        return change
    if not (now.names and before.names):
        return f"has {now.grid()} features" * (now.shape != before.shape)
    changes = {"lacks": now.lacking(before), "has gained": before.lacking(now)}
    return " and ".join(f"{verb} {listed(names)}" for verb, names in changes.items() if names)


def _changed(
    names: Iterable[str], now: Mapping[str, Any], before: Mapping[str, Any]
) -> dict[str, str]:
    """For each of `names` whose value differs, both values."""
    pairs = {name: (before[name], now[name]) for name in names if name in before and name in now}
    return {n: f"{_spelled(a)} (now {_spelled(b)})" for n, (a, b) in pairs.items() if a != b}


def _changed_features(settings: Settings, last: Last) -> dict[str, str]:
    before = dict.fromkeys(FEATURE_OPTIONS) | last.model.options | last.record.settings
    return _changed(FEATURE_OPTIONS, settings.public(), before)


def _spelled(value: object) -> str:
    return "unset" if value is None else shortened(json.dumps(value, ensure_ascii=False))


def _in_words(changed: Mapping[str, str]) -> str:
    return listed([f"{name} {values}" for name, values in changed.items()])
