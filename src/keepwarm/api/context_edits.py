"""Server-side context editing, which loses the cache from the first block that it clears."""

from collections.abc import Iterable

from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import THINKING_KINDS, Block, Json, Prompt, Reading, digest_of, lay_out

_CLEARED_RESULT_TOKENS = 20


def render_as_edited(request: Json, betas: Iterable[str], profile: Profile) -> Prompt:
    apply_edits(reading := Reading(request, profile))
    return lay_out(reading, betas)


def apply_edits(reading: Reading) -> list[Json]:
    """Clear blocks as `context_management` asks, and return the reply's `applied_edits`."""
    applied = []
    for edit in (reading.request.get("context_management") or {}).get("edits") or ():
        shown = [block for block in reading.blocks if block.shown]
        before = sum(block.tokens for block in shown)
        if edit["type"].startswith("clear_thinking"):
            name, count = "cleared_thinking_turns", _clear_thinking(edit, shown)
        elif edit["type"].startswith("clear_tool_uses"):
            name, count = "cleared_tool_uses", _clear_tool_uses(edit, shown, before)
        else:
            continue
        if count:
            saved = before - sum(block.tokens for block in shown if block.shown)
            applied.append({"type": edit["type"], name: count, "cleared_input_tokens": saved})
    return applied


def _kept(edit: Json, default: int) -> int | None:
    """None for "all"."""
    keep = edit.get("keep") or {"value": default}
    return keep.get("value") if isinstance(keep, dict) else None


def _clear_thinking(edit: Json, shown: list[Block]) -> int:
    keep = _kept(edit, 1)
    turns = sorted({block.message for block in shown if block.kind in THINKING_KINDS}, reverse=True)
    cleared = set() if keep is None else set(turns[keep:])
    for block in shown:
        if block.kind in THINKING_KINDS and block.message in cleared:
            block.shown = False
    return len(cleared)


def _clear_tool_uses(edit: Json, shown: list[Block], tokens: int) -> int:
    calls = [block.source for block in reversed(shown) if block.kind == "tool_use"]
    trigger = edit.get("trigger") or {"type": "input_tokens", "value": 100_000}
    keep = _kept(edit, 3)
    if keep is None or (len(calls) if trigger["type"] == "tool_uses" else tokens) <= trigger.get("value", 0):
        return 0
    cleared = {call["id"] for call in calls[keep:] if call["name"] not in (edit.get("exclude_tools") or ())}
    for block in shown:
        if block.kind == "tool_result" and block.source["tool_use_id"] in cleared:
            block.digest = digest_of(block.source["tool_use_id"])
            block.tokens = min(block.tokens, _CLEARED_RESULT_TOKENS)
    return len(cleared)
