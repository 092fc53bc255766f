"""Two arms, or two ledgers, side by side on the pilot measures and on cost."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from keepwarm.analysis.figures import Unit
from keepwarm.analysis.pilot import intervals
from keepwarm.analysis.pilot.intervals import MIN_CONVERSATIONS, Estimate
from keepwarm.analysis.pilot.measures import PERCENTILES, Totals
from keepwarm.analysis.pilot.steps import Finished

Verdict = Literal["better", "worse", "no clear difference", "too little data"]


class _Timings:
    def __init__(self) -> None:
        self.values, self.conversations = array("d"), array("q")

    def add(self, ms: float | None, conversation: int) -> None:
        if ms is not None:
            self.values.append(ms)
            self.conversations.append(conversation)

    def estimates(self, name: str) -> Iterator[tuple[str, Unit, Estimate]]:
        values, conversations = np.array(self.values), np.array(self.conversations)
        for percent in PERCENTILES:
            yield f"{name} p{percent}", "ms", intervals.percentile(values, conversations, percent)


@dataclass(slots=True)
class _Searching:
    """What deferral cost one conversation."""

    tasks: int = 0
    searches: int = 0
    empty: int = 0
    timed: int = 0  # requests of which it is known how long searches held up the first output
    added_ms: float = 0

    def add(self, step: Finished) -> None:
        self.tasks += step.answered and bool(step.new_input or not self.tasks)
        self.searches += step.searches
        self.empty += step.empty_searches
        # A whole reply does not show when its search began, and leaving out only those that searched would flatter.
        self.timed += step.search_ms is not None or not step.deferred_tools
        self.added_ms += step.search_ms or 0


class Sample:
    """One side of a comparison."""

    def __init__(self) -> None:
        self.conversations: dict[str, Totals] = defaultdict(Totals)
        self._places: dict[str, int] = {}
        self._first_output, self._task = _Timings(), _Timings()
        self._searching: dict[str, _Searching] = defaultdict(_Searching)
        self.defers = False

    def add(self, step: Finished) -> None:
        if not step.model:  # The request was unreadable, so it was never dealt to an arm.
            return
        totals = self.conversations[step.conversation]
        place = self._places.setdefault(step.conversation, len(self._places))
        if totals.count(step):
            for _, failed, retried in step.calls():
                totals.tools.add(1, failed, retried)
            self._first_output.add(step.first_output_ms, place)
            self._task.add(step.task_ms, place)
            self._searching[step.conversation].add(step)
            self.defers |= step.deferred_tools > 0

    def _column(self, name: str) -> intervals.Numbers:
        return np.array([*map(attrgetter(name), self.conversations.values())], dtype=float)

    def estimates(self, *, with_searches: bool) -> Iterator[tuple[str, Unit, Estimate]]:
        requests, calls = self._column("requests"), self._column("tools.calls")
        priced = (self._column("unpriced") == 0).astype(float)
        cost = self._column("cost_usd") * priced
        yield "cost per conversation", "usd", intervals.mean(cost, priced)
        yield "cost per request", "usd", intervals.mean(cost, requests * priced)
        yield _READ_SHARE, "share", intervals.share(self._column("read"), self._column("prompt"))
        yield from self._first_output.estimates("first output")
        yield from self._task.estimates("task time")
        yield "tool errors", "share", intervals.share(self._column("tools.errors"), calls)
        yield "tool retries", "share", intervals.share(self._column("tools.retries"), calls)
        yield "failed requests", "share", intervals.share(self._column("failed"), requests)
        if with_searches:
            rows = np.array([astuple(each) for each in self._searching.values()], dtype=float).reshape(-1, 5)
            tasks, searches, empty, timed, added_ms = rows.T
            yield "searches per task", "rate", intervals.mean_or_none_at_all(searches, tasks)
            yield "empty searches per task", "rate", intervals.mean_or_none_at_all(empty, tasks)
            yield "search time before first output", "ms", intervals.mean_or_none_at_all(added_ms, timed)


_READ_SHARE = "input read from cache"  # the one measure of which more is better


class Line(NamedTuple):
    measure: str
    unit: Unit
    first: Estimate
    second: Estimate
    difference: Estimate
    verdict: Verdict  # on the second side


class Side(NamedTuple):
    name: str
    conversations: int
    requests: int


class Comparison(NamedTuple):
    first: Side
    second: Side
    lines: list[Line]
    notes: list[str]


def compare(first: tuple[str, Sample], second: tuple[str, Sample]) -> Comparison:
    lines, defers = [], first[1].defers or second[1].defers
    ones, others = (sample.estimates(with_searches=defers) for _, sample in (first, second))
    for (measure, unit, one), (_, _, other) in zip(ones, others, strict=True):
        gap = intervals.difference(one, other)
        lines.append(Line(measure, unit, one, other, gap, _verdict(gap, more_is_better=measure == _READ_SHARE)))
    sides, notes = [], []
    for name, sample in (first, second):
        totals = sample.conversations.values()
        sides.append(Side(name, len(totals), sum(each.requests for each in totals)))
        if len(totals) < MIN_CONVERSATIONS:
            notes.append(f"Too little data: {name} has {len(totals)} of the {MIN_CONVERSATIONS} conversations needed.")
        if unpriced := sum(each.unpriced > 0 for each in totals):
            notes.append(f"{name}: {unpriced:,} conversations used an unpriced model, and are left out of the costs.")
    return Comparison(sides[0], sides[1], lines, notes)


def _verdict(gap: Estimate, *, more_is_better: bool) -> Verdict:
    if gap.low is None or gap.high is None:
        return "too little data"
    if gap.low <= 0 <= gap.high:
        return "no clear difference"
    return "better" if (gap.low > 0) == more_is_better else "worse"
