"""Zarr v2 and v3 arrays and groups.

Zarr parses the metadata, but the chunks are fetched here: its own reader takes an absent chunk
for the fill value, does not name a damaged one, and allocates afresh for each.
"""

from __future__ import annotations

from typing import Any

from dpca.errors import InputError
from dpca.settings import ReadSettings
from dpca.sources.arrays import ArraySource, array_source
from dpca.sources.memory import DaskArray
from dpca.sources.variables import choose_variable
from dpca.sources.zarr.array import ZarrArray, read_metadata
from dpca.storage import Location, locate

_DEEPEST_GROUP = 8


def open_zarr(
    location: Location, settings: ReadSettings, rows: int | None = None
) -> ArraySource | None:
    """The array or group at `location`, or None if there is neither.

    Of a group whose first dimension is growing, `rows` takes only the first so many.
    """
    if (metadata := read_metadata(location)) is None:
        return None
    if "shape" in metadata:
        if settings.variable is not None:
            raise InputError(f"{location} is an array, not a group. Leave out --variable.")
        return array_source(ZarrArray(location, metadata, settings.absent_chunks), settings)

    arrays = _members(location, settings, depth=0)
    coordinates = str(metadata["attributes"].get("coordinates", "")).split()
    name = choose_variable(arrays, coordinates, settings.variable, str(location))
    array, folder = arrays.pop(name), name.rpartition("/")[0]
    if rows is not None:
        for member in (array, *arrays.values()):
            if member.dims and array.dims and member.dims[0] == array.dims[0]:
                member.shape = (rows, *member.shape[1:])
    neighbours = {
        path.rpartition("/")[2]: other.as_coordinate()
        for path, other in arrays.items()
        if path.rpartition("/")[0] == folder
    }
    return array_source(array, settings, neighbours, location)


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


def open_zarr_object(node: Any, settings: ReadSettings) -> ArraySource | None:
    """An array or a group that the caller opened with Zarr."""
    from zarr.storage import FsspecStore, LocalStore

    store = node.store
    if isinstance(store, LocalStore):
        return open_zarr(locate(store.root / node.path), settings)
    if isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in fs.storage_options.items() if key != "asynchronous"}
        url = fs.unstrip_protocol(f"{store.path}/{node.path}")
        return open_zarr(locate(url, options), settings)
    if not hasattr(node, "shape"):
        raise InputError(f"A group in a {type(store).__name__} is not supported. Pass its array.")
    if node.nchunks_initialized < node.nchunks and settings.absent_chunks != "fill":
        raise InputError(
            f"The Zarr array holds {node.nchunks_initialized:,} of its {node.nchunks:,} chunks. "
            'If the others hold only the fill value, pass absent_chunks="fill".'
        )
    import dask.array as da

    return array_source(DaskArray(da.from_zarr(node), "the Zarr array"), settings)
