"""The files of a table: one, a folder with hive partitions, or those that match a pattern."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from dpca.errors import InputError, listed
from dpca.storage import Entry, Location

Format = Literal["parquet", "csv"]

_PARQUET = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_CSV = re.compile(r"\.(csv|tsv|tab|psv)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
_TEXT = re.compile(r"\.(txt|dat|data)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Listing:
    location: Location
    """As the user gave it."""
    root: Location
    """The folder that the files are named relative to."""
    format: Format
    files: tuple[Entry, ...]
    """In the order of their rows."""
    passed_over: tuple[str, ...]

    @classmethod
    def of(cls, location: Location) -> Listing:
        root, found, is_folder = _find(location)
        if any(
            re.search(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)", f.name)
            for f in found
        ):
            raise InputError(
                f"{location} is a Delta, Hudi or Iceberg table, whose folder also holds rows that "
                "were deleted. Export the current rows as Parquet, and reduce those."
            )
        alone = len(found) == 1 and not is_folder
        visible = [
            f for f in found if alone or (not _is_hidden(f.name) and (f.size or not f.stamp))
        ]
        formats = {file: _format(root / file.name, named=not is_folder) for file in visible}
        kinds = {kind for kind in formats.values() if kind}
        if not kinds:
            holds = f"It holds: {listed(sorted(f.name for f in found))}. " if is_folder else ""
            raise InputError(
                f"{location} is not Zarr, Parquet, CSV or .npy. "
                f"{holds if found else 'It is empty. '}"
                "Give a source in one of these formats."
            )
        if len(kinds) > 1:
            raise InputError(
                f"{location} holds both Parquet and CSV files. Choose with a pattern, "
                f"such as '{root / '**/*.parquet'}'."
            )
        files = sorted((file for file in visible if formats[file]), key=_natural_order)
        others = sorted(file.name for file in visible if not formats[file])
        return cls(location, root, kinds.pop(), tuple(files), tuple(others))

    def stamps_now(self) -> dict[str, str]:
        return {file.name: file.stamp for file in _find(self.location)[1]}

    def partition(self, file: Entry) -> tuple[str, dict[str, str | None]]:
        """The hive folders of `file`, and the keys and values that they spell."""
        folders, keys = _partition(file.name)
        if list(keys) != list(_partition(self.files[0].name)[1]):
            raise InputError(
                f"{self.root / file.name} and {self.root / self.files[0].name} lie under different "
                "partition keys. Move one, or choose the files with a pattern."
            )
        return folders, keys


def _partition(name: str) -> tuple[str, dict[str, str | None]]:
    folders = [folder for folder in name.split("/")[:-1] if "=" in folder]
    pairs = [[unquote(word) for word in folder.split("=", 1)] for folder in folders]
    return "/".join(folders), {key: None if value == _HIVE_NULL else value for key, value in pairs}


def is_pattern(location: Location) -> bool:
    return re.search(r"[*?[]", location.label) is not None


def _find(location: Location) -> tuple[Location, list[Entry], bool]:
    if (entry := location.entry()) is not None:
        if entry.is_folder:
            return location, list(location.files()), True
        return location.parent, [entry._replace(name=posixpath.basename(location.path))], False
    root = location
    while is_pattern(root):
        root = root.parent
    found = []
    for match in location.glob() if is_pattern(location) else []:
        name = posixpath.relpath(f"/{match.path}", f"/{root.path}")
        if (entry := match.entry()) is not None and entry.is_folder:
            found += [file._replace(name=f"{name}/{file.name}") for file in match.files()]
        elif entry is not None:
            found.append(entry._replace(name=name))
    if not found:
        bucket = " and that its bucket exists" if location.is_remote else ""
        raise InputError(f"There is nothing at {location}. Check the path{bucket}.")
    return root, list(dict.fromkeys(found)), False


def _is_hidden(name: str) -> bool:
    """Markers, checksums, editors' locks and the folders of unfinished jobs."""
    return any(word.startswith((".", "_", "~$")) and "=" not in word for word in name.split("/"))


def _format(file: Location, *, named: bool) -> Format | None:
    if _PARQUET.search(file.name):
        return "parquet"
    if _CSV.search(file.name) or (named and _TEXT.search(file.name)):
        return "csv"
    is_temporary = file.name.endswith((".tmp", ".bak", ".inprogress", "~"))
    return "parquet" if not is_temporary and file.read(0, 4) == b"PAR1" else None


def _natural_order(file: Entry) -> tuple[list[str | int], str]:
    words = re.split(r"([0-9]+)", file.name)
    return [int(word) if index % 2 else word for index, word in enumerate(words)], file.name
