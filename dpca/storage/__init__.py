"""Bytes on disks and in object stores. All of dpca's I/O, and its errors, pass through here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any
from urllib.request import url2pathname

from dpca.errors import InputError
from dpca.storage.local import LocalLocation
from dpca.storage.location import Bytes, Entry, Location, Request, Scratch, crc32c
from dpca.storage.secrets import redact_url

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
    "locate",
    "redact_url",
]


def locate(address: Address | Location, options: Mapping[str, Any] | None = None) -> Location:
    """The location of a path or an fsspec URL."""
    if isinstance(address, Location):
        return address
    text = os.fspath(address)
    if not text:
        raise InputError("A path is empty. Give a path or a URL.")
    if text.startswith(("file://", "local://")):
        text = url2pathname(text.partition("://")[2])
    if "://" not in text:
        return LocalLocation(os.path.abspath(os.path.expanduser(text)), os.path.normpath(text))

    from dpca.storage.remote import RemoteLocation

    return RemoteLocation.of(text, options or {})
