"""The report of `keepwarm explain --html`: all the pages in one file."""

import os
from collections import defaultdict
from heapq import nlargest
from pathlib import Path
from typing import Any

from keepwarm.analysis.explain.report import ExplainedConversation, Report
from keepwarm.analysis.pilot.reading import Pilot
from keepwarm.analysis.pilot.tables import tables
from keepwarm.analysis.tool_history import read_history
from keepwarm.api.profiles import Profiles
from keepwarm.errors import KeepwarmError
from keepwarm.settings import load_profiles
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger
from keepwarm.web.chart import Chart
from keepwarm.web.html import render
from keepwarm.web.misses import Misses, ShownMiss
from keepwarm.web.overview import EXAMPLES, Overview, cells_of, spender_of
from keepwarm.web.sorting import Sorting
from keepwarm.web.timeline import Timeline, Timelines

MAX_LISTED = 1000
MAX_DRAWN = 5000  # requests in one file
_MAX_MISSES = 500  # of one cause
_MAX_DRAWN_EACH = 1000


class _Anchors:
    """Links within one file. They are numbered, since a conversation's id may be any text."""

    sorting = Sorting()

    def __init__(self) -> None:
        self.drawn: dict[str, tuple[str, set[int]]] = {}  # by conversation, its anchor and the requests that are there

    def view(self, name: str) -> str:
        return f"#{name}"

    def misses(self, arm: str, cause: str) -> str:
        return f"#misses-{arm}-{cause}"

    def narrowed(self, name: str, value: str) -> None:
        """A file has no filters."""

    period = narrowed

    def of_arm(self, arm: str) -> None:
        """A file has no filters."""

    def sorted_by(self, key: str) -> None:
        """A file's tables have one order."""

    def version(self, digest: str, app: str | None = None) -> None:
        """A file has no page for each version."""

    def conversation(self, conversation: str, request: int | None = None) -> str | None:
        name, numbers = self.drawn.get(conversation, ("", set()))
        if request is None:
            return name and f"#{name}"
        return f"#{name}-{request}" if request in numbers else None


def write_page(report: Report, path: str | Path, ledger: Ledger | None = None) -> None:
    """With the ledger that the report is of, the page also has version numbers, tool history and the pilot."""
    profiles, by_id = load_profiles(), {each.id: each for each in report.conversations}
    own_cells = [cells_of(conversation) for conversation in report.conversations]
    cells, misses = [cell for each in own_cells for cell in each], _misses_by_cause(report, ledger, profiles)
    chart = Chart.of((kind.day, sums) for kind, sums in cells)
    overview = Overview.of(cells, chart, lambda arm, cause: misses[arm, cause][:EXAMPLES])
    spenders = map(spender_of, report.conversations, own_cells)
    listed = nlargest(MAX_LISTED, spenders, lambda each: (each.sums.lost_usd, each.sums.misses, each.sums.cost_usd))
    examples = [shown.miss.conversation for each in misses.values() for shown in each[:EXAMPLES]]
    links, timelines, drawn, room = _Anchors(), Timelines(ledger, profiles), dict[str, Timeline](), MAX_DRAWN
    for name in dict.fromkeys([*examples, *(each.id for each in listed)]):
        if room > 0 and name in by_id:
            numbers, anchor = _drawn(by_id[name]), f"c{len(drawn)}"
            links.drawn[name] = anchor, set(numbers)
            drawn[anchor] = timelines.of(by_id[name], numbers, ledger.conversation(name) if ledger else ())
            room -= len(numbers)
    values: dict[str, Any] = {"history": None}
    if ledger:
        pilot = Pilot(ledger).read()
        values = {
            "history": read_history(ledger.database),
            "comparison": pilot.arms(),
            "tables": tables(pilot.measures),
        }
    values |= {"report": report, "overview": overview, "all_misses": misses}
    page = render("file.html", listed=listed, drawn=drawn, links=links, **values)
    # The page quotes system prompts and tools, so only its owner may read it, as with the store.
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page.encode())
    except OSError as error:
        raise KeepwarmError(f"Cannot write {path}: {error.strerror}. Choose another file for --html.") from error


def _misses_by_cause(
    report: Report, ledger: Ledger | None, profiles: Profiles
) -> dict[tuple[str, str], list[ShownMiss]]:
    """By arm and cause, the dearest first."""
    found, misses = defaultdict[tuple[str, str], list[ShownMiss]](list), Misses(ledger, profiles)
    steps = [(each.arm or "", step.row, step.miss) for each in report.conversations for step in each.steps if step.miss]
    for arm, request, miss in sorted(steps, key=lambda each: (-(each[2].cost_usd or 0), -each[2].lost_tokens)):
        if len(shown := found[arm, miss.cause]) < _MAX_MISSES:
            row = queries.rows_by_id(ledger, [request]).get(request) if ledger and request else None
            shown.append(misses.show(miss, row))
    return found


def _drawn(conversation: ExplainedConversation) -> list[int]:
    """Of a very long conversation: its dearest misses, then its changes, then its latest requests."""

    def interest(number: int) -> tuple[bool, float, bool, int]:
        step = conversation.steps[number]
        return bool(step.miss), (step.miss and step.miss.cost_usd) or 0, bool(step.changes), number

    return sorted(sorted(range(len(conversation.steps)), key=interest)[-_MAX_DRAWN_EACH:])
