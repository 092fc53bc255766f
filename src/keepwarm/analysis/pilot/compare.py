"""Two arms, or two ledgers, side by side on the pilot measures and on cost."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from operator import attrgetter
from pathlib import PurePath
from typing import Literal, NamedTuple

import numpy as np

from keepwarm.analysis.figures import Unit
from keepwarm.analysis.pilot import intervals
from keepwarm.analysis.pilot.intervals import MIN_CONVERSATIONS, Estimate
from keepwarm.analysis.pilot.measures import PERCENTILES, Totals
from keepwarm.analysis.pilot.steps import Finished
from keepwarm.text import shorten

Verdict = Literal["better", "worse", "no clear difference", "too little data", "not comparable"]
_CLEAR = ("better", "worse")
_COST = "cost per conversation"
_READ_SHARE = "input read from cache"  # the one measure of which more is better
_FAILED_CONVERSATIONS = "failed conversations"
_FAILURES = (_FAILED_CONVERSATIONS, "failed requests")
_CLIENT_LEFT = 499  # the status of a reply that its user interrupted
_RETRIED = (408, 409, 429, *range(500, 600))  # the statuses after which the SDKs send a request again
_MANY_FAILURES = 0.05
# Enough traffic makes any difference certain. One gets no verdict if it is under this amount, or under this share.
_TRIFLES: dict[Unit, float] = {"usd": 0, "share": 0.001, "ms": 50, "rate": 0.01}
_TRIFLING_SHARE = 0.02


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
        self.failures: dict[str, tuple[int, str | None]] = {}  # of each conversation whose last request failed
        # A first request that met an overload is no conversation, since its retry is given another id.
        self.begun: set[str] = set()

    @property
    def requests(self) -> int:
        return sum(each.requests for each in self.conversations.values())

    @property
    def failed_share(self) -> float:
        return len(self.failures) / max(1, len(self.begun))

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
            if step.status not in _RETRIED:
                self.begun.add(step.conversation)
            if step.answered or step.status == _CLIENT_LEFT:
                self.failures.pop(step.conversation, None)
            elif step.conversation in self.begun:
                self.failures[step.conversation] = step.status, step.error

    def _column(self, name: str) -> intervals.Numbers:
        return np.array([*map(attrgetter(name), self.conversations.values())], dtype=float)

    def estimates(self, *, with_searches: bool) -> Iterator[tuple[str, Unit, Estimate]]:
        requests, calls = self._column("requests"), self._column("tools.calls")
        begun = np.array([each in self.begun for each in self.conversations], dtype=float)
        priced = (self._column("unpriced") == 0).astype(float)
        cost = self._column("cost_usd") * priced
        failed = np.array([each in self.failures for each in self.conversations], dtype=float)
        yield _FAILED_CONVERSATIONS, "share", intervals.share(failed, begun)
        yield "failed requests", "share", intervals.share(self._column("failed"), requests)
        yield _COST, "usd", intervals.mean(cost * begun, priced * begun)
        yield "cost per request", "usd", intervals.mean(cost, requests * priced)
        yield _READ_SHARE, "share", intervals.share(self._column("read"), self._column("prompt"))
        yield from self._first_output.estimates("first output")
        yield from self._task.estimates("task time")
        yield "tool errors", "share", intervals.share(self._column("tools.errors"), calls)
        yield "tool retries", "share", intervals.share(self._column("tools.retries"), calls)
        if with_searches:
            rows = np.array([astuple(each) for each in self._searching.values()], dtype=float).reshape(-1, 5)
            tasks, searches, empty, timed, added_ms = rows.T
            yield "searches per task", "rate", intervals.mean_or_none_at_all(searches, tasks)
            yield "empty searches per task", "rate", intervals.mean_or_none_at_all(empty, tasks)
            yield "search time before first output", "ms", intervals.mean_or_none_at_all(added_ms, timed)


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
    summary: str  # one sentence


def compare(first: tuple[str, Sample], second: tuple[str, Sample]) -> Comparison:
    sides = [Side(name, len(each.begun), each.requests) for name, each in (first, second)]
    first, second = zip(_short_names(first[0], second[0]), (first[1], second[1]), strict=True)
    lines, defers = {}, first[1].defers or second[1].defers
    ones, others = (sample.estimates(with_searches=defers) for _, sample in (first, second))
    for (measure, unit, one), (_, _, other) in zip(ones, others, strict=True):
        gap = intervals.difference(one, other)
        lines[measure] = Line(measure, unit, one, other, gap, _verdict(measure, unit, one, gap))

    failures = lines[_FAILED_CONVERSATIONS]
    many_fail = max(failures.first.value or 0, failures.second.value or 0) >= _MANY_FAILURES
    notes = []
    if many_fail or failures.verdict in _CLEAR:
        summary = _summary_of_failures(first, second)
        notes += [*_commonest_failure(*first), *_commonest_failure(*second)]
    elif _differ_widely(requests := lines["failed requests"]):
        shares = requests.first.value, requests.second.value
        summary = f"{shares[0]:.0%} of the requests failed in {first[0]}, and {shares[1]:.0%} in {second[0]}."
    else:
        summary = _summary(first[0], second[0], lines)
    if _differ_widely(failures):
        notes.append("A conversation that fails stops early, so the other measures cannot be compared.")
        lines |= {
            name: line._replace(verdict="not comparable") for name, line in lines.items() if name not in _FAILURES
        }

    for name, sample in (first, second):
        totals = sample.conversations.values()
        if (count := len(sample.begun)) < MIN_CONVERSATIONS:
            notes.append(f"Too little data: {name} has {count} of the {MIN_CONVERSATIONS} conversations needed.")
        if unpriced := sum(each.unpriced > 0 for each in totals):
            notes.append(f"{name}: {unpriced:,} conversations used an unpriced model, and are left out of the costs.")
    return Comparison(sides[0], sides[1], [*lines.values()], notes, summary)


def _differ_widely(failures: Line) -> bool:
    return failures.verdict in _CLEAR and abs(failures.difference.value or 0) >= _MANY_FAILURES


def _short_names(first: str, second: str) -> tuple[str, str]:
    """A sentence calls a ledger by its file's name, if that tells the two apart."""
    one, other = (PurePath(name).name if PurePath(name).is_absolute() else name for name in (first, second))
    return (first, second) if one == other else (one, other)


def _verdict(measure: str, unit: Unit, first: Estimate, gap: Estimate) -> Verdict:
    if gap.value is None or gap.low is None or gap.high is None:
        return "too little data"
    is_a_trifle = abs(gap.value) < max(_TRIFLES[unit], _TRIFLING_SHARE * (first.value or 0))
    if is_a_trifle or gap.low <= 0 <= gap.high:
        return "no clear difference"
    more_is_better = measure == _READ_SHARE
    return "better" if (gap.low > 0) == more_is_better else "worse"


def _summary(first: str, second: str, lines: dict[str, Line]) -> str:
    cost = lines[_COST]
    if cost.verdict == "too little data":
        return f"There is too little data to compare the cost of {second} with {first}."
    if cost.verdict in _CLEAR:
        change = (cost.difference.value or 0) / (cost.first.value or 1)
        on_cost = f"{second} cost {abs(change):.0%} {'less' if change < 0 else 'more'} per conversation than {first}"
    else:
        on_cost = f"{second} and {first} do not clearly differ in cost"
    worse = [name for name, line in lines.items() if line.verdict == "worse" and line.unit != "usd"]
    if not worse:
        return f"{on_cost}, and nothing {'else ' * (cost.verdict == 'worse')}got worse."
    others = f" and {len(worse) - 1} more" * (len(worse) > 1)
    return f"{on_cost}; {worse[0]}{others} got worse."


def _summary_of_failures(*sides: tuple[str, Sample]) -> str:
    (name, most), (other_name, fewest) = sorted(sides, key=lambda side: -side[1].failed_share)
    return (
        f"{len(most.failures):,} of {len(most.begun):,} conversations failed in {name}, "
        f"and {len(fewest.failures):,} of {len(fewest.begun):,} in {other_name}."
    )


def _commonest_failure(name: str, sample: Sample) -> Iterator[str]:
    for (status, error), count in Counter(sample.failures.values()).most_common(1):
        yield f"In {name}, {count:,} ended with status {status}{f' ({shorten(error, 200)})' if error else ''}."
        if status == 400 and name == "holdout":
            yield (
                "The API refuses earlier thinking after a change of tools that keepwarm did not carry. "
                'If that is the cause, set stale_thinking = "strip", and the holdout will go on without the thinking.'
            )
