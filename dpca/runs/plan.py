"""What `reduce` would do and need, without doing it. It asks the same `decide` as the run."""

from __future__ import annotations

from functools import partial
from typing import Any

from dpca.dest.destination import Destination
from dpca.dest.run_log import LogEntry
from dpca.dest.version import Version
from dpca.engine import Passes, Plan
from dpca.errors import BusyError
from dpca.fs import Location
from dpca.runs.changes import SourceDiff
from dpca.runs.decide import Decision, decide
from dpca.runs.fit import solvers_for
from dpca.runs.job import Job, check_dest, job_for, open_for_reduce, reading
from dpca.settings import Settings
from dpca.solvers import Fallbacks, Solver


def plan_reduce(data: Any, location: Location | None, settings: Settings) -> dict[str, Any]:
    """Give the figures of a `reduce` and, for a DEST at `location`, its action and the reason."""
    with reading(partial(open_for_reduce, data, location, settings), settings) as passes:
        if location is None:
            return _of_fit(passes, settings, Fallbacks())
        job = _job_without_hold(passes, location, settings)
        decision = decide(job, SourceDiff(job))
        if decision.model is None or decision.action == "fit":
            figures = _of_fit(job.passes, job.settings, decision.fallbacks)
        else:
            count = 0 if decision.action == "up to date" else 1
            figures = _figures(job.plan_for(decision.model.n_components), None, count)
    return {"action": decision.action, "reason": _reason(job, decision), **figures}


def _job_without_hold(passes: Passes, location: Location, settings: Settings) -> Job[Settings]:
    dest = Destination(location)
    results_format = check_dest(dest, passes.source, settings)
    if dest.is_committing():
        raise BusyError(
            f"A run is in the middle of a commit to {location}. Wait for it; if it has died, "
            "dpca verify completes the commit."
        )
    previous = Version.find(location)
    unwritten = LogEntry(location, "plan")
    return job_for(passes, dest, previous, settings, results_format, unwritten, is_held=False)


def _reason(job: Job[Settings], decision: Decision) -> str:
    """Add to the decision's reason what only the run itself can tell."""
    sentences = [decision.reason]
    if decision.may_refit:
        sentences.append("A refit follows if the rows have drifted.")
    if job.settings.hold_on_drift and decision.model and decision.action != "up to date":
        sentences.append("The new rows are judged first, and held if they have drifted.")
    if job.previous and job.source.rows < (1 - job.settings.max_loss) * job.previous.rows:
        rows = job.previous.rows
        sentences.append(f"It is held if the source has shrunk from its {rows:,} rows.")
    return " ".join(sentences)


def _of_fit(passes: Passes, settings: Settings, fallbacks: Fallbacks) -> dict[str, Any]:
    solver = solvers_for(passes, settings, fallbacks)[0]
    return _figures(solver.plan, solver, solver.passes + 1)


def _figures(plan: Plan, solver: Solver | None, passes: int) -> dict[str, Any]:
    return {
        "rows": plan.layout.rows,
        "features": plan.layout.width,
        "solver": solver and solver.name,
        "solver_reason": solver and solver.reason,
        "passes": passes,
        "blocks": plan.blocks,
        "batch_rows": plan.rows_at_once,
        "decodes_per_pass": 1 if plan.restages else plan.decodes,
        "restaged": plan.restages,
        "workers": plan.workers,
        "worker_bytes": plan.worker_bytes,
        "peak_bytes": plan.peak_bytes,
    }
