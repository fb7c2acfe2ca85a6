"""Shape, chunks and budget in; block edges, solver and memory out. Integers only, no I/O."""

from dpca.planner.choice import Needs, ladder, make_plan
from dpca.planner.plan import Layout, Machine, Plan, Solver

__all__ = ["Layout", "Machine", "Needs", "Plan", "Solver", "ladder", "make_plan"]
