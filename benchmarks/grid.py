"""dpca through each door, on each input, beside the fastest peer. The worst ratio comes first."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache, partial

import lakehouse
import measure
import minio
import numpy as np
import psutil
import science
from measure import HERE, OUT, Measurement, cell, heading, row
from threadpoolctl import threadpool_info
from workloads import DATA, JOBS, RAW, SHAPES, TABLES, WIDE, Workload, drawn

PACKAGES = "dask[array,distributed] faiss-cpu polars s3fs scikit-learn scikit-learn-intelex zarr"
PACKAGES += " netcdf4 scanpy xeofs"
LATENCY_SECONDS = 0.03
THROUGH_DASK = """
import sys, dask.array as da, dpca
dpca.reduce(da.from_zarr(sys.argv[1]), sys.argv[2], components=int(sys.argv[3]))
"""


@dataclass
class Cell:
    """A cell is one input through one door, with the best run of each contender."""

    door: str
    name: str
    workload: Workload
    runs: dict[str, Measurement] = field(default_factory=dict)
    floor: float = np.nan

    @property
    def fastest(self):
        peers = {n: run for n, run in self.runs.items() if n != "dpca" and not run.failure}
        return min(peers, key=lambda name: peers[name].seconds, default="dpca")

    @property
    def ratio(self):
        ours = self.runs["dpca"]
        return np.inf if ours.failure else ours.seconds / self.runs[self.fastest].seconds

    def show(self):
        w = self.workload
        others = (pair for pair in self.runs.items() if pair[0] != "dpca")
        files = f", {w.files * w.copies:,} files" if w.storage in TABLES else ""
        row(
            f"{self.ratio:.2f}",
            self.door,
            f"{self.name}: {w.rows * w.copies:,} x {w.columns:,}, k {w.components}{files}",
            self.runs["dpca"],
            "; ".join(f"{n} {run}" for n, run in sorted(others, key=lambda pair: pair[1].seconds)),
            cell(self.floor, ".3g"),
        )


@cache
def peers_python():
    folder = DATA / "peers"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin/python", "-m", "pip", "install", "-q", *PACKAGES.split()]
        subprocess.run(install, check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def kind_of(workload):
    return {"csv": "csv", "list": "parquet", "columns": "parquet"}.get(workload.storage, "array")


def peer(name, door, workload, source, out, **options):
    door = "raw" if workload.levels else door
    script = [peers_python(), HERE / "peers.py", name, door, kind_of(workload), source, out]
    model = workload.folder / f"{name}.pickle"
    sample = [workload.sample] if workload.sample else []
    measured = measure.process([*script, workload.components, model, *sample], **options)
    if not measured.failure:
        measured.error = measure.worst_error(json.loads(measured.output), workload.make()[1])
    return measured


def ours(door, workload, source, out, **options):
    k = workload.flags
    model = workload.folder / "dpca.npz"
    command = {
        "fit": ["-m", "dpca", "fit", source, model, *k],
        "transform": ["-m", "dpca", "transform", source, out, "--model", model],
        "reconstruct": ["-m", "dpca", "reconstruct", source, out, "--model", model],
        "cluster": ["-m", "dpca", "reduce", source, out, *k, "--scheduler", "processes"],
        "dask": ["-c", THROUGH_DASK, source, out, workload.components],
    }.get(door, ["-m", "dpca", "reduce", source, out, *k])
    measured = measure.process([sys.executable, *command], **options)
    if not (measured.failure or door == "S3"):
        fitted = np.load(model if door == "fit" else out / "latest/model.npz")
        measured.error = measure.worst_error(fitted["explained_variance"], workload.make()[1])
    return measured


def on_all_rows(door, workload, source, out, **options):
    flags = ["--components", workload.components]
    return measure.process([sys.executable, "-m", "dpca", "reduce", source, out, *flags], **options)


def peers_for(door, workload):
    if door == "cluster":
        return ["Dask by hand"]
    if workload.sample:
        return ["FAISS"]
    if workload.levels:
        return ["scikit-learn"]
    if workload.columns > 4096:
        return ["scikit-learn"]  # the others would form a matrix of the features or the rows
    # polars holds a table twice on its way to NumPy.
    if (3 if workload.storage in TABLES else 1.5) * workload.size > psutil.virtual_memory().total:
        return ["intelex loop"]
    # FAISS takes half a minute for 3,072 eigenvectors, and intelex over a second to start.
    peers = ["FAISS", "scikit-learn"] if workload.columns < 2048 else ["scikit-learn"]
    if door not in ("fit", "transform", "reconstruct", "S3", "dask"):
        peers.append("intelex")
    if door == "dask":
        peers.append("Dask by hand")
    return peers


def whole_job(door, name, workload, arguments):
    """Time whole processes. Contenders take turns, since the machine's speed wanders."""
    source = workload.make()[0]
    found = Cell(door, name, workload)
    peers = [name for name in peers_for(door, workload) if re.search(arguments.peers, name)]
    contenders = {"dpca": ours, **{name: partial(peer, name) for name in peers}}
    if workload.sample:
        contenders["all rows"] = on_all_rows
    sources = dict.fromkeys(contenders, source)
    for who, run in contenders.items() if door in ("transform", "reconstruct") else ():
        run("fit", workload, source, OUT)
        if door == "reconstruct":
            scores = workload.folder / f"scores of {who}"
            shutil.rmtree(scores, ignore_errors=True)
            run("transform", workload, source, scores)
            is_table = workload.storage in TABLES
            sources[who] = scores if who == "dpca" or is_table else next(scores.iterdir())

    def once(who, **options):
        measure.clear()
        measure.touch_memory(min(3 * workload.size, 2**32))
        if door == "S3":
            urls = "s3://lake/source", f"s3://lake/{np.random.randint(2**62)}"
            return contenders[who](door, workload, *urls, **options)
        return contenders[who](door, workload, sources[who], OUT, **options)

    repeats = 1 if workload.size > 2.5e9 else arguments.repeats
    measure.warm(source)
    with minio.behind_latency(source, LATENCY_SECONDS if door == "S3" else None) as environment:
        for _ in range(repeats):
            for who in contenders:
                run = once(who, limit=arguments.limit, environment=environment)
                found.runs[who] = min(found.runs.get(who, run), run, key=lambda run: run.seconds)
    if door.startswith("reduce") and workload.columns <= 4096 and peers:
        found.floor = measure.floor(kind_of(workload), source, workload.components)
    measure.clear()
    if workload.size > 2.5e9:
        shutil.rmtree(workload.folder)
    return [found]


def with_recall(door, name, workload, arguments):
    """Time `--recall` against the same job, given the number of components that it chooses."""
    workload = replace(workload, offset=0.02)  # or all the rows would point the same way
    source = workload.make()[0]
    found = Cell(door, name, workload)
    command = [sys.executable, "-m", "dpca", "reduce", source, OUT, "--cosine", "--dtype", "int8"]
    measure.warm(source)
    for _ in range(arguments.repeats):
        flags = ["--recall", 0.7]
        for who in ("dpca", "given k"):
            measure.clear()
            run = measure.process([*command, *flags], arguments.limit)
            found.runs[who] = min(found.runs.get(who, run), run, key=lambda run: run.seconds)
            k = measure.last_run()["scores"]["components"]
            flags = ["--components", k]
    measure.clear()
    shutil.rmtree(workload.folder)
    return [replace(found, workload=replace(workload, components=k))]


def scientific(door, name, workload, arguments):
    """Time a scientific job. The errors are the peers' distance from dpca, which checks its own."""
    source = science.made(workload)
    found = Cell(door, name, workload)
    k = workload.components
    flags = [*science.FLAGS.get(workload.storage, []), "--components", k]
    commands = {"dpca": [sys.executable, "-m", "dpca", "reduce", source, OUT, *flags]}
    for who in (who for who in science.PEERS[workload.storage] if re.search(arguments.peers, who)):
        commands[who] = [peers_python(), HERE / "science_peers.py", who, source, OUT, k]
    if workload.copies > 1:
        commands.pop("scanpy", None)  # it takes three times the file's size in memory
    for who, command in [*commands.items()] * arguments.repeats:
        measure.clear()
        measure.warm(source)
        run = measure.process(command, arguments.limit)
        if who == "dpca" and not run.failure:
            variances = np.load(OUT / "latest/model.npz")["explained_variance"]
        elif not (run.failure or found.runs["dpca"].failure):
            run.error = measure.worst_error(json.loads(run.output), variances)
        found.runs[who] = min(found.runs.get(who, run), run, key=lambda run: run.seconds)
    measure.clear()
    return [found]


def in_memory(door, name, workload, arguments):
    workload = replace(workload, storage="npy")
    file, truth = workload.make()
    peers = ["IncrementalPCA"] if door == "partial_fit" else peers_for(door, workload)
    cells = {}
    for who in ["dpca", *(name for name in peers if re.search(arguments.peers, name))]:
        python = sys.executable if who == "dpca" else peers_python()
        script = [python, HERE / "in_memory.py", who, door, file, workload.components]
        run = measure.process(script, arguments.limit)
        steps, variances = ({door: run.seconds}, []) if run.failure else json.loads(run.output)
        for step, seconds in steps.items():
            error = measure.worst_error(variances, truth) if step == "PCA.fit" else np.nan
            found = cells.setdefault(step, Cell(step, name, workload))
            found.runs[who] = replace(run, seconds=seconds, error=error)
    return list(cells.values())


def in_delta(runs, door, name, workload, arguments):
    found = Cell(door, name, workload, runs(workload, arguments.repeats))
    measure.clear()
    shutil.rmtree(lakehouse.TABLE)
    return [found]


def grid():
    """List each door, how it is measured, and its inputs."""
    few = {name: JOBS[name] for name in ("columns", "zarr")}
    tables = {name: JOBS[name] for name in ("embeddings", "columns", "small files")}
    many = {"2,000 files": replace(JOBS["columns"], files=200, copies=10)}
    most = {"100,000 files": replace(JOBS["small files"], rows=100_000, files=1000, copies=100)}
    return [
        ("reduce", whole_job, JOBS | WIDE),
        ("reduce x10", whole_job, {name: replace(job, copies=10) for name, job in JOBS.items()}),
        ("raw table", whole_job, {"gaps, categories and a filter": RAW}),
        ("sample", whole_job, {"zarr": replace(JOBS["zarr"], copies=8, sample=500_000)}),
        ("recall", with_recall, {"zarr": replace(JOBS["zarr"], copies=7)}),
        ("science", scientific, science.JOBS),
        *((door, whole_job, few) for door in ("fit", "transform", "reconstruct", "S3")),
        *((door, whole_job, {"zarr": JOBS["zarr"]}) for door in ("dask", "cluster")),
        ("Delta", partial(in_delta, lakehouse.whole), tables),
        ("Delta, a night", partial(in_delta, lakehouse.night), many),
        ("Delta, plan", partial(in_delta, lakehouse.plan), most),
        ("PCA", in_memory, SHAPES),
        ("one row", in_memory, {"256": Workload(200_000, 256)}),
        ("partial_fit", in_memory, {"128": Workload(100_000, 128)}),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="?", default="", help="a pattern for 'door: input'")
    parser.add_argument("--seed", type=int, default=1, help="0 for the nominal shapes")
    parser.add_argument("--peers", default="", help="a pattern for their names")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--limit", type=int, default=300, help="seconds before a run is stopped")
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}. BLAS kernel: {threadpool_info()[0].get('architecture')}.")
    columns = ("dpca / fastest peer", "Door", "Input", "dpca", "Peers", "Floor")
    cells = []
    for door, how, inputs in grid():
        for name, workload in inputs.items():
            if re.search(arguments.cells, f"{door}: {name}"):
                workload = drawn(workload, arguments.seed) if arguments.seed else workload
                for found in how(door, name, workload, arguments):
                    with redirect_stdout(sys.stderr):
                        found.show()
                    cells.append(found)
    print("Each run is seconds (peak GB, error).")
    heading(*columns)
    for found in sorted(cells, key=lambda found: -found.ratio):
        found.show()


if __name__ == "__main__":
    main()
