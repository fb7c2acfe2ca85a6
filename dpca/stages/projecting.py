"""From a model to a draft of a version: its scores, and what was learned in writing them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dpca import drift
from dpca.linalg import Counts, Sample
from dpca.model import Model, score_dtype
from dpca.passes.context import Context
from dpca.passes.highlights import Highlights
from dpca.passes.scoring import Reconstructing, Scoring, Tally
from dpca.passes.writing import Writing, Written
from dpca.planner import Plan
from dpca.planner.plan import sample_rows
from dpca.settings import SCORE_OPTIONS, WriteSettings
from dpca.sources import Features, Source, digest
from dpca.store.destination import Destination, Draft
from dpca.store.packing import packable, unpack
from dpca.store.result import Result
from dpca.store.writer import Writer, writer_type

HISTORY = "history.npz"


@packable
@dataclass(frozen=True)
class History:
    """What a version remembers of all its rows, for the next append."""

    gaps: int
    absent_chunks: int
    dropped: int
    highlights: Highlights
    since_fit: Counts | None
    """Samples of the rows that came after the fit."""


@dataclass(frozen=True)
class Projection:
    action: str
    """fit, project, append, reconstruct or denoise."""
    model: Model
    draft: Draft
    writer: Writer
    written: Written
    base: Result | None
    """The version that is appended to."""
    history: History | None = None
    drift: dict[str, Any] | None = None


def output_format(source: Source, settings: WriteSettings) -> str:
    return settings.format or ("parquet" if source.is_table else "zarr")


@dataclass(frozen=True)
class Projector:
    context: Context
    settings: WriteSettings
    dest: Destination

    def project(self, model: Model, plan: Plan, action: str, base: Result | None) -> Projection:
        """Write the scores of the rows that `base` lacks: of all rows, if there is none."""
        rows, first_new = self.context.source.rows, base.rows if base else 0
        no_sample = Sample.empty(sample_rows(model.n_features), rows - first_new)
        no_highlights = Highlights.empty(rows)

        def work(writer: Writer) -> Writing:
            return Scoring(
                writer,
                first_new,
                model,
                self.settings.missing,
                action != "fit",
                no_sample,
                no_highlights,
            )

        columns = Features((model.n_components,), tuple(model.component_names), ("component",))
        projection = self._write(action, model, plan, base, "scores", columns, work)
        tally: Tally = projection.written.tally
        before = (base and unpack((base.location / HISTORY).read())) or History(
            0, 0, 0, no_highlights, None
        )
        verdict, since_fit = None, before.since_fit
        if len(tally.sample.tickets):
            batch = drift.count(model, tally.sample.values)
            since_fit = batch if since_fit is None else since_fit.merge(batch)
            verdict = drift.judge(model, tally.sums, batch, since_fit)
        history = History(
            before.gaps + tally.gaps,
            before.absent_chunks + tally.absent_chunks,
            before.dropped + projection.written.rows - tally.sums.rows,
            before.highlights.merge(tally.highlights),
            since_fit,
        )
        return replace(projection, history=history, drift=verdict)

    def reconstruct(self, model: Model, plan: Plan, from_scores: bool) -> Projection:
        def work(writer: Writer) -> Writing:
            return Reconstructing(writer, 0, model, self.settings.missing, from_scores)

        action = "reconstruct" if from_scores else "denoise"
        return self._write(action, model, plan, None, "reconstructed", model.features, work)

    def _write(
        self,
        action: str,
        model: Model,
        plan: Plan,
        base: Result | None,
        stem: str,
        columns: Features,
        work: Callable[[Writer], Writing],
    ) -> Projection:
        context, settings, source = self.context, self.settings, self.context.source
        first_new = base.rows if base else 0
        piece_rows = base.run["scores"]["piece_rows"] if base else plan.piece_rows(len(columns))
        options = [getattr(settings, name) for name in SCORE_OPTIONS]
        rows = source.fingerprint or self.dest.witness.read()  # rows in memory are never met again
        job = digest(rows, model.id, options, action, first_new, piece_rows, plan.batch_rows).hex()
        draft = self.dest.draft(job, base)
        writer = writer_type(output_format(source, settings))(
            draft.folder,
            stem,
            columns,
            score_dtype(source.dtype),
            piece_rows,
            source.carried,
            source.partition_keys,
            source.sample_dim,
            settings.vector_column,
        )
        edges = plan.edges_from(first_new, writer.chunk_rows)
        saving = context.saving(
            self.dest.progress, [job, draft.version], 8192 + 32 * model.n_features
        )
        label = "Projecting" if stem == "scores" else "Reconstructing"
        reduced = context.over_rows(
            label, work(writer), replace(plan, is_chain=False), edges, saving
        )
        context.rows_read["scores"] += reduced.read
        return Projection(action, model, draft, writer, reduced.value, base)
