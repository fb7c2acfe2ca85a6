"""Tables that the draws do not reach: other writers' habits, damage, and datasets' objects."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.feather
import pytest
from deltalake import write_deltalake
from helpers import assert_fits, columns, parquet, refused
from lakes import X, batch, catalog, commit
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyiceberg.types import LongType

import dpca


def test_arrow_columns_keep_their_own_dictionaries():
    labels = {"city": ["oslo", "rome"] * 5, "plan": ["paid"] * 5 + ["free"] * 5}
    coded = {name: pa.array(cells).dictionary_encode() for name, cells in labels.items()}
    pyarrow.feather.write_feather(pa.table(columns(X[:10], **coded)), "t.arrow")
    scores = dpca.reduce("t.arrow", "out", keep="plan").to_pandas()
    assert list(scores["plan"]) == labels["plan"]


def test_a_blanked_arrow_batch_is_refused():
    pyarrow.feather.write_feather(batch(0, 900), "t.arrow", chunksize=300)
    data = bytearray(Path("t.arrow").read_bytes())
    stream = pa.BufferReader(bytes(data))
    stream.seek(8)
    pa.ipc.read_message(stream)  # the schema
    pa.ipc.read_message(stream)
    header = stream.tell() + 8
    data[header : header + 200] = bytes(200)
    Path("t.arrow").write_bytes(data)
    refused("Cannot read t.arrow", "t.arrow")


def test_an_arrow_stream_needs_no_end_marker():
    table = batch(0, 30)
    with pa.ipc.new_stream("t.arrows", table.schema) as writer:
        writer.write(table)
    Path("t.arrows").write_bytes(Path("t.arrows").read_bytes()[:-8])
    assert_fits(dpca.fit("t.arrows"), X[:30])


def test_lists_of_categories_from_polars():
    tags = [["u"], ["v", "u"], [], None]
    frame = pl.DataFrame(columns(X[:4], tags=pl.Series(tags, dtype=pl.List(pl.Categorical))))
    frame.write_ipc("t.arrow")
    result = dpca.reduce("t.arrow", "out", components=1)
    assert pl.read_parquet(result.scores_path)["tags"].to_list() == tags


def test_a_table_of_many_text_columns_is_not_read_once_for_each():
    texts = {f"t{n}": ["a"] * 50 for n in range(1000)}
    path = Path(parquet("t.parquet", columns(X[:50], **texts)))
    dpca.plan(parquet("warm.parquet", columns(X)))
    before = psutil.Process().io_counters().read_chars
    dpca.plan(path)
    assert psutil.Process().io_counters().read_chars - before < 40 * path.stat().st_size


def test_a_delta_table_of_sparks_vectors():
    def field(name, kind):
        return {"name": name, "type": kind, "nullable": True, "metadata": {}}

    def array(kind):
        return {"type": "array", "elementType": kind, "containsNull": False}

    parts = [field("type", "byte"), field("size", "integer")]
    parts += [field("indices", array("integer")), field("values", array("double"))]
    vector = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}
    vector["sqlType"] = {"type": "struct", "fields": parts}
    kinds = [pa.int8(), pa.int32(), pa.list_(pa.int32()), pa.list_(pa.float64())]
    kind = pa.struct(zip([part["name"] for part in parts], kinds, strict=True))
    cells = pa.array([{"type": 1, "values": row} for row in X[:20].tolist()], kind)
    size = Path(parquet("t/0.parquet", {"features": cells})).stat().st_size
    schema = json.dumps({"type": "struct", "fields": [field("features", vector)]})
    table = {"id": "0", "format": {"provider": "parquet", "options": {}}, "schemaString": schema}
    file = {"path": "0.parquet", "size": size, "modificationTime": 1, "dataChange": True}
    commit(
        "t",
        {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}},
        {"metaData": table | {"partitionColumns": [], "configuration": {}}},
        {"add": file | {"partitionValues": {}}},
    )
    assert_fits(dpca.fit("t"), X[:20])


def test_a_delta_file_that_the_log_calls_empty_is_checked():
    for start in (0, 20):
        write_deltalake("t", batch(start, start + 20), mode="append")
    log = Path(f"t/_delta_log/{1:020}.json")
    log.write_text(log.read_text().replace('numRecords\\":20', 'numRecords\\":0'))
    refused("20 rows", "t")


def test_a_migrated_iceberg_file_keeps_its_key_when_the_spec_changes():
    table = catalog().create_table("lake.t", batch(0, 1, region="eu").schema)
    with table.update_spec() as spec:
        spec.add_identity("region")
    path = Path(parquet("hive/0.parquet", batch(0, 20))).resolve()
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=path.as_uri(),
        file_format=FileFormat.PARQUET,
        partition=Record("us"),
        record_count=20,
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = table.spec().spec_id
    mapping = table.schema().name_mapping.model_dump_json()
    with table.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": mapping})
        with transaction.update_snapshot().fast_append() as appending:
            appending.append_data_file(file)
    with table.update_spec() as spec:
        spec.remove_field("region")
    table.append(batch(20, 50, region="eu"))
    scores = dpca.reduce(table, "out").to_pandas().sort_values("id")
    assert list(scores.region) == ["us"] * 20 + ["eu"] * 30


def test_a_stale_version_hint_does_not_bring_rows_back():
    table = catalog().create_table("lake.t", batch(0, 1).schema)
    folder = Path(table.location().removeprefix("file://"))
    table.append(batch(0, 40))
    shutil.copy(
        table.metadata_location.removeprefix("file://"), folder / "metadata/v1.metadata.json"
    )
    table.delete("id < 10")
    shutil.copy(
        table.metadata_location.removeprefix("file://"), folder / "metadata/v2.metadata.json"
    )
    (folder / "metadata/version-hint.text").write_text("1")
    assert_fits(dpca.fit(folder), X[10:40])


def test_an_iceberg_default_in_a_warehouse_with_a_relative_path():
    table = catalog(warehouse="warehouse").create_table("lake.t", batch(0, 1).schema)
    table.append(batch(0, 20))
    with table.update_schema() as schema:
        schema.add_column("label", LongType(), default_value=7)
    assert list(dpca.reduce(table, "out").to_pandas().label) == [7] * 20


def test_the_objects_of_datasets():
    data = datasets.Dataset.from_dict({"embedding": X[:100]})
    assert_fits(dpca.PCA(2).fit(data).model_, X[:100])
    assert_fits(dpca.fit(data.select(range(90, 10, -2))), X[90:10:-2])
    halved = data.with_transform(lambda rows: {"embedding": np.array(rows["embedding"]) / 2})
    refused("transform", halved)
    with pytest.raises(dpca.InputError, match="train, test"):
        dpca.fit(datasets.DatasetDict(train=data, test=data))
