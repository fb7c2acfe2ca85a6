"""Real Prefect servers, in a Prefect home of the tests' own."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import httpx
import lakes
import numpy as np
import pandas as pd
import psutil
import pytest
from deltalake import write_deltalake
from helpers import (
    DPCA,
    ROOT,
    append,
    assert_reduces,
    columns,
    command,
    lists,
    ocean,
    parquet,
    rows,
    store,
)
from numpy.testing import assert_allclose
from servers import SECRET, free_port, proxy, wait_for

import dpca
from dpca.config import Config

pytestmark = pytest.mark.xdist_group("prefect")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_HOME", str(folder := tmp_path_factory.mktemp("prefect")))
        yield folder


def servers_of(home):
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_ours = (process.info["environ"] or {}).get("PREFECT_HOME") == str(home)
        found += [process] if is_ours and "server" in (process.info["cmdline"] or []) else []
    return found


TELEMETRY = ("DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS_ENABLED")
UP_TO_PREFECT = f"""
import os, sys
sys.modules["prefect"] = None  # stops the import where Prefect's would begin
try:
    import dpca.flows
except ImportError:
    print(*map(os.environ.get, {TELEMETRY}))
"""


def test_telemetry_is_off_before_prefect_is_imported():
    unset = {name: value for name, value in os.environ.items() if name not in TELEMETRY}
    said = subprocess.check_output([sys.executable, "-c", UP_TO_PREFECT], env=unset, text=True)
    assert said == "1 false\n"


def test_the_demo_on_the_embedded_server(home):
    run = command("demo")
    assert run.returncode == 0, run.stderr
    assert "Kept 21 components of 64 features" in run.stdout
    assert not servers_of(home)
    assert_allclose(dpca.open("dpca-demo/reduced").model.explained_variance[0], 179.0069301)
    with sqlite3.connect(home / "prefect.db") as database:
        assert database.execute("select state_type from flow_run").fetchall() == [("COMPLETED",)]
        stages = database.execute(
            "select name, state_type from task_run order by start_time"
        ).fetchall()
    assert stages == [
        (name, "COMPLETED") for name in ("Open", "Fit", "Project", "Check", "Publish")
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_embedded_server_goes_with_its_run(home, number):
    with subprocess.Popen([*DPCA, "demo"], stderr=subprocess.PIPE, text=True) as run:
        wait_for(lambda: len(servers_of(home)) == 2)
        run.send_signal(number)
        assert "Traceback" not in run.communicate(timeout=60)[1]
    wait_for(lambda: not servers_of(home), 20)


def test_a_server_that_cannot_start_gives_the_cause(home):
    unusable = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": "nonsense://"}
    run = command("demo", env={**os.environ, **unusable})
    assert run.returncode == 1
    assert re.search("dpca: The Prefect server did not start: .*nonsense", run.stderr)


@pytest.mark.parametrize(
    ("seconds", "intervals"),
    [
        (10, [10, 10.0, "10", "10s", "10 sec", "10 seconds", timedelta(seconds=10)]),
        (1800, ["30m", "30min", " 30 MIN ", "30 minutes", "0.5h", ".5h", "0.5 hour"]),
        (86400, ["1d", "1D", "1 day", "24 hours", timedelta(days=1)]),
        (None, ["", "h", "9s", "-5m", "30ms", "30in", "1,5h", "1h30", "1 month", "inf", "1e99d"]),
    ],
)
def test_intervals(home, seconds, intervals):
    from dpca.flows.scheduling import _ticks

    for interval in intervals:
        if seconds:
            assert _ticks(None, interval, "UTC").interval == timedelta(seconds=seconds)
        else:
            with pytest.raises(dpca.InputError, match="Give one of 10s or more"):
                _ticks(None, interval, "UTC")


@pytest.fixture(scope="class")
def served(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    store(rows(1000), folder / "x.zarr")
    (folder / "job.toml").write_text('source = "x.zarr"\ndest = "out"\nrefit = "never"\n')
    with open(folder / "log", "w") as log:
        arguments = [
            *DPCA,
            "schedule",
            folder / "job.toml",
            "--interval",
            "10s",
            "--timezone",
            "Europe/Paris",
        ]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=folder)
    try:
        address = wait_for(
            lambda: re.search(r"UI: (http://127.0.0.1:\d+)", (folder / "log").read_text())
        )[1]
        with httpx.Client(base_url=f"{address}/api", trust_env=False, timeout=60) as api:
            api.folder, api.process = folder, process
            api.find = lambda what, **filters: api.post(f"/{what}/filter", json=filters).json()
            yield api
    finally:
        process.terminate()
        status = process.wait(60)
    assert status == 0
    assert "Traceback" not in (folder / "log").read_text()
    wait_for(lambda: not servers_of(home), 20)


@pytest.fixture
def api(served, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", str(served.base_url).rstrip("/"))
    return served


class TestOnAServer:
    """One `dpca schedule` serves a store, and its server takes the other flows as well."""

    def test_a_schedule_fires_and_takes_only_the_new_rows(self, served):
        out = served.folder / "out"
        wait_for((out / "latest.json").exists, 240)
        append(served.folder / "x.zarr", rows(200, seed=1) + [9, 0, 0, 0, 0, 0])
        wait_for(lambda: json.loads((out / "latest.json").read_text())["rows"] == 1200, 240)
        assert dpca.open(out).run["rows_read"]["fit"] == 0
        assert dpca.open(out).run["scores"]["rows_added"] == 200
        drift = {"event": {"name": ["dpca.drift.detected"]}}
        (event,) = wait_for(lambda: served.find("events", filter=drift)["events"])
        assert event["payload"]["features"][0]["name"] == "0"
        artifacts = served.find("artifacts")
        assert {artifact["key"] for artifact in artifacts} >= {"dpca-contributions", "dpca-drift"}
        assert "progress" in {artifact["type"] for artifact in artifacts}
        (deployment,) = served.find("deployments")
        assert deployment["global_concurrency_limit"]["limit"] == 1
        assert "threshold" in json.dumps(deployment["parameter_openapi_schema"])
        (served.folder / "x.zarr").rename(served.folder / "gone")
        wait_for(lambda: "There is nothing at" in (served.folder / "log").read_text(), 240)
        # Between two polls: a pause deletes the run that a poll has just been given.
        polled = served.find("deployments")[0]["last_polled"]
        wait_for(lambda: served.find("deployments")[0]["last_polled"] != polled)
        time.sleep(3)
        served.post(f"/deployments/{deployment['id']}/pause_deployment")
        said = (served.folder / "log").read_text().splitlines()
        assert all(
            "| ERROR" in line and "Flow run" in line
            for line in said
            if "There is nothing at" in line
        )
        runs = [line.split(" - ")[0].rpartition("|")[2] for line in said if "nothing at" in line]
        assert len(runs) == len(set(runs))
        shown = [
            json.loads(a["data"]) for a in served.find("artifacts") if a["key"] == "dpca-history"
        ]
        assert {"fit", "append", "failed"} <= {line["outcome"] for lines in shown for line in lines}

    def test_it_keeps_to_loopback_and_reports_nothing_home(self, served, home):
        sockets = [found for server in servers_of(home) for found in server.net_connections()]
        assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
        assert served.get("/admin/settings").json()["server"]["analytics_enabled"] is False

    def test_retries_only_for_passing_faults_and_no_credentials(self, api, home):
        store(rows())
        Path("job.toml").write_text('source = "x.zarr"\ndest = "out"\n')
        Path("trial.py").write_text(TRIAL.format(port=free_port(), secret=SECRET))
        run = subprocess.run(
            [sys.executable, "trial.py"], capture_output=True, text=True, check=False
        )
        assert run.stdout.split()[-4:] == ["2", "1", "v1", "done"], run.stderr
        assert run.stdout.count("Prefect would store") == 5
        assert "of ftp://127.0.0.1" in {run["name"][:18] for run in api.find("flow_runs")}
        stored = b"".join(file.read_bytes() for file in home.glob("prefect.db*"))
        assert b"ftp://127.0.0.1" in stored
        assert SECRET.encode() not in stored + run.stderr.encode()

    def test_a_server_that_fails(self, api, monkeypatch):
        store(rows())
        Path("job.toml").write_text('source = "x.zarr"\ndest = "out"\n')

        def run_while_failing(method, what):
            def fault(request):
                return request.command == method and what in request.path and (500, "{}")

            with proxy(api.base_url.netloc.decode(), fault) as front:
                monkeypatch.setenv("PREFECT_API_URL", f"{front.url}/api")
                return command("run", "job.toml")

        for method in ("PATCH", "POST"):
            run = run_while_failing(method, "/artifacts")
            assert run.returncode == 0, run.stderr
            assert run.stderr.count("Prefect did not take the progress") == 1
            assert_reduces(dpca.open("out"), rows())
            shutil.rmtree("out")
        run = run_while_failing("POST", "/flow_runs")
        assert re.fullmatch("dpca: The Prefect server at .* answered 500.*\n", run.stderr)

    def test_the_example_flows(self, api):
        shutil.copytree(ROOT / "configs", "configs")
        x = rows(2000)
        store(x, "data/features.zarr")

        def flow(name, *arguments):
            script = [sys.executable, ROOT / "flows" / f"{name}.py", *arguments]
            return subprocess.run(script, capture_output=True, text=True, check=False, timeout=240)

        assert (
            "1 of 2 stores failed: configs/parquet.toml"
            in flow("many_stores", "configs/parquet.toml", "configs/nightly.toml").stderr
        )
        append("data/features.zarr", x[:500] + 3)
        assert "Held: nothing was published" in flow("nightly_append").stderr
        assert dpca.open("data/features-nightly").rows == 2000
        artifacts = {
            artifact["description"]: artifact["data"] for artifact in api.find("artifacts")
        }
        assert "Drift in rows 2,000 to 2,499" in artifacts["Held for drift"]
        dpca.reduce("data/features.zarr", "data/features-nightly", refit="never")
        assert flow("periodic_refit").stdout.strip().endswith("v2")
        assert flow("on_cluster").returncode == 0
        assert_reduces(dpca.open("data/features-reduced"), np.vstack([x, x[:500] + 3]))
        assert command("run", "configs/transform.toml").returncode == 0
        assert dpca.open("data/features-projected").rows == 2500

    def test_the_lakehouse_flow(self, api):
        shutil.copytree(ROOT / "configs", "configs")
        script = [sys.executable, ROOT / "flows/nightly_lakehouse.py"]
        for night in range(2):
            new = lakes.batch(500 * night, 500 * night + 500, day=night)
            write_deltalake("data/features", new, mode="append", partition_by="day")
            run = subprocess.run(script, capture_output=True, text=True, check=False, timeout=240)
            assert run.stdout.strip().endswith("reduced/scores.delta"), run.stderr
        result = dpca.open("data/reduced")
        assert result.run["rows_read"] == {"fit": 0, "scores": 500}
        lakes.assert_published(result, lakes.delta_rows("data/features"), fitted=False)

    def test_the_deployments(self, api):
        api.post("/work_pools/", json={"name": "dpca", "type": "process"})
        deploy = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
        subprocess.run(deploy, cwd=ROOT, check=True, capture_output=True)
        deployments = {deployment["name"]: deployment for deployment in api.find("deployments")}
        assert deployments.keys() >= {"nightly", "weekly", "all", "lakehouse"}

        for folder in ("configs", "flows"):  # another checkout, with the only data
            shutil.copytree(ROOT / folder, folder)
        store(rows(), "data/features.zarr")
        start = f"/deployments/{deployments['weekly']['id']}/create_flow_run"
        wait_for(lambda: api.post(start, json={}).is_success)
        worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool=dpca", "--run-once"]
        subprocess.run(worker, check=True, capture_output=True, timeout=240)
        assert_reduces(dpca.open("data/features-nightly"), rows())


TRIAL = """
import asyncio, contextlib, pathlib, dpca
from dpca.errors import StorageError
from dpca.flows import reduce_flow, watching
from dpca.runs import job
from dpca.fs import locate, remote
from prefect.schedules import Cron

watching.RETRY_SECONDS[:] = [0.0]
remote.PATIENCE_SECONDS = 0
attempts, open_source = [], job.open_source

def flaky(source, *rest):
    attempts.append(source)
    if attempts == ["x.zarr"]:
        raise StorageError("a blip")
    return open_source(source, *rest)

job.open_source = flaky
result = reduce_flow("x.zarr", "out", components=2)
with contextlib.suppress(dpca.InputError):
    reduce_flow("typo.zarr", "out")
with contextlib.suppress(dpca.DpcaError):
    reduce_flow("ftp://me:{secret}@127.0.0.1:{port}/x", "out")
with contextlib.suppress(dpca.DpcaError):
    reduce_flow("x.zarr", "out", storage_options={{"secret": "{secret}"}}, threshold=90)
url, keys = "ftp://me:{secret}@127.0.0.1:{port}/x", {{"secret": "{secret}"}}
changed = reduce_flow.with_options(flow_run_name="of {{source}}").with_options(retries=1)
for call in [
    lambda: changed(url, "out", storage_options=keys),
    lambda: changed(pathlib.Path(url), "out", storage_option=keys),
    lambda: reduce_flow(locate("s3://lake/x", keys), "out", memory=url),
]:
    with contextlib.suppress(dpca.DpcaError):
        call()

async def from_async_code():
    await changed.to_deployment("d", parameters={{"source": url}})

for deploy in [
    lambda: changed.to_deployment("d", parameters={{"settings": {{"storage_options": keys}}}}),
    lambda: changed.to_deployment("d", schedule=Cron("0 2 * * *", parameters={{"dest": url}})),
    lambda: changed.serve("d", parameters={{"source": url}}),
    lambda: asyncio.run(from_async_code()),
    lambda: dpca.schedule("job.toml", interval="1h", scheduler=url),
]:
    try:
        deploy()
    except dpca.InputError as error:
        print(error)
print(attempts.count("x.zarr"), attempts.count("typo.zarr"), result.version, "done")
"""


def test_a_configured_server_that_is_down(home):
    Path("job.toml").write_text('source = "x.zarr"\ndest = "out"\n')
    down = {
        "PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api",
        "PREFECT_CLIENT_MAX_RETRIES": "0",
    }
    run = command("run", "job.toml", env={**os.environ, **down})
    assert run.returncode == 1
    assert run.stderr.startswith("dpca: Cannot reach the Prefect server")


def run_config(name, **options):
    job = Config.load(f"configs/{name}.toml", options)
    return dpca.reduce(job.source, job.dest, **job.settings.given())


def test_the_example_configs():
    shutil.copytree(ROOT / "configs", "configs")
    x = rows()
    store(x, "data/features.zarr")
    ocean().to_zarr("data/ocean.zarr", consolidated=False)
    parquet("data/items/day=1/p.parquet", {"id": range(300), "embedding": lists(x)})
    Path("data/exports").mkdir()
    pd.DataFrame(columns(x, label=np.arange(300) % 3)).to_csv("data/exports/a.csv")
    for name in ("array", "cluster", "nightly", "parquet"):
        assert_reduces(run_config(name), x)
    assert_reduces(run_config("csv"), x, standardize=True)
    assert run_config("xarray").scores.shape == (60, 3)


@pytest.mark.xdist_group("s3")
def test_the_s3_config(s3_server, monkeypatch):
    shutil.copytree(ROOT / "configs", "configs")
    lake = s3_server.bucket("lake")
    store(rows(), "s3://lake/features.zarr", storage_options=lake.options)
    for name, option in [
        ("ACCESS_KEY_ID", "key"),
        ("SECRET_ACCESS_KEY", "secret"),
        ("ENDPOINT_URL", "endpoint_url"),
    ]:
        monkeypatch.setenv(f"AWS_{name}", lake.options[option])
    assert_reduces(run_config("s3"), rows())
