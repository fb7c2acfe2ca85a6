"""The variables of a NetCDF-4 file, as h5netcdf sees them. It is the library that xarray uses."""

from __future__ import annotations

import posixpath
from functools import partial
from typing import Any

import h5netcdf

from dpca.sources.arrays.cf import default_fill
from dpca.sources.arrays.hdf5.datasets import ByLibrary, File, array_of
from dpca.sources.arrays.hdf5.plain import attributes_of
from dpca.sources.arrays.netcdf_variables import as_xarray_reads
from dpca.sources.arrays.stored import StoredArray

_SHADOWED = "_nc4_non_coord_"
"""NetCDF puts this before the name of a variable that shares it with a dimension."""


def is_netcdf(root: Any) -> bool:
    """Tell NetCDF-4 from other HDF5, by the marks that the library leaves."""
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    hard_links = (name for name in root if not hasattr(root.get(name, getlink=True), "path"))
    return any(_is_dimension(root[name].attrs) for name in hard_links)


def _is_dimension(attributes: Any) -> bool:
    return "_Netcdf4Dimid" in attributes or "netCDF dimension" in str(attributes.get("NAME"))


def variables_in(file: File, root: Any, absent: str) -> dict[str, StoredArray]:
    """List the variables of all groups, by their paths."""
    with _as_netcdf(root) as netcdf:
        return _variables_below(file, root, netcdf, absent)


def _variables_below(file: File, root: Any, group: Any, absent: str) -> dict[str, StoredArray]:
    datasets = root[group.name]
    found = {}
    for name, variable in sorted(group.variables.items()):
        path = posixpath.join(group.name, name).lstrip("/")
        dataset = datasets[_SHADOWED + name if _SHADOWED + name in datasets else name]
        found[path] = _variable(file, path, variable, dataset, absent)
    arrays = as_xarray_reads(found)
    for inner in group.groups.values():
        arrays |= _variables_below(file, root, inner, absent)
    return arrays


def _variable(file: File, path: str, variable: Any, dataset: Any, absent: str) -> StoredArray:
    attributes = attributes_of(variable)
    fill = default_fill(dataset.dtype)
    unwritten = {} if fill is None else {"_FillValue": fill}
    # Along an unlimited dimension, a variable may be stored shorter than it is.
    if dataset.shape == variable.shape:
        array = array_of(file, dataset, unwritten | attributes, absent)
    else:
        label = f"{path} of {file.location}"
        array = ByLibrary(file, label, variable, partial(_read_variable, path))
    array.dims = variable.dimensions
    array.attributes = attributes
    array.identity = file.identity(path, dataset.dtype)
    return array


def _as_netcdf(root: Any) -> Any:
    return h5netcdf.File(root, "r", phony_dims="access", decode_vlen_strings=True)


def _read_variable(path: str, root: Any, box: tuple[slice, ...]) -> Any:
    with _as_netcdf(root) as netcdf:
        return netcdf[path][box]
