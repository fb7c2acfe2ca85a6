"""What a solver is, and what all of them share: the first pass, the refusals, the selection."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self, TypeVar

import numpy as np

from dpca.drift.profile import sample_size
from dpca.engine import Demand, Footprint, Machine, Passes, Plan, Reduction, make_plan
from dpca.errors import InputError
from dpca.fs.packing import tag_of
from dpca.linalg import (
    AUDIT_EVERY,
    AUDITED_ROWS,
    Array,
    Sample,
    Spectrum,
    Summary,
    cached_tile_rows,
    gram_tile_rows,
    reaching,
    tolerance,
)
from dpca.model.categories import MOST_LEVELS
from dpca.model.preprocess import Preprocessor
from dpca.settings import FitSettings, ReadSettings
from dpca.solvers.row_filter import RowFilter
from dpca.solvers.statistics import Statistics, SummaryPass
from dpca.sources import Block, Layout, SourceInfo, digest

T = TypeVar("T")

WIDE = 1000
VERY_WIDE = 4096
WHOLE_SPECTRUM = ("min_eigenvalue", "recall")
"""The selections that look at more components than they keep."""
RECALL_BYTES = 2**27
"""Of the sample in which neighbours are sought."""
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
    statistics: Statistics
    spectrum: Spectrum
    count: int
    recall: str | None = None
    """JSON: the measurements, if they chose the count."""


@dataclass(frozen=True)
class Solver(ABC):
    """One way to the components of one source, within one plan."""

    plan: Plan
    settings: FitSettings
    float32: bool = False
    """Whether it multiplies in float32."""
    reason: str = ""
    selection: RowFilter = RowFilter()  # noqa: RUF009
    sample_size: int = 0
    """How many rows the first pass keeps, for a model's drift profile and limits."""
    choose: Callable[[Solution], Solution] | None = None
    """Sets the count, if that takes more than the spectrum."""

    name: ClassVar[str]
    is_exact: ClassVar[bool] = True
    is_incremental: ClassVar[bool] = False
    """Whether a refit builds on saved summaries."""

    @classmethod
    def suits(cls, layout: Layout) -> bool:
        """Whether `auto` should consider it."""
        return True

    @abstractmethod
    def cost(self) -> float:
        """Of the fit, in multiplications at the speed of a matrix product."""

    @abstractmethod
    def footprint(self) -> Footprint | None:
        """`self.projecting()` with what the fit adds, or None if the budget is hopeless."""

    @abstractmethod
    def solve(self, passes: Passes) -> Solution:
        """Raises a `Shortfall` unless every kept variance is within `accuracy`."""

    @property
    def passes(self) -> int:
        """Over the rows, as a rule, to fit."""
        return 1

    def accuracy(self, source: SourceInfo) -> float:
        return tolerance(source.dtype)

    def in_float32(self) -> Self:
        """Itself with float32 products, if it has them and they pay."""
        return self

    def try_on_sample(self, passes: Passes) -> None:
        """Raise the `Shortfall` that a few blocks show `solve` would raise after a whole pass."""
        return

    @classmethod
    def planned(cls, layout: Layout, settings: FitSettings, machine: Machine) -> Self:
        demand = Demand(
            lambda plan: cls(plan, settings).footprint(),
            cls.enough_rows(layout),
            f"the {cls.name} solver on {layout.width:,} features",
        )
        return cls(make_plan(layout, demand, settings, machine), settings)

    @classmethod
    def enough_rows(cls, layout: Layout) -> int:
        return min(4 * layout.features, 8192)

    @property
    def shape(self) -> tuple[int, int]:
        return self.plan.layout.rows, self.plan.layout.width

    @property
    def read_cost(self) -> int:
        """Of one pass, in the unit of `cost`."""
        return _READ_COST * self.shape[0] * self.plan.layout.values

    @property
    def most_components(self) -> int:
        return self.settings.components or min(self.shape)

    @property
    def tile_rows(self) -> int:
        layout = self.plan.layout
        per_column = 12 if layout.in_memory else 2 if layout.stored else 4
        return min(self.plan.batch_rows, gram_tile_rows(layout.features, per_column))

    @property
    def summarized_width(self) -> int:
        """At most: with a column that marks the gaps of each numeric feature."""
        return self.shape[1] + self.plan.layout.features * (self.settings.missing == "mean")

    @property
    def tile_bytes(self) -> int:
        return 8 * min(self.tile_rows, self.shape[0]) * self.summarized_width

    def projecting(self) -> Footprint:
        needs = _projecting(self.plan, self.most_components)
        rows, width = self.shape
        searched = 3 * min(RECALL_BYTES, 8 * rows * width) * bool(self.settings.recall)
        return needs._replace(held=needs.held + searched)

    @property
    def most_levels(self) -> int:
        """That its plan can take."""
        return min(max(2 * self.plan.layout.levels, _UNPLANNED_LEVELS), MOST_LEVELS)

    def preparation(self, source: SourceInfo) -> Preprocessor:
        return Preprocessor(
            source.features,
            self.settings.missing,
            np.zeros(len(source.features)),
            log1p=self.settings.log1p,
            categorical=source.auxiliary.categorical,
            cosine=self.settings.cosine,
            total=self.settings.normalize_total,
            most_levels=self.most_levels,
            float32=self.float32,
        )

    def summarizing(self, passes: Passes, kind: type[Summary], rows_before: int = 0) -> SummaryPass:
        settings = self.settings
        selection = self.selection
        rows = min(selection.matching or self.shape[0], settings.fit_rows or math.inf) + rows_before
        may_lose = selection.auxiliary.names or selection.is_weighted
        drops = may_lose or "drop" in (settings.missing, settings.absent_chunks)
        sample = Sample.empty(self.sample_size, 1 if drops else int(rows))
        nothing = kind.empty(self.shape[1])
        preparation = self.preparation(passes.source)
        # Several audits even of few rows, unless they are so wide that each is dear.
        spacing = int(min(max(rows // 4, 128 * self.shape[1]), AUDIT_EVERY * AUDITED_ROWS))
        return SummaryPass(
            nothing, sample, preparation, selection, self.tile_rows, rows_before, spacing
        )

    def blocks(self, passes: Passes) -> list[Block]:
        return self.selection.blocks(passes.source, self.plan)

    def summarize(self, passes: Passes, work: SummaryPass, size: int) -> Statistics:
        """The pass that makes a summary, which takes `size` bytes."""
        # The last item keeps the summaries that earlier releases saved valid.
        key = [tag_of(type(work.nothing)), self.settings.missing, digest(None).hex()]
        found = self.reduce(passes, "Summarizing", work, key, size + 4096)
        if self.selection.counts is None:
            return found
        unread = passes.source.rows - sum(b.stop - b.start for b in self.blocks(passes))
        return replace(found, passed_over=found.passed_over + unread)

    def key(self, passes: Passes, own: object) -> list[object]:
        """All that decides the results of a pass, apart from its rows."""
        source = passes.source
        plan = self.plan
        chosen = [
            *self.selection.key(source),
            *(name for name in ("log1p", "cosine") if getattr(self.settings, name)),
        ]
        chosen += filter(None, [self.settings.normalize_total])
        if self.settings.cosine and plan.layout.is_single and not self.float32:
            chosen.append("unit rows in float64")
        return [own, source.meaning, plan.batch_rows, self.tile_rows, plan.is_chain, *chosen]

    def reduce(
        self,
        passes: Passes,
        label: str,
        work: Reduction[T],
        key: object,
        size: int,
        keep: bool = True,
    ) -> T:
        saving = passes.saving(passes.summaries, self.key(passes, key), size, lasting=keep)
        return passes.summarize(label, work, self.plan, self.blocks(passes), saving)

    def axes_needed(self, shares: Array) -> int:
        """Enough for `select`, whatever the rounding."""
        if self.settings.threshold == 1 or self.settings.selection in WHOLE_SPECTRUM:
            return len(shares)
        return self.settings.components or reaching(shares, 1, self.settings.share + 1e-9)

    def select(self, spectrum: Spectrum) -> int:
        if (least := self.settings.min_eigenvalue) is None:
            return self.settings.components or spectrum.reaching(self.settings.share)
        if not (count := spectrum.above(least)):
            raise InputError(
                f"No component has a variance above {least:g}: the largest is only "
                f"{spectrum.variances[0]:.4g}. Lower `min_eigenvalue`, or give `threshold`."
            )
        return count

    def require_resolved(self, spectrum: Spectrum, count: int, source: SourceInfo) -> None:
        """For a solver that squares the rows, and so resolves less than an SVD does."""
        kept = spectrum.variances[:count]
        if spectrum.noise > self.accuracy(source) * kept[-1]:
            raise self.too_small(len(kept), kept[-1] / spectrum.columns.total)

    def too_small(self, number: int, share: float) -> Shortfall:
        return Shortfall(
            f"component {number} holds {f'{share:.0e}' if share else 'none'} of the variance, too "
            f"little for the {self.name} solver to resolve",
            "Keep fewer components, or use `solver='tsqr'` with the memory that it needs.",
        )


def rows_to_multiply(layout: Layout) -> int:
    """Enough for a batch that is multiplied by vectors, and not by itself."""
    return 512 if layout.features > VERY_WIDE else Solver.enough_rows(layout)


def plan_projecting(layout: Layout, columns: int, settings: ReadSettings, machine: Machine) -> Plan:
    """For a run that only writes `columns` values a row."""
    demand = Demand(partial(_projecting, columns=columns), rows_to_multiply(layout), "the results")
    return make_plan(layout, demand, settings, machine)


def _projecting(plan: Plan, columns: int) -> Footprint:
    rows = plan.layout.rows
    width = max(plan.layout.width, 1)
    tile = width * min(cached_tile_rows(width), plan.rows_at_once)
    sampled = 3 * min(sample_size(width), rows) // 2
    if plan.layout.is_sparse:
        tile = 8 * width
        sampled = min(sampled, 2**22 // width)
    writing = 24 * plan.piece_rows(columns) * columns + 16 * tile
    return Footprint(writing=writing, held=8 * width * max(6 * columns, sampled))
