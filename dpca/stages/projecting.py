"""From a model to a checked draft of a version: its scores, and the files that describe them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca import drift
from dpca.engine import reduce_blocks
from dpca.errors import AccuracyError
from dpca.linalg import ROUNDING, Counts, Sample, tolerance
from dpca.model import Model, score_dtype
from dpca.passes.context import Context
from dpca.passes.scoring import Scoring, Tally
from dpca.planner import Plan
from dpca.settings import SCORE_OPTIONS, TransformSettings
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
    since_fit: Counts | None
    """Samples of the rows that came after the fit."""


@dataclass(frozen=True)
class Projection:
    model: Model
    draft: Draft
    writer: Writer
    tally: Tally
    history: History
    drift: dict[str, Any] | None
    is_own_fit: bool
    base: Result | None
    """The version that is appended to."""


def output_format(source: Source, settings: TransformSettings) -> str:
    return settings.format or ("parquet" if source.is_table else "zarr")


def project(
    context: Context,
    settings: TransformSettings,
    dest: Destination,
    model: Model,
    plan: Plan,
    is_own_fit: bool,
    base: Result | None,
) -> Projection:
    """Write the scores of the rows that `base` lacks: of all rows, if there is none."""
    source, first_new = context.source, base.rows if base else 0
    piece_rows = base.run["scores"]["piece_rows"] if base else plan.piece_rows(model.n_components)
    options = [getattr(settings, name) for name in SCORE_OPTIONS]
    job = [
        source.fingerprint,
        model.id,
        options,
        is_own_fit,
        first_new,
        piece_rows,
        plan.batch_rows,
    ]
    draft = dest.draft(digest(*job, source.location is None and dest.witness.read()).hex(), base)
    writer = writer_type(output_format(source, settings))(
        draft.folder,
        "scores",
        Features((model.n_components,), tuple(model.component_names), ("component",)),
        score_dtype(source.dtype),
        piece_rows,
        source.carried,
        source.partition_keys,
        source.sample_dim,
        settings.vector_column,
    )
    no_sample = Sample.empty(drift.sample_rows(model.n_features), source.rows - first_new)
    work = Scoring(model, writer, settings.missing, first_new, no_sample, not is_own_fit)
    blocks = source.blocks(plan.edges_from(first_new, writer.chunk_rows))
    saving = context.saving(dest.progress, [job, draft.version], 4096 + 32 * model.n_features)
    reduced = reduce_blocks("Projecting", work, source, blocks, plan, context.executor, saving)
    context.rows_read["scores"] += reduced.rows_read
    tally = reduced.value

    before = (base and unpack((base.location / HISTORY).read())) or History(0, 0, 0, None)
    verdict, since_fit = None, before.since_fit
    if len(tally.sample.tickets):
        batch = drift.count(model, tally.sample.values)
        since_fit = batch if since_fit is None else since_fit.merge(batch)
        verdict = drift.judge(model, tally.sums, batch, since_fit)
    history = History(
        before.gaps + tally.gaps,
        before.absent_chunks + tally.absent_chunks,
        before.dropped + tally.rows - tally.sums.rows,
        since_fit,
    )
    return Projection(model, draft, writer, tally, history, verdict, is_own_fit, base)


def check_scores(projection: Projection, source: Source) -> dict[str, Any]:
    expected = source.rows - (projection.base.rows if projection.base else 0)
    if projection.tally.rows != expected:
        raise _failed(
            source, f"{projection.tally.rows:,} rows were projected instead of {expected:,}"
        )
    return {"rows": expected} | (_check_fit(projection, source) if projection.is_own_fit else {})


def _check_fit(projection: Projection, source: Source) -> dict[str, Any]:
    """The scores are a second, independent measurement of the variances."""
    model, sums, accuracy = projection.model, projection.tally.sums, tolerance(source.dtype)
    if sums.rows != model.n_samples:
        raise _failed(source, f"it had {model.n_samples:,} complete rows, then {sums.rows:,}")
    claimed, measured = model.explained_variance, sums.score_squares / (sums.rows - model.ddof)
    # Below this an SVD of the rows is no more certain.
    noise = ROUNDING * np.sqrt(model.total_variance) * 4 + _constant_wobble(model)
    allowed = accuracy * claimed + noise * (2 * np.sqrt(claimed) + noise)
    error = np.abs(measured - claimed)
    if not np.all(error <= allowed):
        worst = int(np.argmax(np.nan_to_num(error / allowed, nan=np.inf)))
        raise _failed(
            source,
            f"the scores of component {worst + 1} have variance {measured[worst]:.12g}, and the "
            f"model says {claimed[worst]:.12g}",
        )
    resolved = allowed < 2 * accuracy * claimed
    return {
        "variance_error": float(np.max(error[resolved] / claimed[resolved], initial=0)),
        "variance_tolerance": accuracy,
    }


def _constant_wobble(model: Model) -> float:
    """A feature that was judged constant may still differ in its last bit."""
    return float(
        np.sqrt(
            model.feature_variance[model.constant]
            @ np.any(model.components[:, model.constant], axis=0)
        )
    )


def _failed(source: Source, finding: str) -> AccuracyError:
    return AccuracyError(
        f"The second reading of {source.label} disagrees with the first: {finding}. Nothing was "
        "published. Make sure that the source gives the same rows each time, then run again."
    )
