"""A source outside a run: as readers of moderate size, or as a Dask array."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.planner.plan import PIECE_BYTES, Plan
from dpca.sources.base import Reader, Source


def _plan(source: Source) -> Plan:
    layout = source.layout
    chunks = max(1, PIECE_BYTES // (layout.chunk_rows * layout.row_bytes))
    return Plan(layout, None, layout.features, chunks * layout.chunk_rows, PIECE_BYTES)


def readers(source: Source) -> Iterator[Reader]:
    plan = _plan(source)
    return (source.reader(*span, plan.batch_rows) for span in pairwise(plan.edges))


def lazily(
    source: Source, convert: Callable[[Reader], Array], width: int, dtype: np.dtype[Any]
) -> Any:
    """A Dask array of what `convert` makes of each block: a row of `width` values for each."""
    import dask.array as da
    from dask.task_spec import DataNode, Task

    plan, name = _plan(source), f"dpca-{uuid.uuid4().hex}"
    graph, nodes = source.graph(source.blocks(plan.edges), plan.batch_rows)
    graph |= {(name, i, 0): Task((name, i, 0), convert, node) for i, node in enumerate(nodes)}
    graph[f"held-{name}"] = DataNode(f"held-{name}", _Held(source.keep_alive))
    chunks = (tuple(np.diff(plan.edges).tolist()), (width,))
    return da.Array(graph, name, chunks, meta=np.zeros((0, 0), dtype))


class _Held:
    """Keeps staged files for as long as a graph lasts, in this process alone."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _Held, (None,)
