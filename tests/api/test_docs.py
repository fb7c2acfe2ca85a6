"""The manual's examples run, and give what it says."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from helpers import DPCA, ROOT, command, rows, store
from numpy.testing import assert_allclose
from raw_tables import CATEGORIES, NUMBERS, table
from servers import free_port

import dpca
from dpca.config import Config
from dpca.settings import ReconstructSettings, Settings

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
RUN_BY_CI = ("make ", "pip install ", ".ci/run")
ON_LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def python_blocks(page):
    return [code for language, code in blocks(page) if language == "python"]


class Reader:
    """Follows a page from top to bottom, with servers on loopback where it names other hosts."""

    def __init__(self, request, running):
        self.request, self.running, self.port = request, running, str(free_port())
        self.names = {"x": (x := rows(100, 40, decay=0.95))}
        store(x, "features.zarr"), store(x, "data/features.zarr")
        dpca.fit(x, "model.npz")
        shutil.copytree(ROOT / "configs", "configs")

    def python(self, code):
        if "dpca.flows" in code:  # Prefect reads its settings once, at import
            subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
        else:
            exec(code, self.names)

    def toml(self, code):
        places = "" if "source =" in code else 'source = "a"\ndest = "b"\n'
        Path("job.toml").write_text(places + code)
        assert Config.load("job.toml").settings.given()

    def sh(self, code):
        if "s3://lake" in code:
            code = code.replace("s3://lake", self._lake())
        for line in code.splitlines():
            if not line.startswith(RUN_BY_CI):
                self._command(line.replace("scheduler:8786", f"127.0.0.1:{self.port}"))

    def _command(self, line):
        program, *words = shlex.split(line, comments=True)
        if program == "dask":
            extra = ["--port", self.port] if words[0] == "scheduler" else ["--no-nanny"]
            self._start(sys.executable, "-m", "dask", *words, *extra, *ON_LOOPBACK)
        elif words[0] == "schedule":
            server = self._start(*DPCA, *words, stderr=subprocess.PIPE)
            assert any(said.startswith(b"Serving") for said in server.stderr)
        else:
            run = command(*words)
            assert (program, run.returncode) == ("dpca", 0), run.stderr

    def _start(self, *words, stderr=subprocess.DEVNULL):
        process = self.running.enter_context(subprocess.Popen(words, stderr=stderr))
        self.running.callback(process.kill)
        return process

    def _lake(self):
        s3, patch = map(self.request.getfixturevalue, ("s3", "monkeypatch"))
        store(self.names["x"], f"{s3.url}/features.zarr", storage_options=s3.options)
        patch.setenv("AWS_ACCESS_KEY_ID", s3.options["key"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", s3.options["secret"])
        patch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
        return s3.url


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != "docs/recipes.md"])
def test_every_example_runs(page, request, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    with ExitStack() as running:
        if "sparse" in page:  # an older AnnData cannot write the strings of pandas 3
            running.enter_context(pd.option_context("future.infer_string", False))
        reader = Reader(request, running)
        for language, code in blocks(page):
            getattr(reader, language)(code)


OUTCOMES = [
    "accuracy > 0.95",
    "agreement > 0.6",
    "r2_components > 0.6 > r2_sensors",
    "error_after < 0.55 * error_before",
]


@pytest.mark.parametrize(("number", "outcome"), list(enumerate(OUTCOMES)))
def test_recipes(number, outcome):
    (preamble, *recipes), names = python_blocks("docs/recipes.md"), {}
    assert len(recipes) == len(OUTCOMES)
    exec(preamble + recipes[number], names)
    assert eval(outcome, names)


@pytest.mark.parametrize("whiten", [False, True])
def test_numpy_alone_serves_a_model(whiten):
    frame = table(gaps=0.1)[[*NUMBERS, *CATEGORIES]]
    raw = {
        "categorical": CATEGORIES,
        "log1p": True,
        "center": False,
        "feature_weights": "f0=0,f1=2",
    }
    frame, options = (frame, raw) if whiten else (frame[NUMBERS], {})
    model = dpca.fit(frame, "model.npz", standardize=True, whiten=whiten, missing="mean", **options)
    (lines,) = [block for block in python_blocks("docs/format.md") if "np.load" in block]
    exec(
        lines,
        names := {
            "x": frame[NUMBERS].to_numpy(),
            "table": frame.astype(object).fillna("(missing)"),
        },
    )
    assert_allclose(names["scores"], model.transform(frame), atol=1e-12)


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    for name in {*Settings.model_fields, *ReconstructSettings.model_fields}:
        assert f"| `{name}`" in page


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
