"""A billion rows through both passes, beside a hundredth of that.

The store is 32 distinct uncompressed chunks, hard-linked, so its exact answer is known and the page
cache serves it.
"""

import measure
from measure import heading, row
from workloads import linked

heading("Store", "Rows", "Seconds", "Peak GB", "Error")
for name, chunks in (("10GB", 320), ("1TB", 30_528)):
    workload = linked(chunks, storage="raw", components=2)
    source, truth = workload.make()
    measure.warm(source)
    run = measure.dpca(source, truth, "--components", 2)
    row(
        name,
        f"{workload.rows * workload.copies:,}",
        f"{run.seconds:.0f}",
        f"{run.peak / 1e9:.3f}",
        f"{run.error:.0e} {run.failure}",
    )
measure.clear()
