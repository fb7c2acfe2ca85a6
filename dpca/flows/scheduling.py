"""Serving a job on a schedule."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack
from zoneinfo import available_timezones

from dask.utils import parse_timedelta
from prefect import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from dpca.config import Config
from dpca.errors import InputError, suggestion
from dpca.flows.jobs import config_flow
from dpca.flows.parameters import check_storable
from dpca.flows.servers import a_server
from dpca.keywords import with_keywords
from dpca.monitor import monitor
from dpca.options import Options
from dpca.settings import Settings
from dpca.sources import digest

_USUAL_PORT = 4200


@with_keywords(Settings)
def schedule(
    config: str | os.PathLike[str],
    cron: str | None = None,
    interval: str | float | timedelta | None = None,
    timezone: str = "UTC",
    **options: Unpack[Options],
) -> None:
    """Run the job in a TOML file at every tick, never twice at once, until interrupted.

    Args:
        config: The path of the file. The keywords override its settings.
        cron: When to run, such as "0 2 * * *".
        interval: How often to run instead, such as "6h".
        timezone: The zone of `cron`, such as "Europe/Paris".

    Example:
        >>> dpca.schedule("dpca.toml", cron="0 2 * * *")
    """
    Config.load(config, options)
    path = Path(config).expanduser().resolve()
    parameters: dict[str, Any] = {"config": str(path)}
    if options:
        parameters["settings"] = options
    check_storable(parameters)
    ticks = _ticks(cron, interval, timezone)
    with a_server(full=True, port=_USUAL_PORT) as url:
        name = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', path.stem)}-{digest(str(path)).hex()[:6]}"
        # Two, so that a tick reaches the deployment's limit instead of waiting in the runner.
        runner = Runner(name=name, limit=2, pause_on_shutdown=True)
        deployment: Any = config_flow.to_deployment(
            name,
            schedules=[ticks],
            parameters=parameters,
            # A tick that finds the last run still going is skipped: the next takes its rows too.
            concurrency_limit=ConcurrencyLimitConfig(
                limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
            ),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        _free_slot(runner.add_deployment(deployment))
        ui = get_current_settings().ui_url or url.removesuffix("/api")
        monitor().note(f"Serving {config} as {config_flow.name}/{name}. Prefect's UI: {ui}")
        monitor().note("Press Ctrl-C to stop.")
        asyncio.run(_serve(runner))


def _free_slot(deployment: Any) -> None:
    """Free the slot of a run that died with the last server. It would block ticks for minutes."""
    with get_client(sync_client=True) as client:
        if limit := client.read_deployment(deployment).global_concurrency_limit:
            client.update_global_concurrency_limit(
                limit.name, GlobalConcurrencyLimitUpdate(active_slots=0)
            )


async def _serve(runner: Runner) -> None:
    loop = asyncio.get_running_loop()
    serving = asyncio.create_task(runner.start())
    loop.set_exception_handler(_unless_cancelled)
    await asyncio.sleep(0)  # after the runner has set its own handlers
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


def _unless_cancelled(loop: asyncio.AbstractEventLoop, event: dict[str, Any]) -> None:
    """Report a fault of the loop, but not that a run was cancelled on the way out."""
    if not isinstance(event.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(event)


def _ticks(cron: str | None, interval: str | float | timedelta | None, timezone: str) -> Schedule:
    """Give Prefect's schedule for a cron expression or an interval."""
    zones = {zone.casefold(): zone for zone in available_timezones() | {"UTC"}}
    if timezone.casefold() not in zones:
        raise InputError(
            f"There is no time zone {timezone!r}.{suggestion(timezone, zones.values())} Give one "
            "such as Europe/Paris."
        )
    timezone = zones[timezone.casefold()]
    if (cron is None) == (interval is None):
        raise InputError("Give either `cron`, such as '0 2 * * *', or `interval`, such as 6h.")
    if cron is not None:
        try:
            return Cron(cron, timezone=timezone)
        except ValueError:
            raise InputError(
                f"{cron!r} is not a cron expression. For 02:00 every night, give '0 2 * * *'."
            ) from None
    text = f"{interval.total_seconds() if isinstance(interval, timedelta) else interval}".lower()
    # Dask knows no "sec" or "min", and without the 0 it reads ".5h" as 1.5 hours.
    spelled = "0" + re.sub(r"(?<=s)ec$|(?<=m)in$", "", text.strip())
    with suppress(ValueError, KeyError, OverflowError):
        if (seconds := parse_timedelta(spelled)) >= 10:
            return Interval(timedelta(seconds=seconds), timezone=timezone)
    raise InputError(f"The interval is {text!r}. Give one of 10s or more, such as 30m, 6h or 1d.")
