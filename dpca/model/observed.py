"""Rows that have gaps: which say too little for a score, and how odd the others are.

A gap is filled with its feature's mean. That is no observation, so it must neither give a row
scores of its own, nor make the row look odd.
"""

from __future__ import annotations

import numpy as np

from dpca.linalg import Array, Rows, Sparse
from dpca.model.categories import MISSING_LEVEL
from dpca.model.fitted import Fitted

_SOLVED_VALUES = 2**20
_LEAST_NOISE = 1e-9
"""As a share of a component's variance. With no noise at all, the gaps could hold anything."""


def faint_rows(model: Fitted, rows: Rows) -> Array:
    """Find the rows that have almost none of the features that the components use."""
    if rows.fill is None:
        return np.zeros(0, np.intp)
    leverage = model.leverage[: len(model.inputs)]
    positions = rows.positions
    if isinstance(rows.values, Sparse):
        values = rows.values
        lost = values.row_sums(np.isnan(values.data) * leverage[values.indices])
    else:
        if leverage.max() > model.least_leverage:  # a row that has this one feature has enough
            positions = positions[np.isnan(rows.values[positions, leverage.argmax()])]
        lost = np.zeros(len(rows.values))
        lost[positions] = np.isnan(rows.values[positions]) @ leverage
    return np.asarray(positions[model.leverage.sum() - lost[positions] <= model.least_leverage])


def rows_with_gaps(model: Fitted, rows: Rows) -> Array:
    """Give a mask of the rows in which a number or a category is missing."""
    has_gap = np.zeros(len(rows.values), bool)
    if rows.fill is not None:
        has_gap |= _lacks_a_number(rows.values, model.empty[: len(model.inputs)])
    if rows.ones is not None:
        has_gap |= np.isin(rows.ones + len(model.inputs), _missing_levels(model)).any(axis=1)
    return has_gap


def gaps_of(model: Fitted, rows: Rows) -> Array:
    """Give a mask (n, d) of what was not observed. A missing category hides all of its levels."""
    width = len(model.inputs)
    gaps = np.zeros((len(rows.values), model.n_features), bool)
    numbers = rows.values.matrix().toarray() if isinstance(rows.values, Sparse) else rows.values
    gaps[:, :width] = np.isnan(numbers) & ~model.empty[:width]
    if rows.ones is not None:
        is_missing = np.isin(rows.ones + width, _missing_levels(model))
        gaps[:, width:] = is_missing[:, model.input_of[width:] - width]
    return gaps


def _lacks_a_number(values: Array | Sparse, empty: Array) -> Array:
    if isinstance(values, Sparse):
        return values.row_sums(np.isnan(values.data) & ~empty[values.indices]) > 0
    return np.asarray(np.isnan(values[:, ~empty] if empty.any() else values).any(axis=1))


def _missing_levels(model: Fitted) -> list[int]:
    levels = [level for each in model.categories.values() for level in each]
    return [at for at, level in enumerate(levels, len(model.inputs)) if level == MISSING_LEVEL]


def least_odd(model: Fitted, scaled: Array, gaps: Array, noise: float) -> Array:
    """Fill the `gaps` of centred and scaled rows with the values that make each least odd.

    Those are their expectation under probabilistic PCA, with that variance of `noise`.
    """
    variances = np.maximum(model.explained_variance, np.finfo(float).tiny)
    kept = 1 - np.clip(noise / variances, _LEAST_NOISE, 1)
    axes = (np.sqrt(kept)[:, None] * model.components).T
    filled = np.where(gaps, 0, scaled)
    scores = filled @ axes
    counts = gaps.sum(axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        step = max(_SOLVED_VALUES // (count * model.n_components), 1)
        for some in (alike[start : start + step] for start in range(0, len(alike), step)):
            columns = np.nonzero(gaps[some])[1].reshape(len(some), count)
            filled[some[:, None], columns] = _solved(axes[columns], scores[some, :, None])[..., 0]
    return filled


def _solved(axes: Array, scores: Array) -> Array:
    """Solve (I - A A') x = A s for each row, by way of the smaller of its two square matrices."""
    gaps, components = axes.shape[1:]
    if gaps <= components:
        return np.asarray(np.linalg.solve(np.eye(gaps) - axes @ axes.mT, axes @ scores))
    return np.asarray(axes @ np.linalg.solve(np.eye(components) - axes.mT @ axes, scores))
