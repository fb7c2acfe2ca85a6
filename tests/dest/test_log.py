"""Every run leaves a line."""

import json
from pathlib import Path

import pandas as pd
from crashing import killed_at
from deltalake import write_deltalake
from helpers import append, columns, rows, store
from lakes import batch

import dpca
from dpca.fs.local import LocalLocation


def test_whatever_became_of_it(cli):
    first = dpca.reduce(store(rows(1000)), "out")
    cli("reduce", "x.zarr", "out")
    append("x.zarr", rows(100, seed=1)), cli("reduce", "x.zarr", "out", "--refit", "never")
    append("x.zarr", rows(100) + 9), cli("reduce", "x.zarr", "out", "--hold-on-drift")
    cli("reduce", "gone.zarr", "out"), cli("transform", "x.zarr", "out", "--model", "gone.npz")
    assert killed_at(6, "x.zarr", "out")
    cli("reduce", "x.zarr", "out"), cli("rollback", "out"), cli("unpin", "out")
    lines = json.loads(cli("history", "out", "--json").out)
    assert [(line["outcome"], line["version"], line["rows"]) for line in lines] == [
        ("fit", "v1", 1000),
        ("up to date", "v1", 1000),
        ("append", "v1", 1100),
        ("held", "v1", 1100),
        *[("failed", "v1", 1100)] * 2,
        ("unfinished", "v1", 1100),
        ("fit", "v2", 1200),
        ("rolled back", "v1", 1100),
        ("unpinned", "v1", 1100),
    ]
    held = lines[3]
    assert (held["model"], held["source_rows"]) == (first.model.id, 1200)
    assert held["verdict"].startswith("Drift in rows 1,100 to 1,199")
    assert lines[2]["verdict"].startswith("No drift")
    assert "nothing at gone.zarr" in cli("history", "out").out
    assert dpca.history("out", last=2) == lines[-2:]


def test_a_line_has_the_version_of_a_table():
    write_deltalake("t", batch(0, 50)), write_deltalake("t", batch(50, 90), mode="append")
    dpca.reduce("t", "out")
    assert dpca.history("out")[0]["source_version"] == 1


def test_a_run_reads_no_other_line(monkeypatch):
    dpca.reduce(store(rows()), "out")
    touched = []
    for name in ("read", "_scan"):
        usual = getattr(LocalLocation, name)
        monkeypatch.setattr(
            LocalLocation, name, lambda at, *a, f=usual: touched.append(at.path) or f(at, *a)
        )
    dpca.reduce("x.zarr", "out", components=1, keep_versions=1)
    assert touched
    assert not [path for path in touched if ".dpca/history" in path]


def test_a_damaged_line_hides_no_other_and_a_failure_quotes_no_cell(cli):
    frame = pd.DataFrame(columns(rows()))
    frame.to_csv("t.csv", index=False)
    dpca.reduce("t.csv", "out")
    next(Path("out/.dpca/history").rglob("*.json")).write_text("")
    frame.astype(object).replace(frame.f1[200], "Ada").to_csv("t.csv", index=False)
    assert "Ada" in cli("reduce", "t.csv", "out").err
    said = cli("history", "out")
    assert "cannot be read" in said.err
    assert "'f1'" in said.out
    assert "Ada" not in said.out
