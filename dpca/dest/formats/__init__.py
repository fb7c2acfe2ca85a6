"""The table of output formats. Each is imported only when it is used."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name

from dpca.dest.formats.base import OutputFormat

_FORMATS = {
    "zarr": "zarr:ZarrFormat",
    "parquet": "parquet:ParquetFormat",
    "delta": "delta:DeltaFormat",
}
"""Each name must be in `settings.FormatName` too."""


@cache
def output_format(name: str) -> OutputFormat:
    """Give the format of that name."""
    found: OutputFormat = resolve_name(f"{__name__}.{_FORMATS[name]}")()
    return found
