"""A Prefect flow with dpca's defaults."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any

import httpx
from prefect import Flow
from prefect.exceptions import PrefectHTTPStatusError

from dpca.errors import DpcaError
from dpca.flows.parameters import check_storable, shown
from dpca.flows.servers import a_server
from dpca.secrets import redact_url


class SafeFlow(Flow[..., Any]):
    """This flow finds itself a server, and keeps credentials out of what Prefect stores."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with a_server() as url:
            try:
                return super().__call__(*args, **kwargs)
            except (RuntimeError, httpx.HTTPError) as error:
                cause = error.__cause__ if isinstance(error, RuntimeError) else error
                if isinstance(cause, PrefectHTTPStatusError):
                    status = cause.response.status_code
                    what = f"The Prefect server at {url} answered {status}. Check it"
                elif isinstance(cause, httpx.TransportError):
                    what = f"Cannot reach the Prefect server at {url}. Start it"
                else:
                    raise
                raise DpcaError(
                    f"{what}, or unset PREFECT_API_URL to use an embedded one."
                ) from None

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters(shown(parameters))

    def with_options(self, **options: Any) -> SafeFlow:
        # Prefect's own returns a plain Flow, whatever the class of this one.
        plain = super().with_options(**_with_safe_name(options))
        safe = SafeFlow(plain.fn)
        vars(safe).update(vars(plain))
        return safe

    # `serve` and `deploy` come through here as well.
    async def ato_deployment(self, *args: Any, **options: Any) -> Any:
        return _checked(await super().ato_deployment(*args, **options))

    def to_deployment(self, *args: Any, **options: Any) -> Any:
        made = super().to_deployment(*args, **options)  # a coroutine, if the caller is async
        return _checked_later(made) if isawaitable(made) else _checked(made)


def _checked(deployment: Any) -> Any:
    check_storable([deployment.parameters, deployment.schedules, deployment.triggers])
    return deployment


async def _checked_later(deployment: Awaitable[Any]) -> Any:
    return _checked(await deployment)


class _RunName(str):
    """This is a template such as "{source}", which Prefect fills in from the parameters."""

    def format(self, *args: object, **parameters: object) -> str:
        return redact_url(super().format(*args, **parameters))


def _with_safe_name(options: dict[str, Any]) -> dict[str, Any]:
    name = options.get("flow_run_name")
    return options | {"flow_run_name": _RunName(name)} if isinstance(name, str) else options


def flow(**options: Any) -> Callable[[Callable[..., Any]], SafeFlow]:
    """Do as `prefect.flow`, for a flow that calls dpca.

    Args:
        options: Any that `prefect.flow` takes.

    Example:
        >>> @flow(name="nightly")
        ... def nightly():
        ...     config_flow("dpca.toml")
    """
    options = {"persist_result": False, **_with_safe_name(options)}
    return lambda function: SafeFlow(function, **options)
