"""Published scores, read back through the same readers as any source."""

from __future__ import annotations

import uuid
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.planner.plan import PIECE_BYTES
from dpca.settings import ReadSettings
from dpca.sources import Features, Reader, Source
from dpca.sources.files import Listing
from dpca.storage import Entry

if TYPE_CHECKING:
    from dpca.store.result import Result


def values_source(result: Result) -> Source:
    """The rows that the commit covers, whatever an append is adding just now."""
    folder, stored = result.values_location, result.run["scores"]
    present = {entry.name: entry for entry in folder.files()}
    prefix = f"{folder.name}/"
    names = [
        name.removeprefix(prefix) for name in result.manifest["files"] if name.startswith(prefix)
    ]
    if lost := [name for name in names if name not in present]:
        raise InputError(f"{folder / lost[0]} is missing. Restore it, or run the job again.")
    if result.format == "zarr":
        from dpca.sources.zarr import open_zarr

        source = open_zarr(folder, ReadSettings(variable=result.stem), result.rows)
        assert source is not None
        return source

    from dpca.sources.parquet import open_parquet

    def first_row(file: Entry) -> int:
        return int(file.name.rpartition("part-")[2].removesuffix(".parquet"))

    files = sorted(
        (present[n] for n in names if first_row(present[n]) < result.rows), key=first_row
    )
    model = result.model
    columns = model.component_names if result.stem == "scores" else list(model.features.by_column())
    columns = [stored["vector_column"]] if stored["vector_column"] else columns
    listing = Listing(folder, folder, "parquet", tuple(files), ())
    table = open_parquet(listing, ReadSettings(columns=tuple(columns)), None)
    if result.stem == "scores":
        table.features = Features((model.n_components,), tuple(model.component_names))
    return table


def _readers(source: Source) -> list[tuple[int, Reader]]:
    """One for each few stored chunks or each file, with its number of rows."""
    chunk_rows = source.layout.chunk_rows
    step = chunk_rows * max(1, PIECE_BYTES // (chunk_rows * source.layout.row_bytes))
    starts = [file[0] for file in source.layout.groups or ()] or range(0, source.rows, step)
    return [(b - a, source.reader(a, b, b - a)) for a, b in pairwise([*starts, source.rows])]


def _values(reader: Reader) -> Array:
    return np.concatenate([batch.values.copy() for batch in reader.batches(carry=False)])


def lazy_rows(source: Source) -> Any:
    """The features of `source` as a Dask array."""
    import dask.array as da
    from dask.task_spec import Task

    rows, readers = zip(*_readers(source), strict=True)
    name = f"dpca-{source.fingerprint or uuid.uuid4().hex}"
    graph = {(name, i, 0): Task((name, i, 0), _values, reader) for i, reader in enumerate(readers)}
    return da.Array(
        graph, name, (rows, (len(source.features),)), meta=np.zeros((0, 0), source.dtype)
    )


def to_frame(source: Source) -> Any:
    import pandas as pd
    import pyarrow as pa

    from dpca.store.columns import to_parquet

    batches = [
        replace(b, values=b.values.copy())
        for _, r in _readers(source)
        for b in r.batches(carry=True)
    ]
    scores = pd.DataFrame(
        np.concatenate([b.values for b in batches]), columns=source.features.names
    )
    if source.carried is None:
        return scores
    table = pa.concat_tables([batch.carried for batch in batches])
    fields, columns = zip(*(to_parquet(column, table) for column in source.carried), strict=True)
    carried = pa.Table.from_arrays(
        columns, schema=pa.schema(fields, source.carried.metadata)
    ).to_pandas()
    return pd.concat([carried, scores.set_axis(carried.index)], axis=1)
