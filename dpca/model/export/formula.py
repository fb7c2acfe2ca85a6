"""What the exports share: a step's formula as a tree, and the weights of the product."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dpca.linalg import Array

if TYPE_CHECKING:
    from dpca.model.model import Model


@dataclass(frozen=True, eq=False)
class Formula(NDArrayOperatorsMixin):
    """A stand-in for an array, which records the NumPy calls on it instead of running them.

    `Formula()` stands for the rows. `np.abs(Formula()) + 1` is then a tree of two calls.
    """

    function: Callable[..., Any] | None = None
    operands: Sequence[Any] = ()
    """Each is another formula, a number or an array."""
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        return Formula(ufunc, operands, keywords) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return Formula(function, operands, keywords)


def score_weights(model: Model) -> Array:
    """Give the matrix (k, d) from centred rows to scores, with scaling and whitening folded in."""
    return np.asarray(model.components / model.scale / model.score_scale[:, None])
