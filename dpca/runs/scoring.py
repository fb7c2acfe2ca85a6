"""Projecting rows, while tallying what checks the fit, shows drift and fills the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpca.dest.history import ReportRows
from dpca.dest.writing import Writing, Written, merged
from dpca.engine.passes import seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Marginals
from dpca.model import Model, Scored
from dpca.model.drift import Sampler, Summing
from dpca.runs.watching import Watch, Watched
from dpca.sources import Batch, Block, Reader


@stored_as("Tally", report_rows="highlights")
@dataclass(frozen=True)
class Tally:
    complete: int
    squares: Array
    """(k,) the sums of the squared scores, which check the fit."""
    gaps: int
    """Missing values, in the columns that the model uses."""
    absent_chunks: int
    report_rows: ReportRows
    watched: Watched | None = None
    """Of the rows that are judged for drift."""
    sample: Marginals | None = None
    """Of the rows of a fit."""

    def merge(self, other: Tally) -> Tally:
        return Tally(
            self.complete + other.complete,
            self.squares + other.squares,
            self.gaps + other.gaps,
            self.absent_chunks + other.absent_chunks,
            self.report_rows.merge(other.report_rows),
            merged(self.watched, other.watched),
            merged(self.sample, other.sample),
        )


@dataclass(frozen=True)
class Scoring(Writing):
    model: Model
    missing: str
    watch: Watch
    sampler: Sampler | None
    """If these are the rows of the fit."""
    no_rows: ReportRows
    shown: Sequence[str]
    """The carried columns that the report's rows hold."""

    def cuts(self) -> Sequence[int]:
        return [self.first_new, *self.watch.edges]

    def convert(
        self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]
    ) -> Tally:
        model, values, scores = self.model, batch.values, out["scores"]
        is_watched = self.watch.number_at(batch.start) is not None
        squares, sums = np.zeros(model.n_components), Summing(model)
        misfits, variances = np.full((2, len(values)), np.nan), model.explained_variance
        precisions = 1 / np.where(variances > 1e-24 * variances[0], variances, np.inf)
        gaps = np.zeros(model.n_features, np.int64)
        for scored in model.project(batch, scores, self.missing, reader.place, gaps):
            squares += scored.squares
            if is_watched:
                sums.add(scored)
            places = scored.tile.places
            with np.errstate(over="ignore"):
                misfits[0][places] = self._squared_errors(scored)
                misfits[1][places] = np.dot(scored.squared_scores, precisions)  # Hotelling's T²

        complete = np.flatnonzero(~np.isnan(misfits[0]))
        seed, watched = seed_of(block, batch, self.first_new + 1), None
        if is_watched:
            watched = self.watch.of_rows(model, batch, complete, sums.of(values, gaps), seed + 1)
        sample = self.sampler.of(model, values, complete, seed + 1) if self.sampler else None
        report_rows = self.no_rows.of(batch, self.shown, scores, misfits, seed)
        return Tally(
            len(complete),
            squares,
            int(gaps @ ~model.empty),
            batch.absent_chunks,
            report_rows,
            watched,
            sample,
        )

    def losses(self, written: Written) -> tuple[int, int]:
        return written.tally.gaps, written.rows - written.tally.complete

    def _squared_errors(self, scored: Scored) -> Array:
        """Of each row's reconstruction. Spoils the tile."""
        model = self.model
        is_off = np.sum((scored.offset / model.scale) ** 2) > 1e-10 * model.total_variance
        weights = ~model.empty / model.scale if model.standardize or model.empty.any() else None
        lengths = scored.tile.row_squares(scored.offset if is_off else None, weights)
        explained = np.dot(scored.squared_scores, np.ones(model.n_components))
        errors: Array = np.maximum(lengths - explained, 0)
        return errors


@dataclass(frozen=True)
class Reconstructing(Writing):
    """From scores, or through them, back to the features."""

    model: Model
    missing: str
    from_scores: bool

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> None:
        scores = batch.values
        if not self.from_scores:
            scores = self.model.scores_of(batch, self.missing, reader.place, np.dtype(np.float64))
        self.model.reconstruct(scores, out["reconstructed"])
