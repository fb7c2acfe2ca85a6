"""Scores and rows as frames or xarrays, with the labels of what they were made from."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.transform import Options, in_component_order, open_for_model, transform

if TYPE_CHECKING:
    from dpca.model.model import Model

_LIBRARIES = ("pandas", "polars", "xarray", "dask")


def frame(values: Any, **axes: Any) -> Any:
    """Make a pandas frame. pandas is slow to load, so it is loaded only now."""
    import pandas as pd

    return pd.DataFrame(values, **axes)


def index_of(rows: Any, count: int) -> Any:
    """Give the pandas index of `count` rows. A Series that is one row has its name as that."""
    if not hasattr(rows, "axes"):
        return None
    is_one_row = rows.ndim == 1 and count == 1 < len(rows)
    if is_one_row:
        return [0 if rows.name is None else rows.name]
    return rows.index


def _library(value: object) -> str:
    """Name the library that `value` comes from, if it is one of those that have labels."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARIES), "")


def scores(
    model: Model, rows: Any, options: Options, names: Sequence[str], weights: Array | None = None
) -> Any:
    """Give the scores of `rows`, times any `weights`, as columns with those `names`."""
    values = transform(model, rows, options)
    if weights is not None:
        values = values @ weights
    if values.ndim == 1:
        return frame([values], columns=names).iloc[0].rename(getattr(rows, "name", None))
    library = _library(rows)
    if library == "dask" and hasattr(rows, "columns"):
        empty = frame(values._meta.reshape(0, len(names)), index=rows._meta.index, columns=names)
        of_rows = partial(scores, model, options=options, names=names, weights=weights)
        return rows.map_partitions(_of_partition, of_rows, empty, meta=empty)
    if library == "polars":
        carried = open_for_model(model, rows, options).carried_names
        return _as_polars(values, names, rows, carried)
    if library == "xarray":
        return _as_xarray(values, names, rows, open_for_model(model, rows, options).sample_dim)
    if library == "dask":
        return _as_xarray(values, names, rows, "sample")
    index = rows.index if library == "pandas" else getattr(rows, "obs_names", None)
    return frame(values, index=index, columns=names)


def _of_partition(rows: Any, of_rows: Any, empty: Any) -> Any:
    return of_rows(rows) if len(rows) else empty


def _as_polars(values: Array, names: Sequence[str], rows: Any, carried: Sequence[str]) -> Any:
    pl = sys.modules["polars"]  # dpca does not need it, but the caller has loaded it
    table = (rows.to_frame() if isinstance(rows, pl.Series) else rows).lazy()
    labels = table.select(
        pl.nth(position)
        for position, name in enumerate(table.collect_schema())
        if name in carried and name not in names
    )
    return pl.DataFrame([*labels.collect(), *map(pl.Series, names, values.T)])


def _as_xarray(values: Any, names: Sequence[str], rows: Any, sample_dim: str) -> Any:
    import xarray as xr

    if sample_dim == "component":
        raise InputError("The samples' dimension is named component, as the scores' is. Rename it.")
    array = xr.DataArray(_with_length(values), dims=(sample_dim, "component"), name="scores")
    return _with_coords(array.assign_coords(component=list(names)), rows)


def _with_length(values: Any) -> Any:
    """Find the length of a Dask array that a filter has left unknown, since xarray needs it."""
    return values.compute_chunk_sizes() if np.isnan(values.shape[0]) else values


def reconstructed(model: Model, scores: Any, rows: Any) -> Any:
    """Label the `rows` that were made from `scores`."""
    scores = in_component_order(model, scores)
    library = _library(scores)
    rows = _with_length(rows).reshape(-1, model.n_features)
    index = scores.index if library == "pandas" and len(scores) == len(rows) else None
    is_grid = model.feature_dims or len(model.feature_shape) > 1
    if not (is_grid or library in ("xarray", "dask")):
        is_numbered = list(model.feature_names or ()) == list(map(str, range(model.n_features)))
        return frame(rows, index=index, columns=None if is_numbered else model.feature_names)
    sample_dim = getattr(index, "name", None) or "sample"
    if library == "xarray" and scores.ndim == 2:
        sample_dim = scores.dims[0]
    array = over_features(model, rows, sample_dim)
    if index is not None:
        array = array.assign_coords({sample_dim: index})
    return _with_coords(array, scores)


def _with_coords(array: Any, origin: Any) -> Any:
    """Give `array` the coordinates that `origin` has along its first dimension."""
    if _library(origin) != "xarray":
        return array
    across = [dim for dim in origin.dims if dim != array.dims[0]]
    return array.assign_coords(origin.coords.to_dataset().drop_dims(across, errors="ignore").coords)


def over_features(model: Model, values: Any, first_dim: str) -> Any:
    """Give `values` (any, d) as an xarray of `first_dim` and the features' own dimensions."""
    import xarray as xr

    features = model.schema.features
    if not model.categories:
        features = model.schema.all_inputs
        values = model.schema.over_all_inputs(values, np.nan)
    dims = features.dims or [f"dim_{axis + 1}" for axis in range(len(features.shape))]
    coords = {
        dim: (dim, labels, features.attributes_of(dim)) for dim, labels in features.labels().items()
    }
    if features.names and not features.dims and len(dims) == 1:
        dims = ["feature"]
        coords = {"feature": ("feature", np.array(features.names), {})}
    decoded = xr.decode_cf(xr.Dataset(coords=coords)).coords
    return xr.DataArray(values.reshape(-1, *features.shape), decoded, (first_dim, *dims))
