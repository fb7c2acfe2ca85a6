"""What earlier releases really wrote opens, verifies, appends and refits, with their scores."""

import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import frozen  # noqa: F401
import numpy as np
import pytest
import zarr
from deltalake import DeltaTable
from helpers import ROOT, rows_in
from numpy.testing import assert_allclose, assert_array_equal

import dpca
from dpca.result import version_of

ARCHIVES = ROOT / "tests/released"


def jobs():
    for path in sorted(ARCHIVES.glob("*.tar.xz")):
        with tarfile.open(path) as archive:
            names = [name for name in archive.getnames() if "/" not in name]
        yield from (f"{path.name.removesuffix('.tar.xz')}/{name}" for name in names)


def unpacked(job):
    release, name = job.split("/")
    with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(members=members, filter="data")
    for path in Path(name).iterdir():
        path.rename(path.name)
    shutil.copytree("first", "source")
    options = json.loads(Path("options.json").read_text())
    return SimpleNamespace(release=release, name=name, options=options, **np.load("scores.npz"))


def second_night():
    shutil.copytree("second", "source", dirs_exist_ok=True)


def assert_same(scores, expected):
    assert scores.dtype == expected.dtype
    assert_allclose(scores, expected, atol=1e-4 if expected.dtype == "f4" else 1e-10)


MISREAD = "0.3.0/characters"
"""That release did not see the names of its features."""


@pytest.fixture(params=[name for name in jobs() if name != MISREAD])
def job(request):
    return unpacked(request.param)


def test_it_opens_verifies_and_is_up_to_date(job, cli):
    result = dpca.open("out")
    assert_array_equal(result.scores, job.first)
    assert len(result.to_pandas()) == 40
    assert dpca.verify("out") == len(version_of(result).manifest.files)
    assert "Versions, newest first: v1" in cli("inspect", "out").out
    again = dpca.reduce("frozen://x", "out", **job.options)
    assert not again.is_new
    assert again.run["rows_read"] == {"fit": 0, "scores": 0}


def test_it_is_appended_to(job):
    second_night()
    result = dpca.reduce("frozen://x", "out", refit="never", **job.options)
    assert (result.version, result.run["scores"]["rows_added"]) == ("v1", 20)
    assert_same(result.scores, job.never)
    # An array's last chunk was not full, so its old rows are read again.
    is_table = result.format != "zarr"
    assert result.run["rows_read"] == {"fit": 0, "scores": 20 if is_table else 60}
    assert result.drift["rows"] == 20
    assert dpca.verify("out")


def test_it_is_refitted(job):
    before = dpca.load_model("out")
    second_night()
    result = dpca.reduce("frozen://x", "out", **job.options)
    assert (result.version, result.model.feature_names) == ("v2", before.feature_names)
    assert_same(result.scores, job.always)
    assert_array_equal(dpca.open("out", "v1").scores, job.first)


def test_its_saved_summary_still_spares_a_pass(job):
    before = dpca.load_model("out")
    result = dpca.reduce("frozen://x", "out", **job.options | {"components": 1})
    assert_allclose(result.model.explained_variance, before.explained_variance[:1], rtol=1e-6)
    if not before.cosine:  # whose scores have unit length, however many they are
        assert_same(result.scores, job.first[:, :1])
    keeps_none = job.name in ("gram", "randomized")
    # Those may count rows with no values, and CSV was cut up otherwise.
    is_outdated = job.release < "0.3" and job.name in ("filled", "csv")
    is_outdated |= job.name == "int8"  # its rows were rounded to float32 after scaling
    assert (result.run["rows_read"]["fit"] == 0) == (not keeps_none and not is_outdated)


def test_its_model_file_projects(job):
    second_night()
    shutil.copy("out/v1/model.npz", "model.npz")
    options = {name: job.options.get(name) for name in ("missing", "variable")}
    assert_same(dpca.transform("source/x", "new", "model.npz", **options).scores, job.never)
    assert_same(dpca.load_model("model.npz").transform("source/x", **options), job.never)


@pytest.mark.parametrize("dest", ["out", "stopped"])
def test_the_rows_that_it_kept_are_removed_by_the_next_run(dest):
    job = unpacked("0.2.0/whitened")
    x = zarr.open_array("second/x")[:]
    assert rows_in(dest, x) == (60 if dest == "stopped" else 40)
    assert not dpca.reduce("frozen://x", dest, **job.options).is_new
    assert rows_in(dest, x) == 0


def test_its_free_text_is_not_handed_on_and_its_labels_stay_in_their_columns():
    job = unpacked("0.2.0/labelled")
    assert b"left alone" in Path("out/v1/run.json").read_bytes()
    second_night()
    result = dpca.reduce("frozen://x", "out", refit="never", **job.options)
    for name in ("run.json", "history.npz", "report.html"):
        assert b"left alone" not in Path("out/v1", name).read_bytes()
    for worst in result.run["worst_rows"]["t_squared"]:
        row = worst["row"]
        assert worst["carried"] == {"kind": "abc"[row % 3], "orderId": f"o{row}", "day": row // 20}


def test_exclude_takes_a_column_out_of_its_features():
    job = unpacked("0.2.0/embedding")
    result = dpca.reduce("frozen://x", "out", exclude="tokens", **job.options)
    assert result.model.feature_names == tuple(f"e[{item}]" for item in range(5))
    assert not dpca.reduce("frozen://x", "out", exclude="tokens", **job.options).is_new


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_reconstructed_rows_and_a_run_that_was_stopped(release):
    job = unpacked(f"{release}/whitened")
    assert_same(
        dpca.open("back").reconstructed, dpca.load_model("out").inverse_transform(job.first)
    )
    assert dpca.verify("back")
    second_night()
    assert_same(dpca.reduce("frozen://x", "stopped", refit="never").scores, job.never)
    assert dpca.verify("stopped")


def test_a_pinned_dest_keeps_its_model_until_it_is_unpinned():
    job = unpacked("0.3.0/delta")
    second_night()
    result = dpca.reduce("frozen://x", "pinned", **job.options)
    assert (result.pinned, result.model.id) == ("v1", dpca.load_model("out").id)
    assert_same(result.scores, job.never)
    assert len(DeltaTable("pinned/scores.delta").to_pandas()) == 60
    dpca.unpin("pinned")
    assert_same(dpca.reduce("frozen://x", "pinned", **job.options).scores, job.always)
    outcomes = [line["outcome"] for line in dpca.history("pinned")]
    assert outcomes[:3] == ["fit", "fit", "rolled back"]


def test_a_held_dest_stays_held_until_its_rows_are_accepted():
    job = unpacked("0.3.0/delta")
    shutil.copytree("bad", "source", dirs_exist_ok=True)
    with pytest.raises(dpca.HeldError, match="held before are still there"):
        dpca.reduce("frozen://x", "held", refit="never", hold_on_drift=True, **job.options)
    assert_array_equal(dpca.open("held").scores, job.first)
    assert dpca.reduce("frozen://x", "held", refit="never", **job.options).rows == 60


def test_a_source_that_was_misread_gives_a_new_version_with_the_same_scores():
    job = unpacked(MISREAD)
    assert_array_equal(dpca.open("out").scores, job.first)
    second_night()
    assert_same(dpca.reduce("frozen://x", "out", refit="never", **job.options).scores, job.never)
    refitted = dpca.reduce("frozen://x", "out", **job.options)
    assert_same(refitted.scores, job.always)
    assert refitted.model.feature_names[0] == "oslo"
