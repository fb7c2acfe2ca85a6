"""The commands as Python functions. Their keywords are the settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any, Literal, Unpack

from dpca.dest.records import WORK
from dpca.dest.run_log import LogEntry, forget_levels, log_records, logged
from dpca.dest.verify import verify_version
from dpca.dest.version import Version
from dpca.errors import DriftError, InputError
from dpca.extras import needs_extra
from dpca.fs import Address, Location, locate
from dpca.keywords import with_keywords
from dpca.loading import load_model, model_or_result
from dpca.model import Model, files
from dpca.model.explain import explain
from dpca.monitor import monitor
from dpca.options import FitOptions, Options, ReconstructOptions, TransformOptions
from dpca.result import Result, version_of
from dpca.runs import pipeline
from dpca.runs.fit import fit_and_save
from dpca.runs.job import open_for_reduce, opener_for_transform, started, unless_pinned
from dpca.runs.plan import plan_reduce
from dpca.runs.reconstruct import open_scores_or_rows
from dpca.runs.rollback import remove_pin, roll_back
from dpca.settings import FitSettings, ReconstructSettings, Settings, TransformSettings

StorageOptions = Mapping[str, Any] | None


@with_keywords(Settings)
def reduce(source: Any, dest: Address, **options: Unpack[Options]) -> Result:
    """Fit `source`, and publish its scores as a new version of `dest`.

    Called again, it reads only what has changed.

    Args:
        source: A path, a URL or a pattern, or an array, a table or an AnnData, in memory or lazy.
        dest: A folder or a URL that is new, or that earlier runs of this job wrote.

    Example:
        >>> result = dpca.reduce("features.zarr", "out", threshold=0.95)
        >>> result.scores, result.model, result.plot.scree()
    """
    settings = Settings.parse(options)
    with _logged("reduce", dest, settings.storage_options) as (location, log):
        opener = partial(open_for_reduce, source, location, settings)
        with started(opener, location, settings, log) as job:
            result = Result(pipeline.reduce(job))
    return _finished(result, settings)


@with_keywords(FitSettings)
def fit(source: Any, model: Address | None = None, **options: Unpack[FitOptions]) -> Model:
    """Fit `source`, and give the model.

    Args:
        source: A path, a URL or a pattern, or an array, a table or an AnnData, in memory or lazy.
        model: A file to save the model in. One that is there already is kept under another name.

    Example:
        >>> model = dpca.fit(frame, standardize=True)
        >>> model.transform(frame, labelled=True), model.loadings()
    """
    settings = FitSettings.parse(options)
    file = None if model is None else locate(model, settings.storage_options)
    return fit_and_save(source, file, settings)


@with_keywords(TransformSettings)
def transform(
    source: Any, dest: Address, model: Model | Address, **options: Unpack[TransformOptions]
) -> Result:
    """Publish the scores of `source` under a model that exists.

    Args:
        source: Anything that `reduce` takes.
        dest: A folder or a URL that is new, or that earlier runs of this job wrote.
        model: A `Model`, a model's file, or a DEST.

    Example:
        >>> dpca.transform("tuesday.parquet", "scores", "model.npz", anomaly=True)
    """
    given = TransformSettings.parse(options)
    with _logged("transform", dest, given.storage_options) as (location, log):
        model = unless_pinned(load_model(model, given.storage_options), location)
        settings = TransformSettings.parse(model.transform_defaults, given.given())
        opener = opener_for_transform(source, location, model, settings)
        with started(opener, location, settings, log) as job:
            result = Result(pipeline.transform(job, model))
    return _finished(result, settings)


@with_keywords(ReconstructSettings)
def reconstruct(
    source: Any, dest: Address, model: Model | Address, **options: Unpack[ReconstructOptions]
) -> Result:
    """Publish the rows that the scores in `source` stand for. Raw rows are denoised instead.

    Args:
        source: A `Result`, a DEST, or any source of scores or of rows.
        dest: A folder or a URL that is new, or that earlier runs of this job wrote.
        model: A `Model`, a model's file, or a DEST.

    Example:
        >>> dpca.reconstruct("out", "back", "out").reconstructed
    """
    given = ReconstructSettings.parse(options)
    if isinstance(source, Result):
        source = version_of(source)
    with _logged("reconstruct", dest, given.storage_options) as (location, log):
        model = unless_pinned(load_model(model, given.storage_options), location)
        settings = ReconstructSettings.parse({"missing": model.missing}, given.given())
        opener = partial(open_scores_or_rows, source, model, settings)
        with started(opener, location, settings, log) as job:
            return Result(pipeline.reconstruct(job, model))


def rollback(
    dest: Address, to: str | int | None = None, storage_options: StorageOptions = None
) -> Result:
    """Make an earlier version of `dest` current, and pin its model.

    Args:
        dest: The DEST of a job.
        to: A version, such as "v3" or 3. By default the one before the current.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.rollback("out", to="v3").pinned
    """
    version = None if to is None else str(to)
    with _logged("rollback", dest, storage_options) as (location, log):
        return Result(roll_back(location, version, storage_options or {}, log))


def unpin(dest: Address, storage_options: StorageOptions = None) -> Result:
    """Let the runs on `dest` refit again, after a `rollback`.

    Args:
        dest: The DEST of a job.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.unpin("out")
    """
    with _logged("unpin", dest, storage_options) as (location, log):
        return Result(remove_pin(location, log))


def history(
    dest: Address, storage_options: StorageOptions = None, *, last: int | None = None
) -> list[dict[str, Any]]:
    """List the runs on `dest`, oldest first, each with its outcome and the reason.

    Args:
        dest: The DEST of a job.
        storage_options: What fsspec needs to reach a URL.
        last: List only so many of the newest.

    Example:
        >>> dpca.history("out", last=1)[0]["outcome"]
    """
    if last is not None and last < 1:
        raise InputError(f"`last` is {last}. Give 1 or more.")
    location = locate(dest, storage_options)
    if not ((location / WORK).entry() or Version.find(location)):
        raise InputError(f"No job has run on {location}. Give the DEST of one.")
    return [record.model_dump() for record in log_records(location, last)]


@contextmanager
def _logged(
    command: str, dest: Address, storage_options: StorageOptions
) -> Iterator[tuple[Location, LogEntry]]:
    """Give the DEST and this run's entry in its log. A `DriftError` gets a `Result` for users."""
    location = locate(dest, storage_options)
    try:
        with logged(location, command) as log:
            yield location, log
    except DriftError as error:
        error.result = error.result and Result(error.result)
        raise


def _finished(result: Result, settings: TransformSettings) -> Result:
    """Do what must wait until the run's entry is in the log: erase levels, and fail on drift."""
    location = version_of(result).location
    if settings.keep_versions == 1 and result.model.categories:
        forget_levels(location.parent)
    # Also when nothing is new: a retry must not pass the gate while the model is still stale.
    drift = result.drift
    if not drift and result.is_new:
        drift = result.run.get("drift_before_refit")
    if settings.fail_on_drift and drift and drift["drifted"]:
        raise DriftError(f"{drift['verdict']} The scores are published in {location}.", result)
    return result


@with_keywords(Settings)
def plan(source: Any, dest: Address | None = None, **options: Unpack[Options]) -> dict[str, Any]:
    """Say what `reduce` would need, and write nothing.

    Args:
        source: Anything that `reduce` takes.
        dest: With a DEST, the plan also says what the run would do there, and why.

    Example:
        >>> dpca.plan("features.zarr", "out", refit="never")["action"]
    """
    settings = Settings.parse(options)
    location = None if dest is None else locate(dest, settings.storage_options)
    return plan_reduce(source, location, settings)


def open(
    dest: Address, version: str | None = None, storage_options: StorageOptions = None
) -> Result:
    """Open a published version.

    Args:
        dest: A DEST, or the folder of one version.
        version: Such as "v3". By default the newest.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.open("out").to_pandas()
    """
    return Result(Version.open(locate(dest, storage_options), version))


def export(
    model: Model | Result | Address,
    file: Address,
    storage_options: StorageOptions = None,
    *,
    table: Literal["scores", "loadings"] | None = None,
) -> str:
    """Write a file that needs no dpca, and say what it holds: "model", "scores" or "loadings".

    Args:
        model: A `Model`, a `Result`, a model's file or a DEST.
        file: An .onnx or a .faiss file holds the model. A .csv file holds a table.
        storage_options: What fsspec needs to reach a URL.
        table: What a .csv file holds. By default the scores, or the loadings if the file is named
            for them or there is only a model.

    Example:
        >>> dpca.export("out", "model.onnx")
    """
    target = _opened(model, storage_options)
    location = locate(file, storage_options)
    suffix = PurePath(location.name).suffix
    kind = suffix[1:].lower()
    if kind not in ("csv", "onnx", "faiss"):
        raise InputError(
            f"Cannot tell what to write to {location}. End it in .csv, .onnx or .faiss."
        )
    if table is not None and not (kind == "csv" and table in ("scores", "loadings")):
        raise InputError("`table` is scores or loadings, and is for a .csv file.")
    files.refuse_published(location)
    if kind == "csv":
        contents = table or _table_for(target, location)
        data = _exported_table(target, contents)
    else:
        contents = "model"
        data = _exported_model(_model_of(target), kind)
    is_another_there = location.read() not in (None, data)
    if backup := files.write(location, data, suffix, keep_old=is_another_there):
        monitor().note(f"What was at {location} is now {backup}.")
    return contents


def _table_for(target: Model | Result, file: Location) -> str:
    if named := re.search(r"(?<![a-z])(score|loading)s?(?![a-z])", file.name.lower()):
        return f"{named[1]}s"
    return "loadings" if isinstance(target, Model) else "scores"


def _exported_table(target: Model | Result, table: str) -> bytes:
    from dpca import spreadsheet

    if table == "loadings":
        return spreadsheet.of_loadings(_model_of(target))
    if isinstance(target, Model):
        raise InputError("A model holds no scores. Give the DEST of a reduce or a transform.")
    return spreadsheet.of_scores(target)


def _exported_model(model: Model, kind: str) -> bytes:
    if kind == "onnx":
        with needs_extra("export", "ONNX files"):
            from dpca.model.export import onnx
        return onnx.to_bytes(model)
    with needs_extra("export", "FAISS files"):
        from dpca.model.export import faiss
    return faiss.to_bytes(model)


def _opened(target: Address | Model | Result, storage_options: StorageOptions) -> Model | Result:
    if isinstance(target, Model | Result):
        return target
    return model_or_result(locate(target, storage_options))


def _model_of(target: Model | Result) -> Model:
    return target if isinstance(target, Model) else target.model


def inspect(
    target: Address | Model | Result, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Give the tables of the report as plain values.

    Args:
        target: A `Model`, a `Result`, a model's file or a DEST.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.inspect("out")["components_needed"]
    """
    target = _opened(target, storage_options)
    if isinstance(target, Model):
        return explain(target)
    return explain(target.model) | {
        "path": target.path,
        "version": target.version,
        "versions": list(target.versions),
        "pinned": target.pinned,
        "run": target.run,
    }


def verify(dest: Address, storage_options: StorageOptions = None) -> int:
    """Read a version against its checksums, and count its files. Any damage is an error.

    Args:
        dest: A DEST, for its newest version, or the folder of one version.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.verify("out")
    """
    return verify_version(locate(dest, storage_options))
