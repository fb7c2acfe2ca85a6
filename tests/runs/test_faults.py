"""Whatever dies, readers see a whole version, and the same command finishes with the same bits."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray as xr
import zarr
from crashing import STRIDE, killed_at
from helpers import (
    DPCA,
    append,
    assert_reduces,
    bits,
    columns,
    command,
    parquet,
    rows,
    snapshot,
    store,
)
from numpy.testing import assert_array_equal
from servers import wait_for

import dpca
from dpca.dest.destination import Destination
from dpca.errors import BusyError
from dpca.fs import locate
from dpca.runs.score_pass import ScorePass
from dpca.solvers.statistics import SummaryPass

pytestmark = pytest.mark.usefixtures("small_blocks")


def grow(kind, x, start, stop):
    if kind == "parquet":
        for first in range(start, stop, 65):
            span = np.arange(first, first + 65)
            parquet(f"src/day={first}/p.parquet", columns(x[span], id=span))
    else:
        data = xr.Dataset({"x": (("id", "f"), x[start:stop])}, {"id": np.arange(start, stop)})
        first = {"encoding": {"x": {"chunks": (50, x.shape[1])}}}
        data.to_zarr("src", consolidated=False, **({"append_dim": "id"} if start else first))


@pytest.mark.parametrize(
    ("kind", "refit"), [("zarr", "never"), ("parquet", "never"), ("parquet", "always")]
)
def test_killed_before_every_change_to_storage(kind, refit):
    x, options = rows(260), {"refit": refit, "keep_versions": 1}
    grow(kind, x, 0, 130)
    old = dpca.reduce("src", "before").scores.compute()
    grow(kind, x, 130, 260)
    shutil.copytree("before", "unbroken", symlinks=True)
    unbroken = dpca.reduce("src", "unbroken", **options)
    new = unbroken.scores.compute()
    for step in itertools.count(0, STRIDE):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("before", "out", symlinks=True)
        if not killed_at(step, "src", "out", **options):
            break
        seen = dpca.open("out")
        assert_array_equal(seen.scores, old if seen.rows == 130 else new)
        assert_array_equal(seen.to_pandas().id, np.arange(seen.rows))
        if kind == "zarr":
            group = zarr.open_group("out/latest/scores.zarr", mode="r")
            assert group["id"].shape[0] == group["scores"].shape[0]
        assert bits(dpca.reduce("src", "out", **options)) == bits(unbroken)
        assert dpca.verify("out")
        assert snapshot(f"out/{unbroken.version}").keys() == snapshot(unbroken.path).keys()
        assert sorted(os.listdir("out")) == sorted(os.listdir("unbroken"))
    assert step > 15


@pytest.fixture
def long_job():
    x = rows(600_000, 8, "f4")
    store(x, chunks=(10_000, 8))
    return dpca.reduce("x.zarr", "unbroken", workers=1)


def interrupt(monkeypatch, work, at_row, **options):
    """Stop a run as Ctrl-C would, once `work` has done that many rows."""
    on_block, done = work.on_block, [0]

    def stopping(self, reader, block):
        if done[0] >= at_row:
            raise KeyboardInterrupt
        done[0] += block.stop - block.start
        return on_block(self, reader, block)

    with monkeypatch.context() as patch:
        patch.setattr(work, "on_block", stopping)
        with pytest.raises(KeyboardInterrupt):
            dpca.reduce("x.zarr", "out", workers=1, **options)


@pytest.mark.parametrize(
    ("work", "left"), [(SummaryPass, (300_000, 600_000)), (ScorePass, (0, 300_000))]
)
def test_a_rerun_skips_what_was_finished(long_job, monkeypatch, work, left):
    interrupt(monkeypatch, work, 300_000)
    result = dpca.reduce("x.zarr", "out", workers=2)
    assert bits(result) == bits(long_job)
    for read, least in zip(result.run["rows_read"].values(), left, strict=True):
        assert least <= read <= least + 60_000
    assert sum(map(len, snapshot("out/.dpca").values())) < 0.1 * 600_000 * 8 * 4


@pytest.mark.parametrize("what", ["summaries", "progress", "drafts/*/files/scores.zarr/scores/c/*"])
def test_damaged_work_is_done_again(long_job, monkeypatch, what):
    interrupt(monkeypatch, ScorePass, 300_000)
    files = list(Path("out/.dpca").glob(f"{what}/*"))
    for file in files:
        data = bytearray(file.read_bytes())
        data[len(data) // 2 :: 7] = bytes(len(data[len(data) // 2 :: 7]))
        file.write_bytes(data)
    assert files
    assert bits(dpca.reduce("x.zarr", "out")) == bits(long_job)
    assert dpca.verify("out")


def test_work_is_not_reused_for_other_rows_or_settings(long_job, monkeypatch):
    interrupt(monkeypatch, ScorePass, 500_000)
    assert bits(dpca.reduce("x.zarr", "out", whiten=True)) == bits(
        dpca.reduce("x.zarr", "fresh", whiten=True)
    )
    shutil.rmtree("out")
    interrupt(monkeypatch, ScorePass, 500_000)
    array = zarr.open_array("x.zarr", mode="r+")
    array[[5, 599_000], :] = 40
    assert_reduces(dpca.reduce("x.zarr", "out"), array[:])


def test_a_write_done_twice(monkeypatch):
    once = dpca.reduce(store(rows()), "once")
    on_block = ScorePass.on_block
    monkeypatch.setattr(
        ScorePass, "on_block", lambda *arguments: on_block(*arguments) and on_block(*arguments)
    )
    assert bits(dpca.reduce("x.zarr", "twice")) == bits(once)
    assert dpca.verify("twice")


def test_data_is_flushed_before_the_commit(monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino) or fsync(fd))
    dpca.reduce(store(rows()), "out")
    before_commit = synced[: synced.index(os.stat("out/latest.json").st_ino)]
    assert {path.stat().st_ino for path in Path("out/v1").rglob("*")} <= set(before_commit)


def test_a_full_disk():
    x = rows(50_000)
    dpca.reduce(store(x[:100], chunks=(5000, 6)), "out")
    append("x.zarr", x[100:])
    run = command(
        "reduce",
        "x.zarr",
        "out",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
    )
    assert run.returncode == 1
    assert "Free some space" in run.stderr
    assert "Traceback" not in run.stderr
    assert_reduces(dpca.open("out"), x[:100])
    assert_reduces(dpca.reduce("x.zarr", "out"), x)


def test_of_two_runs_one_says_so():
    store(rows())
    with Destination(locate("out")).held():
        run = command("reduce", "x.zarr", "out")
        with pytest.raises(BusyError):
            dpca.reduce("x.zarr", "out")
    assert run.returncode == 1
    assert "Another dpca run is writing to out" in run.stderr
    assert dpca.reduce("x.zarr", "out").version == "v1"


def waits_on_a_fifo(family):
    with suppress(OSError, psutil.NoSuchProcess):  # helpers and threads come and go
        return any(
            "wait_for_partner" in Path(f"/proc/{process.pid}/task/{thread.id}/wchan").read_text()
            for process in [family, *family.children(recursive=True)]
            for thread in process.threads()
        )
    return False


@pytest.mark.parametrize(
    ("number", "scheduler"),
    [
        (signal.SIGINT, "threads"),
        (signal.SIGTERM, "threads"),
        (signal.SIGINT, "processes"),
        (signal.SIGTERM, "processes"),
        (signal.SIGKILL, "processes"),
    ],
)
def test_a_signal_leaves_no_process(number, scheduler):
    x = rows()
    store(x)
    chunk = Path("x.zarr/c/1/0")
    data = chunk.read_bytes()
    chunk.unlink()
    os.mkfifo(chunk)  # the run waits here, until this end is opened
    arguments = [*DPCA, "reduce", "x.zarr", "out", "--scheduler", scheduler]
    with (
        subprocess.Popen(
            arguments, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as run,
        ExitStack() as cleanup,
    ):
        cleanup.callback(run.kill)  # or a failure would wait for it for ever
        wait_for(lambda: any(Path("out/.dpca").glob("staged/*/run")))
        family = psutil.Process(run.pid)
        wait_for(lambda: waits_on_a_fifo(family) or not Path("/proc").exists())
        children = family.children(recursive=True)
        os.killpg(run.pid, number) if number == signal.SIGINT else run.send_signal(number)
        said = run.communicate(timeout=60)[1]
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in children), 30)
    if number != signal.SIGKILL:
        assert run.returncode == 128 + number
        assert "Run the same command again" in said
        assert "Traceback" not in said
    chunk.unlink()
    chunk.write_bytes(data)
    assert_reduces(dpca.reduce("x.zarr", "out"), x)
