"""The pages. They hold no script and load nothing, and their policy lets a browser run or fetch nothing either."""

import base64
import os
import re
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from heapq import nlargest
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from keepwarm.analysis.advise.printing import toml_lines
from keepwarm.analysis.explain.report import ExplainedConversation, Report
from keepwarm.analysis.figures import dollars, figure, money_format, span
from keepwarm.analysis.pilot.reading import Pilot
from keepwarm.analysis.pilot.tables import tables
from keepwarm.analysis.tool_history import read_history
from keepwarm.api.profiles import Profiles
from keepwarm.errors import KeepwarmError
from keepwarm.labels import stored_labels
from keepwarm.settings import load_profiles
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger
from keepwarm.text import printable, shorten
from keepwarm.web.chart import Chart, round_ticks
from keepwarm.web.diffs import marked_lines
from keepwarm.web.filters import RANGES
from keepwarm.web.fixes import reason_of
from keepwarm.web.misses import Misses, ShownMiss, grouped
from keepwarm.web.overview import EXAMPLES, Overview, cells_of, spender_of
from keepwarm.web.sorting import Sorting
from keepwarm.web.timeline import Timeline, Timelines

MAX_LISTED = 1000
MAX_DRAWN = 5000  # requests in one file
_MAX_MISSES = 500  # of one cause
_MAX_DRAWN_EACH = 1000
_STYLE = (Path(__file__).with_name("templates") / "style.css").read_text(encoding="utf-8")
POLICY = (
    f"default-src 'none'; style-src 'sha256-{base64.b64encode(sha256(_STYLE.encode()).digest()).decode()}'; "
    "base-uri 'none'; form-action 'self'"
)
_ARM_NAMES = {"keepwarm": "behind keepwarm", "holdout": "in the holdout", "observe": "while observing", "": ""}
_HAPPENINGS = {
    "failure": "no answer",
    "policy": "tool policy",
    "change": "changed, no miss",
    "tool error": "tool error",
}
_OUTCOMES = {
    "carried": "the cache was kept",
    "rebased": "the cache was rebuilt",
    "waiting": "waits for the next turn",
    "forwarded": "sent as it came",
}
_SIGNS = {  # SVG paths around the origin
    "change": "M0-5l5 5-5 5-5-5z",
    "miss": "M-4.5 0a4.5 4.5 0 1 0 9 0 4.5 4.5 0 1 0-9 0",
    "failure": "M-5-3l2-2 3 3 3-3 2 2-3 3 3 3-2 2-3-3-3 3-2-2 3-3z",
    "policy": "M-4-4h8v8h-8z",
}
_CHANGE_NAMES = {
    "declare": "first declared",
    "add": "added",
    "remove": "removed",
    "description": "new description",
    "schema": "new schema",
    "write": "starts to write",
    "rollback": "rolled back",
    "": "a decision",
}
_ACTORS = {"client": "a request", "code": "the toolbox's code", "mcp": "the MCP server", "operator": "operator"}
CAUSE_NAMES = {
    "refused": "The API refused the request",
    "rebased": "keepwarm chose to rebuild the cache",
    "model_changed": "The model changed",
    "compaction": "The history was compacted",
    "tool_added": "A tool was added",
    "tool_removed": "A tool was removed",
    "tool_changed": "A tool was redefined",
    "tool_order": "The tools were reordered",
    "first_deferred_tool": "The first deferred tool appeared",
    "betas_changed": "The betas changed",
    "system_changed": "The system prompt changed",
    "parameter_changed": "A parameter changed",
    "history_changed": "Earlier messages changed",
    "marker_changed": "A cache marker changed",
    "no_marker": "There was no cache marker",
    "lookback": "The marker was too far from the last one",
    "expired": "The cache expired",
    "simultaneous_write": "Requests wrote the same prefix at once",
    "prefix_not_shared": "Conversations did not share their prefix",
    "unknown": "The cause is unknown",
}


def _as_text(value: Any) -> Any:
    return shorten(printable(value), 1000) if type(value) is str else value


def _uncut(text: str) -> Markup:
    """For what an operator approves, who must see all of it."""
    return escape(printable(text))


def _moment(seconds: float | None) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC") if seconds else ""
    except (ValueError, OverflowError, OSError):
        return ""


def _prose(text: str) -> Markup:
    """One of keepwarm's own sentences, with what it puts in backticks set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(_as_text(str(text))))))


def _change(kinds: str) -> str:
    """The kinds of a change in the tool log, in words."""
    return ", ".join(_CHANGE_NAMES.get(kind, kind) for kind in kinds.split(","))


def _actor(by: str) -> str:
    """Who made a change in the tool log, in words."""
    kind, _, name = by.partition(":")
    return f"{_ACTORS[kind]} {name}".strip() if kind in _ACTORS else by


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("keepwarm.web"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {
        "actor": _actor,
        "cause": lambda cause: CAUSE_NAMES.get(cause, cause),
        "change": _change,
        "counted": _counted,
        "dollars": dollars,
        "figure": figure,
        "grouped": grouped,
        "labels": stored_labels,
        "marked_lines": marked_lines,
        "moment": _moment,
        "prose": _prose,
        "reason": reason_of,
        "toml": lambda settings: "\n".join(toml_lines(settings)),
        "uncut": _uncut,
    }
    templates.globals |= {"style": Markup(_STYLE), "policy": POLICY, "span": span, "money": money_format(0.01)}
    templates.globals |= {"arm_names": _ARM_NAMES, "happenings": _HAPPENINGS, "outcomes": _OUTCOMES, "signs": _SIGNS}
    templates.globals |= {"ranges": RANGES, "round_ticks": round_ticks}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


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
