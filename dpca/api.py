"""The commands as Python functions. Their keywords are the settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpca import pipeline
from dpca.errors import DriftError, InputError
from dpca.model import Model
from dpca.settings import FitSettings, ReadSettings, Settings, TransformSettings
from dpca.stages.session import reading
from dpca.storage import Address, Location, locate
from dpca.store.result import Result
from dpca.store.verification import verify_version

Options = Mapping[str, Any] | None
_LEADING_LOADINGS = 3


def reduce(source: Any, dest: Address, **options: Any) -> Result:
    """Fit `source` (a path, a URL, an array or a table), and publish its scores in `dest`."""
    settings = Settings.parse(options)
    return _gated(
        pipeline.reduce(source, locate(dest, settings.storage_options), settings), settings
    )


def fit(source: Any, model: Address | None = None, **options: Any) -> Model:
    """Fit `source`, and save the model in the file `model` if one is given."""
    settings = FitSettings.parse(options)
    file = None if model is None else locate(model, settings.storage_options)
    return pipeline.fit(source, file, settings)


def transform(source: Any, dest: Address, model: Model | Address, **options: Any) -> Result:
    """Publish the scores of `source` under an existing model: an object, a file or a DEST."""
    settings = TransformSettings.parse(options)
    if not isinstance(model, Model):
        model = load_model(model, settings.storage_options)
    place = locate(dest, settings.storage_options)
    return _gated(pipeline.transform(source, place, model, settings), settings)


def _gated(result: Result, settings: TransformSettings) -> Result:
    # Also when nothing is new: a retry must not turn a failed gate green.
    drift = result.drift or (result.run.get("drift_before_refit") if result.is_new else None)
    if settings.fail_on_drift and drift and drift["drifted"]:
        raise DriftError(
            f"{drift['verdict']} The scores are published in {result.location}.", result
        )
    return result


def plan(source: Any, **options: Any) -> dict[str, Any]:
    """What `reduce` would do and need. Nothing is written."""
    settings = Settings.parse(options)
    with reading(source, settings) as session:
        chosen, reason = session.plan_fit(settings)
    return {
        "rows": chosen.layout.rows,
        "features": chosen.layout.features,
        "solver": chosen.solver,
        "solver_reason": reason,
        "passes": 2 + (settings.missing == "mean"),
        "blocks": chosen.blocks,
        "batch_rows": min(chosen.batch_rows, chosen.layout.rows),
        "decodes_per_pass": chosen.decodes,
        "workers": chosen.workers,
        "worker_bytes": chosen.worker_bytes,
        "peak_bytes": chosen.peak_bytes,
    }


def open(dest: Address, version: str | None = None, storage_options: Options = None) -> Result:
    """A version of `dest`, by default the newest."""
    return Result.open(locate(dest, storage_options), version)


def load_model(path: Address, storage_options: Options = None) -> Model:
    """The model in a file, or that of the newest version of a DEST."""
    found = _model_or_result(locate(path, storage_options))
    return found if isinstance(found, Model) else found.model


def _model_or_result(place: Location) -> Model | Result:
    if (entry := place.entry()) is None:
        raise InputError(f"There is nothing at {place}. Give a model file or a DEST.")
    if entry.is_folder:
        return Result.open(place)
    return Model.from_bytes((place.read(0, 2) == b"PK" and place.read()) or b"", str(place))


def inspect(target: Address | Model | Result, storage_options: Options = None) -> dict[str, Any]:
    """The contribution table and leading loadings of a model or a DEST, as plain values."""
    found = (
        target
        if isinstance(target, Model | Result)
        else _model_or_result(locate(target, storage_options))
    )
    model = found if isinstance(found, Model) else found.model
    leading = np.argsort(-np.abs(model.components), axis=1, kind="stable")[:, :_LEADING_LOADINGS]
    facts: dict[str, Any] = {
        "rows_fitted": model.n_samples,
        "features": model.n_features,
        "solver": model.solver,
        "solver_reason": model.solver_reason,
        "standardize": model.standardize,
        "whiten": model.whiten,
        "total_variance": model.total_variance,
        "components": [
            {
                "name": name,
                "variance": float(model.explained_variance[i]),
                "contribution": float(model.explained_variance_ratio[i]),
                "cumulative": float(cumulative),
                "leading": {
                    model.features.name(j): float(model.components[i, j])
                    for j in leading[i].tolist()
                },
            }
            for i, (name, cumulative) in enumerate(
                zip(model.component_names, model.cumulative_ratio, strict=True)
            )
        ],
    }
    if isinstance(found, Result):
        facts |= {
            "path": found.path,
            "version": found.version,
            "versions": list(found.versions),
            "run": found.run,
        }
    return facts


def verify(dest: Address, **options: Any) -> int:
    """Read the newest version against its checksums. Returns how many files are whole."""
    settings = ReadSettings.parse(options)
    return verify_version(locate(dest, settings.storage_options))
