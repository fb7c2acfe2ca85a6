"""The leading eigenpairs of a covariance that is only known by what it does to vectors.

A block Lanczos method with thick restarts. Vectors are rows throughout.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpca.linalg.rows import Array

_BLOCKS_KEPT, _BLOCKS_AT_MOST = 2, 4
_DEPENDENT = 1e-10


@dataclass(frozen=True)
class Estimate:
    """The best that a subspace knows of the leading eigenpairs."""

    values: Array
    """Each is at most the true eigenvalue."""
    vectors: Array
    residuals: Array
    ceilings: Array
    """For all but the last of `values`, the most that the true eigenvalue can be."""
    rest: float
    """The most that any eigenvalue outside those can be."""


class Subspace:
    """An orthonormal basis, and the covariance applied to it."""

    def __init__(self, width: int, trace: float) -> None:
        self._basis = self._image = np.zeros((0, width))
        self._trace = trace
        self._random = np.random.default_rng(0)
        self.values = np.zeros(0)
        self._rotation = np.zeros((0, 0))

    @property
    def is_whole_space(self) -> bool:
        return len(self._basis) == self._basis.shape[1]

    def add(self, block: Array, image: Array) -> None:
        self._basis = np.vstack([self._basis, block])
        self._image = np.vstack([self._image, image])
        projected = self._basis @ self._image.T
        values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        self.values, self._rotation = np.maximum(values[::-1], 0), rotation.T[::-1]

    def estimate(self, count: int) -> Estimate:
        values, rotation = self.values[: count + 1], self._rotation[: count + 1]
        vectors = rotation @ self._basis
        residuals = rotation @ self._image
        residuals -= values[:, None] * vectors
        if self.is_whole_space:
            return Estimate(values, vectors, residuals, values, 0.0)
        # In a basis that begins with the Ritz vectors the covariance is [[values, R], [R', B]].
        # Raising B to rest * I can only raise the eigenvalues, and leaves a small problem.
        inner, products = values[:-1], residuals @ residuals.T
        rest = max(min(values[-1] + products[-1, -1] ** 0.5, self._trace - inner.sum()), 0)
        squares, axes = np.linalg.eigh(products[:-1, :-1])
        coupling = axes * np.sqrt(np.maximum(squares, 0))
        raised = np.block([[np.diag(inner), coupling], [coupling.T, rest * np.eye(len(inner))]])
        ceilings = np.linalg.eigvalsh(raised)[::-1][: len(inner)]
        return Estimate(values, vectors, residuals, ceilings, float(rest))

    def next_block(self, wishes: Array, size: int) -> Array:
        """`size` new orthonormal directions: those of `wishes`, then random ones."""
        width = self._basis.shape[1]
        if len(self._basis) + size > _BLOCKS_AT_MOST * size < width:
            kept = self._rotation[: _BLOCKS_KEPT * size]
            self._basis = kept @ self._basis
            self._image = kept @ self._image
        size = min(size, width - len(self._basis))
        block = self._new_directions(wishes)[:size]
        while len(block) < size:
            extra = self._random.standard_normal((size - len(block), width))
            block = self._new_directions(np.vstack([block, extra]))
        return block

    def _new_directions(self, vectors: Array) -> Array:
        lengths = np.linalg.norm(vectors, axis=1)
        vectors = np.asarray(vectors[lengths > 0] / lengths[lengths > 0, None])
        for _ in range(2):  # twice is enough
            vectors -= (vectors @ self._basis.T) @ self._basis
            squares, axes = np.linalg.eigh(vectors @ vectors.T)
            sound = np.flatnonzero(squares > _DEPENDENT)[::-1]
            vectors = (axes[:, sound] / np.sqrt(squares[sound])).T @ vectors
        return vectors
