"""What to do about a 400: it may be the client's, or the fault of something that keepwarm added."""

import re
from typing import NamedTuple

from msgspec import DecodeError

from keepwarm.core.codec import decode
from keepwarm.core.reconciler.job import Job, Plan
from keepwarm.core.state import Route
from keepwarm.core.tools import PLACEHOLDER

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
# These depend on the conversation, so they say nothing about the route.
_PARTICULAR = re.compile(
    r"too long|too large|context (?:window|limit)|limit_exceeded|conflict|unresolved|unknown tool|not found|mcp|strict"
    r"|compaction|must (?:follow|precede)|paus",
    re.IGNORECASE,
)
_REWRITTEN_FIELDS = ("messages", "tools", "system", "mcp_servers", "cache_control", "tool_choice", "anthropic_beta")
_PATH = re.compile(r"([a-z_]+)(?:\.(\d+))?[\w.]*:")


class Remedy(NamedTuple):
    strip_thinking: bool = False
    without: frozenset[Route] = frozenset()  # retry as a rebase without these
    blames_route: bool = False  # if the retry works, others should not try these routes for a while


def remedy(job: Job, plan: Plan, status: int, body: bytes) -> Remedy | None:
    """None if the error is the client's to see."""
    message = _message(body)
    if _STALE_THINKING in message:
        return Remedy(strip_thinking=True) if _invalidated_by_keepwarm(job, plan) else None
    if job.force_rebase or not plan.added or job.request.repeat_token:
        return None
    path = _PATH.match(message)
    if path and path[1] not in _REWRITTEN_FIELDS:
        return None
    if status == 413 or (plan.inserted_at and _PARTICULAR.search(message)):
        return Remedy(without=plan.added) if plan.inserted_at else None
    if named := frozenset(route for route in plan.added if _NAMES[route].search(message)):
        return Remedy(without=named, blames_route=True)
    if "beta" in message.lower() and plan.betas != job.request.betas:
        ours = not any(beta in message for beta in job.request.betas)
        return Remedy(without=plan.added & {"tools", "effort"}, blames_route=True) if ours else None
    if path and path[1] == "messages" and path[2] and int(path[2]) in plan.inserted_at:
        return Remedy(without=plan.carried or plan.added, blames_route=True)
    if path and path[1] == "tools" and path[2] and int(path[2]) >= len(job.request.tools.entries):
        return Remedy(without=frozenset(["tools"]), blames_route=True)
    # An error that names nothing is suspect only on a request that says something new.
    return Remedy(without=plan.carried, blames_route=True) if plan.carried and not path else None


def _invalidated_by_keepwarm(job: Job, plan: Plan) -> bool:
    request, trace = job.request, plan.turn.trace
    binding = request.option("thinking", "block_binding")
    if job.strip_thinking or (isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "error"):
        return False
    start = trace.rewritten_from
    return start is not None and request.replays_thinking(plan.turn.state.stripped, start)


def _message(body: bytes) -> str:
    try:
        document = decode(body)
        error = document.get("error", document)  # Bedrock has no envelope
        return f"{error.get('message', '')} {(error.get('details') or {}).get('error_code', '')}"
    except (DecodeError, AttributeError, RecursionError):
        return body[:2000].decode(errors="replace")
