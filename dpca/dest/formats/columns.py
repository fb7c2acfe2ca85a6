"""Carried columns as each format needs them: Zarr keeps dates as CF numbers, Parquet as dates."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.sources.arrays import cf
from dpca.sources.arrays.coordinates import attributes_of, decoded_column

_SHOWN_CHARACTERS = 64
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def is_coded(column: pa.Field) -> bool:
    return cf.is_coded(attributes_of(column))


def to_zarr(column: pa.Field, table: pa.Table | None) -> tuple[Array, dict[str, Any]]:
    """The values of `column` in `table`, if there is one, and the attributes that explain them."""
    cells = pa.nulls(0, column.type) if table is None else table[column.name].combine_chunks()
    attributes = attributes_of(column)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("s"))
    kind = cells.type
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        timing = {"units": _UNITS[kind.unit], "dtype": f"timedelta64[{kind.unit}]"}
        if pa.types.is_timestamp(kind):
            timing = {
                "units": f"{timing['units']} since 1970-01-01",
                "calendar": "proleptic_gregorian",
            }
        return cells.cast(pa.int64()).fill_null(
            np.iinfo(np.int64).min
        ).to_numpy(), attributes | timing
    problem = None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        problem = f"nulls among its {kind} values" if cells.null_count else None
    elif isinstance(kind, pa.BaseExtensionType):
        problem = f"{kind.extension_name} values"
    elif not pa.types.is_floating(kind):
        try:
            cells = cells.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            problem = f"{kind} values"
    if problem is not None:
        raise InputError(
            f"Column {column.name!r} holds {problem}, which Zarr cannot store. Use "
            "`format='parquet'`, or choose the columns to carry with `keep`."
        )
    return cells.to_numpy(zero_copy_only=False), attributes


def to_parquet(column: pa.Field, table: pa.Table) -> tuple[pa.Field, Any]:
    return decoded_column(column, table[column.name])


def plain_cells(column: Any) -> list[Any]:
    """As numbers, or as short text."""
    is_time = pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type)
    cells = (column.cast(pa.string()) if is_time else column).to_pylist()
    if is_time:
        cells = [cell and re.sub(r"( 00:00:00)?(\.0+)?$", "", cell) for cell in cells]
    return [c if isinstance(c, int | float | None) else str(c)[:_SHOWN_CHARACTERS] for c in cells]
