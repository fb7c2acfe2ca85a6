"""The table of formats, and the one way in."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.extras import needs_extra
from dpca.fs import Location, locate
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing, SourceFormat
from dpca.sources.logs import VERSION_HINT
from dpca.sources.source import Source

if TYPE_CHECKING:
    from dpca.settings import ReadSettings

Remembered = Callable[[], Mapping[str, Any]]

_PACKED = r"(\.(gz|bz2|xz|zst|zip))?"


def _is_delta(location: Location) -> bool:
    return (location / "_delta_log").entry() is not None


def _is_iceberg(location: Location) -> bool:
    if location.name.endswith((".metadata.json", ".metadata.json.gz")):
        return location.entry() is not None
    return (location / VERSION_HINT).entry() is not None


FORMATS = [
    SourceFormat("Zarr", "arrays.zarr:open_store"),
    SourceFormat("Parquet", "tables.parquet:open_parquet", r"parquet|parq|pq", magic=b"PAR1"),
    SourceFormat(
        "CSV", "tables.csv:open_csv", f"(csv|tsv|tab|psv){_PACKED}", f"(txt|dat|data){_PACKED}"
    ),
    SourceFormat("Delta", "tables.lake.delta:open_delta", may_be_at=_is_delta),
    SourceFormat("Iceberg", "tables.lake.iceberg:open_iceberg", may_be_at=_is_iceberg),
    SourceFormat(
        "Arrow", "tables.ipc:open_ipc", "arrows?|feather|ipc", magic=b"ARROW1", is_low_priority=True
    ),
    SourceFormat(
        "safetensors",
        "arrays.safetensors:open_safetensors",
        "safetensors",
        is_table=False,
        is_low_priority=True,
    ),
    SourceFormat(
        "NetCDF",
        "arrays.netcdf:open_netcdf",
        "nc[34]?|cdf|netcdf",
        is_table=False,
        is_low_priority=True,
    ),
    SourceFormat(
        "HDF5",
        "arrays.netcdf:open_netcdf",
        "h5|hdf5?|he5|h5ad",
        is_table=False,
        is_low_priority=True,
    ),
    SourceFormat(".npz", "arrays.npz:open_npz", "npz", is_table=False, is_low_priority=True),
    SourceFormat(".npy", "arrays.npy:open_npy", "npy", is_table=False),
]


_EXTRAS = {
    "tables.lake.delta": ("delta", "Delta tables"),
    "tables.lake.iceberg": ("iceberg", "Iceberg tables"),
    "arrays.anndata": ("hdf5", "AnnData files"),
}
"""The openers in these modules need an extra."""


def _has(*attributes: str) -> Callable[[Any], bool]:
    return lambda data: any(hasattr(type(data), name) for name in attributes)


def is_table(data: Any) -> bool:
    """Tell whether an object has columns, as do pandas, Dask, polars and anything that speaks
    Arrow.
    """
    marks = ("iloc", "to_frame", "collect_schema", "scanner", "projected_schema")
    return (_has(*marks, "__arrow_c_stream__")(data) or is_dataset(data)) and not _is_xarray(data)


def has_log(data: Any) -> bool:
    return _is_delta_object(data) or _is_iceberg_object(data)


_is_delta_object = _has("get_add_actions")
_is_iceberg_object = _has("current_snapshot")


def is_lazy(data: Any) -> bool:
    """Tell whether an object is an array that is read by slicing it, as an HDF5 dataset is."""
    is_other = _has("__dlpack__", "toarray", "compute", "obs_names")(data) or is_table(data)
    is_array = hasattr(data, "dtype") and bool(getattr(data, "shape", ()))
    return is_array and _has("__getitem__")(data) and not is_other


def as_numpy(data: Any) -> Any:
    """Convert a tensor, or any other array in memory, to NumPy's. All else stays as it is."""
    if _has("detach")(data):  # PyTorch: NumPy has neither its gradients nor its bfloat16
        data = data.detach().cpu()
        data = data.float() if "bfloat16" in str(data.dtype) else data
    is_read_otherwise = (
        is_table(data) or is_lazy(data) or _has("compute", "toarray", "obs_names")(data)
    )
    if isinstance(data, np.ndarray) or is_read_otherwise:
        return data
    if isinstance(data, list) and data and all(type(item) is float for item in data):
        return np.array(data)
    if _has("__array__")(data) or hasattr(data, "__array_interface__"):
        return np.asarray(data)
    return np.from_dlpack(data) if _has("__dlpack__")(data) else data


def is_dataset(data: Any) -> bool:
    """Tell whether it is one of the objects of Hugging Face's datasets."""
    return _has("push_to_hub")(data) and _has("with_format")(data)


def _rows_of_dataset(data: Any) -> Any:
    """Give the rows that a Hugging Face dataset gives, as an Arrow table."""
    if isinstance(data, Mapping):
        raise InputError(f"The dataset has the splits {listed(list(data))}. Pass one of them.")
    if not hasattr(data, "format"):
        raise InputError(
            "The dataset can only be iterated. Save it with to_parquet, and give that."
        )
    if data.format["type"] == "custom":
        raise InputError(
            "The dataset has a transform, which only it can apply. Apply that with map, or drop "
            "it with with_format(None)."
        )
    columns = None if data.format["output_all_columns"] else data.format["columns"]
    return data.with_format("arrow", columns=columns)[:]


def _is_xarray(data: Any) -> bool:
    return _has("coords")(data) and _has("dims")(data)


_OBJECTS: list[tuple[Callable[[Any], bool], str]] = [
    (_has("obs_names"), "arrays.anndata:open_object"),
    (_is_xarray, "arrays.memory:open_xarray"),
    (_has("store_path"), "arrays.zarr:open_object"),
    (_is_delta_object, "tables.lake.delta:open_object"),
    (_is_iceberg_object, "tables.lake.iceberg:open_object"),
    (is_table, "tables.frames:open_frame"),
    (lambda _: True, "arrays.memory:open_array"),
]


def open_source(
    data: Any,
    settings: ReadSettings,
    expected: ExpectedSchema | None = None,
    remembered: Remembered = dict,
) -> Source:
    """Open a path, a URL or an object. For a given model, its features are put in that order."""
    source: Source
    if settings.catalog and isinstance(data, str):
        source = _imported("tables.lake.iceberg:open_in_catalog")(data, settings, expected)
    elif isinstance(data, str | os.PathLike | Location):
        source = _open_stored(
            locate(data, settings.storage_options), settings, expected, remembered
        )
    else:
        data = _rows_of_dataset(data) if is_dataset(data) else as_numpy(data)
        opener = next(opener for is_it, opener in _OBJECTS if is_it(data))
        source = _imported(opener)(data, settings, expected)
    if settings.source_version is not None and source.version is None:
        raise InputError(
            f"{source.label} is not a Delta or Iceberg table. Leave out `source_version`."
        )
    return source.conformed(expected.features) if expected and expected.is_for_model else source


def _open_stored(
    location: Location,
    settings: ReadSettings,
    expected: ExpectedSchema | None,
    remembered: Remembered,
) -> Source:
    entry = location.entry()
    is_file = entry is not None and not entry.is_folder
    is_known_file = is_file and any(kind.matches(location.name) for kind in FORMATS)
    # A format without suffixes is a store, such as Zarr or Delta, which its contents give away.
    stores = [] if is_known_file else [kind for kind in FORMATS if not kind.suffixes]
    for store in stores:
        if store.may_be_at(location):
            source: Source | None = _imported(store.opener)(location, settings, expected)
            if source is not None:
                return source
    was_table = bool(expected and expected.features.names and not expected.all_features.dims)
    listing = Listing.of(location, FORMATS, tables_first=was_table)
    files: Source = _imported(listing.format.opener)(
        replace(listing, remembered=remembered), settings, expected
    )
    if listing.passed_over:
        return files.noting(
            f"Passed over, as not {listing.format.name}: {listed(listing.passed_over)}"
        )
    return files


@cache
def _imported(opener: str) -> Any:
    """Import an opener. Its libraries can take longer to load than a small job takes to run."""
    module = opener.partition(":")[0]
    with needs_extra(*_EXTRAS[module]) if module in _EXTRAS else nullcontext():
        return resolve_name(f"dpca.sources.{opener}")
