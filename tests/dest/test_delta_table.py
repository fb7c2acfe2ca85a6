"""A DEST's Delta table holds one model's scores, for each live row once, whatever happens."""

import itertools
import json
import shutil
from datetime import datetime, time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from crashing import STRIDE, killed_at, stalled_at
from deltalake import DeltaTable, TableFeatures, write_deltalake
from helpers import append, lists, ocean, parquet, refused, store
from lakes import (
    X,
    assert_published,
    assert_scores,
    batch,
    delete_by_vector,
    delta_files,
    delta_rows,
)
from numpy.testing import assert_allclose

import dpca
from dpca.dest import locks

TABLE = "out/scores.delta"


def add_day(day, path="t", **options):
    table = batch(100 * day, 100 * day + 100, day=day)
    write_deltalake(path, table, mode="append", partition_by="day", **options)
    return path


def stored_files():
    return {str(path.relative_to(TABLE)) for path in Path(TABLE).glob("day=*/*")}


def test_each_publication_is_one_commit_that_names_its_model():
    add_day(0), add_day(1)
    first = dpca.reduce("t", "out", components=3)
    appended = dpca.reduce(add_day(2), "out", refit="never")
    assert (appended.version, appended.run["rows_read"]["scores"]) == ("v1", 100)
    refitted = dpca.reduce("t", "out", components=1)
    assert_published(refitted, delta_rows("t"))
    table = DeltaTable(TABLE)
    commits = [
        (c["operationParameters"]["mode"], c["dpca.model"], c["dpca.version"])
        for c in table.history()
    ]
    old, new = ("Append", first.model.id, "v1"), ("Overwrite", refitted.model.id, "v2")
    assert commits == [new, old, old]
    assert table.schema().fields[1].metadata == {
        "dpca.model": refitted.model.id,
        "dpca.version": "v2",
    }
    assert pl.read_delta(TABLE).columns == ["id", "pc1", "day"]
    assert_scores(pl.read_delta(TABLE, version=1).to_arrow(), delta_rows("t"), first.model)
    assert dpca.open("out", "v1").scores.shape == (300, 3)
    assert dpca.verify("out/v1")
    assert not dpca.reduce("t", "out", components=1).is_new
    assert DeltaTable(TABLE).version() == 2


def test_plain_parquet_names_its_model_too():
    result = dpca.reduce(add_day(0), "out", format="parquet")
    (file,) = Path("out/v1/scores.parquet").glob("*/*")
    assert pq.read_schema(file).metadata[b"dpca.model"].decode() == result.model.id


def test_a_change_rewrites_the_scores_of_its_files_only():
    for day in range(5):
        add_day(day)
    dpca.reduce("t", "out")
    before, table = stored_files(), DeltaTable("t")
    table.delete("day = 0")
    result = dpca.reduce("t", "out", refit="never", keep_versions=2)
    assert (result.version, result.run["rows_read"]["scores"], stored_files()) == ("v2", 0, before)
    assert min(row["row"] for row in result.run["worst_rows"]["t_squared"]) >= 0
    for row in result.run["worst_rows"]["t_squared"]:
        assert row["row"] + 100 == row["carried"]["id"]
    table.update({"f0": "f0 + 1"}, predicate="id = 250")
    delete_by_vector("t", next(file for file in delta_files("t") if "day=4" in file), [0])
    result = dpca.reduce("t", "out", refit="never", keep_versions=1)
    assert (result.run["rows_read"]["scores"], result.drift["rows"]) == (199, 100)
    assert {name[:5] for name in before & stored_files()} == {"day=1", "day=3"}
    assert len(stored_files()) == 4
    assert not Path(TABLE, "day=0").exists()
    assert_published(result, delta_rows("t"), fitted=False)


def test_the_counts_of_missing_rows_follow_the_files():
    write_deltalake(
        "t", batch(0, 50, day=0).set_column(2, "f0", [[None, *X[1:50, 0]]]), partition_by="day"
    )
    options = {"missing": "drop", "refit": "never"}
    assert dpca.reduce(add_day(1), "out", **options).run["missing"]["rows_dropped"] == 1
    assert dpca.reduce(add_day(2), "out", **options).run["missing"]["values"] == 1
    DeltaTable("t").delete("day = 0")
    assert dpca.reduce("t", "out", **options).run["missing"]["rows_dropped"] == 0


def test_an_array_gets_row_numbers(small_blocks):
    first = dpca.reduce(store(X[:120]), "out", format="delta", vector_column="v")
    append("x.zarr", X[120:200])
    result = dpca.reduce("x.zarr", "out", format="delta", vector_column="v", refit="never")
    assert (result.version, result.run["rows_read"]["scores"]) == ("v1", 80)
    scores = pl.read_delta(TABLE).sort("row")
    assert scores["row"].to_list() == list(range(200))
    for found in (scores["v"].to_list(), result.scores):
        assert_allclose(found, first.model.transform(X[:200]), atol=1e-12)
    refused_to_switch = pytest.raises(dpca.InputError, match="Pass `format='delta'`")
    with refused_to_switch:
        dpca.reduce("x.zarr", "out")
    back = dpca.reconstruct(TABLE, "back", "out", format="delta")
    assert_allclose(back.reconstructed, first.model.inverse_transform(np.asarray(result.scores)))
    assert len(pl.read_delta("back/reconstructed.delta")) == 200


def test_carried_columns_take_the_nearest_types():
    frame = (
        batch(0, 30)
        .to_pandas()
        .assign(
            when=pd.date_range("2026", periods=30, unit="ns"),
            there=pd.date_range("2026", periods=30, tz="Asia/Tokyo"),
            kind=pd.Categorical(list("abc") * 10),
            user_id=np.arange(30, dtype="u8") + 2**63,
        )
    )
    dpca.reduce(frame, "out", format="delta")
    found = pl.read_delta(TABLE).sort("id").row(1, named=True)
    assert (found["when"], found["kind"], found["user_id"]) == (
        datetime(2026, 1, 2),
        "b",
        2**63 + 1,
    )
    assert found["there"] == frame.there[1]
    refused("'at' holds time64", frame.assign(at=time(1)), "other", format="delta")
    refused(
        "'when' holds timestamp",
        frame.assign(when=frame.when + pd.Timedelta(1)),
        "other",
        format="delta",
    )
    dpca.reduce(ocean(), "grid", format="delta", vector_column="v")
    assert len(pl.read_delta("grid/scores.delta")["time"].unique()) == 60


def test_a_hive_folder_keeps_its_partitions():
    for number, folder in enumerate(["a%2Fb", "__HIVE_DEFAULT_PARTITION__"]):
        parquet(
            f"t/shop={folder}/p.parquet",
            {"id": range(20 * number, 20 * number + 20), "v": lists(X[:20])},
        )
    dpca.reduce("t", "out", format="delta")
    assert pl.read_delta(TABLE).sort("id")["shop"].to_list() == ["a/b"] * 20 + [None] * 20


def test_what_others_do_to_the_table_is_noticed_and_mended():
    dpca.reduce(add_day(0), "out")
    DeltaTable(TABLE).alter.set_table_properties({"delta.logRetentionDuration": "interval 9 days"})
    assert not dpca.reduce("t", "out").is_new
    DeltaTable(TABLE).delete("id < 5")
    with pytest.raises(dpca.DpcaError, match="damaged"):
        dpca.verify("out")
    assert_published(dpca.reduce("t", "out"), delta_rows("t"))
    assert "delta.logRetentionDuration" in DeltaTable(TABLE).metadata().configuration
    next(Path(TABLE).glob("day=0/" + delta_files(TABLE)[0].split("/")[1])).write_bytes(b"damaged")
    with pytest.raises(dpca.DpcaError, match="has 7 bytes"):
        dpca.verify("out")
    shutil.rmtree(TABLE)
    assert_published(dpca.reduce("t", "out"), delta_rows("t"))
    DeltaTable(TABLE).alter.add_constraint({"positive": "id >= 0"})
    with pytest.raises(dpca.InputError, match=r"delta\.constraints\.positive"):
        dpca.reduce(add_day(1), "out")
    DeltaTable(TABLE).alter.drop_constraint("positive")
    dpca.reduce("t", "out")
    delete_by_vector(TABLE, delta_files(TABLE)[0], [1])
    with pytest.raises(dpca.InputError, match="deletionVectors"):
        dpca.verify("out")


def test_the_files_of_someone_elses_compaction_are_pruned_too():
    dpca.reduce(add_day(0), "out")
    write_deltalake("t", batch(100, 200, day=0), mode="append")
    dpca.reduce("t", "out", refit="never")
    assert DeltaTable(TABLE).optimize.compact()["numFilesAdded"] == 1
    assert_published(dpca.reduce("t", "out", keep_versions=1), delta_rows("t"))
    assert stored_files() == set(delta_files(TABLE))


def test_a_dest_keeps_its_format_and_someone_elses_table():
    dpca.reduce(add_day(0), "out", format="parquet")
    assert dpca.reduce(add_day(1), "out").format == "parquet"
    write_deltalake(TABLE, batch(0, 7))
    with pytest.raises(dpca.InputError, match="not a table that dpca wrote"):
        dpca.reduce("t", "out", format="delta")
    assert len(delta_rows(TABLE)) == 7


def test_a_partition_key_as_a_feature_and_names_that_differ_in_case():
    add_day(0), add_day(1)
    result = dpca.reduce("t", "out", columns="f0,day", components=2)
    scores = pl.read_delta(TABLE).sort("id").select("pc1", "pc2").to_numpy()
    assert_allclose(scores, result.model.transform(np.c_[X[:200, 0], np.repeat([0, 1], 100)]))
    frame = batch(0, 30).to_pandas().drop(columns="id")
    dpca.reduce(frame.assign(Row="a"), "named", format="delta")
    assert pl.read_delta("named/scores.delta").columns[0] == "Row"
    refused("holds struct", frame.assign(s=[{"a": "x", "A": "y"}] * 30), "other", format="delta")


def test_scores_go_back_through_their_own_model_only():
    first = dpca.reduce(add_day(0), "out", components=2)
    dpca.reduce(add_day(1), "out", components=2)
    assert dpca.reconstruct(TABLE, "back", first.model, source_version=0).rows == 100
    with pytest.raises(dpca.InputError, match="another model"):
        dpca.reconstruct(DeltaTable(TABLE), "wrong", first.model)


def test_a_commit_that_loses_its_number_publishes_nothing(monkeypatch):
    from dpca.dest.commit import Drafts

    dpca.reduce(add_day(0), "out")
    before, commit = stored_files(), Drafts.commit
    with monkeypatch.context() as patch:
        rival = DeltaTable(TABLE).alter.set_table_description
        patch.setattr(Drafts, "commit", lambda *a: rival("mine") or commit(*a))
        with pytest.raises(dpca.DpcaError, match="someone else has committed"):
            dpca.reduce(add_day(1), "out", refit="never")
    assert (stored_files(), dpca.open("out").rows) == (before, 100)
    assert_published(dpca.reduce("t", "out"), delta_rows("t"))
    assert DeltaTable(TABLE).metadata().description == "mine"


CHANGES = {
    "first": lambda: shutil.rmtree("out"),
    "append": lambda: add_day(2),
    "delete": lambda: DeltaTable("t").delete("id = 5"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_killed_at_any_step(change):
    options = {"refit": "never", "keep_versions": 1, "workers": 1}
    add_day(0), dpca.reduce(add_day(1), "out", **options)
    before = delta_rows("t")["id"].to_pylist()
    CHANGES[change]()
    Path("out").mkdir(exist_ok=True), shutil.copytree("out", "start", symlinks=True)
    live = delta_rows("t")
    for step in itertools.count(0, min(STRIDE, 3)):
        shutil.rmtree("out"), shutil.copytree("start", "out", symlinks=True)
        was_killed = killed_at(step, "t", "out", **options)
        if list(Path(TABLE).glob("_delta_log/*.json")):
            seen = sorted(delta_rows(TABLE)["id"].to_pylist())
            assert seen in (sorted(before), sorted(live["id"].to_pylist())), step
        assert_published(dpca.reduce("t", "out", **options), live, fitted=False)
        assert DeltaTable(TABLE).version() == (change != "first"), step
        assert stored_files() == set(delta_files(TABLE)), step
        if not was_killed:
            break


@pytest.mark.parametrize("seed", range(4))
def test_any_history_ends_as_a_fresh_fit(seed, monkeypatch):
    monkeypatch.setattr("dpca.sources.layout._FEWEST_BLOCKS", 16 if seed % 2 else 1)
    random, ids = np.random.default_rng(seed), itertools.count(0, 40)

    def add():
        table = batch(start := next(ids), start + 40).append_column(
            "day", [random.integers(0, 3, 40)]
        )
        write_deltalake("t", table, mode="append", partition_by="day")

    def merge():
        old = delta_rows("t").slice(int(random.integers(20)), 3)
        new = pa.concat_tables(
            [
                old,
                batch(start := next(ids), start + 5)
                .append_column("day", [[1] * 5])
                .cast(old.schema),
            ]
        )
        new = new.set_column(1, "f0", [random.normal(size=8)])
        merger = DeltaTable("t").merge(new, "s.id = t.id", source_alias="s", target_alias="t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def options():
        refit = str(random.choice(["always", "never", "never", "on-drift"]))
        count = {"components": int(random.integers(1, 4))} if refit == "always" else {}
        return {"refit": refit, "keep_versions": int(random.integers(1, 3)), **count}

    def run():
        chosen = options()
        assert_published(
            dpca.reduce("t", "out", **chosen), delta_rows("t"), fitted=chosen["refit"] == "always"
        )

    steps = [
        add,
        merge,
        lambda: DeltaTable("t").delete(
            f"id % 17 = {random.integers(17)} AND day = {random.integers(3)}"
        ),
        lambda: DeltaTable("t").optimize.compact(),
        lambda: DeltaTable("t").vacuum(0, dry_run=False, enforce_retention_duration=False),
        lambda: killed_at(int(random.integers(40)), "t", "out", **options()),
        run,
        run,
    ]
    add(), add()
    for step in random.choice(len(steps), 30):
        steps[step]()
    assert_published(dpca.reduce("t", "out", components=2), delta_rows("t"))


def on_s3(s3):
    names = {"access_key_id": "key", "secret_access_key": "secret", "endpoint_url": "endpoint_url"}
    access = {f"aws_{name}": s3.options[option] for name, option in names.items()}
    return {"storage_options": access | {"allow_http": "true", "aws_region": "us-east-1"}}


@pytest.mark.xdist_group("s3")
def test_night_after_night_on_s3(s3, monkeypatch):
    monkeypatch.setattr("dpca.dest.formats.delta_log._CHECKPOINT_EVERY", 2)
    source, dest, theirs = f"{s3.url}/t", f"{s3.url}/out", on_s3(s3)
    options = {"storage_options": s3.options, "refit": "never", "keep_versions": 1}
    for day in range(4):
        add_day(day, source, **theirs)
        (table := DeltaTable(source, **theirs)).delete(f"id = {day}" if day % 2 else "id < 0")
        table.create_checkpoint()
        result = dpca.reduce(source, dest, **options)
        scores = delta_rows(f"{dest}/scores.delta", **theirs)
        assert_scores(scores, delta_rows(source, **theirs), result.model)
    assert s3.fs.glob(f"{dest}/scores.delta/_delta_log/*.checkpoint.parquet")
    assert len(s3.fs.glob(f"{dest}/scores.delta/day=*/*")) == 4
    assert dpca.verify(dest, s3.options)
    assert_scores(pa.table(result.to_pandas()), delta_rows(source, **theirs), result.model)
    assert dpca.fit(table).n_samples == 398
    assert dpca.fit(source, source_version=0, storage_options=s3.options).n_samples == 100


@pytest.mark.xdist_group("s3")
def test_a_stalled_run_wakes_after_two_others(s3, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    options = {"storage_options": s3.options, "refit": "never", "keep_versions": 1, "workers": 1}
    add_day(0), add_day(1), DeltaTable("t").delete("id = 5")
    for step in itertools.count(0, 2 * STRIDE):
        with stalled_at(step, "t", dest := f"{s3.url}/{step}", source_version=1, **options) as wake:
            if wake is None:
                break
            dpca.reduce("t", dest, source_version=1, **options)
            result = dpca.reduce("t", dest, **options)
            wake()
        scores = delta_rows(f"{dest}/scores.delta", **on_s3(s3))
        assert_scores(scores, delta_rows("t"), result.model)
        assert not dpca.reduce("t", dest, **options).is_new, step


def test_on_a_cluster():
    add_day(0), add_day(1)
    delete_by_vector("t", delta_files("t")[0], [1, 2])
    assert_published(dpca.reduce("t", "out", scheduler="processes", workers=2), delta_rows("t"))
    assert json.loads(Path("out/v1/run.json").read_text())["scores"]["table_version"] == 0


def test_a_writers_feature_does_not_enter_the_readers_list():
    write_deltalake("t", batch(0, 20))
    dpca.reduce("t", "out", components=2)
    DeltaTable("out/scores.delta").alter.add_feature(
        TableFeatures.CheckConstraints, allow_protocol_versions_increase=True
    )
    later = batch(20, 40, seen=datetime(2026, 1, 1))
    write_deltalake("t", later, mode="append", schema_mode="merge")
    dpca.reduce("t", "out", components=2)
    assert DeltaTable("out/scores.delta").protocol().reader_features == ["timestampNtz"]
    assert len(delta_rows("out/scores.delta")) == 40
