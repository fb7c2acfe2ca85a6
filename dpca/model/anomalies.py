"""How odd a row is: far out along the components (T squared), or far from them (squared error)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array, Rows
from dpca.model import observed
from dpca.model.likelihood import noise_variance
from dpca.model.projection import Projection, Scored

M = TypeVar("M", bound=Projection)

COLUMNS = {"t2": np.float64, "spe": np.float64, "anomalous": np.bool_, "worst_feature": np.int32}
LIMIT_ROWS = 20_000
"""Limits from so many rows flag 1% of others, give or take 0.07%."""
_FLAGGED = 0.01
_TOLERATED = 1.3
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}
"""Of a squared error, as a share of the total variance."""
_TIES = 1e-5
_JUDGED_VALUES = 2**18


class Misfits:
    """Of a batch, gathered from its tiles. A row that has no scores has NaN."""

    def __init__(self, model: Projection, rows: int, *, blames: bool = False) -> None:
        self._model = model
        variances = model.explained_variance
        self._precisions = 1 / np.where(variances > 1e-24 * variances[0], variances, np.inf)
        self.values = np.full((2, rows), np.nan)
        """The squared errors, and T squared."""
        self.lengths = np.zeros(rows)
        """Squared, of the rows as they are multiplied."""
        self._worst = np.full(rows, -1, np.int32) if blames else None
        self._undiscounted: Array | None = None
        is_scaled = model.empty.any() or np.any(model.scale != 1)
        self._weights = ~model.empty / model.scale if is_scaled else None
        if blames:
            self._prepare_to_blame()

    def add(self, scored: Scored) -> None:
        """It spoils the tile."""
        model = self._model
        tile = scored.tile
        negligible = np.finfo(tile.dtype).eps ** 2 * np.float64(model.total_variance)
        is_off = np.sum((scored.offset / model.scale) ** 2) > negligible
        with np.errstate(over="ignore", invalid="ignore"):
            lengths = tile.row_squares(scored.offset if is_off else None, self._weights)
            explained = np.dot(scored.squared_scores, np.ones(model.n_components))
            self.lengths[tile.positions] = lengths
            self.values[0][tile.positions] = np.maximum(lengths - explained, 0)
            self.values[1][tile.positions] = np.dot(scored.squared_scores, self._precisions)
            if self._worst is not None:
                axes, units = (a.astype(tile.dtype, copy=False) for a in self._blaming)
                self._worst[tile.positions] = tile.furthest(scored.scores, axes, units)

    def discount_gaps(self, rows: Rows, positions: Array | None = None) -> int:
        """Judge the rows at `places`, by default all, by their observed values alone.

        It costs a small solve for each row with a gap. Returns how many were judged anew.
        """
        if self._undiscounted is None:
            self._undiscounted = observed.rows_with_gaps(self._model, rows)
        positions = self.complete if positions is None else positions
        positions = positions[self._undiscounted[positions] & ~np.isnan(self.values[0][positions])]
        self._undiscounted[positions] = False
        step = max(_JUDGED_VALUES // self._model.n_features, 1)
        for start in range(0, len(positions), step):
            self._judge_observed(rows, positions[start : start + step])
        return len(positions)

    def discount_gaps_of_worst(self, rows: Rows, count: int) -> None:
        """Do as `discount_gaps` for just enough rows to tell the `count` oddest of all."""
        while True:
            many = min(4 * count, self.values.shape[1] - 1)
            worst = np.argpartition(-self.values, many, axis=1)[:, : many + 1]  # NaN sorts last
            if not self.discount_gaps(rows, np.unique(worst)):
                return

    def _judge_observed(self, rows: Rows, positions: Array) -> None:
        model = self._model
        some = rows.only(positions)
        gaps = observed.gaps_of(model, some)
        centred = next(some.tiles(model.mean, len(positions))) - model.mean_residual
        scaled = centred * (~model.empty / model.scale)
        filled = observed.least_odd(model, scaled, gaps, noise_variance(model))
        scores = filled @ model.components.T
        residuals = filled - scores @ model.components
        self.values[0][positions] = np.vecdot(residuals, residuals)
        self.values[1][positions] = scores**2 @ self._precisions
        if self._worst is not None:
            axes, units = self._blaming
            self._worst[positions] = np.where(gaps, -1, abs(scores @ axes - filled) / units).argmax(
                1
            )

    def leave_out(self, positions: Array) -> None:
        """Treat those rows as ones that have no scores."""
        self.values[:, positions] = np.nan
        if self._worst is not None:
            self._worst[positions] = -1

    def _prepare_to_blame(self) -> None:
        """The feature whose correction alone would most lower the sum of both measures, each over
        its limit (Alcala and Qin). Its residual would often point to a correlated neighbour."""
        model = self._model
        assert model.spe_limit and model.t2_limit  # noqa: PT018
        kept = 1 - model.spe_limit / model.t2_limit * self._precisions
        units = np.sqrt(np.maximum(1 - kept @ model.components**2, 1e-16))
        self._blaming = kept[:, None] * model.components, units

    @property
    def complete(self) -> Array:
        return np.flatnonzero(~np.isnan(self.values[0]))

    def write(self, out: Mapping[str, Array]) -> int:
        """Fill the `COLUMNS`, and count the rows that are flagged."""
        spe, t2 = self.values
        flags = _flagged(self._model, self.values.T)
        for name, cells in zip(COLUMNS, (t2, spe, flags, self._worst), strict=True):
            out[name][...] = np.reshape(np.asarray(cells), out[name].shape)
        return int(flags.sum())


def _flagged(model: Projection, misfits: Array) -> Array:
    flags: Array = (misfits[:, 0] > model.spe_limit) | (misfits[:, 1] > model.t2_limit)
    return flags


def are_off(model: Projection, sample: Array) -> bool:
    """Whether its limits flag far more or fewer of a `sample` than limits from that would."""
    now, better = (int(_flagged(m, sample).sum()) for m in (model, limited(model, sample)))
    return max(now, better) > _TOLERATED * min(now, better) + 10


def misfits_of(model: Projection, rows: Rows) -> tuple[Misfits, Array]:
    """Give the misfits of `rows`, and their scores before any whitening."""
    misfits = Misfits(model, len(rows.values))
    out, scores = np.empty((2, len(rows.values), model.n_components))
    for scored in model.scored(rows, out):
        scores[scored.tile.positions] = scored.scores
        misfits.add(scored)
    return misfits, scores


def observed_misfits(model: Projection, rows: Rows) -> Array:
    """Give the squared error and T squared (n, 2) of those `rows` that count, as flags use them."""
    misfits, _ = misfits_of(model, rows)
    misfits.discount_gaps(rows)
    return np.asarray(misfits.values.T[rows.positions])


def limited(model: M, sample: Array) -> M:
    """With limits that together flag 1% of a `sample` (n, 2) of misfits, and as many each.

    They are its own quantiles, since those of a normal law flag far more of heavy-tailed rows.
    """
    if not len(sample):
        return model
    floors = _ROUNDING[model.precision] * model.total_variance, 1e-10
    descending = -np.sort(-sample, axis=0)
    most = int(_FLAGGED * len(sample))
    for rank in range(most, -1, -1):
        limits = np.clip(descending[rank] * (1 + _TIES), floors, np.finfo(float).max)
        if np.any(sample > limits, axis=1).sum() <= most:
            break
    return replace(model, spe_limit=float(limits[0]), t2_limit=float(limits[1]))


def require_limits(model: Projection) -> None:
    if model.t2_limit is None:
        raise InputError(
            "This model has no limits for anomalies, as it is from before dpca 0.3. Fit it again."
        )
