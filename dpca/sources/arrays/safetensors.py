"""safetensors files: a header in JSON, and then each tensor's plain bytes."""

from __future__ import annotations

import json
import math

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location, Scratch
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.raw import RawArray, identity_of
from dpca.sources.arrays.shards import open_files
from dpca.sources.arrays.source import ArraySource
from dpca.sources.arrays.stored import StoredArray, Unreadable
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing

_LONGEST_HEADER = 10**7
_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}

_widened = Scratch()


def open_safetensors(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource:
    return open_files(listing, _arrays, settings, expected)


class _Bfloat16(RawArray):
    """Each value is the upper half of a float32."""

    def decode_bytes(self, axis: int) -> int:
        return min(2 * math.prod(self.shape), 2**23)

    def _read(self, axis: int, start: int, stop: int) -> Array:
        halves = super()._read(axis, start, stop)
        whole = _widened.array(halves.shape, np.uint32)
        np.left_shift(halves, 16, out=whole, dtype=np.uint32)
        return whole.view(np.float32)


def _arrays(file: Location) -> dict[str, StoredArray]:
    entry = file.entry()
    length = int.from_bytes(file.read(0, 8) or b"", "little")
    arrays: dict[str, StoredArray] = {}
    identity = identity_of(file, entry)
    try:
        header = file.read(8, 8 + length) if length < _LONGEST_HEADER else None
        tensors = dict(json.loads(header or b""))
        tensors.pop("__metadata__", None)
        for name, tensor in tensors.items():
            label = f"tensor {name!r} of {file}"
            shape = tuple(map(int, tensor["shape"]))
            first, last = map(int, tensor["data_offsets"])
            kind = tensor["dtype"]
            if kind not in _TYPES:
                problem = (
                    f"holds {kind} values. Save it as BF16, F16 or F32, with any scale applied."
                )
                arrays[name] = Unreadable(label, shape, problem)
                continue
            dtype = np.dtype(_TYPES[kind])
            if min([first, *shape]) < 0 or last - first != math.prod(shape) * dtype.itemsize:
                raise ValueError
            new_array = _Bfloat16 if kind == "BF16" else RawArray
            array = new_array(file, label, 8 + length + first, shape, dtype)
            array.check_within(entry.size if entry else 0)
            array.dtype = np.dtype(np.float32) if kind == "BF16" else dtype
            arrays[name] = array
            array.identity = [name, kind, *identity]
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
        raise InputError(
            f"{file} is not a safetensors file, or its header is damaged. Copy or save it again."
        ) from None
    return arrays
