"""The commands. Each loads what it needs only when it runs."""

import json as json_module
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

import dpca
from dpca.cli import display, startup
from dpca.cli.flags import with_flags
from dpca.errors import DriftError, HeldError, counted
from dpca.settings import FitSettings, ReconstructSettings, Settings, TransformSettings
from dpca.version import __version__

if TYPE_CHECKING:
    from dpca.result import Result

app = App(
    name="dpca",
    version=__version__,
    help="Out-of-core PCA for Zarr, Parquet, Delta, Iceberg, CSV, NetCDF and AnnData. "
    "To see it work: dpca demo",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)

Source = Annotated[
    str, Parameter(help="A path, a URL or a pattern: Zarr, Parquet, Delta, CSV, NumPy and more.")
]
Dest = Annotated[str, Parameter(help="A new folder or URL, or one that holds earlier versions.")]
Config = Annotated[str, Parameter(help="A TOML file with source, dest and any settings.")]
JobDest = Annotated[str, Parameter(help="The DEST of a job.")]
ModelPath = Annotated[str, Parameter(help="A model file, or a DEST for its newest model.")]
Json = Annotated[bool, Parameter(help="Print JSON, for scripts.", negative=(), show_default=False)]


def _show_result(job: Callable[[], "Result"]) -> None:
    """Run `job`, and print its result, also if that comes with a `DriftError`."""
    try:
        display.result(job())
    except HeldError:
        raise
    except DriftError as error:
        display.result(error.result)
        raise DriftError(
            "The rows have drifted from the model. The scores are published."
        ) from None


def _quiet_prefect() -> None:
    """Keep Prefect off the console, where it would repeat dpca. It still records all."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@app.command(sort_key=0)
def demo(dest: Annotated[str, Parameter(help="The folder to work in.")] = "dpca-demo", /) -> None:
    """Reduce scikit-learn's handwritten digits through a Prefect flow."""
    _quiet_prefect()
    _show_result(lambda: dpca.demo(dest))


@app.command(sort_key=1)
@with_flags(Settings)
def reduce(source: Source, dest: Dest, /, **options: Any) -> None:
    """Fit, keep the leading components, and publish the scores."""
    _show_result(lambda: dpca.reduce(source, dest, **options))


@app.command(sort_key=2)
@with_flags(Settings)
def run(config: Config, /, **options: Any) -> None:
    """Run the job in a TOML file as a Prefect flow. Flags override the file."""
    _quiet_prefect()
    _show_result(lambda: dpca.run(config, **options))


@app.command(sort_key=3)
@with_flags(Settings)
def schedule(
    config: Config,
    /,
    *,
    cron: Annotated[str | None, Parameter(help="When to run, such as '0 2 * * *'.")] = None,
    interval: Annotated[str | None, Parameter(help="How often instead, such as 6h.")] = None,
    timezone: Annotated[str, Parameter(help="Such as Europe/Paris.")] = "UTC",
    **options: Any,
) -> None:
    """Serve the job in a TOML file on a schedule, until stopped."""
    startup.end()
    dpca.schedule(config, cron, interval, timezone, **options)


@app.command(sort_key=4)
@with_flags(FitSettings)
def fit(
    source: Source,
    model: Annotated[str, Parameter(help="The .npz file to write.")],
    /,
    **options: Any,
) -> None:
    """Fit only, and write one model file."""
    display.fitted(dpca.fit(source, model, **options), model)


@app.command(sort_key=5)
@with_flags(TransformSettings)
def transform(source: Source, dest: Dest, /, *, model: ModelPath, **options: Any) -> None:
    """Publish the scores under an existing model."""
    _show_result(lambda: dpca.transform(source, dest, model, **options))


@app.command(sort_key=6)
@with_flags(ReconstructSettings)
def reconstruct(source: Source, dest: Dest, /, *, model: ModelPath, **options: Any) -> None:
    """Go back to the features from scores, or denoise raw rows."""
    _show_result(lambda: dpca.reconstruct(source, dest, model, **options))


@app.command(sort_key=7)
@with_flags(Settings)
def plan(
    source: Source,
    dest: Annotated[str | None, Parameter(help="The DEST of the run, if it has one.")] = None,
    /,
    *,
    json: Json = False,
    **options: Any,
) -> None:
    """Show what reduce would do and why, and the passes and memory that it would take."""
    _show(dpca.plan(source, dest, **options), display.plan, as_json=json)


@app.command(sort_key=8)
def inspect(target: ModelPath, /, *, json: Json = False) -> None:
    """Show the components, their leading features, and the versions."""
    _show(dpca.inspect(target), display.inspection, as_json=json)


@app.command(sort_key=9)
def verify(dest: Annotated[str, Parameter(help="A DEST, or one of its versions.")], /) -> None:
    """Read the newest version against its checksums."""
    print(f"All {counted(dpca.verify(dest), 'file')} match their checksums.")


@app.command(sort_key=9.5)
def export(
    model: ModelPath,
    file: Annotated[str, Parameter(help="A .csv, an .onnx or a .faiss file.")],
    /,
    *,
    table: Annotated[
        Literal["scores", "loadings"] | None,
        Parameter(
            help="What a .csv file holds. By default the scores, unless it is named for loadings."
        ),
    ] = None,
) -> None:
    """Write scores or loadings for a spreadsheet, or a model for ONNX Runtime or FAISS."""
    display.exported(file, dpca.export(model, file, table=table), model)


@app.command(sort_key=10)
def history(
    dest: JobDest,
    /,
    *,
    last: Annotated[int | None, Parameter(help="Only so many of the newest runs.")] = None,
    json: Json = False,
) -> None:
    """Show every run: when, what it did and why."""
    _show(dpca.history(dest, last=last), display.history, as_json=json)


@app.command(sort_key=11)
def rollback(
    dest: JobDest,
    /,
    *,
    to: Annotated[str | None, Parameter(help="Such as v3. By default the previous one.")] = None,
) -> None:
    """Make an earlier version current, and pin its model."""
    display.pin(dpca.rollback(dest, to))


@app.command(sort_key=12)
def unpin(dest: JobDest, /) -> None:
    """Let runs refit again after a rollback."""
    display.pin(dpca.unpin(dest))


def _show(facts: Any, in_words: Callable[[Any], None], *, as_json: bool) -> None:
    if as_json:
        print(json_module.dumps(facts, indent=2))
    else:
        in_words(facts)
