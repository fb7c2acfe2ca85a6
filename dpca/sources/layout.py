"""How a source's rows are stored: all that is needed to cut it into blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    rows: int
    features: int
    row_bytes: int
    """Of one row while it is being worked on, copies and carried columns included."""
    chunk_rows: int = 1
    """Rows that can only be decoded together."""
    decode_bytes: int = 0
    """What a read needs whatever its length."""
    groups: Sequence[Sequence[int]] | None = None
    """For a source that streams: the edges of each file's row groups, as rows of the source."""
    remote: bool = False
    is_single: bool = False
    """Whether its values are float32 or shorter floats."""
    restageable: bool = False
    """Whether it can be copied into shorter chunks."""

    def edges(self, batch_rows: int) -> list[int]:
        """Block i is rows edges[i]:edges[i + 1]. No block of a table spans two files."""
        if self.groups is None:
            return [*range(0, self.rows, batch_rows), self.rows]
        edges = [0]
        for file in self.groups:
            for edge in file[1:]:
                if edge - edges[-1] >= batch_rows or edges[-1] < edge == file[-1]:
                    edges.append(edge)
        return edges
