"""The files, partitions or bands of rows that are judged for drift one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from dpca.sources import RowRanges, Source, Span

_FEWEST_ROWS = 16
_OTHER_SEGMENTS = 16
_BAND_ROWS = 256
_MOST_BANDS = 32


@dataclass(frozen=True)
class Segment:
    """A segment is some rows that are judged for drift on their own: a file, a partition or a band
    of chunks.
    """

    spans: Sequence[Span]

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def partition(self) -> str:
        return self.spans[0].partition if len({s.partition for s in self.spans}) == 1 else ""

    @property
    def is_band(self) -> bool:
        return all(span.is_band for span in self.spans)

    @property
    def name(self) -> str:
        first = self.spans[0]
        last = self.spans[-1]
        if not first.file:
            return f"rows {first.start:,} to {last.stop - 1:,}"
        if first.file == last.file:
            return first.file
        return " to ".join(dict.fromkeys(span.partition or span.file for span in (first, last)))


def row_ranges(segments: Iterable[Segment]) -> list[str]:
    """Name segments of an array by their rows, with neighbours joined."""
    rows = RowRanges.of((span.start, span.stop) for each in segments for span in each.spans)
    return [Segment([Span(start, stop)]).name for start, stop in rows]


def spans_of(source: Source, rows: RowRanges) -> list[Span]:
    """Cut `rows` at the source's files, or into runs of its chunks."""
    return [span for start, stop in rows for span in source.spans(start, stop)]


def unmixed(spans: Sequence[Span], old_rows: Mapping[str, int]) -> Iterator[Span]:
    """Cut rewritten files into bands, since new rows may hide among old ones anywhere in them."""
    step = max(Segment(spans).rows // _MOST_BANDS, _BAND_ROWS)
    for span in spans:
        end = min(span.start + old_rows.get(span.file, span.stop), span.stop)
        edges = [*range(span.start, max(end - step, span.start) + 1, step), end]
        for start, stop in pairwise(edges if span.file else [span.start, end]):
            yield span._replace(start=start, stop=stop, is_band=stop - start < end - span.start)
        if end < span.stop:
            yield span._replace(start=end)


def segments_of(spans: Sequence[Span], most: int) -> list[Segment]:
    """Make a segment of each span or, if those are too many, of each partition or several."""
    most = max(min(most, Segment(spans).rows // _FEWEST_ROWS), 1)
    keys: list[Callable[[Span], object]] = [lambda span: span, lambda span: span.partition or span]
    for key in keys:
        groups = [list(group) for _, group in groupby(spans, key)]
        if len(groups) <= most:
            break
    step = -(-len(groups) // most) or 1
    joined = (groups[at : at + step] for at in range(0, len(groups), step))
    return [Segment([span for group in together for span in group]) for together in joined]


def counterparts(
    old: Sequence[Span], suspects: Sequence[Segment], most_rows: int
) -> tuple[list[Segment], bool]:
    """Choose old rows that show how much segments differ.

    Also tell whether all the suspects share partition values with some of those.
    """
    folders = [set(segment.partition.split("/")) - {""} for segment in suspects]
    wanted = set().union(*folders)
    alike = {frozenset(wanted.intersection(span.partition.split("/"))): span for span in old}
    chosen = {span for shared, span in alike.items() if shared}
    known = set().union(*alike)
    if not (are_alike := all(own & known for own in folders)):
        chosen |= {old[at] for at in np.linspace(0, len(old) - 1, _OTHER_SEGMENTS).astype(int)}
    rows = min(max(_BAND_ROWS, *(segment.rows for segment in suspects)), most_rows)
    spans = (span._replace(stop=min(span.stop, span.start + rows)) for span in sorted(chosen))
    return [Segment([span]) for span in spans], are_alike
