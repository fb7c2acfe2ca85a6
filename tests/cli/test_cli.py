import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import DPCA, oracle, rows, store
from numpy.testing import assert_allclose
from servers import wait_for

import dpca
from dpca.config import Config
from dpca.settings import Settings


def test_a_run_ends_with_a_line_that_opens_its_results(cli):
    import xarray

    x = rows()
    run = cli("reduce", store(x), "out", "--threshold", "0.95")
    assert run.status == 0
    assert f"{oracle(x).variances[0]:.6g}" in run.out
    assert "Solver: covariance, because" in run.out
    ours, theirs = run.out.splitlines()[-1].removeprefix("Open them: ").split("  or  ")
    names = {"dpca": dpca, "xarray": xarray}
    assert_allclose(eval(ours, names), eval(theirs, names).scores)


def test_fit_transform_inspect_plan(cli):
    x = rows()
    assert cli("plan", store(x)).out.startswith("Solver: covariance")
    assert json.loads(cli("plan", "x.zarr", "--json", "--solver", "TSQR").out)["solver"] == "tsqr"
    assert os.listdir() == ["x.zarr"]
    assert cli("fit", "x.zarr", "m.npz", "--components", 2).status == 0
    assert cli("transform", "x.zarr", "out", "--model", "m.npz").status == 0
    for target in ("m.npz", "out"):
        facts = json.loads(cli("inspect", target, "--json").out)
        assert_allclose([row["variance"] for row in facts["components"]], oracle(x).variances[:2])
    assert "Versions, newest first: v1" in cli("inspect", "out").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reduce x.zarr out --threshold 90", "write 0.9"),
        ("reduce x.zarr out --threshold nan", "fraction"),
        ("reduce x.zarr out --threshold 0.5 --components 2", "not both"),
        ("reduce x.zarr out --components two", "components is 'two'"),
        ("reduce x.zarr out --components -1", "components"),
        ("reduce x.zarr out --memory lots", "memory is 'lots'"),
        ("reduce x.zarr out --solver svd", "'covariance'"),
        ("reduce x.zarr out --scheduler gpu", "tcp://"),
        ("reduce x.zarr out --treshold 0.5", "--threshold"),
        ("reduce x.zarr out --fail-on-drift", "kept model"),
        ("reduce x.zarr", "DEST"),
        ("reduce a.csv b.csv out", "quotes"),
        ("reduce nowhere://x out", "nowhere"),
        ("reduce x.zarr /proc/out", "/proc/out"),
        ("transform x.zarr out", "--model"),
        ("transform x.zarr out --model x.zarr/zarr.json", "not a dpca model"),
        ("inspect x.zarr", "No results"),
        ("verify nothing", "No results"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, cli):
    store(rows())
    run = cli(*arguments.split())
    last = run.err.splitlines()[-1]
    assert (run.status, run.out) == (2, "")
    assert last.startswith("dpca: ")
    assert message in last
    assert os.listdir() == ["x.zarr"]


def test_every_setting_is_a_flag(cli):
    shown = cli("reduce", "--help").out
    for name in Settings.model_fields.keys() - {"storage_options"}:
        assert f"--{name.replace('_', '-')}" in shown


def test_a_config_is_relative_to_itself_and_yields_to_flags():
    Path("jobs").mkdir()
    Path("jobs/a.toml").write_text(
        '\ufeffsource = "../x.zarr"\nDest = "s3://b/out"\nthreshold = 0.5\nabsent-chunks = "Fill"\n'
    )
    job = Config.load("jobs/a.toml", {"components": 2})
    assert (job.source, job.dest) == ("x.zarr", "s3://b/out")
    assert job.settings.given() == {"components": 2, "absent_chunks": "fill"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('source = "a"\ndest = "b"\ntreshold = 1', "Did you mean 'threshold'"),
        ('sorce = "a"\ndest = "b"', "Did you mean 'source'"),
        ('source = "a"\ndest = "b"\n[pca]\nwhiten = true', "top of the file"),
        ('source = "a"\ndest = "b"\ncomponents = true', "should be a number"),
        ('source = "a"\ndest = "b"\nmodel = "m"\nwhiten = true', "whiten has no effect"),
        ('source = "a"', "no dest"),
        ("source = a", "line 1"),
    ],
)
def test_a_bad_config(content, message):
    Path("a.toml").write_text(content)
    with pytest.raises(dpca.InputError, match=f"a.toml.*{message}"):
        Config.load("a.toml")


def test_names_cannot_drive_the_terminal(cli):
    Path("t.csv").write_text("a\x1b[2J,[red]b\n1,2\n3,5\n4,4\n")
    run = cli("reduce", "t.csv", "out")
    assert "Features: a\\x1b[2J, [red]b" in run.err
    assert "\x1b" not in run.err + cli("inspect", "out").out


@pytest.mark.parametrize(
    ("arguments", "unloaded"),
    [
        (["--help"], {"numpy", "dask"}),
        (
            ["reduce", "x.zarr", "out"],
            {"prefect", "distributed", "dask.array", "pandas", "sklearn", "pyarrow"},
        ),
    ],
)
def test_a_command_loads_only_what_it_needs(arguments, unloaded):
    store(rows())
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *DPCA[1:], *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not unloaded & {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_a_terminal_gets_bars():
    np.save("x.npy", rows())
    ours, theirs = pty.openpty()
    subprocess.run(
        [*DPCA, "reduce", "x.npy", "out"],
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
        check=True,
    )
    shown = os.read(ours, 2**16).decode()
    assert "━" in shown
    assert "rows/s" in shown


HANGING = """
import ctypes, pathlib, dpca.cli, dpca.runs.job

def hang(*_):
    pathlib.Path("hanging").touch()
    library = ctypes.PyDLL(None)  # its calls keep the interpreter's lock
    mutex = ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)

dpca.runs.job.open_source = hang
dpca.cli.main(["reduce", "x.zarr", "out"])
"""


def test_sigterm_stops_a_library_call_that_never_returns():
    with subprocess.Popen([sys.executable, "-c", HANGING], stderr=subprocess.PIPE) as process:
        try:
            wait_for(Path("hanging").exists)
            process.terminate()
            assert process.wait(60) == -signal.SIGKILL
        finally:
            process.kill()
        assert process.stderr.read().startswith(b"dpca: ")
