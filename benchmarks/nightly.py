"""What a 1% append costs on a 20 GB store, and what the report adds to the Zarr job."""

import json
import os
import shutil
import sys

import measure
from measure import best, heading, row
from workloads import DATA, JOBS, linked

WITHOUT_REPORT = """
import sys
from dpca import cli, report
from dpca.dest.report_rows import ReportRows
assert report.render and ReportRows.of  # or the next lines would replace nothing
report.render = lambda *_: b""
ReportRows.of = lambda self, *_: self
cli.main(sys.argv[1:])
"""
WITH_REPORT = "import sys; from dpca import cli; cli.main(sys.argv[1:])"


def append(store, chunks):
    metadata = json.loads((store / "zarr.json").read_text())
    first = metadata["shape"][0] // 32768
    for index in range(first, first + chunks):
        (store / f"c/{index}").mkdir()
        shutil.copyfile(store / f"c/{index % 32}/0", store / f"c/{index}/0")
    metadata["shape"][0] += chunks * 32768
    (store / "zarr.json").write_text(json.dumps(metadata))


def appends():
    source, truth = linked(608).make()
    store = DATA / "growing"
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(source, store, copy_function=os.link)
    (store / "zarr.json").unlink()
    shutil.copyfile(source / "zarr.json", store / "zarr.json")
    measure.warm(store)

    def night(chunks, refit):
        append(store, chunks)
        os.sync()
        return measure.dpca(store, truth, "--components", 32, "--refit", refit, fresh=False)

    heading("20 GB store", "Seconds", "Times faster")
    full = measure.dpca(store, truth, "--components", 32)
    row("The full job", f"{full.seconds:.2f}", "")
    for label, chunks in (("Nothing new", 0), ("1% more rows, model kept", 6)):
        run = best(3, lambda chunks=chunks: night(chunks, "never"))
        row(label, f"{run.seconds:.2f}", f"{full.seconds / run.seconds:.1f}")
    shutil.rmtree(store)


def report():
    source, _ = JOBS["zarr"].make()
    seconds = {WITH_REPORT: [], WITHOUT_REPORT: []}
    for script in 8 * list(seconds):
        measure.clear()
        job = ["reduce", source, measure.OUT, "--components", 128]
        seconds[script].append(measure.process([sys.executable, "-c", script, *job]).seconds)
    heading("The Zarr job", "Seconds")
    row("With the report", f"{min(seconds[WITH_REPORT]):.2f}")
    row("Without", f"{min(seconds[WITHOUT_REPORT]):.2f}")


appends()
report()
measure.clear()
