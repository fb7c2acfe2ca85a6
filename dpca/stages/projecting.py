"""From a model to a draft of a version: its scores, and what was learned in writing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpca import drift
from dpca.errors import listed
from dpca.linalg import Counts
from dpca.model import Model, score_dtype
from dpca.monitor import monitor
from dpca.passes.context import Context
from dpca.passes.highlights import Highlights, shown_columns
from dpca.passes.scoring import Reconstructing, Scoring, Tally
from dpca.passes.writing import Writing, Written, merged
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
    shown: Sequence[str] | None = None
    """The carried columns that `highlights` hold."""

    @classmethod
    def of(cls, result: Result) -> History | None:
        history: History | None = unpack((result.location / HISTORY).read())
        if history is not None and history.shown is None:  # format 1 has them in run.json
            worst = result.run["worst_rows"]["squared_error"]
            return replace(history, shown=list(worst[0]["carried"])) if worst else None
        return history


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
    after: object
    """What the newest version covers, on which the rows that count as new depend."""

    def project(self, model: Model, plan: Plan, action: str, standing: Result | None) -> Projection:
        """Write the scores. `standing` is the last version with this model, if any."""
        source, base = self.context.source, standing if action == "append" else None
        first_new = base.rows if base else 0
        # Rows that were judged on earlier nights would hide the drift of tonight's.
        unseen = source.unseen(standing.manifest["source"]) if standing else []
        watched = (unseen or [0, source.rows]) if model.profile_rows else []
        sampled = sum(watched[1::2]) - sum(watched[::2]) or model.n_samples
        sampler = drift.Sampler(sample_rows(model.n_features) / sampled, action == "fit")
        no_highlights, earlier = Highlights.empty(source.rows), standing and History.of(standing)
        before = (base and earlier) or History(0, 0, 0, no_highlights, None, shown_columns(source))
        shown, missing = before.shown or [], self.settings.missing

        def work(writer: Writer) -> Writing:
            return Scoring(
                writer, first_new, model, missing, watched, sampler, no_highlights, shown
            )

        columns = Features((model.n_components,), tuple(model.component_names), ("component",))
        projection = self._write(action, model, plan, base, "scores", columns, work)
        tally: Tally = projection.written.tally
        if action == "fit":
            projection = replace(projection, model=drift.profiled(model, tally.sample))
        batch = tally.sample.counts(model.profile_cuts) if tally.sample and watched else None
        history = History(
            before.gaps + tally.gaps,
            before.absent_chunks + tally.absent_chunks,
            before.dropped + projection.written.rows - tally.complete,
            before.highlights.merge(tally.highlights).without_free_text(source, shown),
            merged(earlier.since_fit if earlier and unseen else None, batch),
            shown,
        )
        verdict = drift.judge(model, tally.sums, batch, history.since_fit) if tally.sums else None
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
            stem != "scores" or settings.missing != "error" or settings.absent_chunks == "drop",
        )
        if clashes := writer.clashes():
            monitor().note(f"Not carried, as the reconstruction has their names: {listed(clashes)}")
            writer = writer.without(clashes)
        edges = plan.edges_from(first_new, writer.chunk_rows)
        saving = context.saving(
            self.dest.progress, [job, draft.version, self.after], 8192 + 32 * model.n_features
        )
        label = "Projecting" if stem == "scores" else "Reconstructing"
        reduced = context.over_rows(
            label, work(writer), replace(plan, is_chain=False), edges, saving
        )
        context.rows_read["scores"] += reduced.read
        return Projection(action, model, draft, writer, reduced.value, base)
