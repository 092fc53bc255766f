"""The pages. They hold no script and load nothing, and their policy lets a browser run or fetch nothing either."""

import base64
import re
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from keepwarm.analysis.advise.printing import toml_lines
from keepwarm.analysis.figures import dollars, figure, money_format, span
from keepwarm.labels import stored_labels
from keepwarm.text import counted, printable, shorten
from keepwarm.web.chart import round_ticks
from keepwarm.web.diffs import marked_lines
from keepwarm.web.filters import RANGES
from keepwarm.web.fixes import reason_of
from keepwarm.web.misses import grouped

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
        "counted": counted,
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
