"""The flows."""

import os
from collections.abc import Callable
from typing import Any, Unpack, cast

from dpca import api
from dpca.config import Config
from dpca.errors import DriftError, HeldError
from dpca.flows import quiet
from dpca.flows.safe import flow
from dpca.flows.watching import FlowMonitor, announce, announce_drift, show_history
from dpca.fs import locate
from dpca.keywords import with_keywords
from dpca.monitor import monitor, watched_by
from dpca.options import Options
from dpca.result import Result
from dpca.settings import Settings, TransformSettings

quiet.install()


def _as_tasks(
    job: Callable[..., Result], source: str, dest: str, *model: str, options: dict[str, Any]
) -> Result:
    """Run `job` with each stage as a task, and show what came of it."""
    location = locate(dest, options.get("storage_options"))
    try:
        with watched_by(FlowMonitor(monitor())):
            result = job(source, dest, *model, **options)
    except HeldError as error:
        announce_drift(location, error.result and error.result.version, error.verdict, is_held=True)
        raise
    except DriftError as error:
        if error.result.is_new:
            announce(error.result)
        raise
    finally:
        show_history(location)
    if result.is_new:
        announce(result)
    return result


def _options(
    kind: type[TransformSettings], settings: Any, overrides: dict[str, Any]
) -> dict[str, Any]:
    layer = settings.given() if isinstance(settings, TransformSettings) else settings or {}
    return kind.parse(layer, overrides).given()


# dpca checks the parameters itself: its messages are clearer, and never repeat a credential.
@flow(name="dpca-reduce", validate_parameters=False)
def reduce_flow(source: str, dest: str, settings: Settings | None = None, **options: Any) -> Result:
    """Fit the principal components of a source, and publish its scores."""
    return _as_tasks(api.reduce, source, dest, options=_options(Settings, settings, options))


@flow(name="dpca-transform", validate_parameters=False)
def transform_flow(
    source: str, dest: str, model: str, settings: TransformSettings | None = None, **options: Any
) -> Result:
    """Publish the scores of a source under an existing model."""
    return _as_tasks(
        api.transform, source, dest, model, options=_options(TransformSettings, settings, options)
    )


@flow(name="dpca-config", validate_parameters=False)
def config_flow(config: str, settings: Settings | None = None) -> Result:
    """Run the job in a TOML file, where its credentials stay. Settings override the file's."""
    job = Config.load(config, settings.given() if isinstance(settings, Settings) else settings)
    if job.model is None:
        return _as_tasks(api.reduce, job.source, job.dest, options=job.settings.given())
    return _as_tasks(api.transform, job.source, job.dest, job.model, options=job.settings.given())


@with_keywords(Settings)
def run(config: str | os.PathLike[str], **options: Unpack[Options]) -> Result:
    """Run the job in a TOML file as a Prefect flow.

    Args:
        config: The path of the file. The keywords override its settings.

    Example:
        >>> dpca.run("dpca.toml", refit="always")
    """
    job = Config.load(config, options)
    if job.model is None:
        return cast(Result, reduce_flow(job.source, job.dest, job.settings.given()))
    return cast(Result, transform_flow(job.source, job.dest, job.model, job.settings.given()))
