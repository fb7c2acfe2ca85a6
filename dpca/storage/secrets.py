"""Keeping credentials out of any text that dpca shows or stores."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

# Before the @ of an Azure URL stands the container.
_USER = re.compile(
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/\s@]+|[^/\s:@]+:(?!\d+/)(?:(?!://)\S)*)@(?=[^@\s]*?(?:/|$|\s))"
)
# In an object store's path, ? is a wildcard; a query has an equals sign.
_QUERY = re.compile(r"(https?://[^\s?]*|://[^\s?]*(?=\?[\w.-]+=))\?([^\s'\"]*)")
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|sig|cookie|connection", re.I)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def redact_url(text: str) -> str:
    """`text`, with the user, the password and the query cut from every URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def secrets_of(url: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The strings that a library might repeat in an error, longest first."""
    found = [user[:-1].rpartition(":")[2] for user in _USER.findall(url)]
    found += [query for _, query in _QUERY.findall(url)]
    found += [*map(unquote, found), *_secret_values(options, inside_secret=False)]
    found += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    return tuple(sorted({secret for secret in found if len(secret) > 3}, key=len, reverse=True))


def scrub(text: str, secrets: tuple[str, ...]) -> str:
    text = redact_url(text)
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _secret_values(value: object, *, inside_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            secret = inside_secret or bool(_SECRET_NAME.search(str(name)))
            yield from _secret_values(inner, inside_secret=secret)
    elif inside_secret and isinstance(value, str):
        yield value
