"""Saved results of finished segments: what resuming and appending both build on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from dpca.storage import Location
from dpca.store.packing import FORMAT, pack, unpack

_SUFFIX = f".v{FORMAT}.npz"
"""A listing shows which files are of an earlier format."""


@dataclass(frozen=True)
class Shelf:
    folder: Location

    def keys(self) -> set[str]:
        names = (entry.name for entry in self.folder.children())
        return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}

    def save(self, key: str, value: Any) -> None:
        (self.folder / f"{key}{_SUFFIX}").write(pack([key, value]))

    def load(self, key: str) -> Any | None:
        stored = unpack((self.folder / f"{key}{_SUFFIX}").read())
        return stored[1] if stored is not None and stored[0] == key else None

    def keep_only(self, keys: Collection[str]) -> None:
        for entry in self.folder.children():
            if entry.name.removesuffix(_SUFFIX) not in keys:
                (self.folder / entry.name).remove()

    def upgrade(self, convert: Callable[[Any], Any | None]) -> None:
        """Replace each file of an earlier format by what `convert` makes of it, if anything."""
        for file in (self.folder / entry.name for entry in self.folder.children()):
            if not file.name.endswith(_SUFFIX):
                key, value = unpack(file.read()) or (None, None)
                if key is not None and (converted := convert(value)) is not None:
                    self.save(key, converted)
                file.remove()
