"""A model for other runtimes. Each module has a `to_bytes`, and is named for its suffix."""

from dpca.linalg import Array
from dpca.model.projection import Projection


def score_weights(model: Projection) -> Array:
    """(k, d) from centred rows to scores, with the scaling and any whitening folded in."""
    weights: Array = model.components / model.scale / model.score_scale[:, None]
    return weights
