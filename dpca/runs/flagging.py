"""Flags are written along with the scores, so a new model needs its limits before those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dpca.engine import Passes, Reduction
from dpca.linalg import Array
from dpca.model import Projection, anomalies
from dpca.model.anomalies import LIMIT_ROWS
from dpca.monitor import monitor
from dpca.runs.job import Run
from dpca.runs.project import Projected
from dpca.solvers import RowFilter, Solver, in_cells
from dpca.sources import Batch, Block, Reader

_STRATA = 32


def project_with_flags(
    run: Run, model: Projection, solver: Solver, project: Callable[[Projection], Projected]
) -> Projected:
    """The limits come from a few stretches of the source, unless the scores show them to be off."""
    model = run.stage("Limits", partial(_limited, run.passes, model, solver))
    misfits = (projected := project(model)).written.tally.measured.misfits.values
    if not anomalies.are_off(model, misfits):
        return projected
    monitor().note("The odd rows lie together, so a sample gave poor limits. Projecting again.")
    return project(anomalies.limited(model, misfits))


def _limited(passes: Passes, model: Projection, solver: Solver) -> Projection:
    selection = solver.selection
    plan = solver.plan.unchained()
    if selection.counts is None:
        selection = in_cells(passes, solver.settings, selection, LIMIT_ROWS)
    # Rows that are left out for their gaps or their weight would thin the sample.
    counted = model.n_samples / (selection.matching or 1) if selection.shares is None else 1
    sample = selection.sample(round(LIMIT_ROWS / counted), _STRATA)
    misfits = passes.over_sample(_Sampling(model, sample), plan, sample.blocks(passes.source, plan))
    return anomalies.limited(model, misfits if len(misfits) else np.zeros((1, 2)))


@dataclass(frozen=True)
class _Sampling(Reduction[Array]):
    model: Projection
    selection: RowFilter

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        model = self.model
        chosen = self.selection.chosen(batch, reader.describe_row)
        rows = model.preparation(model.missing).prepare(batch, reader.describe_row, chosen).rows
        return anomalies.observed_misfits(model, rows)

    def merge(self, first: Array, second: Array) -> Array:
        return np.vstack([first, second])
