import io
import json
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import append, assert_reduces, columns, parquet, refused, rows, snapshot, store
from numpy.testing import assert_array_equal

import dpca
from dpca.errors import SourceChangedError
from dpca.monitor import Monitor, watched_by
from dpca.result import version_of

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize(
    "dest",
    [
        "data/x.zarr",
        "data",
        "data/x.zarr/out",
        "link",
        "link/out",
        "other",
        "other/v1",
        "other/v1/note.txt",
        ".",
    ],
)
def test_a_dest_that_is_not_ours_is_left_alone(dest):
    store(rows(), "data/x.zarr")
    os.symlink("data/x.zarr", "link")
    Path("other/v1").mkdir(parents=True)
    Path("other/v1/note.txt").write_text("mine")
    before = sorted(Path().rglob("*")), snapshot(".")
    with pytest.raises(dpca.InputError, match="overlaps the source|did not write|is a file"):
        dpca.reduce("data/x.zarr", dest)
    assert (sorted(Path().rglob("*")), snapshot(".")) == before


def test_a_pattern_may_not_take_in_the_dest():
    parquet("data/a.parquet", columns(rows()))
    refused("overlaps", "data/**/*.parquet", "data/out")
    refused("overlaps", "data/*", "data/out")
    assert dpca.reduce("data/*.parquet", "data/out").rows == 300


@pytest.mark.parametrize("source", ["typo.zarr", "typo/*.parquet", "typo.npy", "file:///typo"])
def test_a_mistyped_source_creates_nothing(source):
    refused("nothing at .*typo", source)
    assert not os.listdir()


def test_versions_are_added_never_changed():
    x = rows()
    first = dpca.reduce(store(x), "out", components=2)
    before = snapshot("out/v1")
    second = dpca.reduce("x.zarr", "out", components=3)
    assert (first.version, second.version) == ("v1", "v2")
    assert snapshot("out/v1") == before
    assert os.readlink("out/latest") == "v2"
    commit = json.loads(Path("out/latest.json").read_text())
    assert commit == {
        "format": 2,
        "kind": "commit",
        "version": "v2",
        "rows": 300,
        "versions": ["v1", "v2"],
    }
    assert dpca.open("out", "v1").scores.shape == dpca.open("out/v1").scores.shape == (300, 2)
    assert dpca.open("out/latest").version == "v2"
    assert_array_equal(zarr.open_group("out/v2/scores.zarr")["scores"], second.scores)


def test_pruning_touches_only_our_own_files():
    store(rows())
    for count in (1, 2, 3):
        dpca.reduce("x.zarr", "out", components=count)
    Path("out/v1/note.txt").write_text("mine")
    assert dpca.reduce("x.zarr", "out", components=4, keep_versions=2).versions == ("v3", "v4")
    assert sorted(os.listdir("out")) == [".dpca", "latest", "latest.json", "v1", "v3", "v4"]
    assert os.listdir("out/v1") == ["note.txt"]
    assert dpca.reduce("x.zarr", "out", components=5, keep_versions=1).versions == ("v5",)


def test_a_model_file_overwrites_nothing():
    first = dpca.fit(store(rows()), "m.npz", components=1)
    dpca.fit("x.zarr", "m.npz", components=2)
    assert dpca.load_model("m.v1.npz").id == first.id
    assert dpca.load_model("m.npz").n_components == 2
    np.savez("mine.npz", x=1)
    dpca.reduce("x.zarr", "out")
    before = snapshot(".")
    for target in ("mine.npz", "x.zarr/m.npz", "out/latest/model.npz", "out"):
        with pytest.raises(dpca.InputError, match=target):
            dpca.fit("x.zarr", target)
    assert snapshot(".") == before


def test_later_formats_ask_for_an_upgrade():
    dpca.reduce(store(rows()), "out")
    file = io.BytesIO()
    np.savez(file, **{**np.load("out/v1/model.npz"), "format": 99})
    Path("m.npz").write_bytes(file.getvalue())
    Path("out/latest.json").write_text('{"format": 99}')
    for attempt in (
        lambda: dpca.load_model("m.npz"),
        lambda: dpca.open("out"),
        lambda: dpca.reduce("x.zarr", "out"),
    ):
        with pytest.raises(dpca.InputError, match="Upgrade dpca"):
            attempt()


class Meddler(Monitor):
    def __init__(self, stage, action):
        self.before, self.action = stage, action

    def stage(self, name, work):
        if name == self.before:
            self.action()
        return work()


@pytest.mark.parametrize("stage", ["Project", "Check"])
@pytest.mark.parametrize("row", [10, 305])
def test_a_source_that_changes_publishes_nothing(stage, row):
    dpca.reduce(store(rows(310)), "out", components=1)

    def rewrite():
        zarr.open_array("x.zarr", mode="r+")[row] += 1e-9

    with watched_by(Meddler(stage, rewrite)), pytest.raises(SourceChangedError):
        dpca.reduce("x.zarr", "out", components=2)
    assert sorted(os.listdir("out")) == [".dpca", "latest", "latest.json", "v1"]
    assert_reduces(dpca.reduce("x.zarr", "out", components=2), zarr.open_array("x.zarr")[:])


def test_rows_that_arrive_during_a_run_wait_for_the_next():
    x = rows(400)
    store(x[:310])
    with watched_by(Meddler("Project", lambda: append("x.zarr", x[310:]))):
        assert_reduces(dpca.reduce("x.zarr", "out"), x[:310])
    assert_reduces(dpca.reduce("x.zarr", "out"), x)


def test_a_failed_check_publishes_nothing(monkeypatch):
    monkeypatch.setattr("dpca.engine.cache.BlockCache.store", lambda *_: None)
    random = np.random.default_rng(0)
    fickle = da.ones((200, 3), chunks=(50, 3)).map_blocks(
        lambda b: random.normal(size=b.shape), meta=np.zeros((0, 0))
    )
    with pytest.raises(dpca.AccuracyError, match="disagrees with the first.*Nothing was published"):
        dpca.reduce(fickle, "out")
    assert not os.listdir()


@pytest.mark.parametrize("output", ["zarr", "parquet"])
def test_verify_names_any_damage(output, cli):
    result = dpca.reduce(store(rows(120)), "out", format=output)
    assert cli("verify", "out").status == 0
    for name in version_of(result).manifest.files:
        file = Path("out/v1", name)
        whole = file.read_bytes()
        for damage in (whole[:20] + bytes([whole[20] ^ 1]) + whole[21:], None):
            file.unlink() if damage is None else file.write_bytes(damage)
            run = cli("verify", "out")
            assert run.status != 0
            assert name in run.err
        file.write_bytes(whole)


def test_verify_sees_whole_chunks_in_the_wrong_place(small_blocks):
    dpca.reduce(store(rows(120)), "out", components=1)
    first, second = (Path(f"out/v1/scores.zarr/scores/c/{index}/0") for index in (0, 1))
    assert first.stat().st_size == second.stat().st_size
    first.write_bytes(second.read_bytes())
    with pytest.raises(dpca.DpcaError, match="c/0/0 does not match"):
        dpca.verify("out")


def test_a_manifest_of_format_1_is_verified_and_appended_to():
    x, file = rows(), Path("out/v1/manifest.json")
    manifest = version_of(dpca.reduce(store(x[:200]), "out")).manifest.plain()
    files = {name: entry[:2] for name, entry in manifest["files"].items()}
    file.write_text(json.dumps({**manifest, "format": 1, "files": files}))
    assert dpca.verify("out")
    append("x.zarr", x[200:])
    assert dpca.reduce("x.zarr", "out", refit="never").run["scores"]["rows_added"] == 100
    assert dpca.verify("out")


def test_lost_scores_are_never_read_as_values_and_are_made_again():
    x = rows()
    dpca.reduce(store(x), "out")
    chunk = Path("out/v1/scores.zarr/scores/c/1/0")
    chunk.write_bytes(chunk.read_bytes()[:40] + b"?" + chunk.read_bytes()[41:])
    with pytest.raises(ValueError, match="checksum"):
        zarr.open_array("out/v1/scores.zarr/scores")[:]
    chunk.unlink()
    with pytest.raises(dpca.InputError, match="c/1/0 is missing"):
        dpca.open("out").scores.compute()
    assert_reduces(dpca.reduce("x.zarr", "out"), x)


def test_a_version_that_a_later_run_has_deleted():
    source = store(rows())
    own = dpca.reduce(source, "out", components=2, keep_versions=1)
    opened = dpca.open("out")
    dpca.reduce(source, "out", components=3, keep_versions=1)
    assert own.model.n_components == 2
    with pytest.raises(dpca.InputError, match=r"later run has deleted out/v1.*Open the DEST again"):
        _ = opened.model
