"""Keeping credentials out of any text that dpca shows or stores.

Every error and every note passes through `redact_url`, so whoever words one need not think of it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|sig|cookie|connection", re.I)

_LOGIN = re.compile(
    r"""
    (?:
        (?<=\w\w:/) (?P<slash>/?)           # a path library folds the two slashes into one
        (?!(?:localhost|\d+(?:\.\d+){3}):\d+/)      # surely a host and a port, as in :80/a@b
        [^/\s:\[]*+ :
        (?:[^\s\d] (?:(?!://)[^@\n]){0,200}+)??     # only a port ends at a space
        (?:(?!://|\?[\w.-]+=)\S){0,2000} @  # a password may hold anything, so up to the last @
    |
        (?<=://) (?<!abfs://) (?<!abfss://) # before the @ of an Azure URL stands the container
        [^/\s?]+ @                          # a user or a token, alone
    |
        (?<![^\s'"]) [^\s'":/]++ : [^\s/]{1,200} @ (?=[\w.-]+[:/]\w)   # the scheme was forgotten
    )
    """,
    re.VERBOSE,
)
# In an object store's path, ? is a wildcard; a query has an equals sign.
_QUERY = re.compile(r"(https?:/[^\s?]{0,2000}+|:/[^\s?]{0,2000}+(?=\?[\w.-]+=))\?([^\s'\"]*)", re.I)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def redact_url(text: str) -> str:
    """Give `text` with the user, the password and the query cut from every URL in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\g<slash>", text))


def logins(url: str) -> list[str]:
    """List each `user:password` in `url`."""
    return [match[0].removeprefix("/").removesuffix("@") for match in _LOGIN.finditer(url)]


def secrets_of(url: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """List the credentials that a library might repeat in an error, longest first."""
    found = [part for login in logins(url) for part in (login, login.partition(":")[2])]
    found += [query for _, query in _QUERY.findall(url)]
    found += [*map(unquote, found), *_secret_values(options, inside_secret=False)]
    found += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    return tuple(sorted({secret for secret in found if len(secret) > 3}, key=len, reverse=True))


def scrub(text: str, secrets: tuple[str, ...]) -> str:
    """Hide the `secrets` in a library's `text`, where they may also stand outside a URL."""
    text = redact_url(text)
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _secret_values(value: object, *, inside_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            secret = inside_secret or bool(SECRET_NAME.search(str(name)))
            yield from _secret_values(inner, inside_secret=secret)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_values(inner, inside_secret=inside_secret)
    elif inside_secret and isinstance(value, str):
        yield value
