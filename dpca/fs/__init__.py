"""Bytes on disks and in object stores. All of dpca's I/O, and its errors, pass through here."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dpca.errors import InputError
from dpca.fs.local import LocalLocation
from dpca.fs.location import Bytes, Entry, Location, Request, Scratch, crc32c

Address = str | os.PathLike[str]

__all__ = [
    "Address",
    "Bytes",
    "Entry",
    "LocalLocation",
    "Location",
    "Request",
    "Scratch",
    "crc32c",
    "is_folded_url",
    "locate",
]


def locate(address: Address | Location, options: Mapping[str, Any] | None = None) -> Location:
    """Give the location of a path or an fsspec URL, with those storage `options`."""
    if isinstance(address, Location):
        return address
    text = os.fspath(address)
    if not text:
        raise InputError("A path is empty. Give a path or a URL.")
    if text.startswith(("file://", "local://")):
        text = unquote(text.partition("://")[2])
    if is_folded_url(text):
        raise InputError(
            f"{text} has one slash after the colon. Give a URL as text, with two: "
            f"{text.replace(':/', '://', 1)}"
        )
    if "://" not in text:
        return LocalLocation(os.path.abspath(os.path.expanduser(text)), os.path.normpath(text))

    from dpca.fs.urls import locate_url

    return locate_url(text, options or {})


def is_folded_url(text: str) -> bool:
    """Tell whether a URL has lost a slash, as in a `Path`. Its login would name a folder."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+:/[^/]", text) is not None
