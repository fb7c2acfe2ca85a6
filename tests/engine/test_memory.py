"""The peak that a plan predicts, against that of a real process."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from helpers import DPCA, columns, lists, parquet, store

import dpca

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss differs by platform")

# A child inherits its parent's peak, so a small process stands between it and pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def assert_within_plan(source, **options):
    options = {"memory": "100MB", "workers": 2, "components": 3, **options}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-c", MEASURE, *DPCA, "reduce", source, "out", *flags]
    peak = int(subprocess.check_output(command, timeout=300))
    planned = dpca.plan(source, **options)["peak_bytes"]
    assert planned / 3 < peak <= planned


def values(n, d):
    """With a few strong axes, so that every solver is soon done."""
    x = np.random.default_rng(0).random((n, d))
    x[:, :3] *= [3000, 2000, 1000]
    return x


@pytest.mark.parametrize(
    ("shape", "solver"),
    [((800_000, 40), "covariance"), ((800_000, 40), "tsqr"), ((800, 40_000), "auto")],
)
def test_zarr(shape, solver):
    chunks = (shape[0] // 40, shape[1])
    assert_within_plan(store(values(*shape), chunks=chunks, compressors=None), solver=solver)


def test_parquet():
    table = {"id": np.arange(400_000), "v": lists(values(400_000, 64))}
    options = {"row_group_size": 200_000, "use_dictionary": False, "compression": None}
    assert_within_plan(parquet("x.parquet", table, **options))


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_long_text_outside_the_longest_file(use_dictionary):
    random = np.random.default_rng(0)
    long = pa.array([random.bytes(5000).hex() for _ in range(50)] * 20)
    parquet("x/a.parquet", columns(values(31_000, 4), text=["short"] * 31_000))
    table = columns(values(30_000, 4), text=pa.chunked_array([long] * 30))
    parquet("x/b.parquet", table, use_dictionary=use_dictionary)
    assert_within_plan("x")
