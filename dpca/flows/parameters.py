"""What Prefect may store of a flow's parameters: no credentials, and no rows."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from dpca.errors import InputError
from dpca.secrets import HIDDEN, SECRET_NAME, redact_url

_OPTIONS = "storage_options"
_HARMLESS = (type(None), Number, date, time, timedelta, Enum, UUID)


def shown(value: object, name: str = "") -> Any:
    """Give a parameter as Prefect may store it. Of an unknown object, that is only its type."""
    value = _plain(value)
    if isinstance(value, _HARMLESS):
        return value
    if name == _OPTIONS or SECRET_NAME.search(name):
        return dict.fromkeys(map(redact_url, value), HIDDEN) if isinstance(value, dict) else HIDDEN
    if isinstance(value, dict):
        return {redact_url(key): shown(inner, key) for key, inner in value.items()}
    if isinstance(value, list) and name != "source":
        return list(map(shown, value))
    return redact_url(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def check_storable(parameters: object) -> None:
    """Refuse credentials in a deployment. It runs with what is stored, so hiding would not do."""
    for name in _credentials(parameters, "parameters"):
        raise InputError(
            f"Prefect would store {name} as plain text, with any credentials. Put that in a "
            "config file, and give the deployment its path."
        )


def _credentials(value: object, name: str) -> Iterator[str]:
    """Yield the name of each parameter within `value` that holds credentials."""
    value = _plain(value)
    if (name == _OPTIONS and value) or (isinstance(value, str) and redact_url(value) != value):
        yield name
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _credentials(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _credentials(inner, name)


def _plain(value: Any) -> object:
    if isinstance(value, BaseModel | Mapping):
        return {str(key): inner for key, inner in dict(value).items()}
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
