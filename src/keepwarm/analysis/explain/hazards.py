"""Warnings of what will cost later."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from keepwarm.analysis.explain.report import ExplainedConversation, Notice
from keepwarm.api.profiles import Profiles
from keepwarm.api.system import BOUNDARY, BOUNDARY_LINE
from keepwarm.api.tools import Tool
from keepwarm.rewrite.state import Change
from keepwarm.text import shorten

_UUID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.IGNORECASE)
_PRESENT = re.compile(
    r"\b(?:today|now|current(?:ly)?|as of|generated|updated|refreshed|synced|started|built)\b"
    r"|\b(?:date|time)(?:stamp)?(?::| is)|\d[T ]\d\d:\d\d:\d\d",
    re.IGNORECASE,
)
_ILLUSTRATION = re.compile(r"\be\.g\.|\b(?:examples?|such as|like|format|cutoff)\b", re.IGNORECASE)
_PIECES = re.compile(r'\n|\\n|","|(?<=[a-z]{2}[.!?]) ')
_DIGIT = re.compile(r"\d")
_COMPACTIONS, _WITHIN_REQUESTS = 3, 30


def head_warnings(conversation: str, tools: Sequence[Tool], static_text: str, *, shared: bool) -> Iterator[Notice]:
    """`shared` says that a marker or the boundary line sets this prefix up for other conversations to read."""
    loaded = [tool for tool in tools if not tool.deferred]
    for tool in loaded:
        if value := _volatile(tool.definition.decode(errors="replace")):
            fix = f"Move it into a message or a tool result. It says: {value}"
            yield Notice("volatile_tool", f"Tool {tool.name} holds a value that will change.", fix, conversation)
    if value := _volatile(BOUNDARY_LINE.split(static_text, maxsplit=1)[0]):
        detail = f"The static system prompt holds a value that will change: {_DIGIT.sub('#', _UUID.sub('ID', value))}"
        yield Notice("volatile_prompt", detail, f"Move it into a message, or after a {BOUNDARY} line.", conversation)
    mcp = [tool.name for tool in loaded if tool.server or tool.name.startswith("mcp__")]
    if mcp and (shared or BOUNDARY in static_text):
        detail = f"MCP tools are not deferred in a prefix that is meant to be shared: {shorten(', '.join(mcp), 120)}"
        fix = "Set defer_loading on them (in Claude Code, ENABLE_TOOL_SEARCH=true), so that servers can differ."
        yield Notice("mcp_not_deferred", detail, fix, conversation)


@lru_cache(maxsize=1024)
def _volatile(text: str) -> str | None:
    """The first sentence with an id or the present time. Dates in examples never change."""
    from keepwarm.rewrite.clocks import MOMENT  # The pattern is slow to compile.

    for piece in filter(_DIGIT.search, _PIECES.split(text)):
        clock = _PRESENT.search(piece) and MOMENT.search(piece)
        if (clock or _UUID.search(piece)) and not _ILLUSTRATION.search(piece):
            return shorten(piece.strip(), 120)
    return None


def line_with_an_id(text: str) -> str | None:
    """Its first piece with a UUID that is not given as an example."""
    return next(
        (piece for piece in _PIECES.split(text) if _UUID.search(piece) and not _ILLUSTRATION.search(piece)), None
    )


def under_minimum(conversation: str, model: str, profiles: Profiles) -> Notice:
    minimum = profiles.get(model).model.min_cacheable_tokens
    detail = f"A marked prefix is under the {minimum:,} tokens that {model} needs, so the marker does nothing."
    return Notice("under_minimum", detail, "Put the marker later, or move more stable text before it.", conversation)


def unread(conversation: str, reason: str) -> Notice:
    detail = f"keepwarm passed requests on without reading them: {reason}."
    return Notice("unread", detail, "It adds no caching to those, and cannot see their misses.", conversation)


def repeated_compaction(conversation: ExplainedConversation) -> Iterator[Notice]:
    at = [i for i, step in enumerate(conversation.steps) if step.changes and _compacted(step.changes)]
    if any(last - first <= _WITHIN_REQUESTS for first, last in zip(at, at[_COMPACTIONS - 1 :], strict=False)):
        detail = f"{conversation.id} was compacted {len(at)} times in {len(conversation.steps)} requests."
        fix = "Raise the threshold, or shrink what survives a compaction: tools, system text and large results."
        yield Notice("repeated_compaction", detail, fix, conversation.id)


def _compacted(changes: Sequence[Change]) -> bool:
    return any(change.kind == "compaction" for change in changes)
