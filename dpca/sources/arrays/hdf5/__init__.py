"""HDF5 files, NetCDF-4 and AnnData among them.

h5py tells where the values lie, and they are fetched here: it has one lock for all threads.
"""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from dpca.errors import InputError
from dpca.fs import Location
from dpca.settings import ReadSettings
from dpca.sources.arrays.cells import as_cells
from dpca.sources.arrays.cf import with_default_fill
from dpca.sources.arrays.hdf5.datasets import File, array_of
from dpca.sources.arrays.raw import identity_of
from dpca.sources.arrays.stored import Stored

_INTERNAL = ("CLASS", "NAME", "DIMENSION_", "REFERENCE_LIST", "_Netcdf4", "_nc3_strict")
_NO_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"


def arrays_in(settings: ReadSettings, location: Location) -> dict[str, Stored]:
    if (entry := location.entry()) is None:
        raise InputError(f"{location} has gone. Restore it.")
    file, identity = File(location, entry), identity_of(location, entry)
    arrays: dict[str, Stored] = {}
    groups: dict[str, dict[str, Any]] = {}

    def visit(path: str, node: Any) -> None:
        if isinstance(node, h5py.Group):
            groups[path] = _attributes(node)
        elif isinstance(node, h5py.Dataset) and node.shape is not None and not _is_dimension(node):
            dims, attributes = _dimensions(node), _attributes(node)
            if dims and node.ndim > 1:
                attributes = with_default_fill(attributes, node.dtype)
            arrays[path] = array = array_of(file, node, attributes, settings.absent_chunks)
            array.dims, array.attributes = dims, attributes
            array.identity = [path, node.dtype.str, *identity]

    with file.opened() as root:
        root.visititems(visit)
    return dict(as_cells(arrays, groups, settings.variable, str(location)) or arrays)


def _is_dimension(dataset: Any) -> bool:
    return dataset.is_scale and bytes(np.bytes_(dataset.attrs.get("NAME", b""))).startswith(
        _NO_VARIABLE
    )


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale:
        return (dataset.name.rpartition("/")[2],) if dataset.ndim == 1 else None
    if "DIMENSION_LIST" not in dataset.attrs or not all(map(len, dataset.dims)):
        return None
    return tuple(dim[0].name.rpartition("/")[2] for dim in dataset.dims)


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for key in (key for key in node.attrs if not key.startswith(_INTERNAL)):
        value = node.attrs[key]
        value = value.ravel()[0] if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(value, h5py.Empty | h5py.Reference):
            found[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found
