"""Prefect servers on loopback, for when none is configured. None outlives the process."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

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
    """The configured server's API, or else that of one started on the user's Prefect home.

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
    environment |= {"PREFECT__SERVER_FINAL": "1", "PREFECT_API_URL": url}
    environment.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")
    if not full:
        environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
    command = [sys.executable, "-P", "-c", _LEASH, sys.executable, "-P", "-m", "uvicorn"]
    command += ["--factory", "prefect.server.api.server:create_app", "--lifespan", "on"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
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
                    f"The Prefect server did not start: {last or 'it timed out'}. "
                    f"Check {settings.home}, or set PREFECT_API_URL. `dpca reduce` needs no server."
                )
            with temporary_settings({PREFECT_API_URL: url}):
                try:
                    yield url
                finally:
                    _flush()
        finally:
            assert server.stdin is not None
            server.stdin.close()
            server.wait()


def _free_port(port: int) -> int:
    """`port` if it is free, else any that is."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _comes_up(url: str, server: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                client.get(f"{url}/health")
                return True
            time.sleep(0.1)
    return False


def _flush() -> None:
    """Prefect sends logs and task states in the background; they must arrive while it listens."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
