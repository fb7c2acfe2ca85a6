"""Knowing published rows by their scores, where their files were written anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpca.engine import Plan, Reduction
from dpca.linalg import Array
from dpca.model import Model, quantize
from dpca.model.scoring import float64_scores
from dpca.runs.changes import column_changes
from dpca.runs.job import AnyJob
from dpca.solvers import plan_projecting
from dpca.sources import Batch, Block, Reader

_SAMPLED_ROWS = 256
_SCORES = 8


class Matches(NamedTuple):
    """How many of a sample's distinct rows the previous version holds never, once and twice."""

    rows: int
    never: int
    once: int
    twice: int

    @property
    def has_published_rows(self) -> bool:
        """Tell whether more rows match than would by chance.

        Fresh rows match too if few values are possible, but then once² <= 2 never twice.
        """
        return bool(self.once > 1.5 * np.sqrt(2 * (self.never + 1) * (self.twice + 1)))

    @property
    def is_published(self) -> bool:
        """Tell whether nearly all of the sample is published already."""
        return self.never <= 0.05 * self.rows and self.once > 0.5 * self.rows

    @classmethod
    def of(cls, matches: Array, rows: int) -> Matches:
        return cls(rows, *np.bincount(matches, minlength=3)[:3].tolist())


def find(job: AnyJob, plan: Plan, ranges: Sequence[Sequence[int]]) -> list[Matches]:
    """Look for a sample of the first batch of each of those `ranges` among the published scores.

    It reads all the previous version's scores, and finds nothing if they cannot be compared.
    """
    from scipy.spatial import KDTree

    previous = job.previous
    if not previous or column_changes(job.source, previous.model) or not previous.has_its_files():
        return []
    model = previous.model
    stored_dtype = np.dtype(previous.record.scores.dtype)

    source = job.source.conformed(model.schema.inputs)
    first_batches = ([start, min(stop, start + plan.batch_rows)] for start, stop in ranges)
    blocks = [source.blocks(edges)[0] for edges in first_batches]
    sampling = _SamplePass(model, job.settings.missing, stored_dtype)
    samples = job.passes.aside(source).over_rows("Sampling", sampling, plan.unchained(), blocks)
    distinct, which = np.unique(np.vstack(samples), axis=0, return_inverse=True)
    if not len(distinct):
        return []

    scores = previous.values_source()
    tolerance = 1e-4 if scores.layout.is_single or source.layout.is_single else 1e-9
    searching = _SearchPass(model, stored_dtype, KDTree(distinct), tolerance)
    plan = plan_projecting(scores.layout, 1, job.settings, job.passes.executor.machine())
    blocks = scores.blocks(plan.edges)
    matches = job.passes.aside(scores).over_rows("Comparing", searching, plan, blocks)
    by_sample = np.split(which.ravel(), np.cumsum([len(sample) for sample in samples])[:-1])
    return [Matches.of(matches[np.unique(own)], len(own)) for own in by_sample]


def _comparable(model: Model, scores: Array, stored: np.dtype[Any]) -> Array:
    """Give the first scores of the complete rows, in units in which all round alike."""
    deviations = np.sqrt(model.explained_variance[:_SCORES]) if model.whiten else 1
    scores = quantize.unrounded(scores[:, :_SCORES], stored, model)
    scores = scores * (deviations / np.sqrt(model.total_variance))
    return np.compress(np.isfinite(scores).all(axis=1), scores, axis=0)


@dataclass(frozen=True)
class _SamplePass(Reduction[list[Array]]):
    """This gives the comparable scores of a few rows of each batch, as they would be stored."""

    model: Model
    missing: str
    stored: np.dtype[Any]

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> list[Array]:
        scores = float64_scores(self.model, batch, self.missing, reader.describe_row)
        scores = scores[:: len(scores) // _SAMPLED_ROWS + 1]
        scores, _ = quantize.rounded(scores, self.stored, self.model)
        return [_comparable(self.model, scores, self.stored)]

    def merge(self, first: list[Array], second: list[Array]) -> list[Array]:
        return first + second


@dataclass(frozen=True)
class _SearchPass(Reduction[Array]):
    """This is counts, for each row in `tree`, the published rows that lie within `tolerance`."""

    model: Model
    stored: np.dtype[Any]
    tree: Any
    tolerance: float

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Array:
        scores = _comparable(self.model, batch.values, self.stored)
        _, nearest = self.tree.query(scores, p=np.inf, distance_upper_bound=self.tolerance)
        return np.bincount(nearest, minlength=self.tree.n + 1)[:-1]

    def merge(self, first: Array, second: Array) -> Array:
        return first + second
