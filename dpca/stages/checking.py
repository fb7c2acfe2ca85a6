"""The scores are a second, independent measurement of the fit."""

from __future__ import annotations

from typing import Any

import numpy as np

from dpca.errors import AccuracyError
from dpca.linalg import Array, svd_rounding, tolerance
from dpca.model import Model
from dpca.passes.scoring import Tally
from dpca.sources import Source
from dpca.stages.projecting import Projection


def check_scores(projection: Projection, source: Source) -> dict[str, Any]:
    expected = source.rows - (projection.base.rows if projection.base else 0)
    if (rows := projection.written.rows) != expected:
        raise _failed(source, f"{rows:,} rows were projected instead of {expected:,}")
    if projection.action != "fit":
        return {"rows": rows}
    return {"rows": rows} | _check_variances(projection.model, projection.written.tally, source)


def _check_variances(model: Model, tally: Tally, source: Source) -> dict[str, Any]:
    if tally.complete != model.n_samples:
        raise _failed(source, f"it had {model.n_samples:,} complete rows, then {tally.complete:,}")
    claimed, measured = model.explained_variance, tally.squares / (tally.complete - model.ddof)
    accuracy, noise = tolerance(source.dtype, model.solver), _noise(model)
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


def _noise(model: Model) -> Array:
    """Per component, the standard deviation below which an SVD of the rows is no more certain."""
    # A feature that was judged constant may still differ in its last bit.
    wobble = np.abs(model.components[:, model.constant]) @ np.sqrt(
        model.feature_variance[model.constant]
    )
    noise: Array = svd_rounding(model.n_samples) * np.sqrt(model.total_variance) + 2 * wobble
    return noise


def _failed(source: Source, finding: str) -> AccuracyError:
    return AccuracyError(
        f"The second reading of {source.label} disagrees with the first: {finding}. Nothing was "
        "published. Make sure that the source gives the same rows each time, then run again."
    )
