"""AnnData, in a file, a Zarr store or memory. The anndata library says what its elements mean.

The matrix and the plain columns of `obs` grow with the cells, so those are read a block at a time.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import anndata
import numpy as np
import pandas as pd

from dpca.errors import DpcaError, InputError, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.cells import Arrays, Derived, labelled, within
from dpca.sources.arrays.cf import gap_marker
from dpca.sources.arrays.coordinates import as_text
from dpca.sources.arrays.counts import require_counts
from dpca.sources.arrays.memory import InMemory, in_memory
from dpca.sources.arrays.source import ArraySource, array_source
from dpca.sources.arrays.sparse.compressed import PARTS, Compressed
from dpca.sources.arrays.stored import StoredArray, Wanted
from dpca.sources.features import ExpectedSchema
from dpca.sources.names import find_names

Frame = tuple[StoredArray | None, dict[str, StoredArray]]
"""This is the index of a data frame, and its columns by name."""

_MAJOR_AXES = {"csr_matrix": 0, "csc_matrix": 1}
_HOLDERS = ("layers", "obsm")


def stored_cells(root: Any, arrays: Arrays, wanted: Wanted, label: str) -> Arrays:
    """Read the AnnData in an h5py or Zarr group. `arrays` are all that lie below it, by path."""
    with _explaining(label):
        nodes = {name: root[name] for name in ("X", "raw/X") if name in root}
        for holder in _HOLDERS:
            nodes |= {f"{holder}/{key}": node for key, node in _members(root, holder).items()}
        matrices = {
            name: partial(_matrix, node, arrays, f"{name} of {label}")
            for name, node in nodes.items()
            if len(_shape(node)) == 2
        }
        name = _chosen(list(matrices), wanted.variable, label)
        if wanted.counts and not name.startswith("obsm/"):
            require_counts(name, matrices, is_marked_logged="log1p" in _members(root, "uns"))
        genes: Frame = (None, {})
        if not name.startswith("obsm/"):
            var = anndata.io.read_elem(root["raw/var" if name == "raw/X" else "var"])
            genes = _frame(var, "var", label)
        return labelled(matrices[name](), *_stored_frame(root["obs"], arrays, label), *genes)


def open_object(data: Any, settings: ReadSettings, expected: ExpectedSchema | None) -> ArraySource:
    """Open an AnnData object, in memory or backed."""
    found = {"X": data.X, "raw/X": data.raw and data.raw.X}
    for holder in _HOLDERS:
        found |= {f"{holder}/{key}": held for key, held in getattr(data, holder).items() if key}
    matrices = {
        name: partial(_matrix_in_memory, values, f"{name} of the AnnData")
        for name, values in found.items()
        if values is not None
    }
    name = _chosen(list(matrices), settings.variable, "the AnnData")
    genes: Frame = (None, {})
    if not name.startswith("obsm/"):
        genes = _frame((data.raw if name == "raw/X" else data).var, "var", "the AnnData")
        if Wanted.of(settings, expected).counts:
            require_counts(name, matrices, is_marked_logged="log1p" in data.uns)
    arrays = labelled(matrices[name](), *_frame(data.obs, "obs", "the AnnData"), *genes)
    return array_source(arrays.pop(""), settings, expected, arrays)


@contextmanager
def _explaining(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the age of the file
            yield
    except (DpcaError, MemoryError):
        raise
    except Exception as error:  # the library has no one class for them
        reason = str(error).splitlines()[0].partition(" from <class")[0].rstrip(".")
        raise InputError(
            f"anndata {version('anndata')} cannot read {label}: {reason}. If a newer anndata wrote "
            "it, upgrade anndata here, and Python if that needs it; else write it again."
        ) from None


def _chosen(matrices: list[str], variable: str | None, label: str) -> str:
    if variable is None and "X" not in matrices:
        advice = f"Choose with `variable`: {listed(matrices)}"
        raise InputError(
            f"{label} is AnnData without X. {advice if matrices else 'Give one that has counts'}."
        )
    word = variable or "X"
    if word not in matrices:
        short_names = {"raw": "raw/X"} | {name.removeprefix("layers/"): name for name in matrices}
        word = short_names.get(word, word)
    return find_names([word], matrices, "`variable`", label)[0]


def _unread(group: Any, stand_in: Callable[[Any], Any]) -> Any:
    """Have anndata read `group`, but take `stand_in` of each member in place of its values."""

    def read_only_the_group(read: Any, path: str, node: Any, *, iospec: Any) -> Any:
        return read(node) if node.name == group.name else stand_in(node)

    return anndata.experimental.read_dispatched(group, read_only_the_group)


def _members(root: Any, name: str) -> Mapping[str, Any]:
    """List the elements of a mapping, such as `layers`, by the keys that anndata gives them."""
    if name not in root:
        return {}
    members = _unread(root[name], lambda node: node)
    return members if isinstance(members, Mapping) else {}


def _shape(node: Any) -> tuple[int, ...]:
    if node.attrs.get("encoding-type") in _MAJOR_AXES:
        return tuple(node.attrs["shape"])
    return tuple(getattr(node, "shape", ()))


def _matrix(node: Any, arrays: Arrays, label: str) -> StoredArray:
    path = node.name.lstrip("/")
    if path in arrays:
        return arrays[path]
    major = _MAJOR_AXES[node.attrs["encoding-type"]]
    return Compressed(label, _shape(node), major, within(arrays, path))


def _matrix_in_memory(values: Any, label: str) -> StoredArray:
    if not hasattr(values, "to_memory"):
        return in_memory(values, label)
    parts = {part: InMemory(values.group[part], label) for part in PARTS}
    return Compressed(label, values.shape, int(values.format == "csc"), parts)


def _stored_frame(group: Any, arrays: Arrays, label: str) -> Frame:
    """Give `obs` as columns that are read by rows."""
    if group.attrs.get("encoding-version") in (None, "0.1.0"):  # anndata reads these in one go
        index, columns = _frame(anndata.io.read_elem(group), "obs", label)
        for column in (index, *columns.values()):
            _stamp_like(column, within(arrays, "obs"))
        return index, columns

    # A frame of one row, in which each cell is the path of the element that holds its column.
    paths = _unread(group, lambda node: np.array([node.name.lstrip("/")], object))
    index = _stored_column(group, paths.index[0], arrays)
    return index, {str(name): _stored_column(group, paths[name].iloc[0], arrays) for name in paths}


def _stored_column(group: Any, path: str, arrays: Arrays) -> StoredArray:
    if path in arrays:
        return arrays[path]
    node = group[path.removeprefix(f"{group.name.lstrip('/')}/")]
    parts = within(arrays, path)
    kind = str(node.attrs.get("encoding-type"))
    if kind == "categorical" and parts.keys() == {"codes", "categories"}:
        return Derived(_levels, np.dtype(object), parts["codes"], whole=parts["categories"])
    if kind.startswith("nullable-") and parts.keys() == {"values", "mask"}:
        return _nullable(parts["values"], parts["mask"])
    column = _column(pd.Series(anndata.io.read_elem(node)), path)
    _stamp_like(column, parts)
    return column


def _stamp_like(column: StoredArray | None, parts: Arrays) -> None:
    """Let a column that was read into memory change whenever the arrays behind it do."""
    if column is not None:
        column.identity = [[part.identity, part.stamps(0).tolist()] for part in parts.values()]


def _levels(codes: Array, categories: Array) -> Array:
    levels = np.array([*as_text(categories), None], object)
    return np.asarray(levels[np.where((codes >= 0) & (codes < len(categories)), codes, -1)])


def _nullable(values: StoredArray, mask: StoredArray) -> StoredArray:
    if not mask.whole().any():
        return values
    dtype, gap = gap_marker(values.dtype)
    column = Derived(partial(_with_gaps, dtype, gap), dtype, values, mask)
    if dtype.kind in "iu":
        column.attributes = {"_FillValue": gap}
    return column


def _with_gaps(dtype: np.dtype[Any], gap: Any, values: Array, mask: Array) -> Array:
    return np.where(mask, gap, values.astype(dtype))


def _frame(table: pd.DataFrame, name: str, label: str) -> Frame:
    columns = {str(key): _column(table[key], f"{name}/{key} of {label}") for key in table}
    return _column(table.index.to_series(), f"{name}_names of {label}"), columns


def _column(series: pd.Series, label: str) -> StoredArray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories.to_numpy()
        return InMemory(_levels(series.cat.codes.to_numpy(), categories), label)
    if series.dtype.kind not in "biuf":
        return InMemory(series.astype(object).to_numpy(object, na_value=None), label)
    if isinstance(series.dtype, np.dtype):
        return InMemory(series.to_numpy(), label)
    values = series.to_numpy(series.dtype.numpy_dtype, na_value=0)
    return _nullable(InMemory(values, label), InMemory(series.isna().to_numpy(), label))
