"""The size and checksum of every file of a version."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from dpca.dest.records import in_table
from dpca.fs import Bytes, Entry, Location, crc32c

Files = dict[str, list[int]]
"""Each file has its size, its CRC-32C and its last four bytes, under its name in the version."""


def put(folder: Location, name: str, data: Bytes) -> Files:
    """Write one file of a draft, and give its signature."""
    (folder / name).write(data)
    (folder / name).release(len(data))
    return {name: _signature(data)}


def put_each(folder: Location, files: Mapping[str, Bytes]) -> Files:
    """Write several files of a draft side by side, and give their signatures."""
    written = folder.each(lambda name: put(folder, name, files[name]), files)
    return {name: signature for file in written for name, signature in file.items()}


def _signature(data: Bytes) -> list[int]:
    # All files that end in their own CRC, as Zarr chunks do, have the same CRC.
    return [len(data), crc32c(data), int.from_bytes(data[-4:], "little")]


def home_of(version: Location, name: str) -> Location:
    """Give the folder to which a name in a version's manifest is relative."""
    return version.parent if in_table(name) else version


def present(version: Location, names: Iterable[str]) -> dict[str, Entry]:
    """List all the files in a version's folder, and in the table if any of `names` lies in one."""
    found = {entry.name: entry for entry in version.files()}
    shared = next(filter(in_table, names), None)
    return found | (table_files(version.parent, shared) if shared else {})


def table_files(dest: Location, name: str) -> dict[str, Entry]:
    """List all the files of the table in which `name` lies, by their names within `dest`."""
    table = name.partition("/")[0]
    entries = (entry._replace(name=f"{table}/{entry.name}") for entry in (dest / table).files())
    return {entry.name: entry for entry in entries}


def damaged(folder: Location, name: str, expected: Sequence[int]) -> str | None:
    """Say what is wrong with a file, if anything."""
    size = expected[0]
    if (data := (folder / name).read()) is None:
        return "is missing"
    if len(data) != size:
        return f"has {len(data):,} bytes instead of {size:,}"
    is_same = _signature(data)[: len(expected)] == list(expected)  # format 1 has no last bytes
    return None if is_same else "does not match its checksum"
