"""From a model to a draft of its scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dpca.dest.formats.base import Output
from dpca.dest.report_rows import ReportRows, RunningTotals
from dpca.drift.observe import SegmentMap
from dpca.engine import Passes, Plan, Reduction
from dpca.linalg import Array, float_dtype
from dpca.model import Model, anomalies
from dpca.model.anomalies import LIMIT_ROWS
from dpca.monitor import monitor
from dpca.runs.changes import SourceDiff
from dpca.runs.decide import Decision
from dpca.runs.draft import DraftVersion, write_draft
from dpca.runs.fit import Fit
from dpca.runs.job import ScoringJob
from dpca.runs.judge import Judge
from dpca.runs.score_pass import ScorePass, ScoreTotals
from dpca.solvers import RowFilter, Solver
from dpca.sources import Batch, Block, Reader, RowRanges

_LIMIT_STRATA = 32


def project_with_kept_model(
    job: ScoringJob, changes: SourceDiff, decision: Decision
) -> DraftVersion:
    """Score the rows that need it with the decision's model, and judge the new ones for drift."""
    assert decision.model is not None
    plan = job.plan_for(decision.model.n_components)
    job.passes.guard.begin(plan)
    return job.passes.stage("Project", partial(_with_kept_model, job, changes, decision, plan))


def _with_kept_model(
    job: ScoringJob, changes: SourceDiff, decision: Decision, plan: Plan
) -> DraftVersion:
    assert decision.model is not None
    source = job.source
    model = _as_stored(job, decision.model)

    # Rows that were judged on earlier nights would hide the drift of tonight's.
    judged_before = job.previous if decision.has_judged_old_rows else None
    to_judge = changes.new_rows_in(source) if judged_before else source.all_rows
    judge = Judge.of(job, model, plan, to_judge if model.profile_rows else RowRanges())

    old_totals = RunningTotals.of(judged_before) if judged_before else RunningTotals.empty(source)
    if decision.reused_files:
        totals = old_totals.of_reused(decision.reused_files)
    elif decision.action == "append":
        totals = old_totals
    else:
        totals = replace(RunningTotals.empty(source), since_fit=old_totals.since_fit)

    draft = write_draft(
        job,
        model,
        _outputs(job, model),
        _score_pass(job, model, totals, SegmentMap.of(judge.segments)),
        action=decision.action,
        plan=plan,
        reused_files=decision.reused_files,
    )
    totals = _with_new_rows(job, totals, draft)
    new: ScoreTotals | None = draft.written.totals
    if new and new.observations:
        finding = judge.finding(new.observations, totals.since_fit)
        totals = replace(totals, since_fit=finding.since_fit)
        return replace(draft, totals=totals, drift=finding.verdict, finding=finding)
    # With no new rows, the last verdict stands, unless its rows may be among those that are gone.
    if judged_before and judged_before.rows == source.rows:
        return replace(draft, totals=totals, drift=judged_before.run["drift"])
    return replace(draft, totals=totals)


def project_with_new_model(job: ScoringJob, fit: Fit) -> DraftVersion:
    """Score every row with a model that has just been fitted, and gather what checks that fit."""
    stage = job.passes.stage
    if not job.settings.anomaly:
        return stage("Project", partial(_with_new_model, job, fit.model, fit.solver))

    # Flags are written along with the scores, so the limits must come first, from a sample.
    model = stage("Limits", partial(_with_sampled_limits, job.passes, fit.model, fit.solver))
    draft = stage("Project", partial(_with_new_model, job, model, fit.solver))
    misfits = draft.written.totals.evidence.misfits.values
    if not anomalies.limits_are_off(model, misfits):
        return draft
    monitor().note("The odd rows lie together, so a sample gave poor limits. Projecting again.")
    model = anomalies.with_limits(model, misfits)
    return stage("Project", partial(_with_new_model, job, model, fit.solver))


def _with_new_model(job: ScoringJob, model: Model, solver: Solver) -> DraftVersion:
    model = _as_stored(job, model)
    totals = RunningTotals.empty(job.source)
    make_pass = _score_pass(job, model, totals, SegmentMap.of([]), solver.row_filter)
    draft = write_draft(job, model, _outputs(job, model), make_pass, action="fit", plan=solver.plan)
    return replace(
        draft,
        model=draft.written.totals.evidence.added_to(model),
        totals=_with_new_rows(job, totals, draft),
    )


def _as_stored(job: ScoringJob, model: Model) -> Model:
    """Give the version's own copy of `model`, which projects queries as its scores were."""
    return replace(model, dtype=job.settings.dtype)


def _outputs(job: ScoringJob, model: Model) -> list[Output]:
    """List what is stored of each row: its scores, and perhaps how odd it is."""
    dtype = np.dtype(job.settings.dtype or float_dtype(job.source.dtype))
    outputs = [Output("scores", model.schema.scores("component"), dtype)]
    if job.settings.anomaly:
        anomalies.require_limits(model)
        for name, kind in anomalies.COLUMNS.items():
            labels = model.schema.features if name == "worst_feature" else None
            outputs.append(Output.scalar(name, kind, labels))
    return outputs


def _score_pass(
    job: ScoringJob,
    model: Model,
    totals: RunningTotals,
    segment_map: SegmentMap,
    fitted_rows: RowFilter | None = None,
) -> partial[ScorePass]:
    return partial(
        ScorePass,
        model=model,
        missing=job.settings.missing,
        segment_map=segment_map,
        fitted_rows=fitted_rows,
        empty_report_rows=ReportRows.empty(job.source.rows),
        shown=totals.shown or [],
    )


def _with_new_rows(job: ScoringJob, totals: RunningTotals, draft: DraftVersion) -> RunningTotals:
    """Add the rows that `draft` has written to the `totals` of those that it keeps."""
    new: ScoreTotals = draft.written.totals or ScoreTotals.empty(job.source.rows)
    report_rows = totals.report_rows.merge(new.report_rows)
    return replace(
        totals,
        gaps=totals.gaps + new.gaps,
        absent_chunks=totals.absent_chunks + new.absent_chunks,
        dropped=totals.dropped + draft.written.rows - new.complete,
        report_rows=report_rows.without_free_text(job.source, totals.shown or []),
    )


def _with_sampled_limits(passes: Passes, model: Model, solver: Solver) -> Model:
    """Give `model` its limits for anomalies, from a few stretches of the fitted rows."""
    row_filter = solver.row_filter
    if row_filter.counts is None:
        row_filter = row_filter.with_strata(passes, solver.settings, LIMIT_ROWS)
    # Rows that are left out for their gaps or their weight would thin the sample.
    share_fitted = model.n_samples / (row_filter.matching or 1) if row_filter.shares is None else 1
    sample = row_filter.sample(round(LIMIT_ROWS / share_fitted), _LIMIT_STRATA)
    plan = solver.plan.unchained()
    blocks = sample.blocks(passes.source, plan)
    misfits = passes.over_sample(_MisfitPass(model, sample), plan, blocks)
    return anomalies.with_limits(model, misfits if len(misfits) else np.zeros((1, 2)))


@dataclass(frozen=True)
class _MisfitPass(Reduction[Array]):
    """This gives the squared error and T squared (n, 2) of the chosen rows."""

    model: Model
    row_filter: RowFilter

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        chosen = self.row_filter.chosen(batch, reader.describe_row)
        rows = self.model.preprocessor.prepare(batch, reader.describe_row, chosen).rows
        return anomalies.observed_misfits(self.model, rows)

    def merge(self, first: Array, second: Array) -> Array:
        return np.vstack([first, second])
