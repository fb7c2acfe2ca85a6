"""A folder as Zarr's own group, for a library that needs one. dpca still does all the fetching."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dpca.fs import Location


def zarr_group(folder: Location) -> Any:
    import zarr

    store = zarr.storage.MemoryStore(_Files(folder), read_only=True)  # type: ignore[arg-type]
    return zarr.open_group(store, mode="r", use_consolidated=False)


class _Files(Mapping[str, Any]):
    """These are the files below a folder, each read when it is asked for."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._names = {entry.name for entry in folder.files()}

    def __getitem__(self, name: str) -> Any:
        from zarr.buffer.cpu import Buffer

        if name not in self._names:
            raise KeyError(name)
        return Buffer.from_bytes((self._folder / name).read() or b"")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
