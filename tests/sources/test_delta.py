"""A Delta table gives the rows that deltalake itself reads, and only tonight's are fitted."""

import json
import os
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, convert_to_deltalake, write_deltalake
from helpers import assert_fits, columns, lists, parquet, refused
from lakes import (
    X,
    assert_published,
    batch,
    commit,
    delete_by_vector,
    delta_files,
    delta_rows,
    last_action,
    protocol,
)

import dpca


def days(count=3, rows=100, path="t", first=0, **options):
    for day in range(first, first + count):
        table = batch(day * rows, (day + 1) * rows, day=day)
        write_deltalake(path, table, mode="append", partition_by="day", **options)
    return path


def test_appends_deletes_and_a_checkpoint(cli):
    (table := DeltaTable(days())).delete("id % 7 = 0")
    table.create_checkpoint()
    for old in sorted(Path("t/_delta_log").glob("*.json"))[:-1]:
        old.unlink()
    days(1, first=3)
    said = cli("reduce", "t", "out", "--components", 2)
    assert "Delta table, at version 4." in said.err
    assert "polars.read_delta('out/scores.delta')" in said.out
    assert_published(result := dpca.open("out"), delta_rows("t"))
    assert (result.run["source"]["version"], result.model.feature_names) == (4, ("f0", "f1", "f2"))
    refused("no version 1. Its log has 3 to 4", "t", "other", source_version=1)


def test_an_older_version_an_object_and_a_vacuum():
    (table := DeltaTable(days())).delete("id < 150")
    assert_fits(dpca.fit("t", source_version=2), X[:300])
    assert_fits(dpca.fit(DeltaTable("t", 1)), X[:200])
    dpca.reduce("t", "out")
    assert not dpca.reduce(table, "out").is_new
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    refused("is gone, although version 2 of t needs it.*vacuumed", "t", "old", source_version=2)
    refused("no version 99", "t", "old", source_version=99)
    refused(
        "not a Delta or Iceberg table", parquet("p.parquet", batch(0, 9)), "old", source_version=0
    )


@pytest.mark.parametrize("storage", ["u", "i", "p"])
@pytest.mark.parametrize("output", ["delta", "zarr"])
def test_deletion_vectors(small_blocks, storage, output):
    first, second, third = delta_files(days())
    delete_by_vector("t", first, [0, 1, 2, 50, 99], storage)
    delete_by_vector("t", second, range(100), storage)
    delete_by_vector("t", third, range(10, 90), storage)
    live = delta_rows("t")
    assert len(live) == 115
    assert_published(dpca.reduce("t", "out", format=output), live)


def test_a_damaged_or_lost_deletion_vector():
    delete_by_vector("t", delta_files(days())[0], [3])
    (file,) = Path("t/ab").iterdir()
    file.write_bytes(file.read_bytes()[:-6] + b"\4\0" + file.read_bytes()[-4:])
    refused("deletion vector .* is damaged", "t")
    file.unlink()
    refused("deletion_vector_.* is gone", "t")


def test_a_bad_value_is_placed_in_its_file_whatever_was_deleted():
    write_deltalake("t", batch(0, 9).set_column(1, "f0", [[1.0] * 7 + [np.inf, 2]]))
    delete_by_vector("t", delta_files("t")[0], [0, 5])
    refused("inf at row 7 of t/part-", "t")


def test_a_writer_may_go_on_meanwhile():
    from helpers import Midway

    from dpca.monitor import watched_by

    live = delta_rows(days())
    with watched_by(Midway(Summarizing=lambda: DeltaTable(days(1, first=3)).delete("id < 150"))):
        assert_published(dpca.reduce("t", "out"), live)


def test_only_files_that_were_added_or_lost_rows_are_fitted(monkeypatch):
    monkeypatch.setattr("dpca.engine.checkpoints.SavedNodes._deserves", lambda *_: True)
    dpca.reduce(days(6), "out")
    delete_by_vector("t", delta_files("t")[1], [4, 5])
    days(1, first=6)
    result = dpca.reduce("t", "out")
    assert result.run["rows_read"]["fit"] == 98 + 100
    assert_published(result, delta_rows("t"))


@pytest.mark.parametrize("output", ["delta", "parquet"])
def test_compacting_and_deleting_raise_no_alarm_but_hide_none(output):
    def write(start, shop, shift=0):
        table = batch(start, start + 200, shop=shop)
        table = table.set_column(2, "f0", [X[start : start + 200, 0] + shift])
        write_deltalake("t", table, mode="append", partition_by="shop")

    for start, shop, shift in [(0, "a", 0), (200, "b", 9), (400, "b", 9), (600, "c", 0)]:
        write(start, shop, shift)
    options = {"refit": "never", "format": output}
    dpca.reduce("t", "out", **options)
    assert DeltaTable("t").optimize.compact()["numFilesRemoved"] == 2
    DeltaTable("t").delete("id = 7")
    result = dpca.reduce("t", "out", **options)
    assert result.drift is None
    assert_published(result, delta_rows("t"), fitted=False)
    write(800, "c", 500)
    DeltaTable("t").optimize.compact()
    assert (
        dpca.reduce("t", "out", **options).drift.items() >= {"drifted": True, "rows": 400}.items()
    )


@pytest.mark.parametrize(
    "values",
    [
        ["a/b c%=é", None],
        [date(2026, 1, 2), date(1, 1, 1)],
        [datetime(2026, 1, 2, 3, 4, 5, 6, UTC), None],
        [datetime(2026, 1, 2, 3), datetime(2027, 1, 1)],
        [True, False],
        [Decimal("1.50"), Decimal("-2.25")],
        [-3, None],
    ],
)
def test_partition_values_keep_their_types(values):
    table = batch(0, 40).append_column("the key", pa.array(values * 20))
    write_deltalake("t", table, partition_by="the key")
    dpca.reduce("t", "out")
    assert DeltaTable("out/scores.delta").metadata().partition_columns == ["the key"]
    assert delta_rows("out/scores.delta").sort_by("id")["the key"].to_pylist() == values * 20
    opened = pa.table(dpca.open("out").to_pandas()).sort_by("id")
    assert opened["the key"].to_pylist() == values * 20


def test_a_table_that_was_made_again_is_another():
    def make(shift):
        shutil.rmtree("a[1]", ignore_errors=True)
        parquet("a[1]/part-0.parquet", columns(X + shift), compression="none")
        convert_to_deltalake("a[1]")
        return "a[1]"

    dpca.reduce(make(0), "out")
    assert dpca.reduce(make(50), "out", refit="never").drift["drifted"]
    assert_fits(dpca.PCA(2).fit(DeltaTable("a[1]")).model_, X)


def field(name, kind, number):
    mapping = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": mapping}


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_that_were_renamed_dropped_added_and_widened(mode):
    def stored(number, values, kind=None):
        values, name = pa.array(values, kind), f"c{number}" if mode == "name" else f"any{number}"
        return pa.field(name, values.type, metadata={"PARQUET:field_id": str(number)}), values

    def file(name, *stored):
        fields, values = zip(*stored, strict=True)
        parquet(f"t/{name}", pa.table(list(values), pa.schema(fields)))
        add = {"path": name, "size": os.path.getsize(f"t/{name}"), "modificationTime": 1}
        return {"add": add | {"partitionValues": {"c9": "7"}, "dataChange": True}}

    x, inner = X[:40].astype("f4").astype(float), stored(7, list(range(20)))
    places = pa.StructArray.from_arrays([inner[1]], fields=[inner[0]])
    struct = {"type": "struct", "fields": [field("floor", "long", 7), field("room", "long", 8)]}
    fields = [("id", "long", 1), ("f0", "double", 2), ("f1", "double", 4), ("note", "string", 5)]
    fields += [("place", struct, 6), ("day", "integer", 9)]
    metadata = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [field(*f) for f in fields]}),
        "partitionColumns": ["day"],
        "configuration": {"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "9"},
    }
    old = [stored(1, range(20), "int32"), stored(4, x[:20, 1], "float32"), stored(2, x[:20, 0])]
    new = [stored(1, range(20, 40)), stored(2, x[20:, 0]), stored(4, x[20:, 1])]
    commit(
        "t",
        protocol("columnMapping", "typeWidening"),
        {"metaData": metadata},
        file("a.parquet", *old, stored(3, ["dropped"] * 20), stored(6, places)),
        file("b.parquet", *new, stored(5, ["new"] * 20)),
    )
    assert_fits(dpca.reduce("t", "out").model, x[:, :2])
    scores = delta_rows("out/scores.delta").sort_by("id").select(["id", "note", "place", "day"])
    assert scores.to_pylist()[19:21] == [
        {"id": 19, "note": None, "place": {"floor": 19, "room": None}, "day": 7},
        {"id": 20, "note": "new", "place": None, "day": 7},
    ]


def test_a_vector_column_that_was_added_is_missing_in_older_rows():
    write_deltalake("t", pa.table({"id": range(10)}))
    table = pa.table({"id": range(10, 60), "v": lists(X[:50].astype("f4"))})
    write_deltalake("t", table, mode="append", schema_mode="merge")
    refused(r"missing .* at row 0 of t/part.*, column 'v\[0\]'", "t")
    assert_fits(dpca.reduce("t", "out", missing="drop").model, X[:50].astype("f4"))


def test_what_cannot_be_honoured_is_named():
    days()
    refused("Give the table's own folder", "t/day=1")
    commit("t", protocol("futureFeature"), {"metaData": last_action("t", "metaData")})
    refused("futureFeature", "t")


def test_a_missing_library_is_named(monkeypatch):
    import sys

    from dpca.sources.formats import _imported

    days()
    _imported.cache_clear()
    monkeypatch.delitem(sys.modules, "dpca.sources.tables.lake.delta", raising=False)
    monkeypatch.setitem(sys.modules, "pyroaring", None)
    refused(r"pip install '.\[delta\]'", "t")
