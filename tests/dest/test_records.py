"""Whatever is changed in a DEST's records, there is one message, and nothing is lost."""

import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import append, assert_reduces, columns, parquet, refused, rows, snapshot, store
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.fs import LocalLocation

pytestmark = pytest.mark.usefixtures("small_blocks")
X = rows(400)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def edit_arrays(file, **changes):
    out = io.BytesIO()
    np.savez(out, **{**np.load(file), **changes})
    Path(file).write_bytes(out.getvalue())


@pytest.fixture
def published():
    """A DEST, and a source that has grown since."""
    result = dpca.reduce(store(X[:300]), "out", components=2)
    append("x.zarr", X[300:])
    return result


def variants(document):
    """With each key renamed, and each value of another type, two levels deep."""
    for key, value in document.items():
        yield {(f"{key}_" if name == key else name): item for name, item in document.items()}
        yield document | {key: 7 if isinstance(value, str) else "7"}
        if key in ("source", "scores", "fit") and isinstance(value, dict):
            yield from (document | {key: inner} for inner in variants(value))


@pytest.mark.parametrize("name", ["latest.json", "v1/run.json", "v1/manifest.json"])
def test_a_changed_key_or_type_is_one_message_that_names_the_file(published, name):
    file = Path("out", name)
    for document in variants(json.loads(file.read_text())):
        file.write_text(json.dumps(document))
        for attempt in (lambda: dpca.verify("out"), lambda: dpca.plan("x.zarr", "out")):
            with pytest.raises(dpca.DpcaError, match=Path(name).name):
                attempt()


@pytest.mark.parametrize("count", [0, 200, 400])
def test_a_commit_with_other_rows_than_its_version(published, count):
    edit("out/latest.json", rows=count)
    before = snapshot("out")
    for attempt in (dpca.open, dpca.verify, lambda out: dpca.reduce("x.zarr", out, refit="never")):
        with pytest.raises(dpca.InputError, match="latest.json disagrees with .*run.json"):
            attempt("out")
    assert snapshot("out") == before


@pytest.mark.parametrize(
    "change",
    [
        {"components": np.full((2, 6), np.nan)},
        {"components": np.eye(2, 5)},
        {"components": np.eye(2, 6)},
        {"scale": np.zeros(6)},
        {"mean": np.array(["a"] * 6)},
    ],
)
def test_a_changed_model(published, change):
    edit_arrays("out/v1/model.npz", **change)
    with pytest.raises(dpca.InputError, match="model.npz"):
        dpca.transform("x.zarr", "scores", "out")


@pytest.mark.parametrize(
    "path", ["../mine", "", ".", "/tmp", "v1/../../mine", ".dpca/draft/../../../mine"]
)
@pytest.mark.parametrize("name", ["drafts.json", "journal.json", "drafts/1-a-b/journal.json"])
def test_no_record_reaches_outside(published, name, path):
    Path("mine").mkdir()
    Path("mine/note.txt").write_text("mine")
    commit = json.loads(Path("out/latest.json").read_text())
    record = {"moves": [[path, "v2"]], "commit": commit, "prune": []}
    record = (
        {"drafts": {"a": {"version": "v2", "folder": path}}} if name == "drafts.json" else record
    )
    Path("out/.dpca", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out/.dpca", name).write_text(json.dumps({"format": 1, **record}))
    before = snapshot(".")
    with pytest.raises(dpca.InputError, match=f"{name} is damaged"):
        dpca.reduce("x.zarr", "out")
    assert snapshot(".") == before


def test_the_commit_that_a_run_of_0_2_began_is_finished(published):
    shutil.copytree("out", "later", symlinks=True)
    later = dpca.reduce("x.zarr", "later", components=2)
    shutil.copytree("later/v2", "out/.dpca/draft-a")
    Path("out/.dpca/draft-b").mkdir()
    drafts = {key: {"version": "v2", "folder": f".dpca/draft-{key}"} for key in "ab"}
    commit = {"format": 1, "version": "v2", "rows": 400, "versions": ["v2"]}
    journal = {"moves": [[".dpca/draft-a", "v2"]], "commit": commit, "prune": ["v1"]}
    Path("out/.dpca/drafts.json").write_text(json.dumps({"format": 1, "drafts": drafts}))
    Path("out/.dpca/journal.json").write_text(json.dumps({"format": 1, **journal}))
    with pytest.raises(dpca.DpcaError, match="middle of a commit"):
        dpca.plan("x.zarr", "out")
    assert dpca.verify("out")
    assert_array_equal(dpca.open("out").scores, later.scores)
    assert sorted(os.listdir("out")) == [".dpca", "latest", "latest.json", "v2"]
    assert sorted(os.listdir("out/.dpca")) == ["history", "lock", "summaries"]


def test_a_version_that_0_2_left_in_place_keeps_its_number(published):
    shutil.copytree("out/v1/scores.zarr", "out/v2/scores.zarr")
    drafts = {"a": {"version": "v2", "folder": "v2"}}
    Path("out/.dpca/drafts.json").write_text(json.dumps({"format": 1, "drafts": drafts}))
    assert dpca.reduce("x.zarr", "out").versions == ("v1", "v3")
    assert not dpca.reduce("x.zarr", "out").is_new
    assert sorted(os.listdir("out")) == [".dpca", "latest", "latest.json", "v1", "v3"]


@pytest.mark.parametrize("refit", ["always", "never"])
def test_a_commit_whose_files_were_deleted_is_cancelled(published, monkeypatch, refit):
    options = {"components": 2, "refit": refit, "keep_versions": 1}
    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "move_to", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            dpca.reduce("x.zarr", "out", **options)
    shutil.rmtree(next(Path("out/.dpca/drafts").glob("*/files")))
    assert dpca.verify("out")
    assert_reduces(dpca.open("out"), X[:300])
    assert dpca.reduce("x.zarr", "out", **options).rows == 400
    assert dpca.verify("out")


def test_versions_without_their_commit(published):
    os.unlink("out/latest.json")
    for attempt in (dpca.plan, dpca.reduce):
        with pytest.raises(dpca.InputError, match="holds v1, but its latest.json is missing"):
            attempt("x.zarr", "out", refit="never")


def test_a_stray_part_is_never_built_on():
    parquet("t/a.parquet", columns(X[:300]))
    dpca.reduce("t", "out")
    parquet("t/b.parquet", columns(X[300:]))
    shutil.copy(next(Path("out/v1").rglob("*.parquet/*")), "out/v1/scores.parquet/part-9.parquet")
    assert dpca.reduce("t", "out", refit="never").version == "v2"
    assert dpca.verify("out")


def test_a_version_that_may_not_be_deleted_is_an_error(published, monkeypatch):
    unlink = os.unlink

    def denying(path, **options):
        if str(path).endswith("v1/model.npz"):
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", denying)
        with pytest.raises(dpca.InputError, match="Cannot delete out/v1/model.npz"):
            dpca.reduce("x.zarr", "out", keep_versions=1)
    assert dpca.reduce("x.zarr", "out", keep_versions=1).versions == ("v2",)
    assert not Path("out/v1").exists()


def test_a_damaged_version_does_not_stop_pruning(published):
    dpca.reduce("x.zarr", "out")
    Path("out/v1/manifest.json").write_text("")
    assert dpca.reduce("x.zarr", "out", components=1, keep_versions=1).versions == ("v3",)
    assert not Path("out/v2").exists()


@pytest.mark.parametrize("output", ["zarr", "parquet"])
@pytest.mark.parametrize("event", ["pruned", "emptied"])
def test_scores_that_go_while_they_are_held(output, event):
    scores = dpca.reduce(store(X), "out", components=2, format=output).scores
    if event == "pruned":
        dpca.reduce("x.zarr", "out", components=3, keep_versions=1)
    else:
        next(
            Path("out/v1").glob(
                "scores.*/" + {"zarr": "scores/c/1/0", "parquet": "*50.parquet"}[output]
            )
        ).write_bytes(b"")
    with pytest.raises(dpca.InputError, match="out/v1/scores"):
        scores.compute()


@pytest.mark.parametrize("link", ["copied", "stale"])
def test_the_link_is_mended(published, link):
    dpca.reduce("x.zarr", "out", components=3)
    shutil.copytree("out", "copy", symlinks=link == "stale")
    if link == "stale":
        os.unlink("copy/latest")
        os.symlink("v1", "copy/latest")
    with pytest.raises(dpca.DpcaError, match="latest is not the link"):
        dpca.verify("copy")
    assert not dpca.reduce("x.zarr", "copy", components=3).is_new
    assert os.readlink("copy/latest") == "v2"
    assert dpca.verify("copy")


def test_a_folder_in_the_place_of_the_link_that_holds_more_is_kept(published):
    shutil.copytree("out", "copy")
    Path("copy/latest/note.txt").write_text("mine")
    with pytest.raises(dpca.InputError, match="latest should be a link"):
        dpca.reduce("x.zarr", "copy")
    assert Path("copy/latest/note.txt").exists()


@pytest.mark.parametrize("name", ["v1", "latest", "release"])
def test_a_version_copied_alone(published, name):
    shutil.copytree("out/v1", f"elsewhere/{name}")
    assert_reduces(dpca.open(f"elsewhere/{name}"), X[:300])
    assert dpca.verify(f"elsewhere/{name}")
    assert_allclose(dpca.load_model(f"elsewhere/{name}").transform(X[:300]), published.scores)


def test_a_history_of_a_later_format_asks_for_an_upgrade(published):
    edit_arrays("out/v1/history.npz", format=9)
    with pytest.raises(dpca.InputError, match="history.npz has format 9.*Upgrade"):
        dpca.reduce("x.zarr", "out", refit="never")


@pytest.mark.parametrize("name", ["a\0b", "a\\b", "n" * 300, "a/b"])
def test_names_that_zarr_cannot_hold(name):
    source = parquet("t.parquet", columns(X, **{name: ["a"] * 400}))
    refused("cannot have that name", source, format="zarr")
