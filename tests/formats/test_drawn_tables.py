"""Each format of tables, as its real writer draws it, against what its real reader gives."""

import csv
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from deltalake import DeltaTable, write_deltalake
from drawing import KINDS, Read, draws
from helpers import oracle
from numpy.testing import assert_allclose
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import DoubleType, StringType

import dpca

pytestmark = pytest.mark.filterwarnings("ignore")
LAKE_KINDS = ["text", "flag", "bytes", "day", "time", "instant", "tags", "pair"]
LAKE_NUMBERS = ["f8", "f4", "i8", "i4", "decimal"]


def in_parts(draw, table, most=3):
    edges = sorted({0, len(table), *(draw.integer(2, len(table)) for _ in range(most - 1))})
    return [table[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@draws(40)
def test_parquet(draw):
    writer = draw.one("arrow", "arrow", "polars", "duckdb")
    table = draw.table(draw.integer(10, 90), numbers=None if writer == "arrow" else LAKE_NUMBERS)
    Path("t").mkdir()
    for number, part in enumerate(in_parts(draw, table)):
        path = f"t/{number}.parquet"
        if writer == "polars":
            pl.from_arrow(part).write_parquet(path, row_group_size=draw.integer(3, 50))
        elif writer == "duckdb":
            duckdb.from_arrow(part).write_parquet(path)
        else:
            pq.write_table(
                part,
                path,
                row_group_size=draw.integer(3, 50),
                compression=draw.one("none", "snappy", "zstd", "gzip"),
                use_dictionary=draw.chance(),
                data_page_version=draw.one("1.0", "2.0"),
                write_statistics=draw.chance(),
                write_page_checksum=draw.chance(),
                store_decimal_as_integer=draw.chance(),
            )
    Read(draw, "t").assert_table(pq.read_table("t"))


@draws(40)
def test_arrow(draw):
    table = draw.table(draw.integer(10, 90), kinds=[*KINDS, "category"])
    new = draw.one(pa.ipc.new_file, pa.ipc.new_stream, None)
    if new is None:
        pl.from_arrow(table).write_ipc("t.arrow", compression=draw.one("uncompressed", "lz4"))
    else:
        parts = in_parts(draw, table, 6)
        if new is pa.ipc.new_stream and "the_category" in table.schema.names:
            at = table.schema.get_field_index("the_category")  # each gets its own dictionary
            own = [part[at].cast(pa.string()).dictionary_encode() for part in parts]
            parts = [p.set_column(at, "the_category", c) for p, c in zip(parts, own, strict=True)]
        options = pa.ipc.IpcWriteOptions(
            compression=draw.one(None, "lz4", "zstd"), emit_dictionary_deltas=draw.chance()
        )
        with new("t.arrow", table.schema, options=options) as writer:
            for part in parts:
                writer.write_table(part)
                if draw.chance(0.2):
                    writer.write_batch(part.to_batches()[0].slice(0, 0))
    reader = pa.ipc.open_stream if new is pa.ipc.new_stream else pa.ipc.open_file
    Read(draw, "t.arrow").assert_table(reader("t.arrow").read_all())


@draws(40)
def test_csv(draw):
    table = draw.table(draw.integer(10, 90), kinds=["text"], numbers=["f8", "i8"])
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    frame["address"] = [
        f"192.168.{draw.integer(0, 255)}.{draw.integer(100, 255)}" for _ in frame.id
    ]
    delimiter, decimal = draw.one((",", "."), (";", "."), ("\t", "."), ("|", "."), (";", ","))
    writer = draw.one("pandas", "polars", "arrow") if decimal == "." else "pandas"
    if writer == "polars":
        style = draw.one("necessary", "non_numeric")
        pl.from_pandas(frame).write_csv("t.csv", separator=delimiter, quote_style=style)
    elif writer == "arrow":
        options = pyarrow.csv.WriteOptions(delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(frame), "t.csv", options)
    else:
        floats = [name for name in frame if frame[name].dtype.kind == "f"]
        frame.astype(dict.fromkeys(floats, float)).to_csv(
            "t.csv",
            sep=delimiter,
            decimal=decimal,
            index=False,
            quoting=draw.one(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
            lineterminator=draw.one("\n", "\r\n"),
            float_format=draw.one(None, "%.4f", "%.6e"),
            encoding=draw.one("utf-8", "utf-8-sig"),
        )
    options = {"sep": delimiter, "decimal": decimal, "float_precision": "round_trip"}
    stored = pd.read_csv("t.csv", dtype={"address": str}, **options)
    Read(draw, "t.csv").assert_table(pa.Table.from_pandas(stored))


def nights(draw, partition):
    """A table in a few parts, with a column `site` if that is to partition it."""
    table = draw.table(draw.integer(30, 90), kinds=LAKE_KINDS, numbers=LAKE_NUMBERS)
    if partition:
        sites = [draw.one("a b", "x=y/z", "é", "01", None) for _ in range(len(table))]
        table = table.append_column("site", pa.array(sites, pa.string()))
    return in_parts(draw, table)


@draws(20)
def test_delta(draw):
    partition = draw.one(None, "site")
    for part in nights(draw, partition):
        if draw.chance(0.3):
            part = part.append_column("note", pa.array(draw.words(len(part))))
        write_deltalake("t", part, mode="append", partition_by=partition, schema_mode="merge")
        table = DeltaTable("t")
        action = draw.one("nothing", "delete", "update", "compact", "checkpoint")
        if action == "delete":
            table.delete(f"id % 5 = {draw.integer(0, 4)}")
        elif action == "update":
            table.update({"f0": "f1"}, predicate="id % 3 = 0")
        elif action == "compact":
            table.optimize.compact()
        elif action == "checkpoint":
            table.create_checkpoint()
    version = draw.one(None, draw.integer(0, DeltaTable("t").version()))
    stored = pa.table(DeltaTable("t", version).scan())
    Read(draw, "t", source_version=version).assert_table(stored, by_id=True)


@draws(15)
def test_iceberg(draw):
    parts = nights(draw, partition=True)
    Path("lake").mkdir()
    catalog = SqlCatalog("c", uri="sqlite:///lake/c.db", warehouse=Path("lake").resolve().as_uri())
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", parts[0].schema)
    for number, part in enumerate(parts):
        if draw.chance():
            with table.update_spec() as spec:
                (spec.remove_field if table.spec().fields else spec.add_identity)("site")
        table.append(part)
        action = draw.one("nothing", "delete", "add")
        if action == "delete":
            table.delete(f"id < {2**60 + draw.integer(0, 9)}")
        elif action == "add":
            with table.update_schema() as schema:
                schema.add_column(f"note{number}", StringType())
                schema.add_column(f"f9{number}", DoubleType(), default_value=2.5)
    if draw.chance():
        with table.update_schema() as schema:
            schema.rename_column("f0", "f_renamed")
    Read(draw, table).assert_table(table.scan().to_arrow(), by_id=True)


def saved_every_way(frame, numbers):
    """Sources that all hold that table, each with the settings that it needs."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    frame.to_parquet("t.parquet", index=False)
    frame.to_feather("t.arrow")
    frame.to_csv("t.csv", index=False)
    frame.to_csv("continental.csv", index=False, sep=";", decimal=",")
    Path("r.csv").write_text(frame.to_csv(index=False, na_rep="NA"))
    write_deltalake("delta", table)
    yield from ("t.parquet", "t.arrow", "t.csv", "continental.csv", "r.csv", "delta")
    yield from (frame, table, pl.from_pandas(frame), pyarrow.dataset.dataset("t.parquet"))
    if len(numbers) == frame.shape[1] - 1:
        x = frame[numbers].to_numpy()
        np.save("x.npy", x)
        scipy.sparse.save_npz("x.npz", scipy.sparse.csc_array(x))
        field = xr.Dataset({"v": (("row", "feature"), x)})
        field.to_netcdf("x.nc")
        field.to_zarr("x.zarr", consolidated=False)
        yield from (x, scipy.sparse.csr_array(x), "x.npy", "x.npz", "x.nc", "x.zarr")


@draws(16)
def test_one_table_gives_one_model_in_every_format(draw):
    rows, numbers = draw.integer(30, 300), [f"x{at}" for at in range(draw.integer(3, 6))]
    x = draw.numbers((rows, len(numbers)), "f8") * (draw.random.random((rows, len(numbers))) < 0.7)
    x[:, 0] = np.abs(x[:, 0]) + 0.5
    missing = draw.one("error", "drop", "mean")
    if missing != "error":
        x[draw.random.random(rows) < 0.1, 1] = np.nan
    frame = pd.DataFrame(x, columns=numbers)
    counter = draw.one(np.arange(rows) + 1, draw.random.permutation(rows), np.arange(rows) * 3 // 2)
    frame.insert(draw.integer(0, len(numbers)), "case", counter)
    options = {"missing": missing, "components": 2}
    options |= draw.one({}, {"standardize": True}, {"log1p": True}, {"normalize_total": 10})
    if draw.chance(0.3) and missing != "mean":
        options = {"missing": missing, "components": 2, "cosine": True}
    elif draw.chance():
        levels = ["DE", "FR", "None", *([None] if missing != "error" else [])]
        frame["country"] = [draw.one(*levels, "DE", "FR") for _ in range(rows)]
        options["categorical"] = "country"
    first, *others = (dpca.fit(source, **options) for source in saved_every_way(frame, numbers))
    assert first.feature_names[: len(numbers)] == tuple(numbers)
    for model in others:
        assert (model.n_samples, model.n_features) == (first.n_samples, first.n_features)
        assert model.feature_names in (None, first.feature_names)
        assert_allclose(model.explained_variance, first.explained_variance, rtol=1e-9)
        assert_allclose(model.components, first.components, atol=1e-7)
    if options.keys() == {"missing", "components"} and missing != "mean":
        complete = x[~np.isnan(x).any(axis=1)]
        assert_allclose(first.explained_variance, oracle(complete).variances[:2])
