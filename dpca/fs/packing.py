"""Dataclasses of arrays as .npz files, without pickle. The zip's checksums reveal damage."""

from __future__ import annotations

import io
import json
import threading
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import fields
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np

from dpca.errors import InputError

T = TypeVar("T", bound=type)

FORMAT = 2
NPZ_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    OSError,
    EOFError,
    RuntimeError,
    OverflowError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
"""NumPy raises these for a file that is damaged, or is something else."""

npy_header_lock = threading.RLock()
"""This keeps two threads from parsing headers at once, which can raise a SystemError."""

_by_tag: dict[str, Any] = {}
_stored: dict[type, tuple[str, dict[str, str]]] = {}


def stored_as(tag: str, **keys: str) -> Callable[[T], T]:
    """Let a dataclass be stored under `tag`, and its fields under their names or `keys`."""

    def register(kind: T) -> T:
        _by_tag[tag] = kind
        _stored[kind] = (tag, {f.name: f.name for f in fields(kind)} | keys)
        return kind

    return register


def tag_of(kind: type) -> str:
    return _stored[kind][0]


def pack(value: object) -> bytes:
    """Give the bytes of a value made of JSON's types, arrays and classes that are `stored_as`."""
    arrays: dict[str, Any] = {}

    def plain(item: Any) -> object:
        if isinstance(item, np.ndarray):
            name = f"array{len(arrays)}"
            arrays[name] = item
            return {"\0array": name}
        if isinstance(item, np.generic):
            return item.item()
        tag, keys = _stored[type(item)]
        return {"\0type": tag, **{key: getattr(item, name) for name, key in keys.items()}}

    outline = np.frombuffer(json.dumps(value, default=plain).encode(), np.uint8)
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, format=FORMAT, outline=outline, **arrays)
    return file.getvalue()


def unpack(data: bytes | None, label: object) -> Any:
    """Rebuild what `pack` has made. Messages call its file `label`."""

    def rebuilt(item: dict[str, Any]) -> object:
        if "\0array" in item:
            return file[item["\0array"]]
        if "\0type" not in item:
            return item
        kind = _by_tag[item.pop("\0type")]
        names = {key: name for name, key in _stored[kind][1].items()}
        return kind(**{names[key]: value for key, value in item.items()})

    try:
        with npy_header_lock, np.load(io.BytesIO(data or b""), allow_pickle=False) as file:
            if (version := int(file["format"])) <= FORMAT:
                return json.loads(file["outline"].tobytes(), object_hook=rebuilt)
    except NPZ_ERRORS:
        raise InputError(f"{label} is damaged. Restore it, or delete it and run again.") from None
    raise from_the_future(label, version)


def from_the_future(label: object, version: int) -> InputError:
    return InputError(f"{label} has format {version}, from a newer dpca. Upgrade dpca.")
