"""Rows of features, from any format, behind one immutable `Source`."""

from dpca.sources.auxiliary import AuxiliaryColumns
from dpca.sources.condition import Condition
from dpca.sources.features import ExpectedSchema, Features
from dpca.sources.formats import as_numpy, has_log, is_dataset, is_lazy, is_table, open_source
from dpca.sources.layout import Layout, Reading
from dpca.sources.ranges import RowRanges
from dpca.sources.source import (
    Batch,
    Block,
    Reader,
    Runner,
    Shift,
    Snapshot,
    Source,
    SourceInfo,
    Span,
    digest,
    rank_of,
)

__all__ = [
    "AuxiliaryColumns",
    "Batch",
    "Block",
    "Condition",
    "ExpectedSchema",
    "Features",
    "Layout",
    "Reader",
    "Reading",
    "RowRanges",
    "Runner",
    "Shift",
    "Snapshot",
    "Source",
    "SourceInfo",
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
