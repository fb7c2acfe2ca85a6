"""A .npy file, or many as one array."""

from __future__ import annotations

import io
from tokenize import TokenError
from typing import Any

from numpy.lib import format as npy

from dpca.errors import InputError
from dpca.fs import Location
from dpca.fs.packing import npy_header_lock
from dpca.settings import ReadSettings
from dpca.sources.arrays.raw import RawArray, identity_of
from dpca.sources.arrays.shards import open_files
from dpca.sources.arrays.source import ArraySource
from dpca.sources.arrays.stored import StoredArray
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing

HEADER_BYTES = 2**14


def open_npy(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource:
    return open_files(listing, _arrays, settings, expected)


def header(data: bytes, label: str) -> dict[str, Any]:
    """Read from the header what a `RawArray` needs to know."""
    head = io.BytesIO(data)
    try:
        is_old = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        with npy_header_lock:
            shape, fortran, dtype = read_header(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{label} is not a .npy file: {error}. Save it again.") from None
    return {
        "label": label,
        "start": head.tell(),
        "shape": shape,
        "dtype": dtype,
        "fortran": fortran,
    }


def _arrays(file: Location) -> dict[str, StoredArray]:
    array = RawArray(file, **header(file.read(0, HEADER_BYTES) or b"", str(file)))
    entry = file.entry()
    if entry and not array.dtype.hasobject:
        array.check_within(entry.size)
    array.identity = [array.dtype.str, *identity_of(file, entry)]
    return {"": array}
