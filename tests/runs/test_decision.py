"""What a run will do, and why, as a table."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from helpers import append, rows, snapshot, store

import dpca
from dpca.dest.formats import output_format
from dpca.dest.records import FitRecord, RunRecord, ScoresRecord, SourceRecord, Verdict
from dpca.runs import decide as deciding
from dpca.runs.changes import SourceDiff
from dpca.runs.inherit import inherited
from dpca.settings import Settings, TransformSettings
from dpca.sources import AuxiliaryColumns, Features

OPTIONS = {"components": 2, "whiten": True}
MODEL, OTHER = dpca.fit(rows(), **OPTIONS), dpca.fit(rows(seed=1))
RECORD = RunRecord.model_construct(
    version="v1",
    model=MODEL.id,
    drift=None,
    settings=Settings(**OPTIONS).public(),
    source=SourceRecord.model_construct(fingerprint="monday", meaning="x"),
    scores=ScoresRecord.model_construct(name="scores", format="zarr", rows=300),
    fit=FitRecord(
        fingerprint="monday",
        settings=Settings(**OPTIONS).public(),
        needed_float64=True,
        needed_solver="tsqr",
    ),
)


@dataclass(frozen=True)
class Previous:
    record: RunRecord
    is_whole: bool = True
    location, model, rows, pinned = "out/v1", MODEL, 300, None
    format = output_format("zarr")


@dataclass(frozen=True)
class Tonight:
    features: Features
    rows: int
    fingerprint: str | None
    meaning: str
    continues: bool = False
    label, location, auxiliary = "x", None, AuxiliaryColumns()


def decide(previous, source, settings, model=None):
    settings = settings if model else inherited(previous, settings)
    results_format = output_format(settings.format or "zarr")
    job = SimpleNamespace(
        source=source, previous=previous, settings=settings, format=results_format
    )
    changes = SourceDiff(job)
    changes.appendable = source if source.continues else None
    return deciding.decide(job, changes, model)


FITTED = Previous(RECORD)
GIVEN = replace(FITTED, record=RECORD.model_copy(update={"fit": None}))
DRIFTED = replace(
    FITTED, record=RECORD.model_copy(update={"drift": Verdict.model_construct(drifted=True)})
)
DAMAGED = replace(FITTED, is_whole=False)
SAME = Tonight(MODEL.schema.features, 300, "monday", "x")
GROWN = replace(SAME, rows=400, fingerprint="tuesday", continues=True)
REWRITTEN, TOUCHED = replace(GROWN, continues=False), replace(GROWN, rows=300)
MOVED, IN_MEMORY = replace(GROWN, meaning="y"), replace(SAME, fingerprint=None)
WIDER = replace(GROWN, features=Features((7,)))
NEVER, ON_DRIFT = {"refit": "never"}, {"refit": "on-drift"}


@pytest.mark.parametrize(
    ("last", "source", "options", "action", "reason"),
    [
        (None, SAME, NEVER, "fit", "Nothing is published"),
        (FITTED, SAME, OPTIONS, "up to date", "unchanged"),
        (FITTED, SAME, {**OPTIONS, "workers": 3, "max_passes": 9}, "up to date", "unchanged"),
        (FITTED, SAME, {"components": 2}, "fit", "whiten true (now false)"),
        (FITTED, SAME, {**OPTIONS, "missing": "drop"}, "fit", 'missing "error" (now "drop")'),
        (
            FITTED,
            SAME,
            {**OPTIONS, "format": "parquet"},
            "project",
            'format "zarr" (now "parquet")',
        ),
        (FITTED, SAME, {**OPTIONS, "format": "zarr"}, "up to date", "unchanged"),
        (FITTED, GROWN, OPTIONS, "fit", "source has changed"),
        (FITTED, IN_MEMORY, OPTIONS, "fit", "in memory"),
        (FITTED, WIDER, {"columns": "*"}, "fit", "columns unset"),
        (FITTED, SAME, NEVER, "up to date", "unchanged"),
        (FITTED, TOUCHED, NEVER, "up to date", "unchanged"),
        (FITTED, GROWN, NEVER, "append", "100 rows"),
        (FITTED, GROWN, ON_DRIFT, "append", "100 rows"),
        (FITTED, REWRITTEN, NEVER, "project", "Rows of v1 have changed"),
        (FITTED, MOVED, NEVER, "project", "another source"),
        (FITTED, IN_MEMORY, NEVER, "project", "in memory"),
        (FITTED, GROWN, {**NEVER, "missing": "drop"}, "project", 'missing "error" (now "drop")'),
        (DAMAGED, SAME, OPTIONS, "project", "missing, damaged"),
        (DRIFTED, SAME, ON_DRIFT, "fit", "had drifted"),
        (DRIFTED, GROWN, NEVER, "append", "100 rows"),
        (GIVEN, SAME, OPTIONS, "fit", "was given"),
        (GIVEN, GROWN, ON_DRIFT, "append", "100 rows"),
        (GIVEN, SAME, {**ON_DRIFT, "components": 5}, "fit", "components 2 (now 5)"),
        (GIVEN, SAME, {**ON_DRIFT, "threshold": 0.5}, "fit", "threshold unset (now 0.5)"),
    ],
)
def test_reduce(last, source, options, action, reason):
    decision = decide(last, source, Settings(**options))
    assert decision.action == action
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("last", "source", "model", "action"),
    [
        (None, SAME, MODEL, "project"),
        (FITTED, SAME, MODEL, "up to date"),
        (DRIFTED, GROWN, MODEL, "append"),
        (FITTED, SAME, OTHER, "project"),
    ],
)
def test_transform(last, source, model, action):
    decision = decide(last, source, TransformSettings(), model)
    assert (decision.action, decision.model) == (action, model)


@pytest.mark.parametrize(
    ("last", "source", "options", "message"),
    [
        (
            GIVEN,
            SAME,
            {**NEVER, "components": 5},
            r"components 2 \(now 5\), and `refit='never'`",
        ),
        (FITTED, WIDER, {**NEVER, "columns": "*"}, "columns unset .*, and `refit='never'`"),
        (FITTED, WIDER, {}, "it has 7 features"),
        (None, SAME, {"solver": "tsqe"}, "Did you mean 'tsqr'"),
    ],
)
def test_refusals(last, source, options, message):
    with pytest.raises(dpca.InputError, match=message):
        decide(last, source, Settings(**options))


def test_a_refit_begins_with_the_solver_that_the_same_job_needed():
    assert decide(FITTED, GROWN, Settings(**OPTIONS)).fallbacks == (True, "tsqr")
    assert decide(FITTED, GROWN, Settings(components=1)).fallbacks == (True, None)


def test_the_settings_of_a_model_travel_with_it():
    dpca.fit(store(rows(2000)), "m.npz", **OPTIONS)
    dpca.transform("x.zarr", "out", "m.npz")
    append("x.zarr", rows(1000, seed=1) + 100)
    model = dpca.reduce("x.zarr", "out", **ON_DRIFT).model
    assert (model.n_samples, model.n_components, model.whiten) == (3000, 2, True)


def test_rewritten_rows_are_judged_too():
    dpca.reduce(store(rows(2000)), "out")
    zarr.open_array("x.zarr", mode="r+")[:] = rows(2000) + 100
    append("x.zarr", rows(100, seed=1))
    run = dpca.reduce("x.zarr", "out", **ON_DRIFT).run
    assert (run["action"], run["drift_before_refit"]["rows"]) == ("fit", 2100)


def test_plan_says_what_the_run_then_does(cli):
    store(rows())
    for grows, flags, action in [
        (False, [], "fit"),
        (False, [], "up to date"),
        (True, ["--refit", "never"], "append"),
        (False, ["--refit", "never", "--format", "parquet"], "project"),
        (False, [], "fit"),
    ]:
        append("x.zarr", rows(70)) if grows else None
        before = snapshot(".")
        (line,) = [
            n for n in cli("plan", "x.zarr", "out", *flags).out.splitlines() if "Action" in n
        ]
        assert line.startswith(f"Action: {action}. ")
        assert snapshot(".") == before
        run, reason = cli("reduce", "x.zarr", "out", *flags), line.partition(". ")[2]
        assert reason in run.out + run.err or reason == "Nothing is published yet."
        assert action == "up to date" or dpca.open("out").run["reason"] == reason
    assert np.shape(dpca.open("out").scores)[0] == 370
