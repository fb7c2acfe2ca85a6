"""Rows of features, from any format, behind one immutable `Source`."""

from dpca.sources.features import Expected, Features
from dpca.sources.formats import is_lazy, is_table, open_source
from dpca.sources.layout import Layout
from dpca.sources.source import Batch, Block, Reader, Snapshot, Source, digest

__all__ = [
    "Batch",
    "Block",
    "Expected",
    "Features",
    "Layout",
    "Reader",
    "Snapshot",
    "Source",
    "digest",
    "is_lazy",
    "is_table",
    "open_source",
]
