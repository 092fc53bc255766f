"""One conversation as a page shows it: a bar for each request, and what lies behind the bar."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from keepwarm.analysis.explain.differences import tool_finding
from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest
from keepwarm.api.tools import Tool
from keepwarm.api.usage import Usage
from keepwarm.planner.state import Change
from keepwarm.store import versions
from keepwarm.store.ledger import Ledger, Row
from keepwarm.web.overview import Listed

PAGE = 200  # requests
_MAX_TOOLS = 200
_MAX_CHANGES = 12


class Told(NamedTuple):
    """A change, in words."""

    text: str
    outcome: str
    diff: str


class Bar(NamedTuple):
    number: int
    step: ExplainedRequest
    usage: Usage
    row: Row | None
    changes: list[Told]
    tool_errors: list[tuple[str, str]]  # the tool, and the version that was loaded


class Stretch(NamedTuple):
    """Requests with the same tools in force."""

    bars: list[Bar]
    total: int | None  # None where the source does not tell
    tools: list[tuple[str, str, bool]]  # the name, the version, and whether it is new here


class Timeline(NamedTuple):
    listed: Listed
    bars: list[Bar]
    stretches: list[Stretch]
    peak: int


class Timelines:
    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self._labels: dict[str, str] = {}

    def of(self, conversation: ExplainedConversation, numbers: Sequence[int], rows: Sequence[Row] = ()) -> Timeline:
        """Of the requests with these numbers."""
        by_id, steps = {row.id: row for row in rows}, conversation.steps
        sets = {id(step.tools): step.tools for step in steps if step.tools}
        known = {tool.digest: tool for tools in sets.values() for tool in tools}
        bars = []
        for number in numbers:
            step = steps[number]
            row = by_id.get(step.row or 0)
            changes = [self._tell(change, known) for change in step.changes[:_MAX_CHANGES]]
            errors = [*self._errors(row, by_id.get(row.parent or 0))] if row else []
            bars.append(Bar(number, step, step.usage or Usage(), row, changes, errors))
        stretches = [self._stretch([*alike]) for _, alike in groupby(bars, lambda bar: bar.step.tools)]
        return Timeline(Listed.of(conversation), bars, stretches, max([1, *(bar.usage.prompt for bar in bars)]))

    def _label(self, tool: Tool) -> str:
        if tool.digest not in self._labels:
            number = self._ledger and versions.number(self._ledger.database, tool.name, tool.digest)
            self._labels[tool.digest] = f"v{number}" if number else tool.digest[:8]
        return self._labels[tool.digest]

    def _tell(self, change: Change, known: dict[str, Tool]) -> Told:
        old, new = known.get(change.old), known.get(change.new)
        comes_or_goes = change.kind in ("tool_added", "tool_removed")
        if (comes_or_goes or (old and new)) and (finding := tool_finding(old, new)):
            labels = f" ({self._label(old)} to {self._label(new)})" if old and new else ""
            return Told(finding.detail + labels, change.outcome, finding.diff)
        words = change.kind.replace("_", " ") + (f": {change.name}" if change.name else "")
        return Told(words, change.outcome, change.detail)

    def _errors(self, row: Row, parent: Row | None) -> Iterator[tuple[str, str]]:
        for name, failed in msgspec.json.decode(row.results):
            if failed:
                tools = self._ledger.tools_in_force(parent) if self._ledger and parent else ()
                yield name, next((self._label(tool) for tool in tools if tool.name == name), "")

    def _stretch(self, bars: list[Bar]) -> Stretch:
        step = bars[0].step
        fresh = {change.new for change in step.changes}
        tools = sorted(step.tools or (), key=lambda tool: tool.digest not in fresh)[:_MAX_TOOLS]
        shown = [(tool.name, self._label(tool), tool.digest in fresh) for tool in tools]
        return Stretch(bars, None if step.tools is None else len(step.tools), shown)
