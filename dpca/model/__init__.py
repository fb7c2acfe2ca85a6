"""The immutable fitted model: project, reconstruct, explain, save and load."""

from dpca.model.files import read_model, replaceable_model, to_bytes
from dpca.model.fitted import Model, Tile, score_dtype

__all__ = ["Model", "Tile", "read_model", "replaceable_model", "score_dtype", "to_bytes"]
