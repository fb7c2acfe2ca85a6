"""From a model to a draft of a version: its scores, and what was learned in writing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dpca.dest.commit import Draft
from dpca.dest.formats import vector_column, writer_type
from dpca.dest.formats.base import Output, Writer
from dpca.dest.report_rows import ReportRows, RunningTotals, shown_columns
from dpca.dest.reuse import ReusedFiles, moved
from dpca.dest.version import Version
from dpca.dest.write_pass import WritePass, WriteResult
from dpca.drift.observe import SegmentMap
from dpca.engine import Plan
from dpca.errors import InputError, listed
from dpca.linalg import float_dtype
from dpca.model import Projection, anomalies, quantize
from dpca.monitor import monitor
from dpca.runs.decide import Decision
from dpca.runs.job import Run
from dpca.runs.judge import Finding, Judge
from dpca.runs.reconstruct import holds_scores
from dpca.runs.score_pass import Reconstructing, ScorePass, ScoreTotals
from dpca.settings import SCORE_OPTIONS, WriteSettings
from dpca.solvers import RowFilter, plan_projecting
from dpca.sources import Features, Source, digest
from dpca.sources.names import is_identifier


@dataclass(frozen=True)
class Projected:
    action: str
    """fit, project, append, reconstruct or denoise."""
    model: Projection
    draft: Draft
    writer: Writer
    written: WriteResult
    base: Version | None
    """The version that is appended to."""
    kept: ReusedFiles | None
    history: RunningTotals | None = None
    drift: dict[str, Any] | None = None
    finding: Finding | None = None
    """If `drift` is about rows of this run."""

    @property
    def old_rows(self) -> int:
        return self.kept.rows if self.kept else self.base.rows if self.base else 0


def row_column(source: Source) -> str | None:
    """A Delta table has no order, so scores that have no ids are joined back by a number."""
    has_ids = any(
        is_identifier(n) or n.casefold() == "row" or n == source.sample_dim
        for n in source.carried_names
    )
    return None if has_ids or source.version is not None else "row"


def projection_plan(run: Run, settings: WriteSettings, columns: int) -> Plan:
    return plan_projecting(run.source.layout, columns, settings, run.passes.executor.machine())


def project_with_kept_model(run: Run, decision: Decision) -> Projected:
    assert decision.model is not None
    run.begin(plan := projection_plan(run, decision.settings, decision.model.n_components))
    return project(run, decision, plan)


def project(
    run: Run, decision: Decision, plan: Plan, selection: RowFilter | None = None
) -> Projected:
    """`selection` is that of a fit that has just ended."""
    return run.stage("Project", partial(_project, run, decision, plan, selection))


def _project(run: Run, decision: Decision, plan: Plan, selection: RowFilter | None) -> Projected:
    source = run.source
    model = decision.model
    action = decision.action
    assert model is not None
    # The version's own copy projects queries as its scores were.
    decision = replace(decision, model=(model := replace(model, dtype=decision.settings.dtype)))
    standing = run.previous if decision.same_scores else None
    base = standing if action == "append" else None
    # Rows that were judged on earlier nights would hide the drift of tonight's.
    judged = run.previous if decision.is_judged else None
    watched = [0, source.rows]
    if judged:
        old = judged.manifest.source
        watched = source.unseen(old, bool(base) or (not standing and run.is_unchanged(old, plan)))
    watched = watched if model.profile_rows else []
    judge = Judge.of(run, model, decision.settings, plan, watched)
    watch = SegmentMap.of(judge.places)
    no_rows = ReportRows.empty(source.rows)
    earlier = judged and RunningTotals.of(judged)
    before = (base and earlier) or RunningTotals(0, 0, 0, no_rows, None, shown_columns(source))
    if (kept := decision.kept) and earlier and kept.rows:
        before = replace(
            earlier,
            gaps=sum(piece.gaps for piece in kept.pieces.values()),
            dropped=sum(piece.dropped for piece in kept.pieces.values()),
            report_rows=earlier.report_rows.renumbered(partial(moved, shifts=kept.shifts)),
        )
    shown = before.shown or []
    missing = decision.settings.missing

    def work(writer: Writer, first_new: int) -> WritePass:
        return ScorePass(writer, first_new, model, missing, watch, selection, no_rows, shown)

    dtype = np.dtype(decision.settings.dtype or float_dtype(source.dtype))
    outputs = [Output("scores", model.score_features("component"), dtype)]
    if decision.settings.anomaly:
        anomalies.require_limits(model)
        for name, kind in anomalies.COLUMNS.items():
            outputs.append(Output.scalar(name, kind, model.features if kind is np.int32 else None))
    projected = _write(run, decision, action, plan, base, outputs, work)
    tally: ScoreTotals = projected.written.tally or ScoreTotals(0, 0, 0, no_rows)
    if tally.measured:
        projected = replace(projected, model=tally.measured.completed(model))
    since_fit = earlier.since_fit if earlier else None
    finding = judge.finding(tally.watched, since_fit) if tally.watched else None
    history = RunningTotals(
        before.gaps + tally.gaps,
        before.absent_chunks + tally.absent_chunks,
        before.dropped + projected.written.rows - tally.complete,
        before.report_rows.merge(tally.report_rows).without_free_text(source, shown),
        finding.since_fit if finding else since_fit,
        shown,
    )
    if finding:
        return replace(projected, history=history, drift=finding.verdict, finding=finding)
    # With no new rows, the last verdict stands, unless its rows may be among those that are gone.
    last = judged.run["drift"] if judged and judged.rows == source.rows else None
    return replace(projected, history=history, drift=last)


def reconstruct(run: Run, decision: Decision) -> Projected:
    model = decision.model
    settings = decision.settings
    from_scores = holds_scores(run.source)
    assert model is not None
    stored = run.source.dtype if from_scores else None

    def work(writer: Writer, first_new: int) -> WritePass:
        return Reconstructing(writer, first_new, model, settings.missing, stored)

    run.begin(plan := projection_plan(run, settings, model.n_features))
    action = "reconstruct" if from_scores else "denoise"
    if not len(model.inputs):
        raise InputError("The model has only levels. Use its inverse_transform, in Python.")
    dtype = (quantize.computed_dtype if from_scores else float_dtype)(run.source.dtype)
    outputs = [Output("reconstructed", model.inputs, dtype)]
    for name, levels in model.categories.items():
        if name not in run.source.carried_names:
            outputs.append(Output.scalar(name, np.int32, Features((len(levels),), tuple(levels))))
    return run.stage(
        "Reconstruct", partial(_write, run, decision, action, plan, None, outputs, work)
    )


def _write(
    run: Run,
    decision: Decision,
    action: str,
    plan: Plan,
    base: Version | None,
    outputs: Sequence[Output],
    work: Callable[[Writer, int], WritePass],
) -> Projected:
    passes = run.passes
    source = run.source
    output = outputs[0]
    are_scores = output.name == "scores"
    settings = decision.settings
    model = decision.model
    kept = decision.kept
    assert model is not None
    first_new = base.rows if base and not kept else 0
    lacking = kept.lacking(source.rows) if kept else [first_new, source.rows]
    piece_rows = base.record.scores.piece_rows if base else plan.piece_rows(len(output.features))
    options = [*(getattr(settings, name, None) for name in SCORE_OPTIONS), model.t2_limit]
    rows = source.fingerprint or run.dest.attempt  # rows in memory are never met again
    job = digest(rows, model.id, options, action, lacking, piece_rows, plan.batch_rows).hex()
    draft = run.dest.drafts.begin(job, base.version if base else None)
    writer = writer_type(source, settings)(
        draft.folder,
        tuple(outputs),
        piece_rows,
        source.carried,
        source.partition_keys,
        source.sample_dim,
        vector_column(source, settings, cosine=model.cosine and are_scores),
        not are_scores or settings.missing != "error" or settings.absent_chunks == "drop",
        model.id,
        digest(job, draft.version).hex()[:12],
        row_column(source),
    )
    if (clashes := writer.clashes()) and are_scores and model.cosine:
        writer.check(source, writer.vector_column)
    if clashes:
        monitor().note(f"Not carried, as the reconstruction has their names: {listed(clashes)}")
        writer = writer.without(clashes)
    # Which rows count as new depends on what the newest version covers.
    key = [
        job,
        model.settings,
        draft.version,
        run.previous and run.previous.record.source.fingerprint,
    ]
    saving = passes.saving(run.dest.progress, key, 8192 + 32 * model.n_features)
    edges = plan.edges_from(first_new, writer.chunk_rows)
    blocks = source.blocks_within(edges, lacking) if kept else source.blocks(edges)
    if kept and not blocks:
        return Projected(action, model, draft, writer, WriteResult(0, {}, None), base, kept)
    # No stored chunk may lie in two batches of a table.
    batch_rows = max(plan.batch_rows // writer.chunk_rows, 1) * writer.chunk_rows
    plan = replace(plan, batch_rows=batch_rows if source.is_table else plan.batch_rows)
    label = "Projecting" if are_scores else "Reconstructing"
    plan = plan.unchained()
    reduced = passes.over_rows(label, work(writer, first_new), plan, blocks, saving)
    passes.rows_read["scores"] += reduced.read
    return Projected(action, model, draft, writer, reduced.value, base, kept)
