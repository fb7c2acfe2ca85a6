"""The measured peak of a run beside what `dpca plan` predicts."""

import json
import sys

import measure
from measure import heading, row
from workloads import JOBS, WIDE, Workload

CASES = [
    *((name, job, []) for name, job in JOBS.items()),
    ("TSQR", Workload(250_000, 256), ["--solver", "tsqr"]),
    ("wide, randomized", WIDE["wide"], ["--memory", "600MB"]),
    ("wide, Gram", WIDE["wide"], ["--memory", "600MB", "--solver", "gram"]),
    ("chunked by column", Workload(500_000, 256, chunks=(500_000, 8)), ["--memory", "200MB"]),
    ("sharded", Workload(500_000, 256, storage="sharded"), []),
]

heading("Source", "Predicted MB", "Measured MB", "Ratio")
for label, workload, flags in CASES:
    if sys.argv[1:] and label not in sys.argv[1:]:
        continue
    source, truth = workload.make()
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
