"""Zarr v2 and v3 arrays and groups.

Zarr parses the metadata, but the chunks are fetched here: its own reader takes an absent chunk
for the fill value, does not name a damaged one, and allocates afresh for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dpca.errors import InputError
from dpca.fs import Location, locate
from dpca.settings import ReadSettings
from dpca.sources.arrays.source import ArraySource, array_source
from dpca.sources.arrays.stored import Stored
from dpca.sources.arrays.variables import choose_variable
from dpca.sources.arrays.zarr.archive import Archive
from dpca.sources.arrays.zarr.array import ZarrArray, read_metadata
from dpca.sources.features import Expected
from dpca.sources.names import find_names

_DEEPEST_GROUP = 8


def open_store(
    location: Location, settings: ReadSettings, expected: Expected | None
) -> ArraySource | None:
    """The array or group in a folder or a zip file, or None if there is neither."""
    if (entry := location.entry()) and not entry.is_folder:
        if not location.name.lower().endswith(".zip"):
            return None
        location = Archive(location).root()
    if (metadata := read_metadata(location)) is None:
        return None
    if "shape" in metadata:
        if settings.variable is not None:
            raise InputError(f"{location} is an array, not a group. Leave out --variable.")
        array = ZarrArray(location, metadata, settings.absent_chunks)
        return array_source(array, settings, expected)

    arrays = _members(location, settings, depth=0)
    name, beside = _choose(arrays, metadata["attributes"], settings, expected, str(location))
    array = arrays.pop(name)
    filled = find_names(settings.fill_absent or (), list(beside), "--fill-absent", str(location))
    neighbours = {
        n: arrays[path].as_coordinate(is_filled=n in filled) for n, path in beside.items()
    }
    if name == "X" and len(array.shape) == 2 and not array.dims:
        array, neighbours = _as_anndata(location, array, arrays, neighbours)
    return array_source(array, settings, expected, neighbours, location)


def open_published(group: Location, name: str, rows: int) -> ArraySource:
    """The first `rows` rows of the array `name` in a group that dpca wrote."""
    settings = ReadSettings(sample_dim="0")
    if name not in (arrays := _members(group, settings, depth=0)):
        raise InputError(f"{group / name} has gone. Restore it, or open the DEST again.")
    first = (arrays[name].dims or ())[:1]
    arrays = {
        n: a.published(rows if (a.dims or ())[:1] == first else None) for n, a in arrays.items()
    }
    return array_source(arrays.pop(name), settings, None, arrays, group)


def _as_anndata(
    group: Location, x: ZarrArray, arrays: Mapping[str, ZarrArray], beside: dict[str, ZarrArray]
) -> tuple[ZarrArray, dict[str, ZarrArray]]:
    """With the names of its cells and genes, if it has them, as its coordinates."""
    for dim in ("obs", "var"):
        index = (read_metadata(group / dim) or {"attributes": {}})["attributes"].get("_index")
        if names := arrays.get(f"{dim}/{index}") or arrays.get(f"{dim}/{index}/values"):
            x, beside = x.along("obs", "var"), {**beside, dim: names.as_coordinate().along(dim)}
    return x, beside


def _choose(
    arrays: Mapping[str, Stored],
    attributes: Mapping[str, Any],
    settings: ReadSettings,
    expected: Expected | None,
    label: str,
) -> tuple[str, dict[str, str]]:
    """The path of the features in a group, and by name the paths of their neighbours."""
    coordinates = str(attributes.get("coordinates", "")).split()
    chosen = choose_variable(arrays, coordinates, settings.variable, expected, label)
    folder = chosen.rpartition("/")[0]
    paths = (path for path in arrays if path != chosen and path.rpartition("/")[0] == folder)
    return chosen, {path.rpartition("/")[2]: path for path in paths}


def _members(group: Location, settings: ReadSettings, depth: int) -> dict[str, ZarrArray]:
    """Every array below `group`, from its own metadata: the consolidated copy may be stale."""
    if depth > _DEEPEST_GROUP:
        raise InputError(
            f"{group} is nested over {_DEEPEST_GROUP} groups deep. Give the array's path."
        )
    arrays = {}
    for name in sorted(child.name for child in group.children() if child.is_folder):
        if (metadata := read_metadata(group / name)) is None:
            continue
        if "shape" in metadata:
            arrays[name] = ZarrArray(group / name, metadata, settings.absent_chunks)
        else:
            inner = _members(group / name, settings, depth + 1)
            arrays |= {f"{name}/{path}": array for path, array in inner.items()}
    return arrays


def open_object(node: Any, settings: ReadSettings, expected: Expected | None) -> ArraySource:
    """An array or a group that the caller opened with Zarr."""
    from zarr.storage import FsspecStore, LocalStore

    from dpca.sources.arrays.zarr.objects import ZarrObject

    store, place = node.store, None
    if isinstance(store, LocalStore):
        place = locate(store.root / node.path)
    elif isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in fs.storage_options.items() if key != "asynchronous"}
        place = locate(fs.unstrip_protocol(f"{store.path}/{node.path}"), options)
    if place and (source := open_store(place, settings, expected)):
        return source
    if hasattr(node, "shape"):
        array = ZarrObject(node, "the Zarr array")
        return array_source(array.complete(settings.absent_chunks), settings, expected)
    members = sorted(node.members(max_depth=_DEEPEST_GROUP))
    arrays = {p: ZarrObject(m, f"Zarr array {p!r}") for p, m in members if hasattr(m, "shape")}
    name, beside = _choose(arrays, node.attrs, settings, expected, "the Zarr group")
    filled = find_names(settings.fill_absent or (), list(beside), "--fill-absent", "the Zarr group")
    neighbours = {
        n: arrays[path].complete("fill" if n in filled else settings.absent_chunks)
        for n, path in beside.items()
    }
    return array_source(
        arrays[name].complete(settings.absent_chunks), settings, expected, neighbours
    )
