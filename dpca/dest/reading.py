"""Published results as users want them: lazy, as a frame, or as a sample for a plot."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.model.quantize import MISSING_INT8
from dpca.sources import Reader, Source
from dpca.sources.lazy import lazily, readers

_SAMPLED_BLOCKS = 32


def _values(dtype: np.dtype[Any], reader: Reader, rows: range) -> Array:
    """Read the values of one block."""
    values = np.concatenate([batch.values.copy() for batch in reader.batches(carry=False)])
    if dtype == np.int8:  # a null has made them floats
        values = np.nan_to_num(values, nan=MISSING_INT8)
    return values.astype(dtype, copy=False)


def lazy_rows(source: Source) -> Any:
    """Give the features of `source` as a Dask array."""
    return lazily(source, partial(_values, source.dtype), len(source.features), source.dtype)


def sample_rows(source: Source, most: int) -> tuple[list[int], Array, dict[str, list[Any]]]:
    """Give the numbers, values and carried cells of about `most` rows, from a few blocks."""
    import pyarrow as pa

    from dpca.dest.formats.columns import nan_as_none, plain_cells, to_parquet

    every = list(readers(source))
    numbers = []
    values = []
    tables = []
    chosen = [every[at] for at in _evenly(len(every), _SAMPLED_BLOCKS)]
    step = max(1, source.rows * len(chosen) / len(every) / most)
    for batch in (batch for reader in chosen for batch in reader.batches(carry=True)):
        rows = np.flatnonzero(~np.isnan(batch.values[:, 0]))
        if source.dtype == np.int8:
            rows = rows[batch.values[rows, 0] != MISSING_INT8]
        # At random, since rows in a cycle would defeat a stride.
        rows = rows[np.random.default_rng(batch.start).random(len(rows)) * step < 1]
        numbers += (batch.start + rows).tolist()
        values.append(batch.values[rows].astype(source.dtype))
        if batch.carried is not None:
            tables.append(batch.carried.take(rows))
    carried = {
        column.name: plain_cells(to_parquet(column, pa.concat_tables(tables))[1])
        for column in source.carried or ()
        if not pa.types.is_nested(column.type)
    }
    return numbers, np.concatenate(values), {name: nan_as_none(carried[name]) for name in carried}


def _evenly(count: int, most: int) -> list[int]:
    """Choose at most `most` of the numbers below `count`, evenly spaced."""
    return sorted(set(np.linspace(0, count - 1, most).round().astype(int).tolist()))


def to_frame(source: Source) -> Any:
    """Give the carried columns and the values as one pandas frame."""
    import pandas as pd
    import pyarrow as pa

    from dpca.dest.formats.columns import to_parquet

    values = []
    tables = []
    for reader in readers(source):
        for batch in reader.batches(carry=True):
            values.append(batch.values.copy())  # the next batch overwrites them
            tables.append(batch.carried)
    scores = pd.DataFrame(np.concatenate(values), columns=source.features.names)
    if source.dtype == np.int8:
        scores = scores.mask(scores == MISSING_INT8)
    if source.carried is None:
        return scores
    table = pa.concat_tables(tables)
    fields, columns = zip(*(to_parquet(column, table) for column in source.carried), strict=True)
    table = pa.Table.from_arrays(columns, schema=pa.schema(fields, source.carried.metadata))
    carried = table.to_pandas()
    for name in carried.columns.intersection(table.schema.names):
        # Arrow makes floats of integers that have gaps, which would round long ids.
        is_widened = pa.types.is_integer(table[name].type) and carried[name].dtype == float
        if is_widened and carried[name].abs().max() >= 2**53:
            carried[name] = pd.array(table[name].to_pylist())
    return pd.concat([carried, scores.set_axis(carried.index)], axis=1)
