"""The datasets of an HDF5 file, as h5py sees them: with their links and dimension scales."""

from __future__ import annotations

import posixpath
from typing import Any

import h5py
import numpy as np

from dpca.sources.arrays.hdf5.datasets import File, array_of
from dpca.sources.arrays.stored import StoredArray, Unreadable

_INTERNAL = ("CLASS", "NAME", "DIMENSION_", "REFERENCE_LIST")
_LONGEST_CHAIN = 8
"""So many links are followed in a row. More are taken to go round."""


def datasets_in(file: File, root: Any, absent: str, depth: int = 0) -> dict[str, StoredArray]:
    """List the datasets by path. One that has several paths is the same object under each."""
    links: dict[str, Any] = {}
    root.visititems_links(links.__setitem__)
    arrays: dict[str, StoredArray] = {}
    aliases: dict[str, str] = {}
    first_paths: dict[Any, str] = {}
    groups = {""}
    for path, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            arrays |= _linked(file, path, link, absent, depth)
        elif isinstance(link, h5py.SoftLink):
            target = posixpath.join("/", posixpath.dirname(path), link.path)
            aliases[path] = posixpath.normpath(target).lstrip("/")
        elif (node := root[path]) in first_paths:
            aliases[path] = first_paths[node]
        else:
            first_paths[node] = path
            if not isinstance(node, h5py.Dataset):
                groups.add(path)
            elif node.shape is not None:
                arrays[path] = _dataset(file, path, node, absent)
                aliases |= _scales_elsewhere(path, node, links)
    return _with_aliases(arrays, aliases, groups, file)


def _dataset(file: File, path: str, dataset: Any, absent: str) -> StoredArray:
    attributes = attributes_of(dataset)
    array = array_of(file, dataset, attributes, absent)
    array.dims = _dimensions(dataset)
    array.attributes = attributes
    array.identity = file.identity(path, dataset.dtype)
    return array


def _scales(dataset: Any) -> dict[int, str]:
    """Give the path of the scale along each dimension that has one."""
    if "DIMENSION_LIST" not in dataset.attrs:
        return {}
    return {axis: dim[0].name.lstrip("/") for axis, dim in enumerate(dataset.dims) if len(dim)}


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale:
        return (posixpath.basename(dataset.name),) if dataset.ndim == 1 else None
    if not (scales := _scales(dataset)):
        return None
    return tuple(posixpath.basename(scales.get(at, f"dim_{at}")) for at in range(dataset.ndim))


def _scales_elsewhere(path: str, dataset: Any, taken: dict[str, Any]) -> dict[str, str]:
    """Give the scales that lie in other groups a path beside the dataset that they label."""
    group = posixpath.dirname(path)
    scales = _scales(dataset).values()
    beside = {posixpath.join(group, posixpath.basename(scale)): scale for scale in scales}
    return {alias: scale for alias, scale in beside.items() if alias not in taken}


def _linked(file: File, path: str, link: Any, absent: str, depth: int) -> dict[str, StoredArray]:
    """Follow a link into another file, which h5py cannot do on a stream."""
    location = file.location.parent / link.filename
    found = {}
    if depth < _LONGEST_CHAIN and location != file.location and location.entry() is not None:
        other = File.at(location)
        with other.opened() as root:
            target = posixpath.normpath(f"/{link.path}").lstrip("/")
            found = _renamed(datasets_in(other, root, absent, depth + 1), target, path)
    return found or {path: _broken(file, path, f"{link.path} of {location}")}


def _with_aliases(
    arrays: dict[str, StoredArray], aliases: dict[str, str], groups: set[str], file: File
) -> dict[str, StoredArray]:
    """Add the arrays that links lead to. A link may lead to another, so this takes turns."""
    waiting = dict(aliases)
    for _ in range(_LONGEST_CHAIN):
        found = {alias: _renamed(arrays, target, alias) for alias, target in waiting.items()}
        waiting = {alias: target for alias, target in waiting.items() if not found[alias]}
        for linked in found.values():
            arrays |= linked
    broken = {alias: target for alias, target in waiting.items() if target not in groups}
    return arrays | {alias: _broken(file, alias, target) for alias, target in broken.items()}


def _renamed(arrays: dict[str, StoredArray], target: str, alias: str) -> dict[str, StoredArray]:
    """Give the array at `target`, or those below it, the paths that they have through `alias`."""
    if target in arrays:
        return {alias: arrays[target]}
    prefix = f"{target}/".lstrip("/")
    below = (path for path in arrays if path.startswith(prefix))
    return {f"{alias}/{path.removeprefix(prefix)}": arrays[path] for path in below}


def _broken(file: File, path: str, target: str) -> StoredArray:
    problem = f"is a link to {target}, which is not there. Restore that."
    return Unreadable(f"{path} of {file.location}", (0, 0), problem)


def attributes_of(node: Any) -> dict[str, Any]:
    """Read the attributes as plain values: text as text, and a single number as a number."""
    found = {}
    for key in node.attrs:
        if key.startswith(_INTERNAL):
            continue
        value = node.attrs[key]
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.ravel()[0]
        if not isinstance(value, h5py.Empty | h5py.Reference):
            found[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found
