"""Checking a draft. The scores are a second, independent measurement of the fit."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from dpca.errors import AccuracyError
from dpca.linalg import Array, svd_rounding
from dpca.model import Model
from dpca.runs.draft import DraftVersion
from dpca.runs.fit_evidence import FitEvidence
from dpca.runs.job import AnyJob
from dpca.solvers import Solver

Checks = dict[str, Any]
"""These are the figures of the checks that a draft has passed, as run.json holds them."""


def check_rows(job: AnyJob, draft: DraftVersion) -> Checks:
    """Fail unless the source has stood still, and each of its rows has its results."""
    return job.passes.stage("Check", partial(_check, job, draft, None))


def check_new_model(job: AnyJob, draft: DraftVersion, solver: Solver) -> Checks | None:
    """Do as `check_rows`, and also fail unless the scores have the variances that the model claims.

    If float32 products may be to blame, give None instead, so that the fit is done again.
    """
    try:
        return job.passes.stage("Check", partial(_check, job, draft, solver))
    except AccuracyError:
        if solver.float32:
            return None
        raise


def _check(job: AnyJob, draft: DraftVersion, solver: Solver | None) -> Checks:
    job.passes.guard.check()
    rows = draft.written.rows
    expected = job.source.rows - draft.old_rows
    if rows != expected:
        raise _disagreement(job, f"{rows:,} rows were projected instead of {expected:,}")
    if solver is None:
        return {"rows": rows}
    accuracy = solver.accuracy(job.source)
    error = _variance_error(job, draft.model, draft.written.totals.evidence, accuracy)
    return {"rows": rows, "variance_error": error, "variance_tolerance": accuracy}


def _variance_error(job: AnyJob, model: Model, scores: FitEvidence, accuracy: float) -> float:
    """Give the largest relative error of a kept variance, or fail if it is too large."""
    if scores.rows != model.n_samples:
        raise _disagreement(job, f"it had {model.n_samples:,} complete rows, then {scores.rows:,}")
    divisor = scores.weight * (1 - model.ddof / (model.effective_samples or model.n_samples))
    claimed = model.explained_variance
    measured = scores.squares / divisor
    noise = _noise(model)
    allowed = accuracy * claimed + noise * (2 * np.sqrt(claimed) + noise)
    error = np.abs(measured - claimed)
    if not np.all(error <= allowed):
        worst = int(np.argmax(np.nan_to_num(error / allowed, nan=np.inf)))
        raise _disagreement(
            job,
            f"the scores of component {worst + 1} have variance {measured[worst]:.12g}, and the "
            f"model says {claimed[worst]:.12g}",
        )
    is_above_noise = allowed < 2 * accuracy * claimed
    return float(np.max(error[is_above_noise] / claimed[is_above_noise], initial=0))


def _noise(model: Model) -> Array:
    """Give, for each component, the deviation below which even an SVD of the rows is uncertain."""
    # A feature that was judged constant may still differ in its last bit.
    spread = (np.sqrt(model.feature_variance) / model.scale)[model.constant]
    wobble = np.abs(model.components[:, model.constant]) @ spread
    return np.asarray(svd_rounding(model.n_samples) * np.sqrt(model.total_variance) + 2 * wobble)


def _disagreement(job: AnyJob, difference: str) -> AccuracyError:
    """Delete the saved summaries, which may be what is wrong, and give the error."""
    job.dest.summaries.keep_only(())
    return AccuracyError(
        f"The second reading of {job.source.label} disagrees with the first: {difference}. Nothing "
        "was published. Make sure that the source gives the same rows each time, then run again."
    )
