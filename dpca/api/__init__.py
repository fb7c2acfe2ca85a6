"""The commands as Python functions. Their keywords are the settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dpca import runs
from dpca.api.keywords import with_keywords
from dpca.dest.drafts import WORK
from dpca.dest.log import lines, logged
from dpca.dest.result import Result
from dpca.dest.verification import verify_version
from dpca.errors import DriftError, InputError
from dpca.fs import Address, locate
from dpca.loading import load_model, model_or_result
from dpca.model import Model, exporting
from dpca.model.meaning import explain
from dpca.runs import pinning, planning
from dpca.settings import FitSettings, ReconstructSettings, Settings, TransformSettings

Options = Mapping[str, Any] | None


@with_keywords(Settings)
def reduce(source: Any, dest: Address, **options: Any) -> Result:
    """Fit `source` (a path, a URL, an array or a table), and publish its scores in `dest`."""
    settings = Settings.parse(options)
    with logged(place := locate(dest, settings.storage_options), "reduce") as line:
        result = runs.reduce(source, place, settings, line)
    return _gated(result, settings)


@with_keywords(FitSettings)
def fit(source: Any, model: Address | None = None, **options: Any) -> Model:
    """Fit `source`, and save the model in the file `model` if one is given."""
    settings = FitSettings.parse(options)
    file = None if model is None else locate(model, settings.storage_options)
    return runs.fit(source, file, settings)


@with_keywords(TransformSettings)
def transform(source: Any, dest: Address, model: Model | Address, **options: Any) -> Result:
    """Publish the scores of `source` under an existing model: an object, a file or a DEST."""
    settings = TransformSettings.parse(options)
    with logged(place := locate(dest, settings.storage_options), "transform") as line:
        model = load_model(model, settings.storage_options)
        result = runs.transform(source, place, model, settings, line)
    return _gated(result, settings)


@with_keywords(ReconstructSettings)
def reconstruct(source: Any, dest: Address, model: Model | Address, **options: Any) -> Result:
    """Publish the rows that the scores in `source` stand for. Raw rows are denoised instead."""
    settings = ReconstructSettings.parse(options)
    with logged(place := locate(dest, settings.storage_options), "reconstruct") as line:
        model = load_model(model, settings.storage_options)
        return runs.reconstruct(source, place, model, settings, line)


def rollback(dest: Address, to: str | int | None = None, storage_options: Options = None) -> Result:
    """Make the previous version of `dest` current, or the version `to`, and pin its model."""
    with logged(place := locate(dest, storage_options), "rollback") as line:
        return pinning.rollback(place, None if to is None else str(to), line)


def unpin(dest: Address, storage_options: Options = None) -> Result:
    """Let runs on `dest` refit again."""
    with logged(place := locate(dest, storage_options), "unpin") as line:
        return pinning.unpin(place, line)


def history(
    dest: Address, storage_options: Options = None, *, last: int | None = None
) -> list[dict[str, Any]]:
    """Every run on `dest`, or the `last` so many, oldest first."""
    if last is not None and last < 1:
        raise InputError(f"`last` is {last}. Give 1 or more.")
    if not ((place := locate(dest, storage_options)) / WORK).entry() and not Result.find(place):
        raise InputError(f"No job has run on {place}. Give the DEST of one.")
    return [line.model_dump() for line in lines(place, last)]


def _gated(result: Result, settings: TransformSettings) -> Result:
    # Also when nothing is new: a retry must not pass the gate while the model is still stale.
    drift = result.drift or (result.run.get("drift_before_refit") if result.is_new else None)
    if settings.fail_on_drift and drift and drift["drifted"]:
        raise DriftError(
            f"{drift['verdict']} The scores are published in {result.location}.", result
        )
    return result


@with_keywords(Settings)
def plan(source: Any, dest: Address | None = None, **options: Any) -> dict[str, Any]:
    """What `reduce` would need and, given `dest`, what it would do and why. Nothing is written."""
    settings = Settings.parse(options)
    place = None if dest is None else locate(dest, settings.storage_options)
    return planning.plan(source, place, settings)


def open(dest: Address, version: str | None = None, storage_options: Options = None) -> Result:
    """A version of `dest`, by default the newest."""
    return Result.open(locate(dest, storage_options), version)


def export(model: Model | Address, file: Address, storage_options: Options = None) -> None:
    """Write a model, or that of a DEST, as an .onnx or a .faiss `file` that needs no dpca."""
    exporting.export(load_model(model, storage_options), locate(file, storage_options))


def inspect(target: Address | Model | Result, storage_options: Options = None) -> dict[str, Any]:
    """The tables of the report for a model or a DEST, as plain values."""
    if not isinstance(target, Model | Result):
        target = model_or_result(locate(target, storage_options))
    if isinstance(target, Model):
        return explain(target)
    where = {"path": target.path, "version": target.version, "versions": list(target.versions)}
    return explain(target.model) | where | {"pinned": target.pinned, "run": target.run}


def verify(dest: Address, storage_options: Options = None) -> int:
    """Read the newest version against its checksums. Returns how many files are whole."""
    return verify_version(locate(dest, storage_options))
