"""One module per format, behind one protocol."""

from __future__ import annotations

import os
from typing import Any

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.arrays import array_source
from dpca.sources.base import Batch, Block, Mark, Reader, Source, digest
from dpca.sources.features import Features
from dpca.sources.files import Listing
from dpca.sources.memory import in_memory, open_xarray
from dpca.sources.npy import NpyArray
from dpca.sources.zarr import open_zarr, open_zarr_object
from dpca.storage import Location, locate

__all__ = ["Batch", "Block", "Features", "Mark", "Reader", "Source", "digest", "open_source"]


def open_source(data: Any, settings: ReadSettings, expected: Features | None = None) -> Source:
    """Open a path, a URL or an object. With `expected`, its features are put in that order."""
    if isinstance(data, str | os.PathLike | Location):
        source = _open_stored(locate(data, settings.storage_options), settings, expected)
    else:
        source = _open_object(data, settings, expected)
    if expected is not None:
        source.conform(expected)
    return source


def _open_stored(location: Location, settings: ReadSettings, expected: Features | None) -> Source:
    is_file = (entry := location.entry()) is not None and not entry.is_folder
    if is_file and location.name.lower().endswith(".npy"):
        return array_source(NpyArray(location), settings)
    if not is_file and (source := open_zarr(location, settings)) is not None:
        return source

    # Arrow and DuckDB are slow to import, so only a table loads them.
    listing = Listing.of(location)
    if listing.format == "parquet":
        from dpca.sources.parquet import open_parquet as open_table
    else:
        from dpca.sources.csv import open_csv as open_table
    table = open_table(listing, settings, expected)
    if listing.passed_over:
        table.notes.append(f"Passed over, as not {listing.format}: {listed(listing.passed_over)}")
    return table


def _open_object(data: Any, settings: ReadSettings, expected: Features | None) -> Source:
    library = type(data).__module__.partition(".")[0]
    if library == "xarray":
        return open_xarray(data, settings)
    if library == "zarr" and (source := open_zarr_object(data, settings)) is not None:
        return source
    if hasattr(data, "npartitions") and hasattr(data, "iloc"):
        raise InputError("A Dask DataFrame is not supported. Pass the path of its Parquet files.")
    if hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__"):
        from dpca.sources.frames import open_frame

        return open_frame(data, settings, expected)
    return array_source(in_memory(data), settings)
