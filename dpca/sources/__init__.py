"""One module per format, behind one protocol."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from dpca.errors import listed
from dpca.settings import ReadSettings
from dpca.sources.base import Batch, Block, Mark, Reader, Source, digest
from dpca.sources.features import Expected, Features
from dpca.sources.files import Listing, named_format
from dpca.sources.memory import open_array, open_xarray
from dpca.sources.npy import open_npy
from dpca.sources.zarr import open_zarr, open_zarr_object
from dpca.sources.zarr.archive import Archive
from dpca.storage import Location, locate

__all__ = [
    "Batch",
    "Block",
    "Expected",
    "Features",
    "Mark",
    "Reader",
    "Source",
    "digest",
    "is_table",
    "open_source",
]


def open_source(data: Any, settings: ReadSettings, expected: Expected | None = None) -> Source:
    """Open a path, a URL or an object. For a given model, its features are put in that order."""
    if isinstance(data, str | os.PathLike | Location):
        source = _open_stored(locate(data, settings.storage_options), settings, expected)
    else:
        source = _open_object(data, settings, expected)
    if expected is not None and expected.carried is None:
        source.conform(expected.features)
    return source


def _open_stored(location: Location, settings: ReadSettings, expected: Expected | None) -> Source:
    is_file = (entry := location.entry()) is not None and not entry.is_folder
    is_zip = is_file and location.name.lower().endswith(".zip") and not named_format(location.name)
    if is_zip or not is_file:
        folder = Archive(location).root() if is_zip else location
        if (source := open_zarr(folder, settings, expected)) is not None:
            return source

    listing = Listing.of(location, tables_only=bool(expected and expected.features.names))
    # Arrow is slow to import, so only a table loads it.
    opener: Callable[[Listing, ReadSettings, Expected | None], Source] = open_npy
    if listing.format == "Parquet":
        from dpca.sources.parquet import open_parquet as opener
    elif listing.format == "CSV":
        from dpca.sources.csv import open_csv as opener
    files = opener(listing, settings, expected)
    if listing.passed_over:
        files.notes.append(f"Passed over, as not {listing.format}: {listed(listing.passed_over)}")
    return files


def is_table(data: Any) -> bool:
    """Whether an object has columns: pandas, Dask, polars, or anything that speaks Arrow."""
    marks = (
        "iloc",
        "to_frame",
        "collect_schema",
        "scanner",
        "projected_schema",
        "__arrow_c_stream__",
    )
    return any(hasattr(type(data), mark) for mark in marks) and not _is_xarray(data)


def _is_xarray(data: Any) -> bool:
    return hasattr(type(data), "coords") and hasattr(type(data), "dims")


def _open_object(data: Any, settings: ReadSettings, expected: Expected | None) -> Source:
    if _is_xarray(data):
        return open_xarray(data, settings, expected)
    is_zarr = hasattr(type(data), "store_path")
    if is_zarr and (source := open_zarr_object(data, settings, expected)) is not None:
        return source
    if is_table(data):
        from dpca.sources.frames import open_frame

        return open_frame(data, settings, expected)
    return open_array(data, settings, expected)
