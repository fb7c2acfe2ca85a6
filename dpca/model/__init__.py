"""The fitted function: preparing rows, projecting them, judging drift, and its file."""

from dpca.model.files import replaceable_model, to_bytes
from dpca.model.model import Model
from dpca.model.projection import Projecting, Scored, score_dtype

__all__ = ["Model", "Projecting", "Scored", "replaceable_model", "score_dtype", "to_bytes"]
