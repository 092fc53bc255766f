"""The pages. They hold no script and load nothing, and their policy lets a browser run or fetch nothing either."""

import base64
import os
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from keepwarm.analysis.explain.report import ExplainedConversation, Report
from keepwarm.analysis.figures import dollars, figure, span
from keepwarm.analysis.pilot.reading import Pilot
from keepwarm.analysis.pilot.tables import tables
from keepwarm.analysis.tool_history import read_history
from keepwarm.errors import KeepwarmError
from keepwarm.store.ledger import Ledger
from keepwarm.text import printable, shorten
from keepwarm.web.overview import Listed, Overview
from keepwarm.web.timeline import Timeline, Timelines

MAX_LISTED = 1000
MAX_DRAWN = 5000  # requests in one file
_MAX_DRAWN_EACH = 1000
_STYLE = (Path(__file__).with_name("templates") / "style.css").read_text(encoding="utf-8")
POLICY = (
    f"default-src 'none'; style-src 'sha256-{base64.b64encode(sha256(_STYLE.encode()).digest()).decode()}'; "
    "base-uri 'none'; form-action 'self'"
)
CAUSE_NAMES = {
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
    "unknown": "The cause is unknown",
}


def _as_text(value: Any) -> Any:
    return shorten(printable(value), 1000) if type(value) is str else value


def _moment(seconds: float | None) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC") if seconds else ""
    except (ValueError, OverflowError, OSError):
        return ""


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
    templates.filters |= {"figure": figure, "moment": _moment, "cause": lambda cause: CAUSE_NAMES.get(cause, cause)}
    templates.filters["usd"] = dollars
    templates.globals |= {"style": Markup(_STYLE), "policy": POLICY, "span": span}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


class _Anchors:
    """Links within one file. They are numbered, since a conversation's id may be any text."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def view(self, name: str) -> str:
        return f"#{name}"

    def conversation(self, conversation: str, request: int | None = None) -> str | None:
        name = self.names.get(conversation)
        return name and (f"#{name}" if request is None else f"#{name}-{request}")


def write_page(report: Report, path: str | Path, ledger: Ledger | None = None) -> None:
    """With the ledger that the report is of, the page also has version numbers, tool history and the pilot."""
    overview = Overview.of(report, [Listed.of(conversation) for conversation in report.conversations])
    listed, by_id = overview.first(MAX_LISTED), {each.id: each for each in report.conversations}
    examples = [miss.conversation for misses in overview.examples.values() for miss in misses]
    links, timelines, drawn, room = _Anchors(), Timelines(ledger), dict[str, Timeline](), MAX_DRAWN
    for name in dict.fromkeys([*examples, *(each.id for each in listed)]):
        if room > 0 and name in by_id:
            numbers = _drawn(by_id[name])
            links.names[name] = anchor = f"c{len(drawn)}"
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
    page = render("file.html", overview=overview, listed=listed, drawn=drawn, links=links, **values)
    # The page quotes system prompts and tools, so only its owner may read it, as with the store.
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page.encode())
    except OSError as error:
        raise KeepwarmError(f"Cannot write {path}: {error.strerror}. Choose another file for --html.") from error


def _drawn(conversation: ExplainedConversation) -> list[int]:
    """Of a very long conversation: its dearest misses, then its changes, then its latest requests."""

    def interest(number: int) -> tuple[bool, float, bool, int]:
        step = conversation.steps[number]
        return bool(step.miss), (step.miss and step.miss.cost_usd) or 0, bool(step.changes), number

    return sorted(sorted(range(len(conversation.steps)), key=interest)[-_MAX_DRAWN_EACH:])
