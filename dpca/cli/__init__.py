"""The `dpca` command: arguments in, one message and an exit status out."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import CycloptsError

from dpca.cli import startup, watchdog
from dpca.cli.commands import app
from dpca.cli.display import Display, printable
from dpca.errors import DpcaError, InputError
from dpca.monitor import watched_by
from dpca.secrets import redact_url

_GRACE_SECONDS = watchdog.DEADLINE_SECONDS - 1
_STOPPED = "Stopped. Run the same command again to resume."


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command, and exit with its status."""
    startup.begin()
    sys.excepthook = _show_crash
    received = [signal.SIGINT]

    def stop(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        # Being killed is safe, so a block that is slow to finish need not be waited for.
        deadline = threading.Timer(_GRACE_SECONDS, _abandon, [128 + number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        with watchdog.watching(_STOPPED), watched_by(Display()):
            app(arguments, exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except CycloptsError as error:
        _fail(2, str(_usage(error)))
    except DpcaError as error:
        _fail(error.exit_status, str(error))
    except MemoryError:
        _fail(1, "Out of memory. Lower --memory or --workers, then run again.")
    except KeyboardInterrupt:
        _fail(128 + received[-1], _STOPPED)
    except BrokenPipeError:  # whoever read the output, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # nor need the interpreter search for garbage as it exits
    sys.exit(0)


def _usage(error: CycloptsError) -> InputError:
    is_surplus = type(error).__name__ == "UnusedCliTokensError"
    hint = (
        " An option needs its --name, and a pattern such as '*.csv' its quotes."
        if is_surplus
        else ""
    )
    return InputError(f"{error}{hint} See dpca --help.")


def _show_crash(kind: type[BaseException], error: BaseException, _: object) -> None:
    """Print the traceback of a fault that dpca did not foresee, without credentials."""
    print(redact_url("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _abandon(status: int) -> None:
    print(f"dpca: {_STOPPED}", file=sys.stderr, flush=True)
    os._exit(status)


def _fail(status: int, message: str) -> NoReturn:
    print(f"dpca: {printable(message)}", file=sys.stderr)
    sys.exit(status)
