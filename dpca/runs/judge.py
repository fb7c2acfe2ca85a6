"""Whether new rows have drifted, and where. An alarm is checked against the old rows first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from dpca.dest.write_pass import merged
from dpca.drift import profile
from dpca.drift.observe import Observations, ObservePass, SegmentMap
from dpca.drift.profile import Observed
from dpca.drift.segments import Segment, counterparts, row_ranges, segments_of, spans_of, unmixed
from dpca.engine import Plan
from dpca.linalg import Counts
from dpca.model import Projection
from dpca.runs import recognize
from dpca.runs.job import Run
from dpca.settings import WriteSettings
from dpca.sources import Span

Groups = list[list[int]]
"""Places by their numbers: alone, or all those of a partition."""
_TELLING_ROWS = 32


class Finding(NamedTuple):
    verdict: dict[str, Any]
    since_fit: Counts | None
    files: set[str]
    """Those that are to blame, of a table."""


def new_rows(run: Run, plan: Plan) -> list[int]:
    """The starts and stops, in turn, of those that the current version has not seen."""
    previous = run.previous
    source = run.source
    if not (previous and source.fingerprint and previous.record.source.meaning == source.meaning):
        return [0, source.rows]
    return source.unseen(old := previous.manifest.source, run.is_unchanged(old, plan))


def judge_before_refit(
    run: Run, model: Projection, settings: WriteSettings, plan: Plan
) -> Finding | None:
    """In a pass of its own. None if no rows are new."""

    def work() -> Finding | None:
        run.begin(plan)
        judge = Judge.of(run, model, settings, plan, new_rows(run, plan))
        return judge.finding(judge.read("Judging", judge.places), None) if judge.places else None

    return run.stage("Judge", work)


@dataclass(frozen=True)
class Judge:
    run: Run
    model: Projection
    settings: WriteSettings
    plan: Plan
    runs: Sequence[int]
    places: Sequence[Segment]
    may_be_old: bool
    """Whether published rows may be among them, in files that were written anew."""

    @classmethod
    def of(
        cls, run: Run, model: Projection, settings: WriteSettings, plan: Plan, runs: Sequence[int]
    ) -> Judge:
        source = run.source
        previous = run.previous
        spans = spans_of(source, runs)
        may_be_old = previous is not None and Segment(spans).rows > source.rows - previous.rows
        if previous and may_be_old:
            spans = list(unmixed(spans, source.rows_by_file(previous.manifest.source)))
        places = segments_of(spans, profile.most_segments(model))
        return cls(run, model, settings, plan, runs, places, may_be_old)

    def read(self, label: str, places: Sequence[Segment]) -> Observations:
        passes = self.run.passes
        watch = SegmentMap.of(places)
        blocks = passes.source.blocks(sorted({*self.plan.edges, *watch.edges}))
        blocks = [block for block in blocks if watch.number_at(block.start) is not None]
        work = ObservePass(self.model, self.settings.missing, watch)
        return passes.over_rows(label, work, self.plan.unchained(), blocks, None).value

    def finding(self, watched: Observations, since_fit: Counts | None) -> Finding:
        whole = Observed.of(self.model, watched.sums, watched.sample)
        seen = {int(number): own for number, own in watched.places.items()} or {0: whole}
        blamed, new = self._explained(whole, seen)
        since_fit = merged(since_fit, new.counts if new else None)
        numbers = [number for group in blamed for number in group]
        at_fault = None
        if blamed:
            at_fault = whole if len(numbers) == len(seen) else _together(seen, numbers)
        files = self._files(numbers)
        names = map(self._name, blamed) if files else row_ranges(self.places[n] for n in numbers)
        verdict = profile.judge(self.model, whole, since_fit, at_fault, list(dict.fromkeys(names)))
        return Finding(verdict, since_fit, files)

    def _explained(
        self, whole: Observed, seen: Mapping[int, Observed]
    ) -> tuple[Groups, Observed | None]:
        """The places that are to blame, and the rows that are really new."""
        if not (suspects := self._suspects(whole, seen)):
            return [], whole
        old = spans_of(self.run.source, sorted({0, self.run.source.rows} ^ {*self.runs}))
        # Without old rows an alarm must be gross, so first see whether these include some.
        blamed = self._blamed(whole, seen, old) if old else suspects
        if published := self._published() if blamed and self.may_be_old else set():
            if not (seen := {n: own for n, own in seen.items() if n not in published}):
                return [], None
            whole = _together(seen, seen)
            old = sorted([*old, *(span for n in published for span in self.places[n].spans)])
        if published or not old:
            blamed = self._blamed(whole, seen, old)
        if profile.has_drifted(self.model, whole):
            return blamed, whole
        # A new file may be sorted, so its bands may differ. They count only beside old rows.
        mixed = self._files(published)
        return [g for g in blamed if not self._is_band(g) or self._files(g) & mixed], whole

    def _suspects(self, whole: Observed, seen: Mapping[int, Observed], **standard: Any) -> Groups:
        """The places that stand out; or else all, if they do together."""
        has_drifted = profile.has_drifted(self.model, whole, **standard)
        odd = self._odd(seen, **standard) if len(seen) > 1 else []
        return odd or (self._grouped(seen) if has_drifted else [])

    def _blamed(self, whole: Observed, seen: Mapping[int, Observed], old: Sequence[Span]) -> Groups:
        """Places may differ by nature, as countries and hours do. The old rows tell if they do."""
        if not (suspects := self._suspects(whole, seen)):
            return []
        has_drifted = profile.has_drifted(self.model, whole)
        if not old:
            gross = self._odd(seen, least=profile.GROSS_DRIFT)
            return suspects if has_drifted else gross * (2 * sum(map(len, gross)) < len(seen))
        numbers = seen if has_drifted else (number for group in suspects for number in group)
        places = [self.places[number] for number in numbers]
        others, are_alike = counterparts(old, places, self.plan.batch_rows)
        if has_drifted and not are_alike:
            return suspects
        return self._suspects(whole, seen, usual=self._usual(others, are_alike=are_alike))

    def _usual(self, others: Sequence[Segment], *, are_alike: bool) -> list[Observed]:
        watched = self.read("Comparing", others)
        each = list(watched.places.values()) or [
            Observed.of(self.model, watched.sums, watched.sample)
        ]
        each = [rows for rows in each if rows.sums.rows >= _TELLING_ROWS]
        sound = [r for r in each if not profile.has_drifted(self.model, r, among=len(each))]
        is_exception = len(sound) == len(each) - 1 >= 3 and not are_alike
        return sound if is_exception else each  # one bad night of the past is no pattern

    def _published(self) -> set[int]:
        firsts = [segment.spans[0][:2] for segment in self.places]
        found = recognize.find(self.run, self.settings, self.plan, firsts)
        return {number for number, own in enumerate(found) if own.is_published}

    def _odd(self, seen: Mapping[int, Observed], **standard: Any) -> Groups:
        """Whole partitions or files, but where only some of their parts stand out, those."""

        def stands_out(numbers: Sequence[int]) -> bool:
            rows = _together(seen, numbers)
            return profile.has_drifted(self.model, rows, among=2 * len(seen), **standard)

        odd = []
        for group in self._grouped(seen):
            parts = [[number] for number in group if stands_out([number])]
            if 2 * len(bands := list(filter(self._is_band, parts))) > len(group):
                parts = [part for part in parts if part not in bands]
            if 0 < len(parts) < len(group):
                odd += parts
            elif parts or (len(group) > 1 and stands_out(group)):
                odd.append(group)
        return odd

    def _grouped(self, numbers: Iterable[int]) -> Groups:
        groups = defaultdict(list)
        for number in sorted(numbers):
            groups[self.places[number].partition or self.places[number].name].append(number)
        return list(groups.values())

    def _is_band(self, group: Sequence[int]) -> bool:
        return len(group) == 1 and self.places[group[0]].is_band

    def _files(self, numbers: Iterable[int]) -> set[str]:
        return {span.file for number in numbers for span in self.places[number].spans} - {""}

    def _name(self, group: Sequence[int]) -> str:
        first = self.places[group[0]]
        is_whole = len(group) == sum(
            segment.partition == first.partition for segment in self.places
        )
        return first.partition if first.partition and is_whole else first.name


def _together(seen: Mapping[int, Observed], numbers: Iterable[int]) -> Observed:
    return reduce(Observed.merge, (seen[number] for number in numbers))
