"""The fitted function: how it prepares and projects rows, its file, and its exports."""

from dpca.model.model import Model

__all__ = ["Model"]
