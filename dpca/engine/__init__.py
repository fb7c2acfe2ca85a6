"""Runs a reduction over blocks on Dask. It knows no PCA."""

from __future__ import annotations

import sys
from contextlib import suppress

from dpca.engine.checkpoints import FEWEST_SAVED_ROWS, CheckpointPolicy, Checkpoints
from dpca.engine.executor import Executor, this_machine
from dpca.engine.meter import Meter
from dpca.engine.plan import Footprint, Machine, Plan
from dpca.engine.reduction import Passes, Reduction, merged, seed_of
from dpca.engine.sizing import Demand, make_plan
from dpca.settings import ReadSettings

__all__ = [
    "FEWEST_SAVED_ROWS",
    "CheckpointPolicy",
    "Checkpoints",
    "Demand",
    "Executor",
    "Footprint",
    "Machine",
    "Meter",
    "Passes",
    "Plan",
    "Reduction",
    "executor_for",
    "make_plan",
    "merged",
    "seed_of",
    "this_machine",
]


def executor_for(settings: ReadSettings) -> Executor:
    """Give the executor that `settings` ask for. Nothing starts until it is used."""
    # Importing distributed takes a second, and without it there can be no active client.
    unasked = settings.scheduler is None and "distributed" not in sys.modules
    if unasked or settings.scheduler == "threads":
        return Executor()

    from distributed import default_client

    from dpca.engine.cluster import Cluster, Processes

    if settings.scheduler == "processes":
        return Processes(settings.cluster_timeout)
    with suppress(ValueError):
        return Cluster(settings.scheduler or default_client(), settings.cluster_timeout)
    return Executor()
