"""The fitted function: preparing rows, projecting them, judging drift, and its file."""

from dpca.model.files import replaceable_model, to_bytes
from dpca.model.model import Model
from dpca.model.projection import Projecting, Scored

__all__ = ["Model", "Projecting", "Scored", "replaceable_model", "to_bytes"]
