"""The measured peak of a run beside what `dpca plan` predicts."""

import json
import sys

import measure
from measure import heading, row
from workloads import WORKLOADS, Workload

CASES = [
    ("16 columns", "narrow", Workload(8_000_000, 16, components=4), []),
    ("256 columns", "256", None, []),
    ("256 columns, tsqr", "small", Workload(250_000, 256), ["--solver", "tsqr"]),
    ("2,048 columns", "2048", None, []),
    (
        "5,000 columns, exact",
        "5000",
        Workload(12_000, 5_000, chunks=(500, 5_000)),
        ["--solver", "covariance", "--memory", "1.5GB"],
    ),
    ("60,000 columns", "wide", None, ["--memory", "600MB"]),
    ("60,000 columns, gram", "wide", None, ["--memory", "600MB", "--solver", "gram"]),
    (
        "Chunked by column",
        "columns",
        Workload(500_000, 256, chunks=(500_000, 8)),
        ["--memory", "200MB"],
    ),
    ("Sharded", "sharded", Workload(500_000, 256, storage="sharded"), []),
    ("Parquet", "parquet", None, []),
]

heading("Source", "Predicted MB", "Measured MB", "Ratio")
for label, name, workload, flags in CASES:
    if sys.argv[1:] and name not in sys.argv[1:]:
        continue
    source, truth = (workload or WORKLOADS[name]).make(name)
    flags = [*flags, "--components", len(truth), "--workers", 2]
    plan = json.loads(
        measure.process([sys.executable, "-m", "dpca", "plan", source, "--json", *flags]).output
    )
    run = measure.dpca(source, truth, *flags)
    assert run.error < 1e-4, run
    row(
        label,
        f"{plan['peak_bytes'] / 1e6:.0f}",
        f"{run.peak / 1e6:.0f}",
        f"{run.peak / plan['peak_bytes']:.2f}",
    )
measure.clear()
