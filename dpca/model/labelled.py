"""Scores and rows as frames or xarrays, with the labels of what they were made from."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model import Projection, transform


def frame(values: Any, **axes: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(values, **axes)


def index_of(rows: Any, count: int) -> Any:
    """Give the pandas index of `count` rows. A Series that is one row has its name as that."""
    if not hasattr(rows, "axes"):
        return None
    is_one_row = rows.ndim == 1 and count == 1 < len(rows)
    return [0 if rows.name is None else rows.name] if is_one_row else rows.index


def _library(value: object) -> str:
    return next(
        (
            name
            for kind in type(value).__mro__
            if (name := kind.__module__.partition(".")[0]) in ("pandas", "polars", "xarray", "dask")
        ),
        "",
    )


def of_rows(
    model: Projection,
    rows: Any,
    options: Mapping[str, Any],
    names: Sequence[str],
    weights: Array | None = None,
) -> Any:
    """The scores of `rows`, times any `weights`, as columns with those `names`."""
    library = _library(rows)
    scores = transform.transform(model, rows, options)
    scores = scores if weights is None else scores @ weights
    if scores.ndim == 1:
        return frame([scores], columns=names).iloc[0].rename(getattr(rows, "name", None))
    if library == "dask" and hasattr(rows, "columns"):
        empty = frame(scores._meta.reshape(0, len(names)), index=rows._meta.index, columns=names)
        arguments = (model, options, names, weights)
        return rows.map_partitions(_of_partition, arguments, empty, meta=empty)
    if library == "polars":
        pl = sys.modules["polars"]  # which dpca does not need, but its caller has
        carried = transform.opened(model, rows, options).carried_names
        table = (rows.to_frame() if isinstance(rows, pl.Series) else rows).lazy()
        labels = table.select(
            pl.nth(at)
            for at, name in enumerate(table.collect_schema())
            if name in carried and name not in names
        )
        return pl.DataFrame([*labels.collect(), *map(pl.Series, names, scores.T)])
    if library in ("xarray", "dask"):
        import xarray as xr

        dim = library == "xarray" and transform.opened(model, rows, options).sample_dim
        if dim == "component":
            raise InputError(
                "The samples' dimension is named component, as the scores' is. Rename it."
            )
        found = xr.DataArray(_sized(scores), dims=(dim or "sample", "component"), name="scores")
        return _with_coords(found.assign_coords(component=list(names)), rows)
    index = rows.index if library == "pandas" else getattr(rows, "obs_names", None)
    return frame(scores, index=index, columns=names)


def _sized(values: Any) -> Any:
    """xarray needs the length of a Dask array, which a filter leaves unknown."""
    return values.compute_chunk_sizes() if np.isnan(values.shape[0]) else values


def _of_partition(rows: Any, arguments: tuple[Any, ...], empty: Any) -> Any:
    return of_rows(arguments[0], rows, *arguments[1:]) if len(rows) else empty


def of_scores(model: Projection, scores: Any, rows: Any) -> Any:
    """The `rows` that were made from `scores`."""
    scores = transform.in_order(model, scores)
    library = _library(scores)
    rows = _sized(rows).reshape(-1, model.n_features)
    index = scores.index if library == "pandas" and len(scores) == len(rows) else None
    if not (library in ("xarray", "dask") or model.feature_dims or len(model.feature_shape) > 1):
        is_numbered = list(model.feature_names or ()) == list(map(str, range(model.n_features)))
        return frame(rows, index=index, columns=None if is_numbered else model.feature_names)
    dim = scores.dims[0] if library == "xarray" and scores.ndim == 2 else None
    found = over_features(model, rows, dim or getattr(index, "name", None) or "sample")
    return _with_coords(
        found if index is None else found.assign_coords({found.dims[0]: index}), scores
    )


def _with_coords(found: Any, origin: Any) -> Any:
    """With those of `origin` that lie along the first dimension."""
    if _library(origin) != "xarray":
        return found
    across = [dim for dim in origin.dims if dim != found.dims[0]]
    return found.assign_coords(origin.coords.to_dataset().drop_dims(across, errors="ignore").coords)


def over_features(model: Projection, values: Any, first: str) -> Any:
    """`values` (any, d) as an xarray of `first` and the features' own dimensions."""
    import xarray as xr

    features = model.features if model.categories else model.all_inputs
    values = values if model.categories else model.over_all_inputs(values, np.nan)
    dims = features.dims or [f"dim_{axis + 1}" for axis in range(len(features.shape))]
    coords = {d: (d, labels, features.attributes_of(d)) for d, labels in features.labels().items()}
    if features.names and not features.dims and len(dims) == 1:
        dims = ["feature"]
        coords = {"feature": ("feature", np.array(features.names), {})}
    decoded = xr.decode_cf(xr.Dataset(coords=coords)).coords
    return xr.DataArray(values.reshape(-1, *features.shape), decoded, (first, *dims))
