"""Projecting rows, while tallying what checks the fit, shows drift and fills the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.dest.report_rows import WORST_ROWS, ReportRows
from dpca.dest.write_pass import WritePass, WriteResult, merged
from dpca.drift.observe import Observations, SegmentMap
from dpca.drift.profile import SumsObserver
from dpca.engine.passes import seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Rows
from dpca.model import Projecting, Projection, quantize
from dpca.model.anomalies import Misfits
from dpca.runs.measuring import FitEvidence, FitObserver
from dpca.solvers import RowFilter
from dpca.sources import Batch, Block, Reader


@stored_as("Tally", report_rows="highlights")
@dataclass(frozen=True)
class ScoreTotals:
    complete: int
    gaps: int
    """Missing values, in the columns that the model uses."""
    absent_chunks: int
    report_rows: ReportRows
    watched: Observations | None = None
    """Of the rows that are judged for drift."""
    measured: FitEvidence | None = None
    """If the model has just been fitted."""
    unseen: Sequence[int] = ()
    """As in `Prepared`."""
    flagged: int = 0
    clipped: int = 0
    levels: Sequence[int] = ()
    """Those of the model's levels that some row has, by their places among all levels."""

    def merge(self, other: ScoreTotals) -> ScoreTotals:
        return ScoreTotals(
            self.complete + other.complete,
            self.gaps + other.gaps,
            self.absent_chunks + other.absent_chunks,
            self.report_rows.merge(other.report_rows),
            merged(self.watched, other.watched),
            merged(self.measured, other.measured),
            [a + b for a, b in zip(self.unseen, other.unseen, strict=True)],
            self.flagged + other.flagged,
            self.clipped + other.clipped,
            sorted({*self.levels, *other.levels}),
        )


@dataclass(frozen=True)
class ScorePass(WritePass):
    model: Projection
    missing: str
    watch: SegmentMap
    selection: RowFilter | None
    """The rows of the fit, if it was of this source."""
    no_rows: ReportRows
    shown: Sequence[str]
    """The carried columns that the report's rows hold."""

    def cuts(self) -> Sequence[int]:
        return [self.first_new, *self.watch.edges]

    def convert(
        self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]
    ) -> ScoreTotals:
        storing = quantize.Storing(self.model, batch, out["scores"], reader.describe_row)
        model = self.model
        scores = storing.scores
        flags = "anomalous" in out
        sums = SumsObserver(model) if self.watch.number_at(batch.start) is not None else None
        misfits = Misfits(model, len(scores), blames=flags)
        fit = (
            FitObserver(model, self.selection, batch, reader.describe_row)
            if self.selection
            else None
        )
        for scored in (
            projecting := Projecting(model, batch, scores, self.missing, reader.describe_row)
        ):
            for gathering in (sums, misfits, fit):
                if gathering:
                    gathering.add(scored)

        prepared = projecting.prepared
        rows = prepared.rows
        seed = seed_of(block, batch, self.first_new + 1)
        measured = fit.of(rows, misfits, seed + 1) if fit else None  # the fit counted every row
        misfits.leave_out(projecting.faint)
        complete = misfits.complete
        if self.missing == "mean":
            self._discount_gaps(misfits, rows, seed, flags=flags)
        watched = None
        if sums:
            found = sums.of(prepared)
            watched = self.watch.of_rows(model, batch.start, rows, complete, found, seed + 1)
        return ScoreTotals(
            complete=len(complete),
            gaps=int(prepared.gaps.sum() - prepared.gaps[np.flatnonzero(model.empty)].sum()),
            absent_chunks=batch.absent_chunks,
            report_rows=self.no_rows.of(batch, self.shown, scores, misfits.values, seed),
            watched=watched,
            measured=measured,
            unseen=prepared.unseen,
            flagged=misfits.write(out) if flags else 0,
            clipped=storing.finish(),
            levels=_levels_among(rows),
        )

    def _discount_gaps(self, misfits: Misfits, rows: Rows, seed: int, *, flags: bool) -> None:
        """Judge by their observed values all the rows whose misfits anyone will see."""
        if flags:
            misfits.discount_gaps(rows)
            return
        _, picks = self.no_rows.sample.draw(len(misfits.complete), seed)
        misfits.discount_gaps(rows, misfits.complete[picks])
        misfits.discount_gaps_of_worst(rows, WORST_ROWS)

    def losses(self, written: WriteResult) -> tuple[int, int]:
        return written.tally.gaps, written.rows - written.tally.complete


def _levels_among(rows: Rows) -> list[int]:
    if rows.ones is None:
        return []
    counts = np.bincount(rows.ones[rows.positions].ravel() + 1)  # -1 stands for none of them
    return list(np.flatnonzero(counts[1:]).tolist())


@dataclass(frozen=True)
class Reconstructing(WritePass):
    """From scores, or through them, back to the features."""

    model: Projection
    missing: str
    stored: np.dtype[Any] | None
    """The type of the scores, unless the source holds rows."""

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> None:
        if self.stored is not None:
            scores = quantize.unrounded(batch.values, self.stored, self.model)
        else:
            scores = self.model.scores_of(
                batch, self.missing, reader.describe_row, np.dtype(np.float64)
            )
        if not self.model.categories:
            return self.model.reconstruct(scores, out["reconstructed"])
        first = len(self.model.inputs)
        rows = np.empty((len(scores), self.model.n_features))
        self.model.reconstruct(scores, rows)
        out["reconstructed"][...] = rows[:, :first]
        for name, levels in self.model.categories.items():
            shares = rows[:, first : first + len(levels)]
            first = first + len(levels)
            if name in out:
                out[name][:, 0] = np.where(np.isnan(shares[:, 0]), -1, shares.argmax(axis=1))
        return None
