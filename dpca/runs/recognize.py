"""Knowing published rows by their scores, where their files were written anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpca.engine import Passes, Plan, Reduction
from dpca.linalg import Array
from dpca.model import Projection, quantize
from dpca.runs.decide import feature_changes
from dpca.runs.job import Run
from dpca.settings import WriteSettings
from dpca.solvers import plan_projecting
from dpca.sources import Batch, Block, Reader

_SAMPLED_ROWS = 256
_SCORES = 8


class Found(NamedTuple):
    """Of the distinct rows of a sample: how many the version holds never, once and twice."""

    rows: int
    never: int
    once: int
    twice: int

    @property
    def has_published_rows(self) -> bool:
        """Fresh rows match too if few values are possible, but then once² <= 2 never twice."""
        return bool(self.once > 1.5 * np.sqrt(2 * (self.never + 1) * (self.twice + 1)))

    @property
    def is_published(self) -> bool:
        return self.never <= 0.05 * self.rows and self.once > 0.5 * self.rows

    @classmethod
    def of(cls, matches: Array, rows: int) -> Found:
        return cls(rows, *np.bincount(matches, minlength=3)[:3].tolist())


def find(
    run: Run, settings: WriteSettings, plan: Plan, starts: Sequence[Sequence[int]]
) -> list[Found]:
    """For each start and stop, of a sample of the batch of rows that begins there.

    It reads all the current version's scores, and finds nothing if they cannot be compared.
    """
    from scipy.spatial import KDTree

    previous = run.previous
    source = run.source
    if not previous or feature_changes(source.features, source.auxiliary, previous.model):
        return []
    if not previous.has_its_files():
        return []
    model = previous.model
    executor = run.passes.executor
    rows = Passes(source.conformed(model.inputs), executor, scratch=run.passes.scratch)
    ends = ([start, min(stop, start + plan.batch_rows)] for start, stop in starts)
    blocks = [rows.source.blocks(edges)[0] for edges in ends]
    sampling = _Sampling(model, settings.missing, np.dtype(previous.record.scores.dtype))
    samples = rows.over_rows("Sampling", sampling, plan.unchained(), blocks, None).value
    distinct, which = np.unique(np.vstack(samples), axis=0, return_inverse=True)
    if not len(distinct):
        return []
    stored = Passes(previous.values_source(), executor)
    tolerance = 1e-4 if stored.source.layout.is_single or source.layout.is_single else 1e-9
    reading = plan_projecting(stored.source.layout, 1, settings, executor.machine())
    searching = _Searching(model, sampling.stored, KDTree(distinct), tolerance)
    blocks = stored.source.blocks(reading.edges)
    matches = stored.over_rows("Comparing", searching, reading, blocks, None).value
    each = np.split(which.ravel(), np.cumsum([len(sample) for sample in samples])[:-1])
    return [Found.of(matches[np.unique(own)], len(own)) for own in each]


def _comparable(model: Projection, scores: Array, stored: np.dtype[Any]) -> Array:
    """The first scores of the complete rows, in units in which rounding is alike for all."""
    deviations = np.sqrt(model.explained_variance[:_SCORES]) if model.whiten else 1
    scores = quantize.unrounded(scores[:, :_SCORES], stored, model)
    scores = scores * (deviations / np.sqrt(model.total_variance))
    return np.compress(np.isfinite(scores).all(axis=1), scores, axis=0)


@dataclass(frozen=True)
class _Sampling(Reduction[list[Array]]):
    model: Projection
    missing: str
    stored: np.dtype[Any]

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> list[Array]:
        scores = self.model.scores_of(
            batch, self.missing, reader.describe_row, np.dtype(np.float64)
        )
        scores = scores[:: len(scores) // _SAMPLED_ROWS + 1]
        scores = quantize.rounded(scores, self.stored, self.model, lambda _: "a row")[0]
        return [_comparable(self.model, scores, self.stored)]

    def merge(self, first: list[Array], second: list[Array]) -> list[Array]:
        return first + second


@dataclass(frozen=True)
class _Searching(Reduction[Array]):
    model: Projection
    stored: np.dtype[Any]
    tree: Any
    tolerance: float

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        scores = _comparable(self.model, batch.values, self.stored)
        _, nearest = self.tree.query(scores, p=np.inf, distance_upper_bound=self.tolerance)
        return np.bincount(nearest, minlength=self.tree.n + 1)[:-1]

    def merge(self, first: Array, second: Array) -> Array:
        return first + second
