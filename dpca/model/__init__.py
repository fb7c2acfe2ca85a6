"""The fitted function: preparing rows, projecting them, judging drift, and its file."""

from dpca.model.projection import Projecting, Projection, Scored

__all__ = ["Projecting", "Projection", "Scored"]
