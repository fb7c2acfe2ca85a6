"""Carried columns as each format needs them: Zarr keeps dates as CF numbers, Parquet as dates."""

from __future__ import annotations

import math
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
    """Tell whether a column holds CF numbers, which stand for times or are packed."""
    return cf.is_coded(attributes_of(column))


def to_zarr(column: pa.Field, table: pa.Table | None) -> tuple[Array, dict[str, Any]]:
    """Give the values of `column` in `table`, or none without one, and their attributes."""
    cells = pa.nulls(0, column.type) if table is None else table[column.name].combine_chunks()
    attributes = attributes_of(column)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("s"))
    kind = cells.type
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        numbers = cells.cast(pa.int64()).fill_null(np.iinfo(np.int64).min)
        return numbers.to_numpy(), attributes | _time_attributes(kind)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if cells.null_count:
            raise _not_for_zarr(column, f"nulls among its {kind} values")
    elif isinstance(kind, pa.BaseExtensionType):
        raise _not_for_zarr(column, f"{kind.extension_name} values")
    elif not pa.types.is_floating(kind):
        try:
            cells = cells.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            raise _not_for_zarr(column, f"{kind} values") from None
    return cells.to_numpy(zero_copy_only=False), attributes


def _time_attributes(kind: pa.DataType) -> dict[str, str]:
    unit = _UNITS[kind.unit]
    if pa.types.is_timestamp(kind):
        return {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return {"units": unit, "dtype": f"timedelta64[{kind.unit}]"}


def _not_for_zarr(column: pa.Field, contents: str) -> InputError:
    return InputError(
        f"Column {column.name!r} holds {contents}, which Zarr cannot store. Use "
        "`format='parquet'`, or choose the columns to carry with `keep`."
    )


def to_parquet(column: pa.Field, table: pa.Table) -> tuple[pa.Field, Any]:
    """Give the field and the cells of `column` in `table`, with any CF numbers decoded."""
    return decoded_column(column, table[column.name])


def plain_cells(column: Any) -> list[Any]:
    """Give the cells of a column as numbers, or as short text."""
    is_time = pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type)
    cells = (column.cast(pa.string()) if is_time else column).to_pylist()
    if is_time:
        cells = [cell and re.sub(r"( 00:00:00)?(\.0+)?$", "", cell) for cell in cells]
    return [c if isinstance(c, int | float | None) else str(c)[:_SHOWN_CHARACTERS] for c in cells]


def nan_as_none(cells: list[Any]) -> list[Any]:
    """Put None in place of NaN, which JSON does not have."""
    return [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
