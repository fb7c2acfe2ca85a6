"""What a Dask scheduler spends on a store of a million chunks, and on each block."""

import json
import os
import shutil
import subprocess
import sys

import measure
import numpy as np
import psutil
from distributed import Client
from measure import heading, row
from workloads import DATA

ADDRESS = "tcp://127.0.0.1:18786"
LOCAL = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def tiny_chunks(path, count):
    """Write `count` chunks of 64 x 16 float32, hard-linked from 40, and give their variances."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    metadata = {"zarr_format": 2, "shape": [64 * count, 16], "chunks": [64, 16], "dtype": "<f4"}
    metadata |= {"order": "C", "compressor": None, "filters": None, "fill_value": 0}
    (path / ".zarray").write_text(json.dumps(metadata))
    x = np.random.default_rng(0).standard_normal((40, 64, 16), np.float32) / np.arange(
        1, 17, dtype="f4"
    )
    for index in range(count):
        if index < 40:
            x[index].tofile(path / f"{index}.0")
        else:
            os.link(path / f"{index % 40}.0", path / f"{index}.0")
    return np.linalg.eigvalsh(np.cov(x.reshape(-1, 16).T, ddof=0))[::-1]


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "dask", *arguments, *LOCAL], stderr=subprocess.DEVNULL
    )


def tasks(dask_scheduler):
    return dask_scheduler.n_tasks


processes = [start("scheduler", "--port", "18786")]
processes += [start("worker", ADDRESS, "--nthreads", "1", "--no-nanny") for _ in range(2)]
try:
    with Client(ADDRESS, timeout=60) as client:
        client.wait_for_workers(2)
        scheduler = psutil.Process(processes[0].pid)
        heading(
            "Chunks",
            "Tasks",
            "Scheduler CPU s",
            "ms a task",
            "Scheduler MB",
            "Client MB",
            "Run s",
            "Error",
        )
        # A small budget makes many blocks of few chunks.
        for count, flags in ((1_000_000, []), (80_000, ["--memory", "400kB"])):
            truth = tiny_chunks(DATA / "tiny", count)
            before = client.run_on_scheduler(tasks)
            cpu = sum(scheduler.cpu_times()[:2])
            run = measure.dpca(
                DATA / "tiny", truth, "--components", 2, "--ddof", 0, "--scheduler", ADDRESS, *flags
            )
            done = client.run_on_scheduler(tasks) - before
            cpu = sum(scheduler.cpu_times()[:2]) - cpu
            memory = scheduler.memory_info().rss / 1e6
            row(
                f"{count:,}",
                f"{done:,}",
                f"{cpu:.1f}",
                f"{1e3 * cpu / max(done, 1):.2f}",
                f"{memory:.0f}",
                f"{run.peak / 1e6:.0f}",
                f"{run.seconds:.0f}",
                f"{run.error:.0e} {run.failure}",
            )
finally:
    for process in processes:
        process.kill()
    shutil.rmtree(DATA / "tiny", ignore_errors=True)
    measure.clear()
