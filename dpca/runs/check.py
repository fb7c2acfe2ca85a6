"""The scores are a second, independent measurement of the fit."""

from __future__ import annotations

from typing import Any

import numpy as np

from dpca.errors import AccuracyError
from dpca.linalg import Array, svd_rounding
from dpca.model import Projection
from dpca.runs.job import Run
from dpca.runs.measuring import FitEvidence
from dpca.runs.project import Projected
from dpca.solvers import Solver
from dpca.sources import Source


def check(run: Run, projected: Projected, solver: Solver | None = None) -> dict[str, Any]:
    """The figures of the checks, if the draft passes them. `solver` has just fitted its model."""

    def work() -> dict[str, Any]:
        run.check_source()
        source = run.source
        written = projected.written
        expected = source.rows - projected.old_rows
        try:
            if written.rows != expected:
                raise _failed(
                    source, f"{written.rows:,} rows were projected instead of {expected:,}"
                )
            figures = solver and _check_variances(
                projected.model, written.tally.measured, source, solver
            )
        except AccuracyError:
            run.dest.summaries.keep_only(())  # they may be what is wrong
            raise
        return {"rows": written.rows} | (figures or {})

    return run.stage("Check", work)


def _check_variances(
    model: Projection, scores: FitEvidence, source: Source, solver: Solver
) -> dict[str, Any]:
    if scores.rows != model.n_samples:
        raise _failed(source, f"it had {model.n_samples:,} complete rows, then {scores.rows:,}")
    divisor = scores.weight * (1 - model.ddof / (model.effective_samples or model.n_samples))
    claimed = model.explained_variance
    measured = scores.squares / divisor
    accuracy = solver.accuracy(source)
    noise = _noise(model)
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
    largest = float(np.max(error[resolved] / claimed[resolved], initial=0))
    return {"variance_error": largest, "variance_tolerance": accuracy}


def _noise(model: Projection) -> Array:
    """Per component, the standard deviation below which an SVD of the rows is no more certain."""
    # A feature that was judged constant may still differ in its last bit.
    spread = (np.sqrt(model.feature_variance) / model.scale)[model.constant]
    wobble = np.abs(model.components[:, model.constant]) @ spread
    noise: Array = svd_rounding(model.n_samples) * np.sqrt(model.total_variance) + 2 * wobble
    return noise


def _failed(source: Source, finding: str) -> AccuracyError:
    return AccuracyError(
        f"The second reading of {source.label} disagrees with the first: {finding}. Nothing was "
        "published. Make sure that the source gives the same rows each time, then run again."
    )
