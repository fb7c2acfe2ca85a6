"""The neighbours of an array in its group: they name its features, or are carried with its rows."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.features import Features
from dpca.sources.names import find_names
from dpca.sources.stored import Stored

if TYPE_CHECKING:
    import pyarrow as pa

ATTRIBUTES_KEY = b"dpca:attributes"
"""Where an Arrow field keeps the attributes of the variable that it came from."""


def features_of(array: Stored, axis: int, others: Mapping[str, Stored]) -> Features:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    if not (array.dims and shape):
        return Features(shape or (1,))
    dims = array.dims[:axis] + array.dims[axis + 1 :]
    coords = {
        dim: others[dim].whole()
        for dim, size in zip(dims, shape, strict=True)
        if dim in others and others[dim].shape == (size,)
    }
    if not coords:
        return Features(shape, dims=dims)
    labels = {dim: [_text(value) for value in values] for dim, values in coords.items()}
    stored = json.dumps(
        {d: v.tolist() if v.dtype.kind in "iuf" else labels[d] for d, v in coords.items()}
    )
    if len(dims) == 1:
        return Features(shape, tuple(labels[dims[0]]), dims, stored)
    # Sorted by dimension, so that a transposed grid has the same names.
    axes = [[f"{d}={v}" for v in labels.get(d, range(n))] for d, n in zip(dims, shape, strict=True)]
    names = tuple(",".join(sorted(at)) for at in itertools.product(*axes))
    return Features(shape, names, dims, stored)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def arrays_beside(
    array: Stored, axis: int, others: Mapping[str, Stored], settings: ReadSettings
) -> dict[str, Stored]:
    """The arrays with one value per row."""
    dim, rows = array.dims[axis] if array.dims else None, array.shape[axis]
    found = {}
    for name, other in others.items():
        named = dim is not None and other.dims is not None
        if other.dims == (dim,) if named else other.shape == (rows,):
            found[name] = other
    if settings.keep is not None:
        kept = find_names(settings.keep, list(found), "--keep", array.label)
        found = {name: other for name, other in found.items() if name in kept or name == dim}
    if uneven := [name for name, other in found.items() if other.shape != (rows,)]:
        raise InputError(
            f"{array.label} has {rows:,} rows, but {listed(uneven)} beside it has "
            f"{math.prod(found[uneven[0]].shape):,}. Let the job that appends to it finish."
        )
    return found


def carried_schema(beside: Mapping[str, Stored]) -> pa.Schema | None:
    if not beside:
        return None
    import pyarrow as pa

    fields = []
    for name, array in beside.items():
        try:
            kind = to_arrow(array.slab(0, 0, 1)()).type
        except pa.ArrowException:
            raise InputError(
                f"{array.label} holds {array.dtype} values, which cannot be carried beside the "
                "scores. Name the arrays to carry with --keep."
            ) from None
        attributes = json.dumps(dict(array.attributes), default=_plain)
        fields.append(pa.field(name, kind, metadata={ATTRIBUTES_KEY: attributes}))
    return pa.schema(fields)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_arrow(values: Array) -> pa.Array:
    """A copy. Objects become text, since only all of them together would tell their type."""
    import pyarrow as pa

    if values.dtype.kind in "OUT":
        cells = [None if v is None or v != v else _text(v) for v in values.tolist()]
        return pa.array(cells, pa.string())
    return pa.array(values.astype(values.dtype.newbyteorder("=")))
