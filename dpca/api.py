"""The commands as Python functions. Their keywords are the settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, Literal, Unpack

from dpca import runs
from dpca.dest.commit import WORK
from dpca.dest.run_log import LogEntry, forget_levels, lines, logged
from dpca.dest.verify import verify_version
from dpca.dest.version import Version
from dpca.errors import DriftError, InputError
from dpca.extras import imported
from dpca.fs import Address, Location, locate
from dpca.keywords import with_keywords
from dpca.loading import load_model, model_or_result
from dpca.model import files
from dpca.model.explain import explain
from dpca.monitor import monitor
from dpca.objects.model import Model, model_of, projection_of
from dpca.options import FitOptions, Options, ReconstructOptions, TransformOptions
from dpca.result import Result, version_of
from dpca.runs import plan as planning
from dpca.runs import rollback as pinning
from dpca.settings import FitSettings, ReconstructSettings, Settings, TransformSettings

Storage = Mapping[str, Any] | None


@with_keywords(Settings)
def reduce(source: Any, dest: Address, **options: Unpack[Options]) -> Result:
    """Fit `source`, and publish its scores as a new version in the folder or URL `dest`.

    `source` is a path, a URL or a pattern, or an array, a table or an AnnData, in memory or lazy.
    Called again, it reads only what has changed.

    >>> result = dpca.reduce("features.zarr", "out", threshold=0.95)
    >>> result.scores, result.model, result.plot.scree()
    """
    settings = Settings.parse(options)
    with _running("reduce", dest, settings.storage_options) as (place, line):
        result = Result(runs.reduce(source, place, settings, line))
    return _finished(result, settings)


@with_keywords(FitSettings)
def fit(source: Any, model: Address | None = None, **options: Unpack[FitOptions]) -> Model:
    """Fit `source`, and save the model in the file `model` if one is given.

    `source` is a path, a URL or a pattern, or an array, a table or an AnnData, in memory or lazy.

    >>> model = dpca.fit(frame, standardize=True)
    >>> model.transform(frame, labelled=True), model.loadings()
    """
    settings = FitSettings.parse(options)
    file = None if model is None else locate(model, settings.storage_options)
    return model_of(runs.fit_only(source, file, settings))


@with_keywords(TransformSettings)
def transform(
    source: Any, dest: Address, model: Model | Address, **options: Unpack[TransformOptions]
) -> Result:
    """Publish the scores of `source` under an existing model: an object, a file or a DEST."""
    settings = TransformSettings.parse(options)
    with _running("transform", dest, settings.storage_options) as (place, line):
        projection = projection_of(load_model(model, settings.storage_options))
        result = Result(runs.transform(source, place, projection, settings, line))
    return _finished(result, settings)


@with_keywords(ReconstructSettings)
def reconstruct(
    source: Any, dest: Address, model: Model | Address, **options: Unpack[ReconstructOptions]
) -> Result:
    """Publish the rows that the scores in `source` stand for. Raw rows are denoised instead."""
    settings = ReconstructSettings.parse(options)
    with _running("reconstruct", dest, settings.storage_options) as (place, line):
        projection = projection_of(load_model(model, settings.storage_options))
        source = version_of(source) if isinstance(source, Result) else source
        return Result(runs.reconstruct(source, place, projection, settings, line))


def rollback(dest: Address, to: str | int | None = None, storage_options: Storage = None) -> Result:
    """Make the previous version of `dest` current, or the version `to`, and pin its model."""
    version = None if to is None else str(to)
    with _running("rollback", dest, storage_options) as (place, line):
        return Result(pinning.rollback(place, version, storage_options or {}, line))


def unpin(dest: Address, storage_options: Storage = None) -> Result:
    """Let runs on `dest` refit again."""
    with _running("unpin", dest, storage_options) as (place, line):
        return Result(pinning.unpin(place, line))


def history(
    dest: Address, storage_options: Storage = None, *, last: int | None = None
) -> list[dict[str, Any]]:
    """Every run on `dest`, or the `last` so many, oldest first."""
    if last is not None and last < 1:
        raise InputError(f"`last` is {last}. Give 1 or more.")
    if not ((place := locate(dest, storage_options)) / WORK).entry() and not Version.find(place):
        raise InputError(f"No job has run on {place}. Give the DEST of one.")
    return [line.model_dump() for line in lines(place, last)]


@contextmanager
def _running(command: str, dest: Address, storage: Storage) -> Iterator[tuple[Location, LogEntry]]:
    try:
        with logged(place := locate(dest, storage), command) as line:
            yield place, line
    except DriftError as error:
        error.result = error.result and Result(error.result)
        raise


def _finished(result: Result, settings: TransformSettings) -> Result:
    if settings.keep_versions == 1 and result.model.categories:
        forget_levels(version_of(result).location.parent)  # this run's line is written by now
    # Also when nothing is new: a retry must not pass the gate while the model is still stale.
    drift = result.drift or (result.run.get("drift_before_refit") if result.is_new else None)
    if settings.fail_on_drift and drift and drift["drifted"]:
        raise DriftError(
            f"{drift['verdict']} The scores are published in {version_of(result).location}.",
            result,
        )
    return result


@with_keywords(Settings)
def plan(source: Any, dest: Address | None = None, **options: Unpack[Options]) -> dict[str, Any]:
    """What `reduce` would need and, given `dest`, what it would do and why. Nothing is written."""
    settings = Settings.parse(options)
    place = None if dest is None else locate(dest, settings.storage_options)
    return planning.plan(source, place, settings)


def open(dest: Address, version: str | None = None, storage_options: Storage = None) -> Result:
    """A version of `dest`, by default the newest."""
    return Result(Version.open(locate(dest, storage_options), version))


def export(
    model: Model | Result | Address,
    file: Address,
    storage_options: Storage = None,
    *,
    table: Literal["scores", "loadings"] | None = None,
) -> str:
    """Write a model or a DEST to a `file` that needs no dpca. Returns what the file holds.

    An .onnx or a .faiss file holds the model. A .csv file holds a `table`: by default the scores,
    or the loadings if the file is named for them or there is only a model.
    """
    found = _opened(model, storage_options)
    place = locate(file, storage_options)
    model = found if isinstance(found, Model) else found.model
    suffix = PurePath(place.name).suffix
    if (kind := suffix[1:].lower()) not in ("csv", "onnx", "faiss"):
        raise InputError(f"Cannot tell what to write to {place}. End it in .csv, .onnx or .faiss.")
    if table not in ((None, "scores", "loadings") if kind == "csv" else (None,)):
        raise InputError("`table` is scores or loadings, and is for a .csv file.")
    files.refuse_published(place)
    if (held := table or _table_for(found, place) if kind == "csv" else "model") == "model":
        data = imported(f"model.export.{kind}:to_bytes")(projection_of(model))
    elif held == "loadings":
        data = imported("spreadsheet:of_loadings")(model)
    elif isinstance(found, Result):
        data = imported("spreadsheet:of_scores")(found)
    else:
        raise InputError("A model holds no scores. Give the DEST of a reduce or a transform.")
    if backup := files.write(place, data, suffix, keeps=place.read() not in (None, data)):
        monitor().note(f"What was at {place} is now {backup}.")
    return held


def _table_for(found: Model | Result, file: Location) -> str:
    if named := re.search(r"(?<![a-z])(score|loading)s?(?![a-z])", file.name.lower()):
        return f"{named[1]}s"
    return "loadings" if isinstance(found, Model) else "scores"


def _opened(target: Address | Model | Result, storage: Storage) -> Model | Result:
    return (
        target if isinstance(target, Model | Result) else model_or_result(locate(target, storage))
    )


def inspect(target: Address | Model | Result, storage_options: Storage = None) -> dict[str, Any]:
    """The tables of the report for a model or a DEST, as plain values."""
    if isinstance(target := _opened(target, storage_options), Model):
        return explain(projection_of(target))
    where = {"path": target.path, "version": target.version, "versions": list(target.versions)}
    return (
        explain(projection_of(target.model)) | where | {"pinned": target.pinned, "run": target.run}
    )


def verify(dest: Address, storage_options: Storage = None) -> int:
    """Read the newest version against its checksums. Returns how many files are whole."""
    return verify_version(locate(dest, storage_options))
