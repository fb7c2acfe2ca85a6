"""The pipeline as Prefect flows, with a task for each stage. Only this package imports Prefect."""

import os

# Prefect reports home from its import on, and from any server that it starts.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")

from dpca.flows.jobs import config_flow, reduce_flow, run, transform_flow
from dpca.flows.safe import flow
from dpca.flows.scheduling import schedule

__all__ = ["config_flow", "flow", "reduce_flow", "run", "schedule", "transform_flow"]
