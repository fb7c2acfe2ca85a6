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
    workload = WORKLOADS[name]
    source, truth = workload.make(name)
    run = partial(measure.dpca, source, truth, "--components", len(truth))
    floor = partial(measure.floor, source, len(truth))

    def timed(contender, *arguments):
        measure.warm(source)
        return best(repeats, partial(contender, *arguments))

    heading(name, "Seconds", "Peak GB", "Error", "Times dpca", "Median seconds")
    ours = timed(run)

    def show(label, measured):
        ratio = f"{'over ' * bool(measured.failure)}{measured.seconds / ours.seconds:.2f}"
        row(label, *measured.cells(), ratio, measure.cell(measured.median, ".2f"))

    def ours_with(*flags):
        measured = timed(run, *flags) if flags else ours
        how = "({solver}, {precision}, {passes} passes)".format(**measure.last_run())
        show(" ".join(["dpca", *flags, how]), measured)

    ours_with()
    if workload.columns > 4096:
        ours_with("--memory", "600MB", "--workers", "2")
        for peer_name in ("dask_ml", "in_memory"):
            for attempt in more_iterations(peer_name, source, truth, limit):
                show(*attempt)
        return
    if name == "20GB":
        ours_with("--scheduler", "processes")
    show("The floor", timed(floor))
    if name == "256":
        ours_with("--solver", "tsqr")
    if name == "20GB":
        ours_with("--workers", "1")
        show("The floor, one worker", timed(floor, 1))
    if workload.distinct:  # too large for the peers
        return
    for peer_name, label in PEERS.items():
        show(label, timed(peer, peer_name, source, truth, limit))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--limit", type=int, default=600, help="seconds after which a peer is stopped"
    )
    arguments = parser.parse_args()
    print("BLAS kernel:", threadpool_info()[0].get("architecture"))
    for workload in arguments.workloads:
        compare(workload, arguments.repeats, arguments.limit)
    measure.clear()
