"""What the client changed since the parent request, for the ledger."""

from collections.abc import Iterator
from typing import Literal

from keepwarm.core.codec import decode, fingerprint
from keepwarm.core.reconciler.markers import is_long
from keepwarm.core.reconciler.text_diff import diff
from keepwarm.core.request import Request
from keepwarm.core.state import Change, Marker, Parent
from keepwarm.core.text import shorten
from keepwarm.core.tools import Tool

Outcome = Literal["carried", "rebased", "waiting", "forwarded"]
_MAX_DIFF_LINES = 6
_KINDS = {"model": "model_changed", "betas": "betas_changed", "markers": "marker_changed"}


def parameters(request: Request, markers: list[Marker]) -> dict[str, str]:
    """Besides the prompt, the cache depends on these."""
    last = max(markers, default=None)
    scopes = {str(decode(m.control).get("scope")) for m in markers if b'"scope"' in m.control}
    output_format = request.option("output_config", "format")
    stated = {
        "model": request.model,
        "betas": ",".join(sorted(request.betas)),
        "markers": " ".join(["1h" if is_long(last) else "5m", *sorted(scopes)]) if last else "",
        "thinking": " ".join(
            filter(None, (str(request.option("thinking", k) or "") for k in ("type", "budget_tokens")))
        ),
        "tool_choice": request.parameter("tool_choice"),
        "effort": str(request.option("output_config", "effort") or ""),
        "speed": request.parameter("speed"),
        "output format": f"{fingerprint(repr(output_format).encode()):x}" if output_format else "",
    }
    return {name: value for name, value in stated.items() if value}


def parameter_changes(before: dict[str, str], after: dict[str, str], effort: Outcome) -> Iterator[Change]:
    for name in dict.fromkeys([*before, *after]) if before != after else ():
        old, new = before.get(name, "unset"), after.get(name, "unset")
        if old != new:
            outcome = effort if name == "effort" else "forwarded"
            yield Change(_KINDS.get(name, "parameter_changed"), outcome, name, shorten(f"{old} -> {new}", 400))


def tool_changes(
    before: tuple[Tool, ...], after: tuple[Tool, ...], outcomes: dict[str, Outcome], otherwise: Outcome
) -> Iterator[Change]:
    old, new = ({tool.name: tool.digest for tool in tools} for tools in (before, after))
    for name in dict.fromkeys([*old, *new, *outcomes]):
        was, now = old.get(name, ""), new.get(name, "")
        if was != now:
            kind = "tool_changed" if was and now else "tool_added" if now else "tool_removed"
            yield Change(kind, outcomes.get(name, otherwise), name, old=was, new=now)
        elif name in outcomes:
            yield Change("tool_restated", outcomes[name], name, new=now)


def system_change(before: str, after: str, outcome: Outcome) -> Change:
    old, new = before.split("\n"), after.split("\n")
    hunks = diff(old, new)
    lines = [
        shorten(sign + side[index], 200)
        for hunk in hunks[:_MAX_DIFF_LINES]
        for sign, side, span in (("- ", old, hunk.old), ("+ ", new, hunk.new))
        for index in span[: _MAX_DIFF_LINES // 2]
    ]
    name = f"line {hunks[0].new.start + 1}" if hunks else ""
    return Change("system_changed", outcome, name, "\n".join(lines[:_MAX_DIFF_LINES]))


def history_change(request: Request, parent: Parent, rebuilt: int | None) -> Iterator[Change]:
    tail = parent.turn.trace.tail
    if request.compacted_at >= parent.echo or (rebuilt is None and request.compacted_at >= 0):
        yield Change("compaction", "forwarded")
    elif rebuilt is None:
        yield Change("history_changed", "forwarded", detail=f"at or before message {tail[-1].message}")
    elif rebuilt:
        yield Change("history_changed", "forwarded", detail=f"from message {tail[rebuilt - 1].message}")


def summary(changes: list[Change]) -> str:
    """For the response header and the log, so it quotes no prompt text."""
    signs = {"tool_added": "+", "tool_removed": "-", "tool_changed": "~", "tool_restated": "="}
    words = [
        (signs[c.kind] + c.name if c.kind in signs else f"{c.kind} {c.name}".strip())
        + {"waiting": " (waits out the paused turn)", "forwarded": " (as sent)"}.get(c.outcome, "")
        for c in changes
    ]
    return ", ".join(words[:8] + ([f"and {len(words) - 8} more"] if len(words) > 8 else []))
