"""The leading eigenpairs of a covariance that is only known by what it does to vectors.

A block Lanczos method with thick restarts. Vectors are rows throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dpca.linalg.products import Array

_BLOCKS_KEPT = 2
_BLOCKS_AT_MOST = 4
_STRIPE = 4096
_DEPENDENT = 1e-10
_RISK = 1e-6
"""With this chance, the random starts all but miss one of the leading eigenvectors."""


class Estimate(NamedTuple):
    """These are upper bounds on the eigenvalues, if nothing larger lies outside the subspace."""

    ceilings: Array
    rest: float
    """This bounds all that follow the `ceilings`."""


class _Step(NamedTuple):
    """This is a pass, in terms of the m Ritz pairs that it gave, before any were dropped."""

    values: Array
    coupling: Array
    """These (m, b) are their residuals, in the block that follows."""
    block: Array
    """This (b, m) is the block that was multiplied."""
    starts: Array
    """These (any, m) are the random vectors that were new in it."""

    @property
    def reach(self) -> Array:
        """Give each value plus the length of its residual. Some eigenvalue lies that near it."""
        reach: Array = self.values + np.hypot.reduce(self.coupling, axis=1)
        return reach


class Subspace:
    """These are Ritz pairs of the covariance. All their residuals lie in the span of `block`."""

    def __init__(self, width: int, trace: float) -> None:
        self.values = np.zeros(0)
        """These fall in size, and each is at most the true eigenvalue."""
        self.vectors = np.zeros((0, width))
        self.block = np.zeros((0, width))
        """These orthonormal directions are multiplied next, until the space is used up."""
        self._room = np.zeros((0, width))
        """This begins with `vectors`. They are turned in place, since they may take gigabytes."""
        self._starts = np.zeros((0, width), np.float32)
        self._steps: list[_Step] = []
        self._trace = trace
        self._random = np.random.default_rng(0)

    @property
    def size(self) -> int:
        """Count the random vectors that it has grown from."""
        return len(self._starts)

    def widen(self, size: int) -> None:
        """Draw more random vectors, until there are `size`."""
        if size > self.size:
            self._starts = np.vstack([self._starts, self._draw(size - self.size)])

    def add(self, image: Array) -> None:
        """Take in the block, given the covariance applied to it. It spoils `image`."""
        known = len(self.values)
        count = len(self.values) + len(image)
        if count > len(self._room):
            rows = max(count, min(_BLOCKS_AT_MOST * self.size, image.shape[1]))
            self._room = np.empty((rows, image.shape[1]))
            self._room[:known] = self.vectors
        self.vectors = self._room[:count]
        self._room[known:count] = self.block
        del self.block
        projected = np.diag(np.pad(self.values, (0, len(image))))
        projected[known:] = image @ self.vectors.T
        residuals = _less(image, projected[known:], self.vectors)
        self.block = _new_directions(residuals, self.vectors)
        if len(self.block) < self.size:
            self._draw(self.size - len(self.block))

        values, rotation = np.linalg.eigh(projected, "L")
        values = np.maximum(values[::-1], 0)
        rotation = rotation[:, ::-1]
        coupling = rotation[known:].T @ (residuals @ self.block.T)
        starts = self._starts[sum(len(step.starts) for step in self._steps) :] @ self.vectors.T
        self._steps.append(_Step(values, coupling, rotation[known:].copy(), starts @ rotation))

        kept = np.arange(len(values))
        if len(values) + self.size > _BLOCKS_AT_MOST * self.size < image.shape[1]:
            # Past the first block, keep those that may yet rise highest. On a plateau, dropping
            # them for more converged copies would undo the progress at every restart.
            promise = np.where(kept <= self.size, np.inf, self._steps[-1].reach)
            kept = np.sort(np.argsort(-promise, stable=True)[: _BLOCKS_KEPT * self.size])
        self.values = values[kept]
        self.vectors = _turned(rotation.T[kept], self.vectors)

    def estimate(self) -> Estimate:
        """Bound the eigenvalues well enough to plan by. `is_accurate` does not rely on it."""
        size = self.size
        reach = self._steps[-1].reach
        return Estimate(reach[:size], min(float(reach[size]), self._remainder(size)))

    def is_accurate(self, count: int, accuracy: float, noise: float) -> bool:
        """Tell whether the first `count` values, fewer than `size`, are that accurate."""
        allowed = self.values[:count] * (1 + accuracy) + noise
        if self._is_within(allowed, allowed[-1]):
            return True
        # That takes many passes, but is all that a plateau allows. A floor in a gap takes few.
        beyond = self.values[count - 1 : (count + self.size) // 2 + 1]
        upper, lower = beyond[np.argmin(np.diff(beyond)) :][:2]
        is_gap = upper - lower > allowed[-1] - beyond[0]
        return bool(is_gap) and self._is_within(allowed, (upper + lower) / 2)

    def _is_within(self, allowed: Array, floor: float) -> bool:
        """Tell whether each eigenvalue above `floor` is found, and none exceeds `allowed`."""
        found = self.values[self.values > floor]
        # Lehmann's bounds, which hold if there are no others.
        pull = self._steps[-1].coupling[: len(found)] / np.sqrt(found - floor)[:, None]
        ceilings = np.linalg.eigvalsh(np.diag(found) + pull @ pull.T)[::-1]
        if np.any(ceilings[: len(allowed)] > allowed[: len(found)]):
            return False
        return self._remainder(len(found)) <= floor or not self._may_hide(len(found), floor)

    def _remainder(self, count: int) -> float:
        """Give the variance that the first `count` values leave."""
        return max(self._trace - float(self.values[:count].sum()), 0)

    def _may_hide(self, count: int, value: float) -> bool:
        """Tell whether the first `count` can have missed an eigenvalue of `value` or more.

        Small residuals do not exclude it: a spike above a wide plateau hardly shows in them. But
        its eigenvector u meets each Ritz vector by (residual . u) / (value - Ritz value), and so,
        step by step, the starts by `shadow` (block . u), where |block . u| <= 1. The shadow is the
        inverse of the Lanczos polynomial, and shrinks with every pass and for any larger value.
        Once it is smaller than random starts would cast, apart from those of the vectors that
        were found, there is no such u.
        """
        shadow = np.zeros((0, 0))
        for step in self._steps:
            starts = np.vstack([shadow @ step.block[: shadow.shape[1]], step.starts])
            shadow = starts / (value - step.values) @ step.coupling
        found, _ = np.linalg.qr(self._starts @ self.vectors[:count].T)
        shadow -= found @ (found.T @ shadow)
        return not np.linalg.norm(shadow) < _least_singular_value(self.size, count + 1)

    def _draw(self, count: int) -> Array:
        """Draw so many random vectors, whose directions join the block."""
        drawn = self._random.standard_normal((count, self.block.shape[1])).astype(np.float32)
        directions = _new_directions(drawn.astype(float), np.vstack([self.vectors, self.block]))
        self.block = np.vstack([self.block, directions])
        return drawn


def _least_singular_value(rows: int, columns: int) -> float:
    """Bound that of a tall Gaussian matrix, but for `_RISK` (Chen and Dongarra)."""
    freedom = rows - columns + 1
    return math.exp((math.log(_RISK) + math.lgamma(freedom + 1)) / freedom) / math.sqrt(rows)


def _stripes(vectors: Array) -> Iterator[slice]:
    return (slice(at, at + _STRIPE) for at in range(0, vectors.shape[1], _STRIPE))


def _turned(rotation: Array, vectors: Array) -> Array:
    """Give `rotation @ vectors`, in the first rows of `vectors`."""
    for stripe in _stripes(vectors):
        vectors[: len(rotation), stripe] = rotation @ vectors[:, stripe]
    return vectors[: len(rotation)]


def _less(vectors: Array, shares: Array, basis: Array) -> Array:
    """Give `vectors - shares @ basis`, in place."""
    for stripe in _stripes(vectors):
        vectors[:, stripe] -= shares @ basis[:, stripe]
    return vectors


def _new_directions(vectors: Array, basis: Array) -> Array:
    """Give orthonormal directions for all that `vectors` add to `basis`."""
    vectors = vectors / (max(vectors.max(), -vectors.min()) or 1)
    # Along their principal axes, a short direction is not lost beside a long one.
    vectors = _turned(np.linalg.eigh(vectors @ vectors.T).eigenvectors.T, vectors)
    lengths = np.sqrt(np.vecdot(vectors, vectors))[:, None]
    vectors /= np.where(lengths > 0, lengths, 1)
    for _ in range(2):  # twice is enough
        _less(vectors, vectors @ basis.T, basis)
        squares, axes = np.linalg.eigh(vectors @ vectors.T)
        sound = np.flatnonzero(squares > _DEPENDENT)[::-1]
        vectors = _turned((axes[:, sound] / np.sqrt(squares[sound])).T, vectors)
    return vectors
