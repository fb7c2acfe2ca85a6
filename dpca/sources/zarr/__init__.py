"""Zarr v2 and v3 arrays and groups.

Zarr parses the metadata, but the chunks are fetched here: its own reader takes an absent chunk
for the fill value, does not name a damaged one, and allocates afresh for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dpca.errors import InputError
from dpca.settings import ReadSettings
from dpca.sources.arrays import ArraySource, array_source
from dpca.sources.features import Expected
from dpca.sources.stored import Stored
from dpca.sources.variables import choose_variable
from dpca.sources.zarr.array import ZarrArray, read_metadata
from dpca.storage import Location, locate

_DEEPEST_GROUP = 8


def open_zarr(
    location: Location, settings: ReadSettings, expected: Expected | None, rows: int | None = None
) -> ArraySource | None:
    """The array or group at `location`, or None if there is neither.

    Of a group whose first dimension is growing, `rows` takes only the first so many.
    """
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
    if rows is not None:
        for member in (array, *arrays.values()):
            if member.dims and array.dims and member.dims[0] == array.dims[0]:
                member.shape = (rows, *member.shape[1:])
    neighbours = {name: arrays[path].as_coordinate() for name, path in beside.items()}
    if name == "X" and len(array.shape) == 2 and not array.dims:
        array, neighbours = _as_anndata(location, array, arrays, neighbours)
    return array_source(array, settings, expected, neighbours, location)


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


def open_zarr_object(
    node: Any, settings: ReadSettings, expected: Expected | None
) -> ArraySource | None:
    """An array or a group that the caller opened with Zarr."""
    from zarr.storage import FsspecStore, LocalStore

    from dpca.sources.zarr.objects import ZarrObject

    store = node.store
    if isinstance(store, LocalStore):
        return open_zarr(locate(store.root / node.path), settings, expected)
    if isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in fs.storage_options.items() if key != "asynchronous"}
        url = fs.unstrip_protocol(f"{store.path}/{node.path}")
        return open_zarr(locate(url, options), settings, expected)
    if hasattr(node, "shape"):
        array = ZarrObject(node, "the Zarr array")
        return array_source(array.complete(settings.absent_chunks), settings, expected)
    members = sorted(node.members(max_depth=_DEEPEST_GROUP))
    arrays = {p: ZarrObject(m, f"Zarr array {p!r}") for p, m in members if hasattr(m, "shape")}
    name, beside = _choose(arrays, node.attrs, settings, expected, "the Zarr group")
    neighbours = {n: arrays[path].complete(settings.absent_chunks) for n, path in beside.items()}
    return array_source(
        arrays[name].complete(settings.absent_chunks), settings, expected, neighbours
    )
