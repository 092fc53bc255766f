"""The first place where two values, tool lists or texts differ."""

from itertools import zip_longest
from typing import Any

from keepwarm.analysis.explain.misses import Finding
from keepwarm.api.codec import decode, encode
from keepwarm.api.tools import Tool
from keepwarm.rewrite.changes import tool_changes
from keepwarm.rewrite.text_diff import diff as line_diff
from keepwarm.rewrite.text_diff import shared_length
from keepwarm.text import shorten

_ABSENT: Any = object()
_WIDTH, _LEAD, _LINES = 160, 40, 3


def first_difference(old: Any, new: Any, path: str = "") -> tuple[str, str] | None:
    """The JSON path, and the two values there as a diff. Key order is no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new if key != "cache_control"]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = [(index, *pair) for index, pair in enumerate(zip_longest(old, new, fillvalue=_ABSENT))]
    else:
        return None if old == new and type(old) is type(new) else (path, excerpts(old, new))
    found = (first_difference(a, b, f"{path}.{key}" if path else str(key)) for key, a, b in pairs)
    return next(filter(None, found), None)


def excerpts(old: Any, new: Any) -> str:
    """Both values on a line each, cut to where they part."""
    texts = {sign: encode(value).decode() for sign, value in (("-", old), ("+", new)) if value is not _ABSENT}
    return _around_the_change(texts)


def _around_the_change(texts: dict[str, str]) -> str:
    shared = shared_length(*texts.values()) if len(texts) > 1 else 0
    start = shared - _LEAD if shared > _WIDTH - _LEAD else 0
    return "\n".join(f"{sign} {'...' * bool(start)}{shorten(text[start:], _WIDTH)}" for sign, text in texts.items())


def tool_edit(old: Tool, new: Tool) -> Finding:
    before, after = decode(old.definition), decode(new.definition)
    if old.digest != new.digest and (found := first_difference(before, after)):
        return Finding("tool_changed", f"tool {new.name} changed at {found[0]}", found[1], new.name)
    return Finding("tool_order", f"tool {new.name} has its keys in another order", excerpts(before, after), new.name)


def tool_finding(old: Tool | None, new: Tool | None) -> Finding | None:
    """A tool's change in words, or None if neither of its definitions is known."""
    if old and new:
        return tool_edit(old, new)
    if not (tool := new or old):
        return None
    definition = shorten(tool.definition.decode(errors="replace"), _WIDTH)
    if new:
        return Finding("tool_added", f"tool {tool.name} was added", f"+ {definition}", tool.name)
    return Finding("tool_removed", f"tool {tool.name} was removed", f"- {definition}", tool.name)


def tool_differences(before: tuple[Tool, ...], after: tuple[Tool, ...]) -> list[Finding]:
    """The changes that the planner sees, in prompt order. A new order counts only where nothing else differs."""
    old, new = ({tool.name: tool for tool in tools} for tools in (before, after))
    if changed := [change.name for change in tool_changes(before, after, {}, "forwarded")]:
        # A tool that is gone keeps its old place, and the sort leaves it before the one that took that place.
        places = {tool.name: index for tools in (before, after) for index, tool in enumerate(tools)}
        changed.sort(key=lambda name: (places[name], name in new))
        return [finding for name in changed if (finding := tool_finding(old.get(name), new.get(name)))]
    for index, (was, now) in enumerate(zip(before, after, strict=False)):
        if was.name != now.name:
            diff = excerpts(was.name, now.name)
            return [Finding("tool_order", f"tool {now.name} moved to tools.{index}", diff, now.name)]
        if was.definition != now.definition:
            return [tool_edit(was, now)]
    return []


def system_edit(before: str, after: str) -> Finding:
    old, new = before.split("\n"), after.split("\n")
    hunks = line_diff(old, new)
    if not hunks:
        return Finding("system_changed", "the system prompt has the same text in other blocks")
    hunk = next((h for h in hunks if "".join([*(old[i] for i in h.old), *(new[i] for i in h.new)]).strip()), hunks[0])
    sides = [
        [lines[i] for i in span if lines[i].strip()][:_LINES] for lines, span in ((old, hunk.old), (new, hunk.new))
    ]
    if len(sides[0]) == len(sides[1]) == 1:
        diff = _around_the_change({"-": sides[0][0], "+": sides[1][0]})
    else:
        diff = "\n".join(
            f"{sign} {shorten(line, _WIDTH)}" for sign, side in zip("-+", sides, strict=True) for line in side
        )
    name = f"line {hunk.new.start + 1}"
    return Finding("system_changed", f"system {name} changed: {first_line(diff)}", diff, name)


def is_another_head(old_tools: int, old_system: str, new_tools: int, new_system: str) -> bool:
    """Whether most of the tools and most of the prompt are gone, as in a call that writes a title or a summary."""
    old, new = (set(filter(str.strip, text.split("\n"))) for text in (old_system, new_system))
    return 2 * new_tools < old_tools and 2 * len(old & new) < len(old)


def first_line(diff: str) -> str:
    """The new text if there is any, or else the old."""
    lines = [line for line in diff.split("\n") if line[2:].strip()]
    return next((line[2:] for line in lines if line[0] == "+"), lines[0] if lines else "white space")
