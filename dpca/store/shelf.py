"""Saved results of finished segments: what resuming and appending both build on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dpca.storage import Location
from dpca.store.packing import pack, unpack


@dataclass(frozen=True)
class Shelf:
    folder: Location

    def keys(self) -> set[str]:
        names = (entry.name for entry in self.folder.children())
        return {name.removesuffix(".npz") for name in names if name.endswith(".npz")}

    def save(self, key: str, value: Any) -> None:
        (self.folder / f"{key}.npz").write(pack([key, value]))

    def load(self, key: str) -> Any | None:
        stored = unpack((self.folder / f"{key}.npz").read())
        return stored[1] if stored is not None and stored[0] == key else None

    def keep_only(self, keys: Collection[str]) -> None:
        for entry in self.folder.children():
            if entry.name.removesuffix(".npz") not in keys:
                (self.folder / entry.name).remove()
