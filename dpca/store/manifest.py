"""The size and checksum of every file of a version."""

from __future__ import annotations

from collections.abc import Sequence

from dpca.storage import Bytes, Location, crc32c

Files = dict[str, Sequence[int]]
"""By name within the version: the size and the CRC-32C."""


def put(folder: Location, name: str, data: Bytes) -> Files:
    (folder / name).write(data)
    return {name: (len(data), crc32c(data))}


def damaged(folder: Location, name: str, expected: Sequence[int]) -> str | None:
    """What is wrong with a file, if anything."""
    size, checksum = expected
    if (data := (folder / name).read()) is None:
        return "is missing"
    if len(data) != size:
        return f"has {len(data):,} bytes instead of {size:,}"
    return None if crc32c(data) == checksum else "does not match its checksum"
