"""One conversation as a page shows it: the whole run as a chart, and what lies behind each bar."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from keepwarm.analysis.explain.differences import tool_finding
from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest
from keepwarm.analysis.tool_changes import whole_difference
from keepwarm.api.profiles import Profiles
from keepwarm.api.tools import Tool
from keepwarm.api.usage import Usage
from keepwarm.rewrite.state import Change
from keepwarm.store import versions
from keepwarm.store.ledger import Ledger, Row
from keepwarm.store.spending import Spender
from keepwarm.web.misses import Misses, ShownMiss, changed_at
from keepwarm.web.overview import cells_of, spender_of

PAGE = 200  # requests
_MAX_TOOLS = 200
_MAX_CHANGES = 12
_MAX_COLUMNS = 500
_MAX_EVENTS = 200
_OWN_CHANGES = {
    "system_changed": "the system prompt changed",
    "tool_order": "the tools came in another order",
    "tool_restated": "keepwarm stated a tool again",
    "deferral": "keepwarm left some tools to be searched for",
    "late_catalogue": "more tools became searchable",
    "history_held": "keepwarm put off a trim of the history",
    "history_cut": "keepwarm trimmed the history as asked",
    "respelled": "keepwarm sent the same content as it was first written",
    "thinking_stripped": "keepwarm left out earlier thinking",
    "state_lost": "keepwarm had no record of this conversation",
    "route_rejected": "the API refused keepwarm's form of the request",
}
_ONLY_IF_REWRITTEN = {"markers", "tool_restated", "deferral", "history_held", "history_cut", "respelled"}
Happening = Literal["miss", "failure", "policy", "change", "tool error"]


class Told(NamedTuple):
    """A change, in words."""

    text: str
    outcome: str  # empty for the markers, which keepwarm sets on most requests
    diff: str
    digest: str = ""  # of the tool that it brought


class Bar(NamedTuple):
    """One request, in full."""

    number: int
    step: ExplainedRequest
    usage: Usage
    row: Row | None
    miss: ShownMiss | None
    failure: str
    changes: list[Told]
    more_changes: int
    tool_errors: list[tuple[str, str]]  # among the results that it brought: the tool, and the version that was called
    failed_calls: list[tuple[str, str]]  # the same, among the calls in its reply


class Column(NamedTuple):
    """One request, or the most notable of several where the run is long."""

    number: int
    usage: Usage
    happening: Happening | None


class Event(NamedTuple):
    number: int
    happening: Happening
    text: str
    lost_usd: float | None


class Stretch(NamedTuple):
    """Requests with the same tools in force."""

    bars: list[Bar]
    total: int | None  # None where the source does not tell
    tools: list[tuple[str, str, str, bool]]  # the name, the version, the digest, and whether it is new here


class Timeline(NamedTuple):
    listed: Spender
    columns: list[Column]
    per_column: int
    peak: int
    events: list[Event]
    more_events: int
    stretches: list[Stretch]
    drawn: set[int]  # the requests that this page has in full


_RANKS: tuple[Happening | None, ...] = ("miss", "failure", "policy", "change", "tool error", None)


class Timelines:
    def __init__(self, ledger: Ledger | None, profiles: Profiles) -> None:
        self._ledger, self._misses = ledger, Misses(ledger, profiles)
        self._labels: dict[str, str] = {}

    def of(self, conversation: ExplainedConversation, numbers: Sequence[int], rows: Sequence[Row] = ()) -> Timeline:
        """The chart and the events cover the whole run. The requests with these numbers are there in full."""
        by_id, steps = {row.id: row for row in rows}, conversation.steps
        sets = {id(step.tools): step.tools for step in steps if step.tools}
        known = {tool.digest: tool for tools in sets.values() for tool in tools}
        run = [
            Column(number, step.usage or Usage(), _happening(step, by_id.get(step.row or 0)))
            for number, step in enumerate(steps)
        ]
        per_column = max(1, math.ceil(len(run) / _MAX_COLUMNS))
        columns = [min(run[at : at + per_column], key=_notability) for at in range(0, len(run), per_column)]
        notable = sorted((each for each in run if each.happening), key=_notability)
        listed = sorted(each.number for each in notable[:_MAX_EVENTS])
        next_rows = {row.parent: row for row in rows if row.parent and row.kind != "refresh"}
        bars = {number: self._bar(number, steps[number], by_id, next_rows, known) for number in {*numbers, *listed}}
        alike = groupby((bars[number] for number in numbers), lambda bar: bar.step.tools)
        return Timeline(
            spender_of(conversation, cells_of(conversation)),
            columns,
            per_column,
            max([1, *(column.usage.prompt for column in columns)]),
            [event for number in listed for event in _events(bars[number])],
            len(notable) - len(listed),
            [self._stretch([*some]) for _, some in alike],
            set(numbers),
        )

    def _bar(
        self,
        number: int,
        step: ExplainedRequest,
        rows: dict[int, Row],
        next_rows: dict[int, Row],
        known: dict[str, Tool],
    ) -> Bar:
        row = rows.get(step.row or 0)
        policy_first = sorted(_changes_made(step, row), key=lambda change: change.kind != "policy")
        changes = [self._tell(change, known) for change in policy_first[:_MAX_CHANGES]]
        errors = [*self._errors(row, rows.get(row.parent or 0))] if row else []
        failed = [*self._errors(next_rows[row.id], row)] if row and row.id in next_rows else []
        miss = self._misses.show(step.miss, row) if step.miss else None
        more = len(policy_first) - len(changes)
        return Bar(number, step, step.usage or Usage(), row, miss, _failure(step, row), changes, more, errors, failed)

    def _label(self, tool: Tool) -> str:
        if tool.digest not in self._labels:
            number = self._ledger and versions.number(self._ledger.database, tool.name, tool.digest)
            self._labels[tool.digest] = f"v{number}" if number else tool.digest[:8]
        return self._labels[tool.digest]

    def _tell(self, change: Change, known: dict[str, Tool]) -> Told:
        old, new = known.get(change.old), known.get(change.new)
        comes_or_goes = change.kind in ("tool_added", "tool_removed")
        if (comes_or_goes or (old and new)) and (finding := tool_finding(old, new)):
            if new is None:
                return Told(finding.detail, change.outcome, finding.diff)
            if old is None:
                diff = whole_difference(None, new, ("nothing", self._label(new)))
                return Told(finding.detail, change.outcome, diff, new.digest)
            labels = self._label(old), self._label(new)
            text = finding.detail if old.digest == new.digest else changed_at(old, new)
            diff = whole_difference(old, new, labels) or finding.diff
            return Told(f"{text} ({' to '.join(labels)})", change.outcome, diff, new.digest)
        if change.kind == "markers":
            return Told(f"Cache markers: keepwarm {change.detail}.", "", "")
        if change.kind == "policy":
            return Told(change.detail, "policy", "")
        words = _OWN_CHANGES.get(change.kind, change.kind.replace("_", " ")) + (
            f": {change.name}" if change.name else ""
        )
        if change.detail and not change.detail.startswith(("- ", "+ ")) and "\n" not in change.detail:
            return Told(f"{words} ({change.detail})", change.outcome, "")
        return Told(words, change.outcome, change.detail)

    def _errors(self, row: Row, parent: Row | None) -> Iterator[tuple[str, str]]:
        for name in _failed_tools(row):
            tools = self._ledger.tools_in_force(parent) if self._ledger and parent else ()
            yield name, next((self._label(tool) for tool in tools if tool.name == name), "")

    def _stretch(self, bars: list[Bar]) -> Stretch:
        step = bars[0].step
        fresh = {change.new for change in step.changes}
        tools = sorted(step.tools or (), key=lambda tool: tool.digest not in fresh)[:_MAX_TOOLS]
        shown = [(tool.name, self._label(tool), tool.digest, tool.digest in fresh) for tool in tools]
        return Stretch(bars, None if step.tools is None else len(step.tools), shown)


def _changes_made(step: ExplainedRequest, row: Row | None) -> list[Change]:
    """For a request that it left untouched, the ledger also has what keepwarm would have done."""
    is_untouched = row is not None and row.arm != "keepwarm"
    return [change for change in step.changes if not (is_untouched and change.kind in _ONLY_IF_REWRITTEN)]


def _failed_tools(row: Row) -> list[str]:
    return [name for name, failed in msgspec.json.decode(row.results) if failed]


def _failure(step: ExplainedRequest, row: Row | None) -> str:
    if row is None:
        return "" if step.usage else "it got no answer"
    if row.status is None:
        return "it has not finished"
    return f"status {row.status} {row.error or ''}".strip() if row.status >= 300 or row.error else ""


def _happening(step: ExplainedRequest, row: Row | None) -> Happening | None:
    if step.miss:
        return "miss"
    if _failure(step, row):
        return "failure"
    if kinds := {change.kind for change in _changes_made(step, row)} - {"markers"}:
        return "policy" if "policy" in kinds else "change"
    return "tool error" if row and _failed_tools(row) else None


def _notability(column: Column) -> int:
    return _RANKS.index(column.happening)


def _events(bar: Bar) -> Iterator[Event]:
    changes = [change.text for change in bar.changes if change.outcome not in ("policy", "")]
    if bar.miss:
        yield Event(bar.number, "miss", bar.miss.detail, bar.miss.miss.cost_usd)
    elif changes:
        yield Event(bar.number, "change", changes[0] + f", and {len(changes) - 1} more" * (len(changes) > 1), None)
    if bar.failure:
        yield Event(bar.number, "failure", bar.failure, None)
    yield from (Event(bar.number, "policy", each.text, None) for each in bar.changes if each.outcome == "policy")
    if bar.tool_errors:
        yield Event(bar.number, "tool error", f"{' '.join(bar.tool_errors[0])} returned an error", None)
