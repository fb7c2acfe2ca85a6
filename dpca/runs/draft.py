"""Writing results into a draft of a version. Scores and reconstructed rows go the same way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from dpca.dest.commit import DraftFolder
from dpca.dest.formats.base import Output, Writer
from dpca.dest.report_rows import RunningTotals
from dpca.dest.reuse import ReusedFiles
from dpca.dest.version import Version
from dpca.dest.write_pass import WritePass, WriteResult
from dpca.engine import Plan
from dpca.errors import listed
from dpca.model import Model
from dpca.monitor import monitor
from dpca.runs.job import AnyJob
from dpca.runs.judge import Finding
from dpca.settings import SCORE_OPTIONS
from dpca.sources import RowRanges, digest


@dataclass(frozen=True, kw_only=True)
class DraftVersion:
    """This holds results that are not published yet, and what was learned in writing them."""

    action: str
    """This is fit, project, append, reconstruct or denoise."""
    model: Model
    folder: DraftFolder
    writer: Writer
    written: WriteResult
    appended_to: Version | None
    reused_files: ReusedFiles | None
    totals: RunningTotals | None = None
    """These are of all the rows, old and new. Reconstructed rows have none."""
    drift: dict[str, Any] | None = None
    """This is the verdict that the version will hold."""
    finding: Finding | None = None
    """This is there if `drift` is about rows of this run."""

    @property
    def old_rows(self) -> int:
        """Count the rows whose results were there already."""
        if self.reused_files:
            return self.reused_files.rows
        return self.appended_to.rows if self.appended_to else 0

    @property
    def has_drifted(self) -> bool:
        return bool(self.drift and self.drift["drifted"])


class MakePass(Protocol):
    """This makes the pass that fills a draft, once its writer is known."""

    def __call__(self, *, writer: Writer, first_new: int) -> WritePass: ...


def write_draft(
    job: AnyJob,
    model: Model,
    outputs: Sequence[Output],
    make_pass: MakePass,
    *,
    action: str,
    plan: Plan,
    reused_files: ReusedFiles | None = None,
) -> DraftVersion:
    """Write the `outputs` of the rows that lack them, or resume an earlier attempt at that."""
    source = job.source
    appended_to = job.previous if action == "append" else None
    first_new = appended_to.rows if appended_to and not reused_files else 0
    to_write = RowRanges.between(first_new, source.rows)
    if reused_files:
        to_write -= reused_files.scored_rows
    piece_rows = plan.piece_rows(len(outputs[0].features))
    if appended_to:
        piece_rows = appended_to.record.scores.piece_rows

    # The key names this work, so that a later attempt at it finds what this one has written.
    fingerprint = source.fingerprint or job.dest.attempt  # rows in memory are never met again
    options = [*(getattr(job.settings, name, None) for name in SCORE_OPTIONS), model.t2_limit]
    cuts = (to_write.edges, piece_rows, plan.batch_rows)
    key = digest(fingerprint, model.id, options, action, *cuts).hex()
    folder = job.dest.drafts.begin(key, appended_to.version if appended_to else None)
    writer = _writer(job, model, outputs, folder, piece_rows, key)

    # No stored chunk may lie in two blocks, or in two batches of a table.
    edges = plan.edges_from(first_new, writer.chunk_rows)
    blocks = source.blocks_within(edges, to_write) if reused_files else source.blocks(edges)
    if source.is_table:
        chunks = max(plan.batch_rows // writer.chunk_rows, 1)
        plan = replace(plan, batch_rows=chunks * writer.chunk_rows)

    written = WriteResult.empty()
    if blocks:
        # Which rows count as new depends on what the newest version covers.
        published = job.previous and job.previous.record.source.fingerprint
        progress_key = [key, model.settings, folder.version, published]
        totals_bytes = 8192 + 32 * model.n_features  # about so much is saved with each checkpoint
        written = job.passes.over_rows(
            "Projecting" if outputs[0].name == "scores" else "Reconstructing",
            make_pass(writer=writer, first_new=first_new),
            plan.unchained(),
            blocks,
            job.passes.checkpoint_policy(job.dest.progress, progress_key, totals_bytes),
            read_for="scores",
        )
    return DraftVersion(
        action=action,
        model=model,
        folder=folder,
        writer=writer,
        written=written,
        appended_to=appended_to,
        reused_files=reused_files,
    )


def _writer(
    job: AnyJob,
    model: Model,
    outputs: Sequence[Output],
    folder: DraftFolder,
    piece_rows: int,
    key: str,
) -> Writer:
    source = job.source
    settings = job.settings
    are_scores = outputs[0].name == "scores"
    is_for_search = model.cosine and are_scores
    drops_rows = settings.missing != "error" or settings.absent_chunks == "drop"
    writer = job.format.writer(
        folder=folder.location,
        name=job.format.folder_name(outputs[0].name),
        outputs=tuple(outputs),
        piece_rows=piece_rows,
        carried=source.carried,
        partition_keys=source.partition_keys,
        sample_dim=source.sample_dim,
        vector_column=job.format.vector_column(settings.vector_column, cosine=is_for_search),
        may_have_gaps=drops_rows or not are_scores,
        model_id=model.id,
        tag=digest(key, folder.version).hex()[:12],
        row_column=job.format.row_column(source),
    )
    clashes = writer.clashes()
    if not clashes:
        return writer
    if is_for_search:  # only the model has told that the scores are one column
        job.format.check(source, writer.vector_column)
    monitor().note(f"Not carried, as the reconstruction has their names: {listed(clashes)}")
    return writer.without(clashes)
