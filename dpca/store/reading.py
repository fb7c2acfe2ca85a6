"""Published scores, read back through the same readers as any source."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources import Features, Reader, Source
from dpca.sources.files import Listing
from dpca.sources.lazy import lazily, readers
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

        source = open_zarr(
            folder, ReadSettings(variable=result.stem, sample_dim="0"), None, result.rows
        )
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
    listing = Listing(folder, folder, "Parquet", tuple(files), ())
    table = open_parquet(listing, ReadSettings(columns=tuple(columns)), None)
    if result.stem == "scores":
        table.features = Features((model.n_components,), tuple(model.component_names))
    return table


def _values(reader: Reader) -> Array:
    return np.concatenate([batch.values.copy() for batch in reader.batches(carry=False)])


def lazy_rows(source: Source) -> Any:
    """The features of `source` as a Dask array."""
    return lazily(source, _values, len(source.features), source.dtype)


def to_frame(source: Source) -> Any:
    import pandas as pd
    import pyarrow as pa

    from dpca.store.columns import to_parquet

    batches = [
        replace(b, values=b.values.copy()) for r in readers(source) for b in r.batches(carry=True)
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
