"""Prefect servers on loopback, for when none is configured. None outlives the process."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from dpca.errors import DpcaError
from dpca.monitor import monitor

_START_SECONDS = 180
# Runs the server until its own standard input closes, as it does however dpca ends.
_LEASH = """
import subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def leave():
    sys.stdin.buffer.raw.read()
    server.terminate()
    try:
        server.wait(5)
    except subprocess.TimeoutExpired:
        server.kill()
threading.Thread(target=leave, daemon=True).start()
sys.exit(server.wait())
"""


@contextmanager
def a_server(*, full: bool = False, port: int = 0) -> Iterator[str]:
    """Give the configured server's API, or else that of one started on the user's Prefect home.

    The embedded server only records runs. A `full` one also fires schedules and has a UI.
    """
    settings = get_current_settings()
    if settings.api.url:
        yield settings.api.url
        return
    port = _free_port(port)
    url = f"http://127.0.0.1:{port}/api"
    monitor().note(
        f"Starting {'a' if full else 'an embedded'} Prefect server, with its records in "
        f"{settings.home}"
    )
    environment = {**os.environ, **settings.to_environment_variables(exclude_unset=True)}
    environment["PREFECT_API_URL"] = url
    environment.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    command = [sys.executable, "-P", "-c", _LEASH, sys.executable, "-P", "-m", "prefect"]
    command += ["--no-prompt", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    if not full:
        command += ["--no-ui", "--no-scheduler", "--no-late-runs"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # a greeting and a farewell, which would hide the cause
            stderr=log,
            env=environment,
            start_new_session=True,
        ) as server,
    ):
        try:
            if not _comes_up(url, server):
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise DpcaError(
                    f"The Prefect server did not start: {last or 'it gave no answer'}. "
                    f"Check {settings.home}, or set PREFECT_API_URL. `dpca reduce` needs no server."
                )
            with temporary_settings({PREFECT_API_URL: url}):
                try:
                    yield url
                finally:
                    _flush()
        finally:
            server.communicate()  # closes its input, and waits even after Ctrl-C


def _free_port(port: int) -> int:
    """Give `port` if it is free, else any that is."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _comes_up(url: str, server: subprocess.Popen[bytes]) -> bool:
    """Wait until the server answers, and tell whether it did before it ended or time ran out."""
    patiently = Retrying(
        retry=retry_if_exception_type(httpx.TransportError),
        stop=stop_after_delay(_START_SECONDS),
        wait=wait_fixed(0.1),
    )
    with httpx.Client(trust_env=False) as client, suppress(RetryError):
        return patiently(lambda: server.poll() is None and bool(client.get(f"{url}/health")))
    return False


def _flush() -> None:
    """Wait for the logs and task states that Prefect sends in the background."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
