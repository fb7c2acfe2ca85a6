"""Zarr v2 and v3 arrays and groups.

Zarr parses the metadata, but the chunks are fetched here: its own reader takes an absent chunk
for the fill value, does not name a damaged one, and allocates afresh for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from dpca.errors import InputError
from dpca.extras import needs_extra
from dpca.fs import Location, locate
from dpca.settings import ReadSettings
from dpca.sources.arrays.cells import is_anndata
from dpca.sources.arrays.shards import reopenable
from dpca.sources.arrays.source import ArraySource, array_source
from dpca.sources.arrays.stored import StoredArray, Wanted
from dpca.sources.arrays.variables import choose_variables, neighbours
from dpca.sources.arrays.zarr.archive import Archive
from dpca.sources.arrays.zarr.array import ZarrArray, read_metadata
from dpca.sources.arrays.zarr.store import zarr_group
from dpca.sources.features import ExpectedSchema
from dpca.sources.names import find_names

_DEEPEST_GROUP = 8


def open_store(
    location: Location, settings: ReadSettings, expected: ExpectedSchema | None
) -> ArraySource | None:
    """Open the array or group in a folder or a zip file. Return None if there is neither."""
    if (entry := location.entry()) and not entry.is_folder:
        if not location.name.lower().endswith(".zip"):
            return None
        location = Archive(location).root()
    if (metadata := read_metadata(location)) is None:
        return None
    if "shape" in metadata:
        if settings.variable is not None:
            raise InputError(f"{location} is an array, not a group. Leave out `variable`.")
        array = ZarrArray(location, metadata, settings.absent_chunks)
        return array_source(array, settings, expected)

    arrays = _members(location, settings.absent_chunks)
    if is_anndata(metadata["attributes"], arrays):
        cells = dict(reopenable(partial(_cells, Wanted.of(settings, expected)), location))
        return array_source(cells.pop(""), settings, expected, cells, location)
    names, beside = _choose(arrays, metadata["attributes"], settings, expected, str(location))
    filled = find_names(settings.fill_absent or (), list(beside), "`fill_absent`", str(location))
    others = {n: arrays[path].as_coordinate(is_filled=n in filled) for n, path in beside.items()}
    return array_source({n: arrays[n] for n in names}, settings, expected, others, location)


def open_published(group: Location, name: str, rows: int) -> ArraySource:
    """Open the first `rows` rows of the array `name` in a group that dpca wrote."""
    settings = ReadSettings(sample_dim="0")
    if name not in (arrays := _members(group, settings.absent_chunks)):
        raise InputError(f"{group / name} has gone. Restore it, or open the DEST again.")
    first = (arrays[name].dims or ())[:1]
    arrays = {
        n: a.published(rows if (a.dims or ())[:1] == first else None) for n, a in arrays.items()
    }
    return array_source(arrays.pop(name), settings, None, arrays, group)


def _cells(wanted: Wanted, group: Location) -> Mapping[str, StoredArray]:
    arrays = _members(group, wanted.absent_chunks)
    for path, array in arrays.items():
        if path.startswith("obs/"):
            # Zarr leaves out the chunks of a column that is all false, or all of its first level.
            arrays[path] = array.as_coordinate(is_filled=not path.endswith("/_index"))
    with needs_extra("hdf5", "AnnData files"):
        from dpca.sources.arrays.anndata import stored_cells
    return dict(stored_cells(zarr_group(group), arrays, wanted, str(group)))


def _choose(
    arrays: Mapping[str, StoredArray],
    attributes: Mapping[str, Any],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
    label: str,
) -> tuple[list[str], dict[str, str]]:
    """Find the path of the features in a group, and by name the paths of their neighbours."""
    coordinates = str(attributes.get("coordinates", "")).split()
    chosen = choose_variables(arrays, coordinates, settings, expected, label)
    return chosen, neighbours(arrays, chosen)


def _members(group: Location, absent: str, depth: int = 0) -> dict[str, ZarrArray]:
    """List the arrays below `group`, by path. A consolidated copy of the list may be stale."""
    if depth > _DEEPEST_GROUP:
        raise InputError(
            f"{group} is nested over {_DEEPEST_GROUP} groups deep. Give the array's path."
        )
    arrays = {}
    for name in sorted(child.name for child in group.children() if child.is_folder):
        if (metadata := read_metadata(group / name)) is None:
            continue
        if "shape" in metadata:
            arrays[name] = ZarrArray(group / name, metadata, absent)
        else:
            inner = _members(group / name, absent, depth + 1)
            arrays |= {f"{name}/{path}": array for path, array in inner.items()}
    return arrays


def open_object(node: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> ArraySource:
    """Make a source of an array or a group that the caller opened with Zarr."""
    from zarr.storage import FsspecStore, LocalStore

    from dpca.sources.arrays.zarr.objects import ZarrObject

    store = node.store
    location = None
    if isinstance(store, LocalStore):
        location = locate(store.root / node.path)
    elif isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in fs.storage_options.items() if key != "asynchronous"}
        location = locate(fs.unstrip_protocol(f"{store.path}/{node.path}"), options)
    if location and (source := open_store(location, settings, expected)):
        return source
    if hasattr(node, "shape"):
        array = ZarrObject(node, "the Zarr array")
        return array_source(array.complete(settings.absent_chunks), settings, expected)
    members = sorted(node.members(max_depth=_DEEPEST_GROUP))
    arrays = {p: ZarrObject(m, f"Zarr array {p!r}") for p, m in members if hasattr(m, "shape")}
    names, beside = _choose(arrays, node.attrs, settings, expected, "the Zarr group")
    filled = find_names(settings.fill_absent or (), list(beside), "`fill_absent`", "the Zarr group")
    others = {
        n: arrays[path].complete("fill" if n in filled else settings.absent_chunks)
        for n, path in beside.items()
    }
    chosen = {name: arrays[name].complete(settings.absent_chunks) for name in names}
    return array_source(chosen, settings, expected, others)
