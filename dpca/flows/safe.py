"""A Prefect flow with dpca's defaults."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import httpx
from prefect import Flow

from dpca.errors import DpcaError
from dpca.flows.servers import a_server
from dpca.model import Model
from dpca.storage import redact_url
from dpca.storage.secrets import HIDDEN
from dpca.store.result import Result


class SafeFlow(Flow[..., Any]):
    """It finds itself a server, and keeps credentials out of the parameters that Prefect stores."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with a_server() as url:
            try:
                return super().__call__(*args, **kwargs)
            except (RuntimeError, httpx.TransportError) as error:
                if not isinstance(error.__cause__ or error, httpx.TransportError):
                    raise
                raise DpcaError(
                    f"Cannot reach the Prefect server at {redact_url(url)}. Start it, or unset "
                    "PREFECT_API_URL to use an embedded one."
                ) from None

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        shown = {name: _shown(value) for name, value in parameters.items()}
        return dict(_public(super().serialize_parameters(shown)))


def _shown(value: Any) -> Any:
    """Rows are not parameters: Prefect would store them all."""
    is_data = (
        isinstance(value, Model | Result) or hasattr(value, "shape") or hasattr(value, "data_vars")
    )
    return f"<{type(value).__name__}>" if is_data else value


def _public(value: Any, name: str = "") -> Any:
    if isinstance(value, dict) and name == "storage_options":
        return dict.fromkeys(map(redact_url, value), HIDDEN)
    if isinstance(value, dict):
        return {redact_url(key): _public(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    return redact_url(value) if isinstance(value, str) else value


def flow(**options: Any) -> Callable[[Callable[..., Any]], SafeFlow]:
    """Like `prefect.flow`, for flows that call dpca."""
    return lambda function: SafeFlow(function, **{"persist_result": False, **options})
