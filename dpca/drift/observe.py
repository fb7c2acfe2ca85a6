"""What the workers gather of new rows to show drift: of all together, and of each segment."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpca.drift import profile
from dpca.drift.profile import Observed, Sampler, Sums
from dpca.drift.segments import Segment
from dpca.engine import FEWEST_SAVED_ROWS, Reduction, merged, seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Marginals, Rows, float_dtype
from dpca.model import Model
from dpca.model.scoring import score_batch
from dpca.sources import Batch, Block, Reader

stored_as("Sums")(Sums)
stored_as("Seen")(Observed)
stored_as("Marginals")(Marginals)


@stored_as("Watched", segments="places")
@dataclass(frozen=True)
class Observations:
    """What was gathered of the new rows."""

    sums: Sums
    sample: Marginals | None
    segments: Mapping[str, Observed]
    """The key is the segment's number, as text."""

    def merge(self, other: Observations) -> Observations:
        both = {key: merged(self.segments.get(key), seen) for key, seen in other.segments.items()}
        sample = merged(self.sample, other.sample)
        return Observations(self.sums.merge(other.sums), sample, {**self.segments, **both})


@dataclass(frozen=True)
class SegmentMap:
    """This tells a worker which segment a row is in, if it is judged at all."""

    edges: Sequence[int]
    numbers: Sequence[int | None]
    """The segment of this number begins at each edge. None stands for rows not judged."""
    sizes: Sequence[int]

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> SegmentMap:
        begins: dict[int, int | None] = {
            s.stop: None for segment in segments for s in segment.spans
        }
        begins |= {
            s.start: number for number, segment in enumerate(segments) for s in segment.spans
        }
        steps = pairwise([(0, None), *sorted(begins.items())])
        changes = {row: number for (_, before), (row, number) in steps if number != before}
        return cls(list(changes), list(changes.values()), [segment.rows for segment in segments])

    def number_at(self, row: int) -> int | None:
        """Give the number of the segment that `row` is in, or None if it is not judged."""
        after = bisect_right(self.edges, row)
        return self.numbers[after - 1] if after else None

    def of_rows(
        self, model: Model, start: int, rows: Rows, complete: Array, sums: Sums, seed: int
    ) -> Observations:
        """Observe `rows`, which lie in one segment. Those at `complete` have scores."""
        number = self.number_at(start)
        width = len(model.schema.profiled)
        assert number is not None

        def sample(share: float, seed: int) -> Marginals | None:
            return Sampler(share, were_fitted=False).of(model, rows, complete, seed)

        segments = {}
        if len(self.sizes) > 1 and not 0 < len(complete) < FEWEST_SAVED_ROWS:
            own = sample(profile.segment_sample_size(width) / self.sizes[number], seed + 1)
            segments[str(number)] = Observed.of(model, sums, own)
        return Observations(
            sums, sample(profile.sample_size(width) / sum(self.sizes), seed), segments
        )


@dataclass(frozen=True)
class ObservePass(Reduction[Observations]):
    """This gathers the observations of rows whose scores are not written."""

    model: Model
    missing: str
    segment_map: SegmentMap

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Observations:
        model = self.model
        scores = np.empty((len(batch.values), model.n_components), float_dtype(batch.values.dtype))
        sums = profile.SumsObserver(model)
        prepared = score_batch(
            model, batch, scores, self.missing, reader.describe_row, [sums]
        ).prepared
        complete = np.flatnonzero(~np.isnan(scores[:, 0]))
        seed = seed_of(block, batch, 1)
        return self.segment_map.of_rows(
            model, batch.start, prepared.rows, complete, sums.of(prepared), seed
        )

    def merge(self, first: Observations, second: Observations) -> Observations:
        return first.merge(second)
