"""The pass that writes scores. On the way it gathers what checks, judges and reports on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpca.dest.report_rows import WORST_ROWS, ReportRows
from dpca.dest.write_pass import WritePass, WriteResult
from dpca.drift.observe import Observations, SegmentMap
from dpca.drift.profile import SumsObserver
from dpca.engine import merged, seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Rows
from dpca.model import Model
from dpca.model.anomalies import Misfits
from dpca.model.scoring import score_batch
from dpca.runs.fit_evidence import FitEvidence, FitObserver
from dpca.solvers import RowFilter
from dpca.sources import Batch, Block, Reader


@stored_as("Tally", report_rows="highlights", observations="watched", evidence="measured")
@dataclass(frozen=True, kw_only=True)
class ScoreTotals:
    """What was learned in scoring some rows."""

    complete: int
    """So many of them have scores."""
    gaps: int
    """So many values are missing, in the columns that the model uses."""
    absent_chunks: int
    report_rows: ReportRows
    observations: Observations | None = None
    """These are of the rows that are judged for drift."""
    evidence: FitEvidence | None = None
    """This is there if the model has just been fitted."""
    unseen: Sequence[int] = ()
    """In each category, so many rows have a level that the model lacks."""
    flagged: int = 0
    clipped: int = 0
    levels: Sequence[int] = ()
    """Some row has the model's levels at these positions."""

    @classmethod
    def empty(cls, source_rows: int) -> ScoreTotals:
        return cls(complete=0, gaps=0, absent_chunks=0, report_rows=ReportRows.empty(source_rows))

    def merge(self, other: ScoreTotals) -> ScoreTotals:
        return ScoreTotals(
            complete=self.complete + other.complete,
            gaps=self.gaps + other.gaps,
            absent_chunks=self.absent_chunks + other.absent_chunks,
            report_rows=self.report_rows.merge(other.report_rows),
            observations=merged(self.observations, other.observations),
            evidence=merged(self.evidence, other.evidence),
            unseen=[a + b for a, b in zip(self.unseen, other.unseen, strict=True)],
            flagged=self.flagged + other.flagged,
            clipped=self.clipped + other.clipped,
            levels=sorted({*self.levels, *other.levels}),
        )


@dataclass(frozen=True, kw_only=True)
class ScorePass(WritePass):
    """This writes the scores, and any anomaly columns, and gives `ScoreTotals`."""

    model: Model
    missing: str
    segment_map: SegmentMap
    """This says which rows are judged for drift."""
    fitted_rows: RowFilter | None
    """If the model has just been fitted, this chose its rows."""
    empty_report_rows: ReportRows
    shown: Sequence[str]
    """The report's rows hold these carried columns."""

    def cuts(self) -> Sequence[int]:
        return [self.first_new, *self.segment_map.edges]

    def convert(
        self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]
    ) -> ScoreTotals:
        model = self.model
        writes_flags = "anomalous" in out
        misfits = Misfits(model, len(batch.values), blames=writes_flags)
        drift = None
        if self.segment_map.number_at(batch.start) is not None:
            drift = SumsObserver(model)
        fit = None
        if self.fitted_rows:
            fit = FitObserver(model, self.fitted_rows, batch, reader.describe_row)
        observers = [observer for observer in (misfits, drift, fit) if observer]
        scored = score_batch(
            model, batch, out["scores"], self.missing, reader.describe_row, observers
        )

        prepared = scored.prepared
        rows = prepared.rows
        seed = seed_of(block, batch, self.first_new + 1)
        # The fit counted the faint rows too, so its evidence is taken before those are left out.
        evidence = fit.evidence(rows, misfits, seed + 1) if fit else None
        misfits.leave_out(scored.faint)
        complete = misfits.complete
        if self.missing == "mean":
            self._discount_gaps(misfits, rows, seed, of_all=writes_flags)
        observations = None
        if drift:
            sums = drift.of(prepared)
            observations = self.segment_map.of_rows(
                model, batch.start, rows, complete, sums, seed + 1
            )
        return ScoreTotals(
            complete=len(complete),
            gaps=int(prepared.gaps.sum() - prepared.gaps[np.flatnonzero(model.empty)].sum()),
            absent_chunks=batch.absent_chunks,
            report_rows=self.empty_report_rows.of(
                batch, self.shown, scored.scores, misfits.values, seed
            ),
            observations=observations,
            evidence=evidence,
            unseen=prepared.unseen,
            flagged=misfits.write(out) if writes_flags else 0,
            clipped=scored.clipped,
            levels=_levels_among(rows),
        )

    def _discount_gaps(self, misfits: Misfits, rows: Rows, seed: int, *, of_all: bool) -> None:
        """Judge by their observed values all rows, or else those that the report may show."""
        if of_all:
            misfits.discount_gaps(rows)
            return
        _, picks = self.empty_report_rows.sample.draw(len(misfits.complete), seed)
        misfits.discount_gaps(rows, misfits.complete[picks])
        misfits.discount_gaps_of_worst(rows, WORST_ROWS)

    def losses(self, written: WriteResult) -> tuple[int, int]:
        return written.totals.gaps, written.rows - written.totals.complete


def _levels_among(rows: Rows) -> list[int]:
    """List the positions of the levels that some of `rows` have."""
    if rows.ones is None:
        return []
    counts = np.bincount(rows.ones[rows.positions].ravel() + 1)  # -1 stands for none of them
    return list(np.flatnonzero(counts[1:]).tolist())
