"""The job on separate hosts, against S3, with one worker cut off midway.

Each host is a network namespace that reaches only the others. Needs root, `ip` and `minio`.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import minio
from measure import heading, row
from workloads import JOBS

HOSTS = ["s3", "scheduler", "client", "worker1", "worker2", "worker3"]
ADDRESS = {host: f"10.77.0.{number}" for number, host in enumerate(HOSTS, 1)}
SCHEDULER = f"tcp://{ADDRESS['scheduler']}:8786"
ENVIRONMENT = minio.environment(f"{ADDRESS['s3']}:9000") | {
    "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "15s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "15s",
}
PRINT_CHECKSUMS = """
import sys, dpca
from dpca.result import version_of
dpca.verify(sys.argv[1])
files = version_of(dpca.open(sys.argv[1])).manifest.files
print({name: files[name] for name in files if name.startswith(("model", "scores"))})
"""


def on(host):
    return ["ip", "netns", "exec", f"dpca-{host}"]


def ip(host, words):
    return subprocess.check_output(["ip", "-n", f"dpca-{host}", *words.split()], text=True)


def network(stack):
    for host in ["switch", *HOSTS]:
        subprocess.run(["ip", "netns", "add", f"dpca-{host}"], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", f"dpca-{host}"])
    ip("switch", "link add bridge0 up type bridge")
    for host in HOSTS:
        ip("switch", f"link add {host} up master bridge0 type veth peer eth0 netns dpca-{host}")
        ip(host, f"address add {ADDRESS[host]}/24 dev eth0")
        ip(host, "link set eth0 up")
        ip(host, "link set lo up")


def python(host, *arguments, **options):
    return subprocess.Popen(
        [*on(host), sys.executable, *arguments], env=ENVIRONMENT, text=True, **options
    )


def traffic(host):
    counts = json.loads(ip(host, "-s -j link show eth0"))[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def job(dest, cut=None):
    before = {host: traffic(host) for host in HOSTS}
    began = time.perf_counter()
    command = ["-m", "dpca", "reduce", "s3://lake/source", f"s3://lake/{dest}"]
    flags = ["--components", "32", "--scheduler", SCHEDULER]
    run = python("client", *command, *flags, stdout=subprocess.DEVNULL)
    if cut:
        while (
            run.poll() is None and not (minio.FOLDER / f"data/lake/{dest}/.dpca/progress").exists()
        ):
            time.sleep(0.01)
        assert run.poll() is None
        ip("switch", f"link set {cut} down")
    assert run.wait(600) == 0
    seconds = time.perf_counter() - began
    moved = {h: traffic(h) - before[h] for h in HOSTS}
    check = python("s3", "-c", PRINT_CHECKSUMS, f"s3://lake/{dest}", stdout=subprocess.PIPE)
    checksums = check.communicate()[0]
    assert "model.npz" in checksums
    return checksums, [
        f"{seconds:.0f}",
        *(f"{moved[h] / 1e6:,.1f}" for h in ("s3", "scheduler", "client")),
    ]


with ExitStack() as stack:
    network(stack)
    stack.enter_context(minio.serving(f"{ADDRESS['s3']}:9000", JOBS["zarr"].make()[0], on("s3")))
    for host in ["scheduler", *HOSTS[3:]]:
        role = (
            ["scheduler"]
            if host == "scheduler"
            else ["worker", SCHEDULER, "--nthreads", "1", "--no-nanny"]
        )
        local = ["--host", ADDRESS[host], "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        stack.callback(python(host, "-m", "dask", *role, *local, stderr=subprocess.DEVNULL).kill)
    ready = (
        f"import distributed; distributed.Client({SCHEDULER!r}, timeout=60).wait_for_workers(3, 60)"
    )
    assert python("client", "-c", ready).wait() == 0

    heading("Run", "Seconds", "MB through S3", "The scheduler", "The client", "Same bits")
    expected, figures = job("whole")
    row("Three workers", *figures, "")
    found, figures = job("cut", cut="worker3")
    row("One cut off while projecting", *figures, found == expected)
