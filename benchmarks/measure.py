"""Whole processes: their time, their peak memory, and the error of their variances."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from workloads import DATA

HERE = Path(__file__).parent
OUT = DATA / "out"
os.environ.update(DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")
# A child inherits its parent's peak memory, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass
class Measurement:
    """This is what one process took, or why it failed."""

    seconds: float
    peak: float = np.nan
    """The largest process used so many bytes."""
    output: str = ""
    error: float = np.nan
    failure: str = ""

    def __str__(self):
        if self.failure:
            return self.failure
        facts = filter(None, [cell(self.peak / 1e9, ".2f"), cell(self.error, ".0e")])
        return f"{self.seconds:.3g} ({', '.join(facts)})"


def cell(number, style):
    return "" if np.isnan(number) else format(number, style)


def process(arguments, limit=None, environment=None):
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as said:
        began = time.perf_counter()
        run = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=said,
            text=True,
            env=environment,
            start_new_session=True,
        )
        timer = threading.Timer(limit or 10**6, os.killpg, [run.pid, 9])
        timer.start()
        output = run.communicate()[0]
        seconds = time.perf_counter() - began
        timer.cancel()
        if limit and seconds >= limit:
            return Measurement(seconds, failure=f"over {limit}")
        if run.returncode:
            said.seek(0)
            return Measurement(seconds, failure=f"failed: {said.read().strip().splitlines()[-1:]}")
    output, _, peak = output.strip().rpartition("\n")
    return Measurement(seconds, int(peak) * (1 if sys.platform == "darwin" else 1024), output)


def clear():
    shutil.rmtree(OUT, ignore_errors=True)
    os.sync()


def warm(path):
    """Put a store in the page cache."""
    files = {file.stat().st_ino: file for file in [path, *path.rglob("*")] if file.is_file()}
    for file in files.values():
        with open(file, "rb") as stream:
            while stream.read(2**24):
                pass


def touch_memory(size):
    """Use memory once before it is timed.

    A virtual machine can take seconds for each GB that its host has reclaimed. That would punish
    the peers, which use the most, and at random.
    """
    np.ones(size, np.uint8)


def worst_error(variances, truth):
    return float(np.max(np.abs(np.asarray(variances) / truth[: len(variances)] - 1)))


def dpca(source, truth, *flags, fresh=True, **options):
    if fresh:
        clear()
    measured = process(
        [Path(sys.executable).with_name("dpca"), "reduce", source, OUT, *flags], **options
    )
    if not measured.failure:
        measured.error = worst_error(np.load(OUT / "latest/model.npz")["explained_variance"], truth)
    return measured


def last_run():
    return json.loads((OUT / "latest/run.json").read_text())


def floor(kind, source, components):
    run = process([sys.executable, HERE / "floor.py", kind, source, components])
    return sum(json.loads(run.output).values())


def best(repeats, measure):
    return min((measure() for _ in range(repeats)), key=lambda run: run.seconds)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
