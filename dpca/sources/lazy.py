"""A source outside a run: as readers of moderate size, or as a Dask array."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.sources.source import Reader, Source

_BATCH_BYTES = 8 * 2**20


def _batch_rows(source: Source) -> int:
    layout = source.layout
    return max(1, _BATCH_BYTES // (layout.chunk_rows * layout.row_bytes)) * layout.chunk_rows


def readers(source: Source) -> Iterator[Reader]:
    rows = _batch_rows(source)
    return (source.reader(*span, rows) for span in pairwise(source.layout.edges(rows)))


def lazily(
    source: Source, convert: Callable[[Reader, range], Array], width: int, dtype: np.dtype[Any]
) -> Any:
    """Give a Dask array of what `convert` makes of each block and its rows, with `width` values a
    row.
    """
    import dask.array as da
    from dask.task_spec import DataNode, Task

    rows = _batch_rows(source)
    name = f"dpca-{uuid.uuid4().hex}"
    edges = source.layout.edges(rows)
    graph, nodes = source.graph(source.blocks(edges), rows)
    for at, (node, span) in enumerate(zip(nodes, pairwise(edges), strict=True)):
        graph[name, at, 0] = Task((name, at, 0), convert, node, DataNode(None, range(*span)))
    graph[f"held-{name}"] = DataNode(f"held-{name}", _Held(source.keep_alive))
    chunks = (tuple(np.diff(edges).tolist()), (width,))
    return da.Array(graph, name, chunks, meta=np.zeros((0, 0), dtype))


class _Held:
    """This keeps staged files for as long as a graph lasts, in this process alone."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _Held, (None,)
