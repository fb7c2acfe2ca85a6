"""What a solver is, and what all of them share: the first pass, and how many components to keep."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from dpca.engine import CheckpointPolicy, Demand, Footprint, Machine, Passes, Plan, make_plan
from dpca.errors import InputError
from dpca.fs.packing import tag_of
from dpca.linalg import (
    AUDIT_EVERY,
    AUDITED_ROWS,
    Array,
    Sample,
    Spectrum,
    Summary,
    gram_tile_rows,
    reaching,
    tolerance,
)
from dpca.model import steps
from dpca.model.categories import MOST_LEVELS
from dpca.model.preprocess import Preprocessor
from dpca.settings import FitSettings
from dpca.solvers.footprint import projecting_footprint, rows_to_summarize
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics, SummaryPass
from dpca.sources import Block, Layout, SourceInfo, digest

WHOLE_SPECTRUM = ("min_eigenvalue", "recall")
"""These ways to choose the number of components look at more of them than they keep."""
RECALL_BYTES = 2**27
"""The sample in which neighbours are sought takes this much at most."""
_UNPLANNED_LEVELS = 1024
_READ_COST = 60
"""Decoding and centring one value takes about as long as this many multiplications."""


class Shortfall(Exception):
    """This solver cannot keep the promise on these rows. Another may, or this one in float64."""

    def __init__(self, reason: str, advice: str = "", *, of_float32: bool = False) -> None:
        self.reason = reason
        self.advice = advice
        self.of_float32 = of_float32


@dataclass(frozen=True)
class Solution:
    """This is what a solver finds. The first `count` components of the spectrum are kept."""

    statistics: Statistics
    spectrum: Spectrum
    count: int
    recall: str | None = None
    """This JSON has the measurements, if they chose the count."""


@dataclass(frozen=True)
class Solver(ABC):
    """A solver is one way to the components of one source, within one plan."""

    plan: Plan
    settings: FitSettings
    float32: bool = False
    """It multiplies in float32."""
    reason: str = ""
    """This says why it was chosen."""
    row_filter: RowFilter = RowFilter()  # noqa: RUF009
    sample_size: int = 0
    """The first pass keeps so many rows, for a model's drift profile and limits."""

    name: ClassVar[str]
    is_exact: ClassVar[bool] = True
    is_incremental: ClassVar[bool] = False
    """A refit builds on its saved summaries."""

    # What each solver says for itself.

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        """Tell whether `auto` should consider it."""
        return True

    @abstractmethod
    def cost(self) -> float:
        """Estimate the time of the fit, in multiplications at the speed of a matrix product."""

    @abstractmethod
    def footprint(self) -> Footprint | None:
        """Give `self.projecting()` with what the fit adds, or None if the budget is hopeless."""

    @abstractmethod
    def solve(self, passes: Passes) -> Solution:
        """Find the components, or raise a `Shortfall`."""

    def verified(self, solution: Solution, passes: Passes) -> Solution:
        """Raise a `Shortfall` unless each kept variance is within `accuracy`."""
        return solution

    @property
    def passes(self) -> int:
        """Count the passes that a fit takes as a rule."""
        return 1

    def accuracy(self, source: SourceInfo) -> float:
        """Give the relative error that it promises for each kept variance."""
        return tolerance(source.dtype)

    def in_float32(self) -> Self:
        """Give this solver with float32 products, if it has them and they pay."""
        return self

    def try_on_sample(self, passes: Passes) -> None:
        """Raise the `Shortfall` that a few blocks show would follow a whole pass."""
        return

    @classmethod
    def enough_rows(cls, layout: Layout) -> int:
        """Give the rows that a batch should have."""
        return rows_to_summarize(layout)

    # Planning.

    @classmethod
    def planned(cls, layout: Layout, settings: FitSettings, machine: Machine) -> Self:
        """Give this solver with the best plan that fits the budget."""
        demand = Demand(
            footprint=lambda plan: cls(plan, settings).footprint(),
            rows=cls.enough_rows(layout),
            purpose=f"the {cls.name} solver on {layout.width:,} features",
        )
        return cls(make_plan(layout, demand, settings, machine), settings)

    @property
    def shape(self) -> tuple[int, int]:
        """Give n and d, with the levels among the features."""
        return self.plan.layout.rows, self.plan.layout.width

    @property
    def read_cost(self) -> int:
        """Estimate the time of reading the rows once, in the unit of `cost`."""
        return _READ_COST * self.shape[0] * self.plan.layout.values

    @property
    def most_components(self) -> int:
        return self.settings.components or min(self.shape)

    @property
    def most_levels(self) -> int:
        """Give the most levels that its plan can take."""
        return min(max(2 * self.plan.layout.levels, _UNPLANNED_LEVELS), MOST_LEVELS)

    @property
    def tile_rows(self) -> int:
        layout = self.plan.layout
        per_column = 4
        if layout.in_memory:
            per_column = 12
        elif layout.stored:
            per_column = 2
        return min(self.plan.batch_rows, gram_tile_rows(layout.features, per_column))

    @property
    def summarized_width(self) -> int:
        """Count a summary's columns, at most. Gaps to be filled are marked in more columns."""
        marks = self.plan.layout.features if self.settings.missing == "mean" else 0
        return self.shape[1] + marks

    @property
    def tile_bytes(self) -> int:
        return 8 * min(self.tile_rows, self.shape[0]) * self.summarized_width

    def projecting(self) -> Footprint:
        """Predict the memory for all that follows the fit."""
        footprint = projecting_footprint(self.plan, self.most_components)
        if not self.settings.recall:
            return footprint
        n, d = self.shape
        return footprint._replace(held=footprint.held + 3 * min(RECALL_BYTES, 8 * n * d))

    # Passes.

    def preprocessor(self, source: SourceInfo) -> Preprocessor:
        """Give the preprocessor of the first pass, which knows neither means nor levels."""
        return Preprocessor(
            features=source.features,
            steps=steps.steps_for(vars(self.settings), float32=self.float32),
            missing=self.settings.missing,
            fill=np.zeros(len(source.features)),
            categorical=source.auxiliary.categorical,
            most_levels=self.most_levels,
        )

    def summary_pass(
        self, source: SourceInfo, kind: type[Summary], rows_before: int = 0
    ) -> SummaryPass:
        """Give the reduction that makes a summary of that `kind`, after so many earlier rows."""
        settings = self.settings
        row_filter = self.row_filter
        n, d = self.shape
        rows = int(min(row_filter.matching or n, settings.fit_rows or math.inf)) + rows_before
        may_lose_rows = (
            row_filter.auxiliary.names
            or row_filter.is_weighted
            or "drop" in (settings.missing, settings.absent_chunks)
        )
        return SummaryPass(
            nothing=kind.empty(d),
            no_sample=Sample.empty(self.sample_size, 1 if may_lose_rows else rows),
            preprocessor=self.preprocessor(source),
            row_filter=row_filter,
            tile_rows=self.tile_rows,
            seed=rows_before,
            # Several audits even of few rows, unless they are so wide that each is dear.
            audit_spacing=min(max(rows // 4, 128 * d), AUDIT_EVERY * AUDITED_ROWS),
        )

    def blocks(self, passes: Passes) -> list[Block]:
        """List the blocks that may hold a row to fit."""
        return self.row_filter.blocks(passes.source, self.plan)

    def summarize(self, passes: Passes, reduction: SummaryPass, size: int) -> Statistics:
        """Make the pass that gives a summary, which takes `size` bytes."""
        # The last item keeps the summaries that earlier releases saved valid.
        key = [tag_of(type(reduction.nothing)), self.settings.missing, digest(None).hex()]
        policy = self.checkpoint_policy(passes, key, size + 4096, lasting=True)
        blocks = self.blocks(passes)
        found = passes.over_rows(
            "Summarizing", reduction, self.plan, blocks, policy, read_for="fit"
        )
        unread = passes.source.rows - sum(block.stop - block.start for block in blocks)
        return replace(found, passed_over=found.passed_over + unread)

    def checkpoint_policy(
        self, passes: Passes, own_key: object, size: int, *, lasting: bool = False
    ) -> CheckpointPolicy | None:
        """Say how a pass saves its results, under a key of all that decides them but the rows."""
        if passes.summaries is None:
            return None
        settings = self.settings
        plan = self.plan
        source = passes.source
        key = [own_key, source.meaning, plan.batch_rows, self.tile_rows, plan.is_chain]
        key += self.row_filter.key(source)
        if settings.log1p:
            key.append("log1p")
        if settings.cosine:
            key.append("cosine")
        if settings.normalize_total:
            key.append(settings.normalize_total)
        if settings.cosine and plan.layout.is_single and not self.float32:
            key.append("unit rows in float64")
        key += steps.fingerprint(vars(settings))
        return passes.checkpoint_policy(passes.summaries, key, size, lasting=lasting)

    # How many components to keep.

    def axes_needed(self, shares: Array) -> int:
        """Count enough axes for `count_to_keep`, whatever the rounding, from their `shares`."""
        if self.settings.threshold == 1 or self.settings.selection in WHOLE_SPECTRUM:
            return len(shares)
        return self.settings.components or reaching(shares, 1, self.settings.share + 1e-9)

    def count_to_keep(self, spectrum: Spectrum) -> int:
        """Count the components that the settings ask for."""
        least = self.settings.min_eigenvalue
        if least is None:
            return self.settings.components or spectrum.reaching(self.settings.share)
        if count := spectrum.above(least):
            return count
        raise InputError(
            f"No component has a variance above {least:g}: the largest is only "
            f"{spectrum.variances[0]:.4g}. Lower `min_eigenvalue`, or give `threshold`."
        )

    def require_resolved(self, spectrum: Spectrum, count: int, source: SourceInfo) -> None:
        """Raise a `Shortfall` if a kept variance is lost in the noise of squaring the rows."""
        kept = spectrum.variances[:count]
        if spectrum.noise > self.accuracy(source) * kept[-1]:
            raise self.too_small(len(kept), kept[-1] / spectrum.columns.total)

    def too_small(self, number: int, share: float) -> Shortfall:
        """Explain that the component of that `number` holds too small a `share` for this solver."""
        holds = f"{share:.0e}" if share else "none"
        return Shortfall(
            f"component {number} holds {holds} of the variance, too little for the {self.name} "
            "solver to resolve",
            "Keep fewer components, or use `solver='tsqr'` with the memory that it needs.",
        )
