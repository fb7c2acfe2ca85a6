"""Dataclasses of arrays as .npz files, without pickle. The zip's checksums reveal damage."""

from __future__ import annotations

import io
import json
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from dpca.linalg import (
    Counts,
    Diagonal,
    Marginals,
    Mean,
    Moments,
    Sample,
    SingleMoments,
    Triangle,
)
from dpca.model.files import NPZ_ERRORS

T = TypeVar("T", bound=type)

FORMAT = 2

_types: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Moments, SingleMoments, Triangle, Diagonal, Counts, Marginals, Mean, Sample)
}


def packable(kind: T) -> T:
    """Allow a dataclass to be stored. Its name and its fields become part of the format."""
    _types[kind.__name__] = kind
    return kind


def pack(value: object) -> bytes:
    arrays: dict[str, Any] = {}

    def plain(item: Any) -> object:
        if isinstance(item, np.ndarray):
            arrays[name := f"array{len(arrays)}"] = item
            return {"\0array": name}
        if isinstance(item, np.generic):
            return item.item()
        return {
            "\0type": type(item).__name__,
            **{f.name: getattr(item, f.name) for f in fields(item)},
        }

    outline = np.frombuffer(json.dumps(value, default=plain).encode(), np.uint8)
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, format=FORMAT, outline=outline, **arrays)
    return file.getvalue()


def unpack(data: bytes | None) -> Any | None:
    """The value in `data`, or None if it is absent, damaged or of a later format."""
    try:
        with np.load(io.BytesIO(data or b""), allow_pickle=False) as file:

            def rebuilt(item: dict[str, Any]) -> object:
                if "\0array" in item:
                    return file[item["\0array"]]
                return _types[item.pop("\0type")](**item) if "\0type" in item else item

            if file["format"] > FORMAT:
                return None
            return json.loads(file["outline"].tobytes(), object_hook=rebuilt)
    except NPZ_ERRORS:
        return None
