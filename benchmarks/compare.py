"""dpca beside its peers and the floor, as whole processes on the whole job."""

import argparse
import json
import subprocess
import sys
from functools import partial

import measure
from measure import best, heading, row
from threadpoolctl import threadpool_info
from workloads import DATA, WORKLOADS

PEERS = {
    "by_hand": "Dask by hand",
    "in_memory": "scikit-learn, in memory",
    "incremental": "scikit-learn, incremental",
    "dask_ml": "dask-ml",
}
PACKAGES = ["dask-ml==2025.1.0", "dask[array,dataframe]", "pyarrow", "scikit-learn", "zarr"]
WIDE_ACCURACY = 1e-4


def peers_python():
    folder = DATA / "peers"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *PACKAGES], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def peer(name, source, truth, limit, *numbers):
    measure.clear()
    script = [peers_python(), measure.HERE / "peers.py", name, source, measure.OUT]
    measured = measure.process([*script, len(truth), *numbers], limit)
    if not measured.failure:
        measured.error = measure.worst_error(json.loads(measured.output), truth)
    return measured


def more_iterations(name, source, truth, limit):
    """The randomized solver with ever more iterations, while they help and until they suffice."""
    error = float("inf")
    for iterations in (6, 9, 12, 18):
        measured = peer(name, source, truth, limit, iterations)
        yield f"{PEERS[name]}, randomized, {iterations} iterations", measured
        if measured.failure or not WIDE_ACCURACY < measured.error < error:
            return
        error = measured.error


def compare(name, repeats, limit):
    source, truth = WORKLOADS[name].make(name)
    measure.warm(source)
    run = partial(measure.dpca, source, truth, "--components", len(truth))
    heading(name, "Seconds", "Peak GB", "Error", "Times dpca")
    ours = best(repeats, run)

    def show(label, measured):
        ratio = measured.seconds / ours.seconds
        row(label, *measured.cells(), f"{'over ' * bool(measured.failure)}{ratio:.2f}")

    def ours_with(*flags):
        measured = best(repeats, partial(run, *flags)) if flags else ours
        done = measure.last_run()
        show(
            f"dpca {' '.join(flags)} ({done['solver']}, {done['precision']}, {done['passes']} "
            "passes)",
            measured,
        )

    ours_with()
    if WORKLOADS[name].columns > 4096:
        ours_with("--memory", "600MB", "--workers", "2")
        for peer_name in ("dask_ml", "in_memory"):
            for attempt in more_iterations(peer_name, source, truth, limit):
                show(*attempt)
        return
    least = best(repeats, partial(measure.floor, source, len(truth)))
    row("The floor", f"{least.seconds:.2f}", "", "", f"{least.seconds / ours.seconds:.2f}")
    if name == "256":
        ours_with("--solver", "tsqr")
    if name == "20GB":
        ours_with("--scheduler", "processes")
        ours_with("--workers", "1")
        alone = measure.floor(source, len(truth), 1).seconds
        row("The floor, one worker", f"{alone:.2f}", "", "", f"{alone / ours.seconds:.2f}")
        return
    for peer_name, label in PEERS.items():
        show(label, best(repeats, partial(peer, peer_name, source, truth, limit)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--limit", type=int, default=600, help="seconds after which a peer is stopped"
    )
    arguments = parser.parse_args()
    print("BLAS kernel:", threadpool_info()[0].get("architecture"))
    for workload in arguments.workloads:
        compare(workload, arguments.repeats, arguments.limit)
    measure.clear()
