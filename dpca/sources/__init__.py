"""Rows of features, from any format, behind one immutable `Source`."""

from dpca.sources.condition import Condition
from dpca.sources.features import Expected, Features
from dpca.sources.formats import as_numpy, has_log, is_dataset, is_lazy, is_table, open_source
from dpca.sources.layout import Layout, Reading
from dpca.sources.side import Side
from dpca.sources.source import (
    Batch,
    Block,
    Described,
    Reader,
    Shift,
    Snapshot,
    Source,
    Span,
    digest,
    rank_of,
)

__all__ = [
    "Batch",
    "Block",
    "Condition",
    "Described",
    "Expected",
    "Features",
    "Layout",
    "Reader",
    "Reading",
    "Shift",
    "Side",
    "Snapshot",
    "Source",
    "Span",
    "as_numpy",
    "digest",
    "has_log",
    "is_dataset",
    "is_lazy",
    "is_table",
    "open_source",
    "rank_of",
]
