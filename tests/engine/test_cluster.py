"""Real schedulers and workers, in processes of their own."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import Midway, append, assert_reduces, bits, columns, parquet, rows, store
from servers import free_port, wait_for

import dpca
from dpca.engine import Executor, reduction
from dpca.errors import ClusterError
from dpca.monitor import watched_by

pytestmark = pytest.mark.usefixtures("small_blocks")


@contextmanager
def cluster(workers=2, protocol="tcp", environment=None, worker_environment=None, prefix=()):
    processes = []
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]

    def start(*arguments, extra=None, prefix=()):
        env = {**os.environ, **(environment or {}), **(extra or {})}
        command = [*prefix, sys.executable, "-m", "dask", *arguments, *local]
        processes.append(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, cwd="/"))

    def start_all():
        port = free_port()
        address = f"{protocol}://127.0.0.1:{port}"
        start("scheduler", "--port", str(port), "--protocol", protocol)
        worker = ["worker", address, "--nthreads", "1", "--no-nanny"]
        for _ in range(workers):
            start(*worker, extra=worker_environment, prefix=prefix)
        with Client(address, timeout=60, set_as_default=False) as client:
            wait_for(lambda: len(client.nthreads()) == workers)
        return address

    def stop_all():
        while processes:
            process = processes.pop()
            process.kill()
            process.wait()

    try:
        try:
            address = start_all()
        except OSError:  # now and then a new scheduler never answers, before dpca has any part
            stop_all()
            address = start_all()
        yield SimpleNamespace(address=address, scheduler=processes[0], workers=processes[1:])
    finally:
        stop_all()


@pytest.fixture
def threads():
    return dpca.reduce(store(rows(12_000, 8, "f4"), chunks=(100, 8)), "threads")


def test_the_same_bits_on_an_address_or_an_active_client(threads, monkeypatch):
    monkeypatch.setattr(reduction, "WAVE_TASKS", 37)
    x = rows()
    with cluster() as running:
        assert bits(dpca.reduce("x.zarr", "a", scheduler=running.address)) == bits(threads)
        with Client(running.address) as client:
            count = lambda dask_scheduler: dask_scheduler.n_tasks  # noqa: E731
            before = client.run_on_scheduler(count)
            assert bits(dpca.reduce("x.zarr", "b")) == bits(threads)
            assert 100 < client.run_on_scheduler(count) - before < 2 * 239  # blocks share tasks
            assert_reduces(dpca.reduce(da.from_array(x, (70, 4)), "c"), x)
            assert_reduces(
                dpca.reduce(
                    parquet("t.parquet", columns(x, id=range(300)), row_group_size=70), "d"
                ),
                x,
            )
            Path("x.zarr/c/7/0").unlink()
            with pytest.raises(dpca.InputError, match="c/7/0 of x.zarr is absent"):
                dpca.reduce("x.zarr", "e")


def test_tasks_of_several_blocks_build_on_saved_ones(monkeypatch):
    x = rows(40_000, 8)
    whole = dpca.reduce(store(x, "whole.zarr", chunks=(100, 8)), "whole")
    monkeypatch.setattr(Executor, "blocks_per_task", 8)
    dpca.reduce(store(x[:10_350], chunks=(100, 8)), "out", workers=1)
    append("x.zarr", x[10_350:])
    result = dpca.reduce("x.zarr", "out", workers=1)
    assert result.run["rows_read"]["fit"] == 40_000 - 10_300
    assert bits(result) == bits(whole)


def test_processes_listen_on_loopback_only(threads):
    me, listening = psutil.Process(), set()
    before = set(me.children())

    def look():
        for process in [me, *set(me.children()) - before]:
            listening.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")

    with watched_by(Midway(Projecting=look)):
        assert bits(dpca.reduce("x.zarr", "out", scheduler="processes", workers=2)) == bits(threads)
    assert listening == {"127.0.0.1"}
    assert all("resource_tracker" in " ".join(p.cmdline()) for p in set(me.children()) - before)


def test_a_worker_killed_in_each_pass(threads):
    with cluster(3) as running:
        kills = Midway(Summarizing=running.workers[0].kill, Projecting=running.workers[1].kill)
        with watched_by(kills):
            assert bits(dpca.reduce("x.zarr", "out", scheduler=running.address)) == bits(threads)
    assert not kills.actions
    assert dpca.verify("out")


@pytest.mark.parametrize(
    ("victim", "message"), [("scheduler", "scheduler was lost"), ("worker", "no workers")]
)
def test_a_cluster_lost_midway(threads, victim, message):
    with cluster(1) as running:
        process = running.scheduler if victim == "scheduler" else running.workers[0]
        with (
            watched_by(Midway(Projecting=process.kill)),
            pytest.raises(ClusterError, match=message),
        ):
            dpca.reduce("x.zarr", "out", scheduler=running.address, cluster_timeout=3)
    result = dpca.reduce("x.zarr", "out")
    assert bits(result) == bits(threads)
    assert result.run["rows_read"]["fit"] == 0


def test_no_scheduler_or_no_workers(cli):
    store(rows())
    run = cli(
        "reduce",
        "x.zarr",
        "out",
        "--scheduler",
        f"tcp://127.0.0.1:{free_port()}",
        "--cluster-timeout",
        1,
    )
    assert run.status == 1
    assert "Cannot reach the Dask scheduler" in run.err
    with cluster(0) as running, pytest.raises(ClusterError, match="no workers for 2 seconds"):
        dpca.reduce("x.zarr", "out", scheduler=running.address, cluster_timeout=2)


def test_an_adaptive_cluster_that_starts_from_nothing(threads):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=0, **local) as adaptive, Client(adaptive) as client:
        adaptive.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1)
        assert bits(dpca.reduce("x.zarr", "out")) == bits(threads)
        wait_for(lambda: not client.nthreads())  # dpca holds nothing that keeps a worker


def test_a_worker_with_another_version():
    metadata = Path("site/dpca_pipeline-9.9.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: dpca-pipeline\nVersion: 9.9\n")
    with (
        cluster(1, worker_environment={"PYTHONPATH": os.path.abspath("site")}) as running,
        pytest.raises(ClusterError, match=r"but 9\.9 on tcp://127.0.0.1"),
    ):
        dpca.reduce(store(rows()), "out", scheduler=running.address)


@pytest.mark.skipif(
    not Path("/proc/self/cwd").exists(), reason="needs a path that differs by process"
)
def test_workers_that_see_other_files():
    source, elsewhere = os.path.abspath(store(rows())), "/proc/self/cwd"
    with cluster(1) as running:
        with pytest.raises(ClusterError, match="does not see the same source"):
            dpca.reduce(f"{elsewhere}/x.zarr", "out", scheduler=running.address)
        with pytest.raises(ClusterError, match="does not see the same DEST"):
            dpca.reduce(source, f"{elsewhere}/out", scheduler=running.address)


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl")
def test_tls(threads):
    key, certificate = os.path.abspath("key.pem"), os.path.abspath("cert.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=dpca-test"
    make += " -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    pair = {"key": key, "cert": certificate}
    tls = {"ca-file": certificate, "client": pair, "scheduler": pair, "worker": pair}
    inherited = {
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(
            {"distributed": {"comm": {"tls": tls}}}
        )
    }
    with (
        dask.config.set({f"distributed.comm.tls.{k}": v for k, v in tls.items()}),
        cluster(1, "tls", inherited) as running,
    ):
        assert bits(dpca.reduce("x.zarr", "out", scheduler=running.address)) == bits(threads)


def test_an_oserror_in_a_users_task_is_named():
    def load(number):
        return np.load("no-such-shard.npy") if number == 2 else np.eye(50, 4)

    blocks = [da.from_delayed(dask.delayed(load)(n), (50, 4), float) for n in range(4)]
    with (
        cluster(1) as running,
        pytest.raises((dpca.DpcaError, FileNotFoundError), match="no-such-shard"),
    ):
        dpca.fit(da.concatenate(blocks), scheduler=running.address)
