"""Projecting rows, while tallying what checks the fit, shows drift and fills the report."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpca.drift import Sums
from dpca.linalg import Array, Sample
from dpca.model import Model, Tile
from dpca.passes.context import seed_of
from dpca.passes.highlights import Highlights
from dpca.passes.writing import Writing
from dpca.sources import Batch, Block, Reader
from dpca.store.packing import packable

packable(Sums)


@packable
@dataclass(frozen=True)
class Tally:
    gaps: int
    """Missing values, in the columns that the model uses."""
    absent_chunks: int
    sums: Sums
    sample: Sample
    """Of the rows themselves, if drift is watched for."""
    highlights: Highlights

    def merge(self, other: Tally) -> Tally:
        return Tally(
            self.gaps + other.gaps,
            self.absent_chunks + other.absent_chunks,
            self.sums.merge(other.sums),
            self.sample.merge(other.sample),
            self.highlights.merge(other.highlights),
        )


@dataclass(frozen=True)
class Scoring(Writing):
    model: Model
    missing: str
    watch_drift: bool
    no_sample: Sample
    no_highlights: Highlights

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Array) -> Tally:
        values, width = batch.values, self.model.n_features * self.watch_drift
        sums = Sums(0, np.zeros(out.shape[1]), np.zeros(width), np.zeros(width))
        misfits = np.full((2, len(values)), np.nan)
        for tile in self.model.project(batch, out, self.missing, reader.place):
            sums = sums.merge(self._sums(tile))
            misfits[:, tile.rows] = self._misfits(tile)

        seed, sample = seed_of(block, batch, self.first_new + 1), self.no_sample
        if self.watch_drift:
            complete = np.flatnonzero(~np.isnan(misfits[0]))
            tickets, picks = sample.draw(len(complete), seed)
            sample = sample.holding(tickets, values[complete[picks]])
        gaps = 0 if self.missing == "error" else np.isnan(values).sum(axis=0) @ ~self.model.empty
        highlights = self.no_highlights.of(batch, out, misfits, seed)
        return Tally(int(gaps), batch.absent_chunks, sums, sample, highlights)

    def _sums(self, tile: Tile) -> Sums:
        count, centred, offset = len(tile.rows), tile.centred, tile.offset
        if not self.watch_drift:
            return Sums(count, tile.squares, np.zeros(0), np.zeros(0))
        total = np.dot(np.ones(count, centred.dtype), centred)
        squares = np.einsum("ij,ij->j", centred, centred) - offset * (2 * total - count * offset)
        return Sums(count, tile.squares, total - count * offset, squares)

    def _misfits(self, tile: Tile) -> Array:
        """Per row, the squared reconstruction error and Hotelling's T squared. Spoils `tile`."""
        model, scaled = self.model, tile.centred
        if np.sum((tile.offset / model.scale) ** 2) > 1e-10 * model.total_variance:
            scaled -= tile.offset
        if model.standardize or model.empty.any():
            scaled *= (~model.empty / model.scale).astype(scaled.dtype)
        variances = model.explained_variance
        inverse = np.divide(
            1, variances, np.zeros_like(variances), where=variances > 1e-24 * variances[0]
        )
        with np.errstate(over="ignore"):
            misfits: Array = (
                np.stack([-np.ones_like(inverse), inverse])
                @ np.square(tile.scores, out=tile.scores).T
            )
            misfits[0] = np.maximum(misfits[0] + np.vecdot(scaled, scaled), 0)
        return misfits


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
