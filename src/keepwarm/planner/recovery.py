"""What to do about a 400: it may be the client's, or the fault of something that keepwarm added."""

import re
from typing import Literal, NamedTuple

from msgspec import DecodeError

from keepwarm.api.codec import decode
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.planner.inputs import Inputs, Plan
from keepwarm.planner.state import Route

REFUSALS = (400, 413)  # the statuses that a rewrite can cause
_STALE_THINKING = "The block is bound to a different conversation"
_SYSTEM_ROLE = r"role .{0,3}system|system.{0,3} (?:role|message|content)|messages\.\d+\.role|Unexpected role"
_NAMES: dict[Route, re.Pattern[str]] = {
    "tools": re.compile(
        rf"tool_addition|tool_removal|tool_definition|tool_reference|defer|{PLACEHOLDER.name}|inline.tool"
        rf"|tool.changes|{_SYSTEM_ROLE}",
        re.IGNORECASE,
    ),
    "text": re.compile(_SYSTEM_ROLE, re.IGNORECASE),
    "effort": re.compile(rf"messages\.\d+\.output_config|output-config|per-(?:turn|message)|{_SYSTEM_ROLE}"),
    "markers": re.compile("cache_control"),
}
# These are the words in which an upstream says that it lacks a feature, whatever the conversation.
_UNSUPPORTED = re.compile(
    r"not (?:supported|permitted|allowed|available|enabled)|unsupported|does not (?:support|match any)|unrecognized"
    r"|unexpected (?:value|role)|input should be|invalid beta|unknown (?:beta|field|role)|requires",
    re.IGNORECASE,
)
# These depend on all that the request holds, so what keepwarm carried earlier may be the cause too.
_ABOUT_THE_WHOLE = re.compile(
    r"too (?:long|large|many|complex)|context (?:window|limit)|limit_exceeded|conflict|unresolved|unknown tool"
    r"|not found|mcp|strict|schema|compaction|must (?:follow|precede)|paus",
    re.IGNORECASE,
)
_REWRITTEN_FIELDS = ("messages", "tools", "system", "mcp_servers", "cache_control", "tool_choice", "anthropic_beta")
_PATH = re.compile(r"([a-z_]+)(?:\.(\d+))?[\w.]*:")


class Remedy(NamedTuple):
    """How to try again."""

    step: Literal["begin again", "strip thinking", "rebase"]
    without: frozenset[Route] = frozenset()
    # If the retry works, a route that the error `named` is turned off, and a `suspect` one if that keeps happening.
    blame: Literal["none", "suspect", "named"] = "none"


def remedy(inputs: Inputs, plan: Plan, status: int, body: bytes) -> Remedy | None:
    """None if the error is the client's to see."""
    message = _message(body)
    if _STALE_THINKING in message:
        return _for_stale_thinking(inputs, plan)
    if inputs.force_rebase or not plan.added or inputs.request.repeat_token:
        return None
    path = _PATH.match(message)
    if path and path[1] not in _REWRITTEN_FIELDS:
        return None
    if status == 413 or _ABOUT_THE_WHOLE.search(message):
        return Remedy("rebase", plan.added)
    named = frozenset(route for route in plan.added if _NAMES[route].search(message))
    if "beta" in message.lower() and plan.betas != inputs.request.betas:
        if any(beta in message for beta in inputs.request.betas):
            return None
        named = named or plan.added & {"tools", "effort"}
    if named:
        return Remedy("rebase", named, "named" if _UNSUPPORTED.search(message) else "suspect")
    if path and path[1] == "messages" and path[2]:
        is_ours = int(path[2]) in plan.inserted_at
        return Remedy("rebase", plan.carried or plan.added, "suspect") if is_ours else None
    # An error that names nothing is suspect only on a request that says something new.
    new = plan.carried if inputs.parent else plan.added
    return Remedy("rebase", new, "suspect") if new else None


def _for_stale_thinking(inputs: Inputs, plan: Plan) -> Remedy | None:
    request, parent = inputs.request, inputs.parent
    if inputs.strip_thinking or request.fields.get("thread"):
        return None
    history_is_unknown = parent is None or parent.bypassed
    if history_is_unknown and not inputs.state_was_lost:
        return Remedy("begin again")
    binding = request.option("thinking", "block_binding")
    if isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "error":
        return None
    start = plan.turn.trace.rewritten_from
    signed_over_a_rewrite = start is not None and request.replays_thinking(plan.turn.state.stripped, start)
    return Remedy("strip thinking") if signed_over_a_rewrite else None


def _message(body: bytes) -> str:
    try:
        document = decode(body)
        error = document.get("error", document)  # Bedrock has no envelope
        return f"{error.get('message', '')} {(error.get('details') or {}).get('error_code', '')}"
    except (DecodeError, AttributeError, RecursionError):
        return body[:2000].decode(errors="replace")
