"""Delta and Iceberg tables, written by their libraries. Those cannot yet delete by position."""

import base64
import json
import struct
import uuid
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from helpers import assert_fits, columns, rows
from numpy.testing import assert_allclose
from pyroaring import BitMap64

import dpca

X = rows(2000, 3)
FEATURES = ["f0", "f1", "f2"]
_BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def batch(start, stop, **others):
    ids = np.arange(start, stop)
    return pa.table(columns(X[ids], id=ids, **{name: [v] * len(ids) for name, v in others.items()}))


def delta_rows(path, version=None, **options):
    table = pa.table(DeltaTable(path, version, **options).scan())
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}  # views cannot be sorted
    return table.cast(pa.schema((f.name, plain.get(f.type, f.type)) for f in table.schema))


def assert_scores(scores, live, model):
    """For exactly the ids of the `live` rows."""
    scores, live = scores.sort_by("id"), live.sort_by("id")
    assert scores["id"].to_pylist() == live["id"].to_pylist()
    expected = model.transform(np.column_stack([live[name] for name in FEATURES]))
    assert_allclose(
        np.column_stack([scores[n] for n in model.component_names]), expected, atol=1e-9
    )


def assert_published(result, live, *, fitted=True):
    """As dpca reads it back and, if it is a Delta table, as deltalake does."""
    assert_scores(pa.table(result.to_pandas()), live, result.model)
    if result.format == "delta":
        assert_scores(delta_rows(result.scores_path), live, result.model)
    if fitted:
        assert_fits(result.model, np.column_stack([live[name] for name in FEATURES]))
    assert dpca.verify(result.path)


def commit(path, *actions):
    number = DeltaTable(path).version() + 1 if Path(path, "_delta_log").exists() else 0
    Path(path, "_delta_log").mkdir(parents=True, exist_ok=True)
    Path(path, f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def protocol(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


def last_action(path, kind, /, **having):
    commits = sorted(Path(path, "_delta_log").glob("*.json"))
    lines = (line for file in commits for line in file.read_text().splitlines())
    found = (json.loads(line).get(kind) for line in lines)
    return [action for action in found if action and action.items() >= having.items()][-1]


def _z85(data):
    return base64.b85encode(data, pad=True).translate(bytes.maketrans(_BASE85, _Z85)).decode()


def delete_by_vector(path, file, positions, storage="u"):
    """As Spark does. `positions` are all the dead rows of `file`."""
    data = struct.pack("<I", 1681511377) + BitMap64(positions).serialize()
    vector = {"storageType": storage, "sizeInBytes": len(data), "cardinality": len(set(positions))}
    if storage == "i":
        vector["pathOrInlineDv"] = _z85(data)
    else:
        stored = Path(path, f"ab/deletion_vector_{(name := uuid.uuid4())}.bin").resolve()
        stored.parent.mkdir(exist_ok=True)
        stored.write_bytes(b"\1" + len(data).to_bytes(4) + data + zlib.crc32(data).to_bytes(4))
        place = f"ab{_z85(name.bytes)}" if storage == "u" else stored.as_uri()
        vector |= {"pathOrInlineDv": place, "offset": 1}
    add = last_action(path, "add", path=file)
    remove = {"path": file, "dataChange": True, "deletionVector": add.get("deletionVector")}
    commit(
        path,
        {"commitInfo": {"operation": "DELETE"}},
        protocol("deletionVectors"),
        {"remove": remove},
        {"add": add | {"deletionVector": vector, "dataChange": True}},
    )


def delta_files(path):
    actions = pa.table(DeltaTable(path).get_add_actions())
    return actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])[
        "path"
    ].to_pylist()


def catalog(folder="warehouse", **properties):
    from pyiceberg.catalog.sql import SqlCatalog

    Path(folder).mkdir()
    place = Path(folder).resolve()
    properties = {"uri": f"sqlite:///{place}/catalog.db", "warehouse": place.as_uri(), **properties}
    (made := SqlCatalog("local", **properties)).create_namespace("lake")
    return made


def delete_by_position(table, positions, content="POSITION_DELETES"):
    """As Spark does, with PyIceberg's own manifest writers. `positions` are by data file."""
    from pyiceberg import manifest as m
    from pyiceberg.table.snapshots import Operation
    from pyiceberg.table.update.snapshot import _FastAppendFiles

    class DeleteManifest(m.ManifestWriterV2):
        def content(self):
            return m.ManifestContent.DELETES

        @property
        def _meta(self):
            return super()._meta | {"content": "deletes"}

    class Deleting(_FastAppendFiles):
        def _existing_manifests(self):
            output = self.new_manifest_output()
            with DeleteManifest(
                table.spec(), table.schema(), output, self.snapshot_id, "null"
            ) as out:
                out.add(
                    m.ManifestEntry.from_args(
                        status=1, snapshot_id=self.snapshot_id, data_file=file
                    )
                )
            return [*super()._existing_manifests(), out.to_manifest_file()]

    pairs = sorted((path, at) for path, places in positions.items() for at in places)
    ids = {"file_path": 2147483546, "pos": 2147483545}
    deletes = pa.table(list(map(list, zip(*pairs, strict=True))), names=list(ids))
    fields = [f.with_metadata({"PARQUET:field_id": str(ids[f.name])}) for f in deletes.schema]
    url = f"{table.location()}/data/{uuid.uuid4()}-deletes.parquet"
    with table.io.new_output(url).create() as stream:
        pq.write_table(deletes.cast(pa.schema(fields)), stream)
    partition = next(
        t.file.partition for t in table.scan().plan_files() if t.file.file_path in positions
    )
    file = m.DataFile.from_args(
        content=m.DataFileContent[content],
        file_path=url,
        file_format=m.FileFormat.PARQUET,
        partition=partition,
        record_count=len(pairs),
        file_size_in_bytes=len(table.io.new_input(url)),
    )
    with table.transaction() as transaction:
        Deleting(Operation.DELETE, transaction, table.io).commit()
