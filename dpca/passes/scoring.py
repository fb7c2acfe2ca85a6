"""Projecting rows, while tallying what checks the fit, shows drift and fills the report."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpca.drift import Sampler, Sums
from dpca.linalg import Array, Marginals
from dpca.model import Model, Tile
from dpca.passes.context import seed_of
from dpca.passes.highlights import Highlights
from dpca.passes.writing import Writing, merged
from dpca.sources import Batch, Block, Reader
from dpca.store.packing import packable

packable(Sums)


@packable
@dataclass(frozen=True)
class Tally:
    complete: int
    squares: Array
    """(k,) the sums of the squared scores, which check the fit."""
    gaps: int
    """Missing values, in the columns that the model uses."""
    absent_chunks: int
    highlights: Highlights
    sums: Sums | None
    """Of the rows that are watched for drift."""
    sample: Marginals | None
    """Of those, or of the rows of a fit."""

    def merge(self, other: Tally) -> Tally:
        return Tally(
            self.complete + other.complete,
            self.squares + other.squares,
            self.gaps + other.gaps,
            self.absent_chunks + other.absent_chunks,
            self.highlights.merge(other.highlights),
            merged(self.sums, other.sums),
            merged(self.sample, other.sample),
        )


@dataclass(frozen=True)
class Scoring(Writing):
    model: Model
    missing: str
    watched: Sequence[int]
    """The starts and stops, in turn, of the runs of rows that are watched for drift."""
    sampler: Sampler
    no_highlights: Highlights
    shown: Sequence[str]
    """The carried columns that the highlights hold."""

    def cuts(self) -> Sequence[int]:
        return [self.first_new, *self.watched]

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Array) -> Tally:
        model, values = self.model, batch.values
        is_watched = bisect_right(self.watched, batch.start) % 2 == 1
        squares, moments = np.zeros(model.n_components), np.zeros((2, model.n_features))
        misfits, variances = np.full((2, len(values)), np.nan), model.explained_variance
        precisions = 1 / np.where(variances > 1e-24 * variances[0], variances, np.inf)
        for tile in model.project(batch, out, self.missing, reader.place):
            squares += tile.squares
            if is_watched:
                moments += _moments(tile)
            with np.errstate(over="ignore"):
                misfits[0][tile.rows] = self._squared_errors(tile)
                misfits[1][tile.rows] = np.dot(tile.squared_scores, precisions)  # Hotelling's T²

        complete = np.flatnonzero(~np.isnan(misfits[0]))
        has_gaps = self.missing != "error" or (is_watched and model.empty.any())
        gaps = np.isnan(values).sum(axis=0) if has_gaps else np.zeros(model.n_features, np.int64)
        seed, sums, sample = seed_of(block, batch, self.first_new + 1), None, None
        if is_watched:
            sums = Sums(len(values), gaps, len(complete), squares, moments[0], moments[1])
        if is_watched or self.sampler.were_fitted:
            sample = self.sampler.of(model, values, complete, seed + 1)
        highlights = self.no_highlights.of(batch, self.shown, out, misfits, seed)
        return Tally(
            len(complete),
            squares,
            int(gaps @ ~model.empty),
            batch.absent_chunks,
            highlights,
            sums,
            sample,
        )

    def _squared_errors(self, tile: Tile) -> Array:
        """Of each row's reconstruction. Spoils `tile`."""
        model, scaled = self.model, tile.centred
        if np.sum((tile.offset / model.scale) ** 2) > 1e-10 * model.total_variance:
            scaled -= tile.offset
        if model.standardize or model.empty.any():
            scaled *= (~model.empty / model.scale).astype(scaled.dtype)
        explained = np.dot(tile.squared_scores, np.ones(model.n_components))
        errors: Array = np.maximum(np.vecdot(scaled, scaled) - explained, 0)
        return errors


def _moments(tile: Tile) -> list[Array]:
    """Each feature's sum and sum of squares about the model's mean."""
    count, centred, offset = len(tile.rows), tile.centred, tile.offset
    total = np.dot(np.ones(count, centred.dtype), centred)
    squares = np.einsum("ij,ij->j", centred, centred) - offset * (2 * total - count * offset)
    return [total - count * offset, squares]


@dataclass(frozen=True)
class Reconstructing(Writing):
    """From scores, or through them, back to the features."""

    model: Model
    missing: str
    from_scores: bool

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Array) -> None:
        scores = batch.values
        if not self.from_scores:
            scores = self.model.scores_of(batch, self.missing, reader.place, np.dtype(np.float64))
        out[...] = self.model.inverse_transform(scores)
