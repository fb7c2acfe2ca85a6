"""What the workers gather of new rows to show drift: of all together, and place by place."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpca.dest.write_pass import merged
from dpca.drift import profile
from dpca.drift.profile import Observed, Sampler, Sums
from dpca.drift.segments import Segment
from dpca.engine import FEWEST_SAVED_ROWS, Reduction
from dpca.engine.passes import seed_of
from dpca.fs.packing import stored_as
from dpca.linalg import Array, Marginals, Rows, float_dtype
from dpca.model import Projecting, Projection
from dpca.sources import Batch, Block, Reader

stored_as("Sums")(Sums)
stored_as("Seen")(Observed)
stored_as("Marginals")(Marginals)


@stored_as("Watched")
@dataclass(frozen=True)
class Observations:
    sums: Sums
    sample: Marginals | None
    places: Mapping[str, Observed]
    """By their numbers."""

    def merge(self, other: Observations) -> Observations:
        both = {key: merged(self.places.get(key), seen) for key, seen in other.places.items()}
        sample = merged(self.sample, other.sample)
        return Observations(self.sums.merge(other.sums), sample, {**self.places, **both})


@dataclass(frozen=True)
class SegmentMap:
    """Which rows are judged, as the workers know it."""

    edges: Sequence[int]
    numbers: Sequence[int | None]
    """Of the place that begins at each edge."""
    sizes: Sequence[int]

    @classmethod
    def of(cls, places: Sequence[Segment]) -> SegmentMap:
        begins: dict[int, int | None] = {s.stop: None for place in places for s in place.spans}
        begins |= {s.start: number for number, place in enumerate(places) for s in place.spans}
        steps = pairwise([(0, None), *sorted(begins.items())])
        changes = {row: number for (_, before), (row, number) in steps if number != before}
        return cls(list(changes), list(changes.values()), [place.rows for place in places])

    def number_at(self, row: int) -> int | None:
        return self.numbers[at - 1] if (at := bisect_right(self.edges, row)) else None

    def of_rows(
        self, model: Projection, start: int, rows: Rows, complete: Array, sums: Sums, seed: int
    ) -> Observations:
        """`rows` lie in one place from `start` on, and `complete` are those that have scores."""
        number = self.number_at(start)
        width = len(model.profiled)
        assert number is not None

        def sample(share: float, seed: int) -> Marginals | None:
            return Sampler(share, were_fitted=False).of(model, rows, complete, seed)

        places = {}
        if len(self.sizes) > 1 and not 0 < len(complete) < FEWEST_SAVED_ROWS:
            own = sample(profile.segment_sample_size(width) / self.sizes[number], seed + 1)
            places[str(number)] = Observed.of(model, sums, own)
        return Observations(
            sums, sample(profile.sample_size(width) / sum(self.sizes), seed), places
        )


@dataclass(frozen=True)
class ObservePass(Reduction[Observations]):
    """For rows that get no scores."""

    model: Projection
    missing: str
    watch: SegmentMap

    def on_batch(self, reader: Reader, block: Block, batch: Batch) -> Observations:
        model = self.model
        values = batch.values
        scores = np.empty((len(values), model.n_components), float_dtype(values.dtype))
        sums = profile.SumsObserver(model)
        for scored in (
            projecting := Projecting(model, batch, scores, self.missing, reader.describe_row)
        ):
            sums.add(scored)
        complete = np.flatnonzero(~np.isnan(scores[:, 0]))
        seed = seed_of(block, batch, 1)
        rows = projecting.prepared.rows
        found = sums.of(projecting.prepared)
        return self.watch.of_rows(model, batch.start, rows, complete, found, seed)

    def merge(self, first: Observations, second: Observations) -> Observations:
        return first.merge(second)
