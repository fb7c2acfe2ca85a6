"""Choosing the number of components by the nearest neighbours that they keep."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dpca.blas import one_blas_thread
from dpca.engine import Passes, Reduction, this_machine
from dpca.errors import InputError, counted
from dpca.linalg import NEAREST, Array, Search, float_dtype
from dpca.model import Model, quantize
from dpca.model.scoring import score_rows
from dpca.monitor import monitor
from dpca.solvers.base import RECALL_BYTES, Solution, Solver
from dpca.solvers.finalize import finished_model
from dpca.solvers.row_filter import RowFilter
from dpca.sources import Batch, Block, Reader

_QUERIES = 1000
_FEWEST_ROWS = 5 * NEAREST
_MOST_ROWS = 100_000
_ROWS_PER_FEATURE = 5
"""With fewer, the components suit the fitted rows so well that recall is overstated by 0.01."""
_PARTS = 16
_STRETCHES = 32


class _Point(NamedTuple):
    """This is the recall at one number of components."""

    components: int
    bytes: int
    recall: float
    """This is what to expect of the whole source."""
    uncertainty: float
    """This is two standard errors."""
    sample_recall: float


def by_recall(passes: Passes, solver: Solver, solution: Solution) -> Solution:
    """Keep the fewest components that reach the target recall, and add the measurements."""
    settings = solver.settings
    source = passes.source
    rank = solution.spectrum.rank
    whole = finished_model(replace(solution, count=rank), solver, source, None)
    dtype = np.dtype(settings.dtype or float_dtype(source.dtype))
    target = settings.recall
    assert target is not None
    rows, share = _sample(passes, solver, whole)
    with one_blas_thread(), monitor().progress("Searching", len(rows)) as advance:
        curve = _Curve(whole, rows, share, dtype, settings.workers or this_machine().cores)
        if curve.search.blurred > 0.5:
            raise InputError(
                f"The rows of {source.label} lie so far out, beside the distances between "
                "neighbours, that a search cannot rank them. Use `standardize`, or `components`."
            )
        count = curve.reaching(target)
        advance(len(rows))
    if count is None:
        best = max(curve.points.values(), key=lambda point: point.recall)
        advice = "Lower `recall`"
        if quantize.is_short(dtype):
            advice += ", or use a wider `dtype`"
        if settings.whiten:
            advice += ", or drop `whiten`"
        raise InputError(
            f"A recall of {target:g} is out of reach as {dtype}. The best is {best.recall:.3f}, "
            f"with {counted(best.components, 'component')}. {advice}."
        )
    found = {
        "target": target,
        "metric": _metric(whole),
        "dtype": dtype.name,
        "rows": source.rows,
        "sample": len(rows),
        "queries": curve.queries,
        "curve": [curve.points[count]._asdict() for count in sorted(curve.points)],
    }
    return replace(solution, count=count, recall=json.dumps(found))


def _metric(model: Model) -> str:
    """Name the search that the scores are for. Only uncentred ones keep inner products."""
    if model.cosine:
        return "cosine"
    return "Euclidean distance" if model.center else "inner product"


class _Curve:
    """This is recall against the number of components, measured where it is asked for."""

    def __init__(self, model: Model, rows: Array, share: float, dtype: np.dtype[Any], threads: int):
        self._model = model
        self._rows = rows
        self._dtype = dtype
        self._steps = -math.log(share, _PARTS)
        self.points: dict[int, _Point] = {}
        self.queries = min(_QUERIES, len(rows))
        queries = np.sort(np.random.default_rng(0).choice(len(rows), self.queries, replace=False))
        parts = _PARTS if share < 1 and len(rows) >= _PARTS * _FEWEST_ROWS else 1
        by_product = _metric(model) == "inner product"
        self.search = Search(rows, queries, parts=parts, threads=threads, by_product=by_product)

    def reaching(self, target: float) -> int | None:
        """Count the components that reach `target`, to within 1%, since each trial is a search."""
        most = self._model.n_components
        low = 0
        high = min(max(most // 16, 2), most)
        while self._at(high) < target:
            if high == most:
                return None
            low = high
            high = min(2 * high, most)
        while high - low > max(1, high // 100):
            below = self._at(low) if low else 0
            above = self._at(high)
            share = np.clip((target - below) / (above - below), 0.2, 0.8)
            middle = int(np.clip(round(low + share * (high - low)), low + 1, high - 1))
            if self._at(middle) < target:
                low = middle
            else:
                high = middle
        return high

    def _at(self, count: int) -> float:
        """Give the recall of the first `count` components, as their scores would be stored."""
        if count not in self.points:
            model = self._model.leading(count)
            scores = model.projector.finish(self._rows[:, :count].copy())
            stored, _ = quantize.rounded(scores, self._dtype, model)
            scores[...] = stored
            among_all, among_part = self.search.recall(scores, by_product=not model.center)
            self.points[count] = self._point(count, among_all, among_part)
        return self.points[count].recall

    def _point(self, count: int, among_all: Array, among_part: Array) -> _Point:
        """Extend the recall among a part of the sample, and among all of it, to the source.

        Where neighbours are lost as the sample grows, it expects that to go on at the same rate.
        Where they are gained, it does not count on more.
        """
        missed = 1 - among_all.mean()
        missed_before = 1 - among_part.mean()
        growth = max((missed + 1e-3) / (missed_before + 1e-3), 1) ** self._steps
        odds = growth * missed / max(1 - missed, 1e-9)
        each = among_all + (among_all - among_part) * self._steps
        # Queries that lie together may be alike.
        means = [stretch.mean() for stretch in np.array_split(each, _STRETCHES)]
        error = max(each.std() / len(each) ** 0.5, np.std(means) / _STRETCHES**0.5)
        return _Point(
            components=count,
            bytes=count * self._dtype.itemsize,
            recall=round(float(1 / (1 + odds)), 4),
            uncertainty=round(float(2 * error), 4),
            sample_recall=round(float(1 - missed), 4),
        )


def _sample(passes: Passes, solver: Solver, model: Model) -> tuple[Array, float]:
    """Draw distinct rows, turned to the components, and give the share that was drawn too.

    A query with copies in the sample would not be held out.
    """
    source = passes.source
    plan = solver.plan.unchained()
    dtype = float_dtype(passes.source.dtype)
    wanted = min(RECALL_BYTES // (dtype.itemsize * model.n_features), _MOST_ROWS)
    edges = np.array(source.layout.readable_ranges(wanted // _STRETCHES))
    row_filter = RowFilter(edges=edges, counts=np.diff(edges)).sample(wanted)
    _require(source.label, model, model.effective_samples or model.n_samples, "fitted row")
    reduction = _SamplePass(_rotation_model(model, dtype), row_filter, dtype)
    found = passes.over_sample(reduction, plan, row_filter.blocks(source, plan))
    keys = np.concatenate([keys for keys, _ in found])
    is_first = np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
    rows = np.empty((int(is_first.sum()), model.n_features), dtype)
    start = 0
    if len(rows) < max(len(keys) / 2, _FEWEST_ROWS):
        _require(source.label, model, len(rows), "distinct row")
    while found:  # so that there are never two copies
        _, some = found.pop(0)
        distinct = some[is_first[: len(some)]]
        is_first = is_first[len(some) :]
        rows[start : start + len(distinct)] = distinct
        start += len(distinct)
    return rows, min(wanted / source.rows, 1)


def _require(label: str, model: Model, rows: float, noun: str) -> None:
    """Refuse too few rows to tell how new queries fare."""
    if rows < (needed := max(_ROWS_PER_FEATURE * model.n_features, _FEWEST_ROWS)):
        raise InputError(
            f"{label} has {counted(int(rows), noun)}, and `recall` needs {needed:,} to tell how "
            f"new queries of {model.n_features:,} features fare. Give `components` instead."
        )


def _rotation_model(model: Model, dtype: np.dtype[Any]) -> Model:
    """Give `model` all d axes, since rows that were not fitted may vary along any."""
    axes = model.components
    if len(axes) < model.n_features:
        axes = np.vstack([axes, np.linalg.qr(axes.T, "complete").Q.T[len(axes) :]])
    return replace(model, components=axes, whiten=False, precision=dtype.name)


_Sample = list[tuple[Array, Array]]
"""For each batch, this holds a fingerprint of each row, and the rows."""


@dataclass(frozen=True)
class _SamplePass(Reduction[_Sample]):
    """This gives the sampled rows, turned to the components."""

    model: Model
    row_filter: RowFilter
    dtype: np.dtype[Any]

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> _Sample:
        model = self.model
        chosen = self.row_filter.chosen(batch, reader.describe_row)
        rows = model.preprocessor.prepare(batch, reader.describe_row, chosen).rows
        scores = np.empty((len(batch.values), model.n_components), self.dtype)
        score_rows(model, rows, scores)
        tiles = rows.centred_arrays(np.zeros(rows.width, self.dtype), 256)
        keys = [hashlib.sha1(row.tobytes()).digest()[:8] for tile in tiles for row in tile]
        return [(np.frombuffer(b"".join(keys), np.uint64), scores[rows.positions])]

    def merge(self, first: _Sample, second: _Sample) -> _Sample:
        return first + second
