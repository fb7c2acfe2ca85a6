"""Loadings as factor analysis reads them."""

import numpy as np

from dpca.linalg.products import Array

_MOST_ROUNDS = 200
_SETTLED = 1e-8


def varimax(loadings: Array) -> Array:
    """Give the rotation (m, m) that leaves few of `loadings` (d, m) large (Kaiser, normalized).

    The factors come out strongest first, each with its largest loading positive.
    """
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    unit = (loadings / np.where(lengths > 0, lengths, 1))[lengths[:, 0] > 0]
    rotation = np.eye(loadings.shape[1])
    criterion = 0.0
    for _ in range(_MOST_ROUNDS):
        rotated = unit @ rotation
        squares = rotated * rotated
        left, singular, right = np.linalg.svd(unit.T @ (rotated * (squares - squares.mean(axis=0))))
        if singular.sum() <= criterion * (1 + _SETTLED):
            break
        rotation = left @ right
        criterion = singular.sum()
    rotation = rotation[:, np.argsort(-np.sum((loadings @ rotation) ** 2, axis=0), kind="stable")]
    factors = loadings @ rotation
    largest = factors[np.abs(factors).argmax(axis=0), np.arange(factors.shape[1])]
    return rotation * np.where(largest < 0, -1, 1)
