"""Whether new rows have drifted, and where. An alarm is checked against the old rows first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from dpca.drift import profile
from dpca.drift.observe import Observations, ObservePass, SegmentMap
from dpca.drift.profile import Observed
from dpca.drift.segments import Segment, counterparts, row_ranges, segments_of, spans_of, unmixed
from dpca.engine import Plan, merged
from dpca.linalg import Counts
from dpca.model import Model
from dpca.runs import recognize
from dpca.runs.changes import SourceDiff
from dpca.runs.job import ScoringJob
from dpca.sources import RowRanges, Span

Groups = list[list[int]]
"""Each group has the number of one segment, or those of all the segments of a partition."""
_TELLING_ROWS = 32


class Finding(NamedTuple):
    """This is a verdict on new rows, and what the run needs beside it."""

    verdict: dict[str, Any]
    since_fit: Counts | None
    files: set[str]
    """These files of a table are to blame."""


def judge_before_refit(job: ScoringJob, changes: SourceDiff, model: Model) -> Finding | None:
    """Judge the new rows in a pass of their own. Give None if no rows are new."""
    plan = job.plan_for(model.n_components)

    def judge_them() -> Finding | None:
        job.passes.guard.begin(plan)
        judge = Judge.of(job, model, plan, changes.new_rows)
        if not judge.segments:
            return None
        return judge.finding(judge.read("Judging", judge.segments), None)

    return job.passes.stage("Judge", judge_them)


@dataclass(frozen=True)
class Judge:
    """This cuts the new rows into segments, and finds which of those have drifted."""

    job: ScoringJob
    model: Model
    plan: Plan
    new_rows: RowRanges
    segments: Sequence[Segment]
    may_be_old: bool
    """Published rows may be among the new ones, in files that were written anew."""

    @classmethod
    def of(cls, job: ScoringJob, model: Model, plan: Plan, new_rows: RowRanges) -> Judge:
        source = job.source
        previous = job.previous
        spans = spans_of(source, new_rows)
        may_be_old = previous is not None and Segment(spans).rows > source.rows - previous.rows
        if previous and may_be_old:
            spans = list(unmixed(spans, source.rows_by_file(previous.manifest.source)))
        segments = segments_of(spans, profile.most_segments(model))
        return cls(job, model, plan, new_rows, segments, may_be_old)

    def read(self, label: str, segments: Sequence[Segment]) -> Observations:
        """Observe those `segments` in a pass that writes nothing."""
        passes = self.job.passes
        segment_map = SegmentMap.of(segments)
        blocks = passes.source.blocks(sorted({*self.plan.edges, *segment_map.edges}))
        blocks = [block for block in blocks if segment_map.number_at(block.start) is not None]
        reduction = ObservePass(self.model, self.job.settings.missing, segment_map)
        return passes.over_rows(label, reduction, self.plan.unchained(), blocks)

    def finding(self, observations: Observations, since_fit: Counts | None) -> Finding:
        """Judge what was observed, along with the counts of the rows `since_fit`."""
        whole = Observed.of(self.model, observations.sums, observations.sample)
        seen = {int(number): own for number, own in observations.segments.items()} or {0: whole}
        blamed, new = self._explained(whole, seen)
        since_fit = merged(since_fit, new.counts if new else None)
        numbers = [number for group in blamed for number in group]
        at_fault = None
        if blamed:
            at_fault = whole if len(numbers) == len(seen) else _together(seen, numbers)
        files = self._files(numbers)
        names = map(self._name, blamed) if files else row_ranges(self.segments[n] for n in numbers)
        verdict = profile.judge(self.model, whole, since_fit, at_fault, list(dict.fromkeys(names)))
        return Finding(verdict, since_fit, files)

    def _explained(
        self, whole: Observed, seen: Mapping[int, Observed]
    ) -> tuple[Groups, Observed | None]:
        """Give the segments that are to blame, and the rows that are really new."""
        if not (suspects := self._suspects(whole, seen)):
            return [], whole
        old = spans_of(self.job.source, self.job.source.all_rows - self.new_rows)
        # Without old rows an alarm must be gross, so first see whether these include some.
        blamed = self._blamed(whole, seen, old) if old else suspects
        published = self._published() if blamed and self.may_be_old else set()
        if published:
            seen = {number: own for number, own in seen.items() if number not in published}
            if not seen:
                return [], None
            whole = _together(seen, seen)
            old = sorted([*old, *(span for n in published for span in self.segments[n].spans)])
        if published or not old:
            blamed = self._blamed(whole, seen, old)
        if profile.has_drifted(self.model, whole):
            return blamed, whole
        # A new file may be sorted, so its bands may differ. They count only beside old rows.
        mixed = self._files(published)
        return [g for g in blamed if not self._is_band(g) or self._files(g) & mixed], whole

    def _suspects(self, whole: Observed, seen: Mapping[int, Observed], **standard: Any) -> Groups:
        """Give the segments that stand out, or else all, if they do together."""
        has_drifted = profile.has_drifted(self.model, whole, **standard)
        odd = self._odd(seen, **standard) if len(seen) > 1 else []
        return odd or (self._grouped(seen) if has_drifted else [])

    def _blamed(self, whole: Observed, seen: Mapping[int, Observed], old: Sequence[Span]) -> Groups:
        """Keep the suspects that differ more than `old` rows do, as countries and hours may."""
        if not (suspects := self._suspects(whole, seen)):
            return []
        has_drifted = profile.has_drifted(self.model, whole)
        if not old:
            gross = self._odd(seen, least=profile.GROSS_DRIFT)
            if has_drifted:
                return suspects
            are_a_minority = 2 * sum(map(len, gross)) < len(seen)
            return gross if are_a_minority else []
        numbers = seen if has_drifted else (number for group in suspects for number in group)
        segments = [self.segments[number] for number in numbers]
        others, are_alike = counterparts(old, segments, self.plan.batch_rows)
        if has_drifted and not are_alike:
            return suspects
        return self._suspects(whole, seen, usual=self._usual(others, are_alike=are_alike))

    def _usual(self, others: Sequence[Segment], *, are_alike: bool) -> list[Observed]:
        """Observe old segments, to learn how much segments usually differ."""
        observations = self.read("Comparing", others)
        each = list(observations.segments.values()) or [
            Observed.of(self.model, observations.sums, observations.sample)
        ]
        each = [rows for rows in each if rows.sums.rows >= _TELLING_ROWS]
        sound = [r for r in each if not profile.has_drifted(self.model, r, among=len(each))]
        is_exception = len(sound) == len(each) - 1 >= 3 and not are_alike
        return sound if is_exception else each  # one bad night of the past is no pattern

    def _published(self) -> set[int]:
        """Give the numbers of the segments whose rows the previous version has already."""
        firsts = [segment.spans[0][:2] for segment in self.segments]
        found = recognize.find(self.job, self.plan, firsts)
        return {number for number, own in enumerate(found) if own.is_published}

    def _odd(self, seen: Mapping[int, Observed], **standard: Any) -> Groups:
        """Give the partitions or files that stand out, or those parts of one that alone do."""

        def stands_out(numbers: Sequence[int]) -> bool:
            rows = _together(seen, numbers)
            return profile.has_drifted(self.model, rows, among=2 * len(seen), **standard)

        odd = []
        for group in self._grouped(seen):
            parts = [[number] for number in group if stands_out([number])]
            bands = list(filter(self._is_band, parts))
            if 2 * len(bands) > len(group):
                parts = [part for part in parts if part not in bands]
            if 0 < len(parts) < len(group):
                odd += parts
            elif parts or (len(group) > 1 and stands_out(group)):
                odd.append(group)
        return odd

    def _grouped(self, numbers: Iterable[int]) -> Groups:
        groups = defaultdict(list)
        for number in sorted(numbers):
            groups[self.segments[number].partition or self.segments[number].name].append(number)
        return list(groups.values())

    def _is_band(self, group: Sequence[int]) -> bool:
        return len(group) == 1 and self.segments[group[0]].is_band

    def _files(self, numbers: Iterable[int]) -> set[str]:
        return {span.file for number in numbers for span in self.segments[number].spans} - {""}

    def _name(self, group: Sequence[int]) -> str:
        first = self.segments[group[0]]
        is_whole = len(group) == sum(
            segment.partition == first.partition for segment in self.segments
        )
        return first.partition if first.partition and is_whole else first.name


def _together(seen: Mapping[int, Observed], numbers: Iterable[int]) -> Observed:
    return reduce(Observed.merge, (seen[number] for number in numbers))
