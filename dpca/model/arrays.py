"""What a fit finds, as a model's file holds it."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from dpca.linalg import Array


@dataclass(frozen=True, eq=False, repr=False)
class Arrays:
    """Of d features onto k components. Each field is stored as an array of the same name."""

    mean: Array
    """(d,) what is subtracted: zeros unless `center`."""
    mean_residual: Array
    """(d,) what float64 rounds off the mean. It matters when the mean dwarfs the spread."""
    scale: Array
    """(d,) the standard deviations if `standardize`, else ones; over any feature weights."""
    components: Array
    """(k, d) with orthonormal rows."""
    explained_variance: Array
    """(k,)"""
    explained_variance_ratio: Array
    """(k,) the contribution of each component to `total_variance`."""
    spectrum: Array
    """The variances of all the components that the solver found, kept or not."""
    total_variance: float
    feature_mean: Array
    """(d,) what fills a gap."""
    feature_variance: Array
    """(d,) about that, before scaling."""
    feature_missing: Array
    """(d,) the share of each feature's values that were missing."""
    constant: Array
    """(d,) mask of the features that add nothing, since they do not vary."""
    empty: Array
    """(d,) mask of the features that had no values. Their loadings are zero."""
    n_samples: int
    ddof: int
    standardize: bool
    whiten: bool
    solver: str
    solver_reason: str
    precision: str
    """The arithmetic that is enough for projecting float32 rows: float32 or float64."""
    feature_shape: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    feature_dims: tuple[str, ...] | None
    feature_coords: str | None
    profile_cuts: Array
    """Quantiles of a sample of the fitted rows, against which drift is judged."""
    profile_below: Array
    profile_rows: int
    feature_attributes: str | None = None
    settings: str | None = None
    """JSON: those that decided it, given its rows. Format 1 has none."""
    missing: str = "error"
    log1p: bool = False
    center: bool = True
    levels: str = "{}"
    """JSON: by categorical column, its levels as text. They are the last features."""
    effective_samples: float | None = None
    """If the rows had weights: their sum, squared, over the sum of their squares."""
    t2_limit: float | None = None
    spe_limit: float | None = None
    cosine: bool = False
    dtype: str | None = None
    """Of the scores, unless they follow the rows."""
    source_dtype: str = "float64"
    int8_scale: float = 0.0
    """What a score of 1 in int8 stands for. It is one for all components."""
    recall: str | None = None
    """JSON: the measurements that chose the number of components."""
    profile_features: Array | None = None
    """Those that the drift profile covers, unless it covers all."""
    normalize_total: float | None = None
    mask: Array | None = None
    """Which of a source's features it uses, if not all."""
    unmasked: str | None = None
    """JSON: the fields of the `Features` that `mask` is of."""
    feature_units: str | None = None
    """JSON: by variable, the unit that the fitted values were in, if their source stated one."""
    feature_corners: str | None = None
    """JSON: where the corners of a curved grid lie."""
    id_version: int = 1
    """Which fields its id is made from. It stays as it was at the fit, for scores name that id."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def n_components(self) -> int:
        """k: how many components were kept."""
        return len(self.components)

    @property
    def n_features(self) -> int:
        """d: how many features the components are made of."""
        return len(self.mean)

    @property
    def cumulative_ratio(self) -> Array:
        """(k,) the share of the variance that the components up to each one retain."""
        return np.cumsum(self.explained_variance_ratio)

    @cached_property
    def component_names(self) -> list[str]:
        """pc1, pc2 and so on."""
        return [f"pc{number}" for number in range(1, self.n_components + 1)]

    @cached_property
    def categories(self) -> dict[str, list[str]]:
        """By categorical column, its levels."""
        return dict(json.loads(self.levels))

    @property
    def options(self) -> dict[str, Any]:
        """The settings that would fit this model again."""
        known = {"standardize": self.standardize, "whiten": self.whiten, "ddof": self.ddof}
        return json.loads(self.settings or "{}") or known | {"components": self.n_components}
