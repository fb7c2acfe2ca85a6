"""An Iceberg table gives the rows that PyIceberg itself reads."""

from datetime import date, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import assert_fits, parquet, refused
from lakes import X, assert_published, batch, catalog, delete_by_position, delta_rows
from pyiceberg.transforms import BucketTransform, DayTransform
from pyiceberg.types import DoubleType, LongType, StringType

import dpca


def stamped(start, stop):
    times = [datetime(2026, 1, 1) + timedelta(hours=row) for row in range(start, stop)]
    return batch(start, stop, day=date(2026, 1, 1 + start // 100)).append_column("ts", [times])


@pytest.fixture
def table():
    made = catalog().create_table("lake.t", stamped(0, 1).schema)
    with made.update_spec() as spec:
        spec.add_identity("day")
    made.append(stamped(0, 100)), made.append(stamped(100, 200))
    return made


def live(table, **options):
    return table.scan(**options).to_arrow()


def files(table):
    return sorted(task.file.file_path for task in table.scan().plan_files())


def test_every_way_in_is_the_same_source(table, monkeypatch, cli):
    first = dpca.reduce(table.metadata_location, "out")
    assert_published(first, live(table))
    assert (first.format, first.run["source"]["version"]) == (
        "parquet",
        table.current_snapshot().snapshot_id,
    )
    assert Path("out/v1/scores.parquet/day=2026-01-02").is_dir()
    folder = table.location().removeprefix("file://")
    refused("Give its current metadata file", folder, "other")
    Path(folder, "metadata/version-hint.text").write_text(table.metadata_location.split("/")[-1])
    monkeypatch.setattr(
        "dpca.sources.tables.lake.iceberg.load_catalog", {"local": table.catalog}.get
    )
    for source, options in [(table, {}), (folder, {}), ("lake.t", {"catalog": "local"})]:
        assert not dpca.reduce(source, "out", **options).is_new
    refused("lake.absent in the catalog local", "lake.absent", "other", catalog="local")
    table.append(stamped(200, 300))
    appended = dpca.reduce(table, "out", refit="never")
    assert (appended.run["action"], appended.run["rows_read"]["scores"]) == ("append", 100)


def test_an_older_snapshot_and_one_that_has_expired(table):
    old = table.snapshots()[0]
    table.delete("id < 120")
    assert_fits(dpca.fit(table), X[120:200])
    assert_fits(dpca.fit(table, source_version=old.snapshot_id), X[:100])
    Path(old.manifest_list.removeprefix("file://")).unlink()
    refused("is gone.*expired", table, source_version=old.snapshot_id)
    refused("no snapshot 5", table, source_version=5)


def test_position_deletes(table, small_blocks):
    options = {"format": "delta", "refit": "never"}
    dpca.reduce(table, "out", **options)
    first, _ = files(table)
    delete_by_position(table, {first: [0, 7, 99]})
    delete_by_position(table, {first: [7, 8]})
    assert len(live(table)) == 196
    result = dpca.reduce(table, "out", **options)
    assert (result.run["rows_read"]["scores"], result.drift) == (96, None)
    assert_published(result, live(table), fitted=False)
    assert_published(dpca.reduce(table, "fresh"), live(table))


def test_equality_deletes_are_refused_by_name(table):
    delete_by_position(table, {files(table)[0]: [0]}, "EQUALITY_DELETES")
    refused("has equality deletes", table)


def test_columns_go_by_their_ids(table):
    with table.update_schema() as schema:
        schema.rename_column("f0", "swapped").rename_column("f1", "f0").delete_column("ts")
    with table.update_schema() as schema:
        schema.rename_column("swapped", "f1").add_column("ts", StringType())
    table.append(batch(200, 300, day=date(2026, 1, 3), ts="again"))
    result = dpca.reduce(table, "out", format="delta", columns="f0,f1,f2")
    assert_published(result, live(table))
    assert delta_rows("out/scores.delta").sort_by("id")["ts"].to_pylist()[199:201] == [
        None,
        "again",
    ]


def test_widened_columns_and_files_without_ids():
    narrow = pa.schema([("id", pa.int32()), *((f"f{j}", pa.float32()) for j in range(3))])
    table = catalog().create_table("lake.t", narrow)
    table.add_files([Path(parquet("a.parquet", batch(0, 50).cast(narrow))).resolve().as_uri()])
    with table.update_schema() as schema:
        schema.update_column("id", LongType()).rename_column("f2", "last")
        for name in ("f0", "f1"):
            schema.update_column(name, DoubleType())
    table.append(batch(50, 90).rename_columns({"f2": "last"}).cast(table.schema().as_arrow()))
    assert_published(dpca.reduce(table, "out"), live(table).rename_columns({"last": "f2"}))


@pytest.mark.parametrize("transform", [DayTransform(), BucketTransform(3)])
def test_hidden_partitions_and_a_spec_that_changed(table, transform):
    with table.update_spec() as spec:
        spec.remove_field("day").add_field("ts", transform, "hidden")
    table.append(stamped(200, 300))
    result = dpca.reduce(table, "out")
    assert_published(result, live(table))
    assert result.run["source"]["carried"] == ["id", "day", "ts"]


@pytest.mark.xdist_group("s3")
def test_on_s3_with_the_credentials_of_the_object(s3):
    names = {"access-key-id": "key", "secret-access-key": "secret", "endpoint": "endpoint_url"}
    access = {f"s3.{name}": s3.options[option] for name, option in names.items()}
    lake = catalog(warehouse=s3.url, **access, **{"s3.region": "us-east-1"})
    (table := lake.create_table("lake.t", stamped(0, 1).schema)).append(stamped(0, 100))
    assert_published(dpca.reduce(table, "out"), live(table))
    assert not dpca.reduce(table.metadata_location, "out", storage_options=s3.options).is_new
    assert s3.options["secret"] not in Path("out/v1/run.json").read_text()
