"""What tonight's run will do, and why. The facts come from `SourceDiff`; nothing here writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from dpca.dest.reuse import ReusedFiles
from dpca.dest.version import Version
from dpca.errors import BusyError, InputError, counted, listed
from dpca.model import Model
from dpca.runs.changes import SourceDiff
from dpca.runs.inherit import (
    Changed,
    changed_feature_options,
    changed_model_options,
    changed_options,
)
from dpca.runs.job import AnyJob
from dpca.settings import SCORE_OPTIONS, Settings
from dpca.solvers import Fallbacks, named


@dataclass(frozen=True)
class Decision:
    """A decision is one of four actions, with its reason in words.

    - "up to date": publish nothing.
    - "append": add the scores of the new rows to the previous version.
    - "project": make a new version with a model that exists.
    - "fit": make a new model, and a new version with it.
    """

    action: Literal["up to date", "append", "project", "fit"]
    reason: str
    model: Model | None = None
    """The run projects with this model. A fit only follows its signs."""
    reused_files: ReusedFiles | None = None
    """These files of a shared table stay as they are, and their rows are not read."""
    has_judged_old_rows: bool = False
    """This model has judged the previous version's rows for drift, so only new ones are judged."""
    may_refit: bool = False
    """A fit follows the projection if the rows turn out to have drifted."""
    spares_fitted_rows: bool = False
    """The source has changed, but the model is still the fit of the rows that meet `fit_where`."""
    fallbacks: Fallbacks = Fallbacks()  # noqa: RUF009
    """A fit begins with what the last one had to fall back to."""
    drift_before_refit: Mapping[str, Any] | None = None
    """This is the old model's verdict on the new rows, if those were judged before a fit."""

    def refit_for_drift(self, verdict: Mapping[str, Any] | None) -> Decision:
        """Give the decision to fit after all, since the rows have drifted."""
        assert verdict is not None
        reason = f"{verdict['verdict']} Refitting."
        return Decision("fit", reason, self.model, fallbacks=self.fallbacks)


def decide(job: AnyJob, changes: SourceDiff, given: Model | None = None) -> Decision:
    """Decide a `reduce`, or with a `given` model a `transform` or a `reconstruct`."""
    previous = job.previous
    if isinstance(job.settings, Settings):
        named(job.settings.solver)  # a misspelled solver is refused even on a night with no fit
    if previous is None:
        return Decision("project" if given else "fit", "Nothing is published yet.", given)
    if previous.format.is_shared and job.format is not previous.format:
        raise InputError(
            f"{previous.location} belongs to {previous.format.title}, whose readers would be left "
            f"with old scores. Pass `format={previous.format.name!r}`, or use another DEST."
        )
    if given is None:
        decision = _for_reduce(job, previous, changes)
    elif previous.pinned and given.id != previous.model.id:
        raise BusyError(f"{previous.pinned} was pinned as this run began. Run again.")
    else:
        decision = _with_model(job, previous, changes, given)

    sentences = [decision.reason]
    if decision.spares_fitted_rows:
        sentences.insert(0, "No row that meets fit_where has changed, so the model stays.")
    if decision.action in ("fit", "project") and changes.why_unrecognized:
        sentences.append(changes.why_unrecognized)
    if previous.pinned:
        sentences.append(
            f"{previous.pinned} is pinned: it is kept, and its model used, until dpca unpin."
        )
    return replace(decision, reason=" ".join(sentences))


def _for_reduce(job: AnyJob, previous: Version, changes: SourceDiff) -> Decision:
    """Decide whether the previous model still stands and, if it does, which rows need scores."""
    settings = job.settings
    assert isinstance(settings, Settings)
    model = previous.model

    of_features = changed_feature_options(previous, settings)
    if of_features and (changes.columns or changes.source.features != model.schema.inputs):
        return Decision("fit", _refit_for(of_features, settings, previous))
    if changes.columns:
        raise InputError(
            f"The columns of {changes.source.label} are not those of {previous.location}: it "
            f"{changes.columns}. Restore them, choose the features with `columns` or `exclude`, "
            "or use a new DEST."
        )

    of_model = changed_model_options(model, settings)
    fallbacks = Fallbacks()
    if fit := previous.record.fit:
        fallbacks = Fallbacks(fit.needed_float64, None if of_model else fit.needed_solver)
    if of_model:
        return Decision("fit", _refit_for(of_model, settings, previous), model, fallbacks=fallbacks)
    if reason := _why_stale(previous, changes, settings):
        return Decision("fit", reason, model, fallbacks=fallbacks)

    decision = _with_model(job, previous, changes, model)
    may_refit = settings.refit == "on-drift" and decision.action != "up to date"
    return replace(
        decision,
        may_refit=may_refit and not changes.spares_fitted_rows,
        spares_fitted_rows=changes.spares_fitted_rows,
        fallbacks=fallbacks,
    )


def _refit_for(changed: Changed, settings: Settings, previous: Version) -> str:
    """Give the reason for a refit with `changed` settings, or refuse them if none is allowed."""
    fitted_with = f"was fitted with {_in_words(changed)}"
    if previous.pinned:
        raise InputError(
            f"The model of {previous.location} {fitted_with}, and it is pinned. Restore the "
            "setting, or run dpca unpin."
        )
    if settings.refit == "never":
        raise InputError(
            f"The model of {previous.location} {fitted_with}, and `refit='never'` keeps it. Run "
            "once with `refit='always'`, or restore the setting."
        )
    return f"The last model {fitted_with}."


def _why_stale(previous: Version, changes: SourceDiff, settings: Settings) -> str:
    """Say why the previous model must be fitted anew under the `refit` policy, or nothing."""
    record = previous.record
    fit = record.fit
    fingerprint = changes.source.fingerprint
    if settings.refit == "never":
        return ""
    if settings.anomaly and previous.model.t2_limit is None:
        return f"The model of {record.version} has no limits for anomalies."

    if settings.refit == "on-drift":
        if not (record.drift and record.drift.drifted):
            return ""
        # Under a condition, drift in other rows would only lead to the same model again.
        is_fit_of_these_rows = fit and fit.matching and fit.fingerprint == fingerprint
        if is_fit_of_these_rows or changes.spares_fitted_rows:
            return ""
        return f"The last rows of {record.version} had drifted."

    if fit is None:
        return f"The model of {record.version} was given, not fitted here."
    if fingerprint is None:
        return "Rows in memory cannot be recognized."
    if fingerprint != fit.fingerprint and not changes.spares_fitted_rows:
        return "The source has changed since the last fit."
    if changed := changed_options(["missing"], fit.settings, settings.public()):
        return _refit_for(changed, settings, previous)
    return ""


def _with_model(job: AnyJob, previous: Version, changes: SourceDiff, model: Model) -> Decision:
    """Decide which rows need scores from `model`: none, some or all."""
    record = previous.record
    version = record.version
    if reason := _why_scores_are_useless(previous, changes, model):
        return Decision("project", reason, model)
    before = {"anomaly": False, "dtype": None} | record.settings | {"format": record.scores.format}
    now = job.settings.public() | {"format": job.format.name}
    if changed := changed_options(SCORE_OPTIONS, before, now):
        reason = f"{version} was written with {_in_words(changed)}."
        return Decision("project", reason, model, has_judged_old_rows="missing" not in changed)

    # The previous version holds what this run would write, for any rows that are the same.
    up_to_date = f"The source and the settings are unchanged: {version} is up to date."
    if changes.is_identical:
        return Decision("up to date", up_to_date, model)
    if record.scores.name != "scores":
        return Decision("project", f"The source has changed since {version}.", model)
    if changes.appendable and not changes.rows_gained:
        return Decision("up to date", up_to_date, model)

    reused = changes.reused_files
    if changes.appendable:
        reason = f"Appending {counted(changes.rows_gained, 'row')} to {version}."
        return Decision("append", reason, model, reused, has_judged_old_rows=True)
    if reused and reused.rows:
        stay = counted(reused.rows, "row")
        reason = f"Rows of {version} have changed. The scores of {stay} stay."
        if job.format.row_column(changes.source):
            reason += " The rows have no id, so any that have moved are numbered and written anew."
        return Decision("project", reason, model, reused, has_judged_old_rows=True)
    reason = f"Rows of {version} have changed, so all are projected anew."
    return Decision("project", reason, model, has_judged_old_rows=True)


def _why_scores_are_useless(previous: Version, changes: SourceDiff, model: Model) -> str:
    """Say why none of the previous version's scores can be kept, or nothing if some may be."""
    version = previous.record.version
    # Ids of version 1 do not cover the scale.
    if previous.record.model != model.id or previous.model.int8_scale != model.int8_scale:
        return f"{version} was made with another model."
    if changes.source.fingerprint is None:
        return "Rows in memory cannot be recognized."
    if not changes.is_comparable:
        return f"{version} read another source, or read it otherwise."
    if not previous.is_whole:
        return f"Files of {version} are missing, damaged or not its own."
    return ""


def _in_words(changed: Changed) -> str:
    return listed([f"{name} {values}" for name, values in changed.items()])
