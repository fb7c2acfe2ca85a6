"""One command undoes a bad night, and no later one undoes that."""

import itertools
import re
import shlex
import shutil

import numpy as np
import pytest
from crashing import STRIDE, killed_at
from deltalake import DeltaTable, write_deltalake
from helpers import parquet, store
from lakes import X, assert_published, assert_scores, batch, delta_rows

import dpca
from dpca.dest import locks

FORMATS = ["zarr", "parquet", "delta"]


def night(day, dest="out", **options):
    write_deltalake(
        "t", batch(100 * day, 100 * day + 100, day=day), mode="append", partition_by="day"
    )
    return dpca.reduce("t", dest, **options)


@pytest.mark.parametrize("output", FORMATS)
def test_a_rollback_stands_until_it_is_unpinned(output, cli):
    night(0, format=output)
    good = night(1, format=output, components=2)
    night(2, format=output, components=1)
    assert "v2 is current in out, with 200 rows" in cli("rollback", "out").out
    assert_published(dpca.open("out/latest"), batch(0, 200))

    options = {"format": output, "components": 1, "keep_versions": 1}
    appended = night(3, **options)
    assert (appended.version, appended.versions, appended.model.id) == (
        "v2",
        ("v2",),
        good.model.id,
    )
    assert_published(appended, delta_rows("t"), fitted=False)
    assert "v2 is pinned" in cli("reduce", "t", "out", "--format", output).err
    DeltaTable("t").update({"f0": "f0 + 100"}, predicate="day = 3")
    drifted = dpca.reduce("t", "out", refit="on-drift", **options)
    assert (drifted.versions, drifted.model.id) == (("v2", "v4"), good.model.id)
    assert dpca.transform("t", "out", dpca.fit(X), format=output).model.id == good.model.id
    assert dpca.verify("out/v2")

    assert "Nothing is pinned" in cli("unpin", "out").out
    refitted = dpca.reduce("t", "out", **options)
    assert refitted.versions == ("v5",)
    assert_published(refitted, delta_rows("t"))


def test_back_twice_forward_again_and_what_is_refused(cli):
    assert cli("rollback", "out").status == cli("history", "out").status == 2
    night(0, format="parquet")
    assert "To undo an append" in cli("rollback", "out").err
    night(1), night(2), night(3)
    assert [dpca.rollback("out").version for _ in range(3)] == ["v3", "v2", "v1"]
    assert "Choose one of v2, v3, v4 with --to" in cli("rollback", "out").err
    assert "has no version 'v9'" in cli("rollback", "out", "--to", "9").err
    shutil.rmtree("out/v2/scores.parquet/day=1")
    assert "missing" in cli("rollback", "out", "--to", "V2").err
    assert dpca.rollback("out", "v4").versions == ("v1", "v2", "v3", "v4")
    dpca.reduce("t", "out", format="delta")
    assert "would be left with the scores of v5" in cli("rollback", "out").err


@pytest.mark.xdist_group("s3")
@pytest.mark.parametrize(
    ("output", "is_remote"), [*((name, False) for name in FORMATS), ("delta", True)]
)
def test_killed_at_any_step(output, is_remote, request, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    s3 = request.getfixturevalue("s3") if is_remote else None
    dest, access = (f"{s3.url}/out", {"storage_options": s3.options}) if s3 else ("out", {})
    results = [night(day, dest, format=output, components=3 - day, **access) for day in range(3)]
    for step in itertools.count(0, 3 if s3 else min(STRIDE, 2)):
        was_killed = killed_at(step, dest, command="rollback", **access)
        seen = dpca.open(dest, **access)
        assert (seen.version, seen.pinned) in [("v2", "v2"), ("v3", "v3" if step else None)]
        if output == "delta" and not s3:
            table = delta_rows("out/scores.delta")
            assert_scores(table, batch(0, len(table)), results[len(table) // 100 - 1].model)
        result = dpca.rollback(dest, **access) if was_killed else seen
        assert (result.version, result.pinned) == ("v2", "v2"), step
        assert dpca.verify(dest, **access)
        np.testing.assert_allclose(result.scores, results[1].model.transform(X[:200]), atol=1e-9)
        if not was_killed:
            break
        dpca.rollback(dest, "v3", **access)


def test_other_features_need_an_unpin():
    dpca.reduce(store(X), "out"), dpca.rollback("out", "v1")
    with pytest.raises(dpca.InputError, match="dpca unpin"):
        dpca.reduce("x.zarr", "out", exclude="0")


@pytest.mark.parametrize("output", ["delta", "parquet"])
def test_deleted_rows_never_come_back(cli, output):
    write_deltalake("t", batch(0, 300))
    job = {"format": output, "keep": "id", "anomaly": True}
    good = dpca.reduce("t", "out", components=2, **job).model
    DeltaTable("t").delete("id < 75")
    dpca.reduce("t", "out", components=1, **job)
    dpca.rollback("out", "v2")
    said = cli("rollback", "out", "--to", "v1")
    assert said.status == 2
    assert dpca.open("out").rows == 225
    advice = re.search(r"instead: dpca (.*)\. Then", " ".join(said.err.split()))[1]
    for command in advice.replace("SOURCE", "t").split(", then dpca "):
        assert cli(*shlex.split(command)).status == 0
    result = dpca.open("out")
    assert (result.rows, result.model.id) == (225, good.id)
    assert (result.run["settings"]["keep"], result.run["settings"]["anomaly"]) == (["id"], True)


def test_an_earlier_export_that_still_exists_is_not_todays_source():
    dpca.reduce(parquet("january/p.parquet", batch(0, 100)), "out")
    dpca.reduce(parquet("february/p.parquet", batch(25, 100)), "out")
    with pytest.raises(dpca.InputError, match="deleted or changed"):
        dpca.rollback("out")
