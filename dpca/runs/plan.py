"""What `reduce` would do and need, without doing it."""

from __future__ import annotations

from functools import partial
from typing import Any

from dpca.dest.version import Version
from dpca.errors import BusyError
from dpca.fs import Location
from dpca.runs import open_for
from dpca.runs.changes import decision_for
from dpca.runs.fit import solvers_for
from dpca.runs.job import Run
from dpca.runs.project import projection_plan
from dpca.settings import Settings


def plan(data: Any, dest: Location | None, settings: Settings) -> dict[str, Any]:
    with Run(partial(open_for, data, dest, settings), settings) as run:
        if dest is not None:
            run.look_at(dest, settings)
            if run.dest.drafts.is_committing():
                raise BusyError(
                    f"A run is in the middle of a commit to {dest}. Wait for it; if it has died, "
                    "dpca verify completes the commit."
                )
            run.previous = Version.find(dest)
        decision = decision_for(run, settings, None)
        if decision.model and decision.action != "fit":
            solver = None
            chosen = projection_plan(run, settings, decision.model.n_components)
            passes = int(decision.action != "up to date")
        else:
            solver = solvers_for(run, decision.settings, decision.needs)[0]
            chosen = solver.plan
            passes = solver.passes + 1
    reason = decision.reason + " A refit follows if the rows have drifted." * decision.may_refit
    if settings.hold_on_drift and decision.model and decision.action != "up to date":
        reason += " The new rows are judged first, and held if they have drifted."
    if run.previous and run.source.rows < (1 - settings.max_loss) * run.previous.rows:
        reason += f" It is held if the source has shrunk from its {run.previous.rows:,} rows."
    return {
        **({"action": decision.action, "reason": reason} if dest else {}),
        "rows": chosen.layout.rows,
        "features": chosen.layout.width,
        "solver": solver and solver.name,
        "solver_reason": solver and solver.reason,
        "passes": passes,
        "blocks": chosen.blocks,
        "batch_rows": chosen.rows_at_once,
        "decodes_per_pass": 1 if chosen.restages else chosen.decodes,
        "restaged": chosen.restages,
        "workers": chosen.workers,
        "worker_bytes": chosen.worker_bytes,
        "peak_bytes": chosen.peak_bytes,
    }
