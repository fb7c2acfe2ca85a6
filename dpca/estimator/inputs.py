"""Which input goes by scikit-learn's rules, and which by dpca's."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.sources import has_log, is_dataset, is_lazy, is_table


def is_matrix(X: Any, *, least: int) -> bool:
    """Tell whether scikit-learn's slow check would have nothing to object to or convert."""
    is_array = type(X) is np.ndarray and X.ndim == 2
    return is_array and X.dtype.kind == "f" and len(X) >= least and X.shape[1] > 0


def is_plain(X: Any) -> bool:
    """Tell whether `X` is an array or a flat frame in memory, which scikit-learn has rules for."""
    if type(X) is np.ndarray:
        return True
    if (
        isinstance(X, str | os.PathLike)
        or hasattr(X, "obs_names")
        or hasattr(type(X), "__dask_graph__")
    ):
        return False  # xarray has that method too, in memory or not
    if not is_table(X):
        return not is_stored(X)
    if not hasattr(X, "iloc") or (is_numbered(X) and list(X) != list(range(X.shape[1]))):
        return False  # scikit-learn would pass over such names
    kinds = X.dtypes if X.ndim > 1 else [X.dtype]
    return all(kind.kind in "biuf" or kind.name == "category" for kind in kinds)


def is_stored(X: Any) -> bool:
    """Tell whether `X` is an object that stands for rows in storage."""
    return hasattr(X, "store_path") or is_lazy(X) or has_log(X)


def is_numbered(X: Any) -> bool:
    """Tell whether `X` is a pandas frame with names that are not text."""
    columns = getattr(X, "columns", ()) if hasattr(X, "iloc") else ()
    return not all(isinstance(name, str) for name in columns)


def every_column(X: Any, *, is_fit: bool) -> dict[str, Any]:
    """Give the setting that makes all of a frame's columns features, as scikit-learn does.

    The index is none of them. A stored table gets no such setting, and is read as its path would
    be.
    """
    if is_dataset(X):
        return {}
    if hasattr(X, "column_names"):
        from dpca.sources.arrow import stored_index

        names = [name for name in X.column_names if name not in stored_index(X.schema)]
    else:
        is_frame = hasattr(X, "iloc") or hasattr(type(X), "estimated_size")
        names = list(getattr(X, "columns", ())) if is_frame else []
    if not is_fit and set(names) == set(range(len(names))):
        names.sort()
    return {"columns": list(map(str, names))} if names else {}


def along_rows(weights: Any, X: Any) -> Any:
    """Put weights that have the labels of the rows of `X` in the order of those rows."""
    if hasattr(weights, "coords") and hasattr(X, "indexes") and weights.dims[0] in X.indexes:
        rows = X.indexes[weights.dims[0]]
        weights = weights.to_series()
    else:
        rows = X.index if hasattr(X, "iloc") else getattr(X, "obs_names", None)
    if not (hasattr(weights, "iloc") and hasattr(rows, "equals")) or rows.equals(weights.index):
        return weights
    if weights.index.is_unique and rows.isin(weights.index).all():
        return weights.loc[rows]
    if any(list(index) == list(range(len(index))) for index in (rows, weights.index)):
        return weights  # one of the two was never labelled
    raise InputError(
        "The labels of sample_weight are not those of the rows. Give it their index, or pass its "
        "values alone."
    )
