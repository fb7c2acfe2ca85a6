"""How odd a row is: far out along the components (T squared), or far from them (squared error).

A filled gap is no observation, so it must not make a row look odd. Rows that have gaps are judged
again, by their observed values alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Rows, Sparse
from dpca.model.categories import MISSING_LEVEL
from dpca.model.likelihood import noise_variance
from dpca.model.scoring import Observer, ScoredTile, score_rows

if TYPE_CHECKING:
    from dpca.model.model import Model

COLUMNS = {"t2": np.float64, "spe": np.float64, "anomalous": np.bool_, "worst_feature": np.int32}
LIMIT_ROWS = 20_000
"""Limits from so many rows flag 1% of others, give or take 0.07%."""
_FLAGGED = 0.01
_TOLERATED = 1.3
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}
"""A squared error below this share of the total variance is rounding noise."""
_TIES = 1e-5
_JUDGED_VALUES = 2**18
_SOLVED_VALUES = 2**20
_LEAST_NOISE = 1e-9
"""This is a share of a component's variance. With no noise at all, gaps could hold anything."""


class Misfits(Observer):
    """This gathers the squared error and T squared of each row of a batch.

    A row with no scores has NaN.
    """

    spoils_tile = True

    def __init__(self, model: Model, rows: int, *, blames: bool = False) -> None:
        """Make room for so many `rows`. If it `blames`, it also finds each row's worst feature."""
        self._model = model
        variances = model.explained_variance
        self._precisions = 1 / np.where(variances > 1e-24 * variances[0], variances, np.inf)
        is_scaled = model.empty.any() or np.any(model.scale != 1)
        self._weights = ~model.empty / model.scale if is_scaled else None
        self.values = np.full((2, rows), np.nan)
        """The first row holds the squared errors, and the second T squared."""
        self.lengths = np.zeros(rows)
        """These are the squared lengths of the rows, once centred and scaled."""
        self._worst = np.full(rows, -1, np.int32) if blames else None
        self._to_discount: Array | None = None
        if blames:
            self._blame_axes, self._blame_units = self._blame_matrices()

    def add(self, scored: ScoredTile) -> None:
        model = self._model
        tile = scored.tile
        negligible = np.finfo(tile.dtype).eps ** 2 * np.float64(model.total_variance)
        is_off_centre = np.sum((scored.offset / model.scale) ** 2) > negligible
        with np.errstate(over="ignore", invalid="ignore"):
            lengths = tile.row_squares(scored.offset if is_off_centre else None, self._weights)
            explained = np.dot(scored.squared_scores, np.ones(model.n_components))
            self.lengths[tile.positions] = lengths
            self.values[0][tile.positions] = np.maximum(lengths - explained, 0)
            self.values[1][tile.positions] = np.dot(scored.squared_scores, self._precisions)
            if self._worst is not None:
                axes = self._blame_axes.astype(tile.dtype, copy=False)
                units = self._blame_units.astype(tile.dtype, copy=False)
                self._worst[tile.positions] = tile.furthest(scored.scores, axes, units)

    @property
    def complete(self) -> Array:
        """Give the positions of the rows that have scores."""
        return np.flatnonzero(~np.isnan(self.values[0]))

    def leave_out(self, positions: Array) -> None:
        """Treat those rows as ones that have no scores."""
        self.values[:, positions] = np.nan
        if self._worst is not None:
            self._worst[positions] = -1

    def write(self, out: Mapping[str, Array]) -> int:
        """Fill the `COLUMNS`, and count the rows that are flagged."""
        spe, t2 = self.values
        flags = _flagged(self._model, self.values.T)
        for name, cells in zip(COLUMNS, (t2, spe, flags, self._worst), strict=True):
            out[name][...] = np.reshape(np.asarray(cells), out[name].shape)
        return int(flags.sum())

    def discount_gaps(self, rows: Rows, positions: Array | None = None) -> int:
        """Judge the rows at `positions`, by default all, by their observed values alone.

        It costs a small solve for each row with a gap. Returns how many were judged anew.
        """
        if self._to_discount is None:
            self._to_discount = _rows_with_gaps(self._model, rows)
        if positions is None:
            positions = self.complete
        has_scores = ~np.isnan(self.values[0][positions])
        positions = positions[self._to_discount[positions] & has_scores]
        self._to_discount[positions] = False
        step = max(_JUDGED_VALUES // self._model.n_features, 1)
        for start in range(0, len(positions), step):
            self._judge_observed(rows, positions[start : start + step])
        return len(positions)

    def discount_gaps_of_worst(self, rows: Rows, count: int) -> None:
        """Do as `discount_gaps` for just enough rows to tell the `count` oddest of all."""
        last = min(4 * count, self.values.shape[1] - 1)
        while True:
            worst = np.argpartition(-self.values, last, axis=1)[:, : last + 1]  # NaN sorts last
            if not self.discount_gaps(rows, np.unique(worst)):
                return

    def _judge_observed(self, rows: Rows, positions: Array) -> None:
        model = self._model
        some = rows.only(positions)
        gaps = _gaps_of(model, some)
        centred = next(some.centred_arrays(model.mean, len(positions))) - model.mean_residual
        scaled = centred * (~model.empty / model.scale)
        filled = _least_odd(model, scaled, gaps)
        scores = filled @ model.components.T
        residuals = filled - scores @ model.components
        self.values[0][positions] = np.vecdot(residuals, residuals)
        self.values[1][positions] = scores**2 @ self._precisions
        if self._worst is not None:
            blame = abs(scores @ self._blame_axes - filled) / self._blame_units
            self._worst[positions] = np.where(gaps, -1, blame).argmax(axis=1)

    def _blame_matrices(self) -> tuple[Array, Array]:
        """Give the axes (k, d) and the units (d,) by which a row's worst feature is found.

        That is the one whose correction alone would most lower the sum of both measures, each over
        its limit (Alcala and Qin). The largest residual would often be a correlated neighbour's.
        """
        model = self._model
        assert model.spe_limit and model.t2_limit  # noqa: PT018
        kept = 1 - model.spe_limit / model.t2_limit * self._precisions
        units = np.sqrt(np.maximum(1 - kept @ model.components**2, 1e-16))
        return kept[:, None] * model.components, units


class _RawScores(Observer):
    """This keeps the scores as they are before whitening."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.values = np.empty(shape)

    def add(self, scored: ScoredTile) -> None:
        self.values[scored.tile.positions] = scored.scores


def misfits_of(model: Model, rows: Rows) -> tuple[Misfits, Array]:
    """Give the misfits of `rows`, and their scores before any whitening."""
    shape = (len(rows.values), model.n_components)
    misfits = Misfits(model, len(rows.values))
    raw_scores = _RawScores(shape)
    score_rows(model, rows, np.empty(shape), [misfits, raw_scores])
    return misfits, raw_scores.values


def observed_misfits(model: Model, rows: Rows) -> Array:
    """Give the squared error and T squared (n, 2) of those `rows` that count, as flags use them."""
    misfits, _ = misfits_of(model, rows)
    misfits.discount_gaps(rows)
    return np.asarray(misfits.values.T[rows.positions])


# The limits.


def with_limits(model: Model, sample: Array) -> Model:
    """Give `model` limits that together flag 1% of a `sample` (n, 2) of misfits, and as many each.

    They are its own quantiles, since those of a normal law flag far more of heavy-tailed rows.
    """
    if not len(sample):
        return model
    floors = [_ROUNDING[model.precision] * model.total_variance, 1e-10]
    descending = -np.sort(-sample, axis=0)
    most = int(_FLAGGED * len(sample))
    for rank in range(most, -1, -1):
        limits = np.clip(descending[rank] * (1 + _TIES), floors, np.finfo(float).max)
        if np.any(sample > limits, axis=1).sum() <= most:
            break
    return replace(model, spe_limit=float(limits[0]), t2_limit=float(limits[1]))


def limits_are_off(model: Model, sample: Array) -> bool:
    """Tell whether its limits flag far more or fewer of a `sample` than limits from that would."""
    now = int(_flagged(model, sample).sum())
    better = int(_flagged(with_limits(model, sample), sample).sum())
    return max(now, better) > _TOLERATED * min(now, better) + 10


def require_limits(model: Model) -> None:
    """Refuse a model that cannot flag rows."""
    if model.t2_limit is None:
        raise InputError(
            "This model has no limits for anomalies, as it is from before dpca 0.3. Fit it again."
        )


def _flagged(model: Model, misfits: Array) -> Array:
    return np.asarray((misfits[:, 0] > model.spe_limit) | (misfits[:, 1] > model.t2_limit))


# Rows that have gaps.


def _rows_with_gaps(model: Model, rows: Rows) -> Array:
    """Give a mask of the rows in which a number or a category is missing."""
    width = len(model.schema.inputs)
    has_gap = np.zeros(len(rows.values), bool)
    if rows.fill is not None:
        has_gap |= _lacks_a_number(rows.values, model.empty[:width])
    if rows.ones is not None:
        has_gap |= np.isin(rows.ones, _missing_levels(model)).any(axis=1)
    return has_gap


def _gaps_of(model: Model, rows: Rows) -> Array:
    """Give a mask (n, d) of what was not observed. A missing category hides all of its levels."""
    width = len(model.schema.inputs)
    gaps = np.zeros((len(rows.values), model.n_features), bool)
    numbers = rows.values.matrix().toarray() if isinstance(rows.values, Sparse) else rows.values
    gaps[:, :width] = np.isnan(numbers) & ~model.empty[:width]
    if rows.ones is not None:
        is_missing = np.isin(rows.ones, _missing_levels(model))
        gaps[:, width:] = is_missing[:, model.schema.input_of[width:] - width]
    return gaps


def _lacks_a_number(values: Array | Sparse, empty: Array) -> Array:
    if isinstance(values, Sparse):
        return values.row_sums(np.isnan(values.data) & ~empty[values.indices]) > 0
    return np.asarray(np.isnan(values[:, ~empty] if empty.any() else values).any(axis=1))


def _missing_levels(model: Model) -> list[int]:
    """Give the positions, among all levels, of those that stand for a gap."""
    levels = [level for each in model.categories.values() for level in each]
    return [position for position, level in enumerate(levels) if level == MISSING_LEVEL]


def _least_odd(model: Model, scaled: Array, gaps: Array) -> Array:
    """Fill the `gaps` of centred and scaled rows with the values that make each least odd.

    Those are their expectation under probabilistic PCA.
    """
    variances = np.maximum(model.explained_variance, np.finfo(float).tiny)
    kept = 1 - np.clip(noise_variance(model) / variances, _LEAST_NOISE, 1)
    axes = (np.sqrt(kept)[:, None] * model.components).T
    filled = np.where(gaps, 0, scaled)
    scores = filled @ axes
    counts = gaps.sum(axis=1)
    # Rows with as many gaps as each other are solved together.
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        step = max(_SOLVED_VALUES // (count * model.n_components), 1)
        for start in range(0, len(alike), step):
            some = alike[start : start + step]
            columns = np.nonzero(gaps[some])[1].reshape(len(some), count)
            filled[some[:, None], columns] = _solved(axes[columns], scores[some, :, None])[..., 0]
    return filled


def _solved(axes: Array, scores: Array) -> Array:
    """Solve (I - A A') x = A s for each row, by way of the smaller of its two square matrices."""
    gaps, components = axes.shape[1:]
    if gaps <= components:
        return np.asarray(np.linalg.solve(np.eye(gaps) - axes @ axes.mT, axes @ scores))
    return np.asarray(axes @ np.linalg.solve(np.eye(components) - axes.mT @ axes, scores))
