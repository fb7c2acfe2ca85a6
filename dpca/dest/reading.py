"""Published scores, read back through the same readers as any source."""

from __future__ import annotations

import base64
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dpca.dest.records import Manifest, ScoresRecord
from dpca.errors import InputError
from dpca.fs import Entry, Location
from dpca.linalg import Array
from dpca.model import Projection
from dpca.model.quantize import MISSING_INT8
from dpca.settings import ReadSettings
from dpca.sources import Reader, Source
from dpca.sources.files import Format, Listing
from dpca.sources.lazy import lazily, readers

_SPREAD_BLOCKS = 32


def open_values(
    folder: Location, stored: ScoresRecord, manifest: Manifest, rows: int, model: Projection
) -> Source:
    """The first `rows` rows of the results in `folder`."""
    present = {entry.name: entry for entry in folder.files()}
    prefix = f"{folder.name}/"
    names = [name.removeprefix(prefix) for name in manifest.files if name.startswith(prefix)]
    if lost := [name for name in names if name not in present]:
        raise InputError(f"{folder / lost[0]} is missing. Restore it, or run the job again.")
    if stored.format == "zarr":
        from dpca.sources.arrays.zarr import open_published

        array = open_published(folder, stored.name, rows)
        return array if stored.name == "scores" else replace(array, features=model.inputs)

    from dpca.sources.tables.parquet import open_parquet

    def first_row(file: Entry) -> int:
        return int(file.name.rpartition("part-")[2].removesuffix(".parquet"))

    if stored.format == "delta":
        covered = (piece.files for piece in manifest.pieces if piece.since <= rows)
        files = [present[name.removeprefix(prefix)] for names in covered for name in names]
    else:
        files = sorted((present[n] for n in names if first_row(present[n]) < rows), key=first_row)
    scores = model.score_features()
    features = scores if stored.name == "scores" else model.inputs
    columns = (stored.vector_column,) if stored.vector_column else tuple(features.by_column())
    listing = Listing(folder, folder, Format("Parquet", ""), tuple(files), ())
    table = open_parquet(listing, ReadSettings(columns=columns), None)
    if table.rows != rows:
        raise InputError(f"{folder} has {table.rows:,} rows of {rows:,}. Run dpca verify on it.")
    return _with_key_types(replace(table, features=scores) if features is scores else table)


def _with_key_types(table: Source) -> Source:
    import pyarrow as pa

    from dpca.dest.formats.parquet import KEY_TYPES

    if table.carried is None or (stored := table.metadata.get(KEY_TYPES)) is None:
        return table
    keys = {key.name: key for key in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))}
    fields = [keys.get(field.name, field) for field in table.carried]
    return replace(table, carried=pa.schema(fields, table.carried.metadata))


def _values(dtype: np.dtype[Any], reader: Reader, rows: range) -> Array:
    values = np.concatenate([batch.values.copy() for batch in reader.batches(carry=False)])
    if dtype == np.int8:  # a null has made them floats
        values = np.nan_to_num(values, nan=MISSING_INT8)
    return values.astype(dtype, copy=False)


def lazy_rows(source: Source) -> Any:
    """The features of `source` as a Dask array."""
    return lazily(source, partial(_values, source.dtype), len(source.features), source.dtype)


def spread(source: Source, most: int) -> tuple[list[int], Array, dict[str, list[Any]]]:
    """The numbers, values and carried cells of up to `most` complete rows, from a few blocks."""
    import pyarrow as pa

    from dpca.dest.formats.columns import plain_cells, to_parquet

    every = list(readers(source))
    numbers = []
    values = []
    tables = []
    chosen = [every[at] for at in _evenly(len(every), _SPREAD_BLOCKS)]
    step = max(1, source.rows * len(chosen) / len(every) / most)
    for batch in (batch for reader in chosen for batch in reader.batches(carry=True)):
        rows = np.flatnonzero(~np.isnan(batch.values[:, 0]))
        if source.dtype == np.int8:
            rows = rows[batch.values[rows, 0] != MISSING_INT8]
        # At random, since rows in a cycle would defeat a stride.
        rows = rows[np.random.default_rng(batch.start).random(len(rows)) * step < 1]
        numbers += (batch.start + rows).tolist()
        values.append(batch.values[rows].astype(source.dtype))
        tables += [] if batch.carried is None else [batch.carried.take(rows)]
    carried = {
        column.name: plain_cells(to_parquet(column, pa.concat_tables(tables))[1])
        for column in source.carried or ()
        if not pa.types.is_nested(column.type)
    }
    gapless = {name: [None if c != c else c for c in cells] for name, cells in carried.items()}
    return numbers, np.concatenate(values), gapless


def _evenly(count: int, most: int) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, most).round().astype(int).tolist()))


def to_frame(source: Source) -> Any:
    import pandas as pd
    import pyarrow as pa

    from dpca.dest.formats.columns import to_parquet

    batches = [
        replace(b, values=b.values.copy()) for r in readers(source) for b in r.batches(carry=True)
    ]
    scores = pd.DataFrame(
        np.concatenate([b.values for b in batches]), columns=source.features.names
    )
    if source.dtype == np.int8:
        scores = scores.mask(scores == MISSING_INT8)
    if source.carried is None:
        return scores
    table = pa.concat_tables([batch.carried for batch in batches])
    fields, columns = zip(*(to_parquet(column, table) for column in source.carried), strict=True)
    table = pa.Table.from_arrays(columns, schema=pa.schema(fields, source.carried.metadata))
    carried = table.to_pandas()
    for name in carried.columns.intersection(table.schema.names):
        # Arrow makes floats of integers that have gaps, which would round long ids.
        is_widened = pa.types.is_integer(table[name].type) and carried[name].dtype == float
        if is_widened and carried[name].abs().max() >= 2**53:
            carried[name] = pd.array(table[name].to_pylist())
    return pd.concat([carried, scores.set_axis(carried.index)], axis=1)
