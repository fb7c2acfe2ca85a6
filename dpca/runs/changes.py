"""Gathering the facts that `decide` goes by."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dpca.dest.reuse import ReusedFiles
from dpca.dest.version import Version
from dpca.model import Projection
from dpca.runs.decide import Decision, Last, Tonight, decide, feature_changes
from dpca.runs.job import Run
from dpca.runs.moving import doubt, followed
from dpca.runs.project import projection_plan, row_column
from dpca.settings import WriteSettings
from dpca.solvers import count_matches


def last_of(result: Version | None) -> Last | None:
    if result is None:
        return None
    return Last(str(result.location), result.record, result.model, pinned=result.pinned)


def decision_for(run: Run, settings: WriteSettings, model: Projection | None) -> Decision:
    """It leaves the run's source with its columns and rows in the order that the decision needs."""
    previous = run.previous
    last = last_of(run.previous)
    if previous and last:
        previous.check_records()
        last = replace(last, is_whole=previous.is_whole())
        if model is None and not feature_changes(
            run.opened.features, run.opened.auxiliary, last.model
        ):
            run.opened = run.opened.conformed(last.model.inputs)
        run.opened = run.passes.source = followed(run.opened, last.record.source)
    source = run.source
    tonight = Tonight(
        source.label,
        source.features,
        source.rows,
        source.fingerprint,
        source.meaning,
        source.usual_format,
        doubt=doubt(source, last.record.source) if last else "",
        auxiliary=source.auxiliary,
    )
    decision = decide(last, tonight, settings, model)
    is_changed = last and source.fingerprint != last.record.source.fingerprint
    if previous and is_changed and source.auxiliary.condition:
        hoped = replace(tonight, fits_the_same=True)
        kept_model = decide(last, hoped, settings, model)
        if kept_model.action != "fit" and _fits_the_same(run, previous, settings):
            tonight = hoped
            decision = kept_model
    if not (previous and decision.model and decision.same_scores and previous.stem == "scores"):
        return decision
    may_keep_files = decision.action == "project" and previous.format == "delta"
    if not (decision.action == "append" or may_keep_files):
        return decision
    old = previous.manifest.source
    columns = decision.model.n_components
    plan = projection_plan(run, settings, columns)
    if previous.format == "delta":  # its files are in no order, so any of them can stay
        shifts = source.shifts(old, run.is_unchanged(old, plan))
        shifts = [shift for shift in shifts if shift.old == shift.new or not row_column(source)]
        kept = ReusedFiles.of(previous.manifest.pieces, shifts)
        return decide(last, replace(tonight, continues=kept.is_all, kept=kept), settings, model)
    continued = source.continuing(old) if run.is_unchanged(old, plan) else None
    new_rows = [previous.rows, source.rows] if source.rows > previous.rows else []
    continues = continued is not None and continued.unseen(old, True) == new_rows
    run.passes.source = continued if continued and continues else source
    return decide(last, replace(tonight, continues=continues), settings, model)


def _fits_the_same(run: Run, previous: Version, settings: WriteSettings) -> bool:
    """Whether no row that meets the condition has come, gone or changed since a fit that stood."""
    source = run.source
    fit = previous.record.fit
    was = previous.record.source
    if not (fit and fit.fingerprint == was.fingerprint and was.meaning == source.meaning):
        return False
    old = previous.manifest.source
    edges = np.array([0, source.rows])
    is_unchanged = run.is_unchanged(old, projection_plan(run, settings, 1))
    if not (is_unchanged or source.is_table):  # its neighbours may be what has changed
        return False
    if count_matches(run.passes, settings, source.unseen(old, is_unchanged), edges).any():
        return False
    return (
        is_unchanged or count_matches(run.passes, settings, list(edges), edges)[0] == fit.matching
    )
