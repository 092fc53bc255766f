"""The price of ordinary events. Whether keepwarm carries one is asked of the reconciler, on a small conversation."""

from typing import Any, Literal

from msgspec import Struct

from keepwarm.api.codec import encode
from keepwarm.api.profiles import Profile
from keepwarm.api.request import Reader
from keepwarm.api.usage import Usage, cost_usd
from keepwarm.cost.decision import decide
from keepwarm.cost.reconcile import plan_of, reconcile
from keepwarm.cost.survey import Snapshot, survey
from keepwarm.errors import KeepwarmError
from keepwarm.rewrite.changes import obstacles
from keepwarm.rewrite.declared_parts import compile_patterns
from keepwarm.rewrite.inputs import Inputs, Options, Plan
from keepwarm.rewrite.state import Parent
from keepwarm.settings import Settings

_NEW_TOKENS = 200  # assumed for a definition or a line that is appended
_SUMMARY_SHARE = 0.1  # of the context, assumed


class PricedEvent(Struct):
    event: str
    without_usd: float
    extra_usd: float  # without keepwarm, over a hit
    with_keepwarm_usd: float
    note: str = ""


class WhatIf(Struct):
    model: str
    tokens: int
    tool_tokens: int
    ttl: Literal["5m", "1h"]
    events: list[PricedEvent]


def _tool(name: str, description: str = "Looks things up.", **more: Any) -> dict[str, Any]:
    return {"name": name, "description": description, "input_schema": {"type": "object"}, **more}


def _system(date: str = "2026-03-01", memory: str = "- Use tabs.", git: str = "(clean)") -> str:
    rules = "\n".join(f"Rule {number}: do the work well." for number in range(40))
    return f"{rules}\n\nToday is {date}.\n\n# Memory\n{memory}\n\ngitStatus: at the start.\nStatus:\n{git}"


_TOOLS = [_tool("read"), _tool("mcp__docs__search")]
_CHANGES: dict[str, dict[str, Any]] = {
    "first deferred tool": {"tools": [*_TOOLS, _tool("write", defer_loading=True)]},
    "tool added": {"tools": [*_TOOLS, _tool("write")]},
    "MCP restart with new text": {"tools": [_TOOLS[0], _tool("mcp__docs__search", "Searches 12 pages.")]},
    "midnight": {"system": _system(date="2026-03-02")},
    "memory edit, line added": {"system": _system(memory="- Use tabs.\n- Write tests.")},
    "memory edit, line reworded": {"system": _system(memory="- Use spaces.")},
    "git change": {"system": _system(git="M app.py")},
    "resume": {"tools": _TOOLS[::-1]},
}


def what_if(settings: Settings, model: str, tokens: int, tool_tokens: int) -> WhatIf:
    platform = settings.platform or "anthropic"
    profile = settings.profiles.get(model, platform)
    if profile.model.prices is None:
        known = ", ".join(name for name, facts in settings.profiles.models.items() if facts.prices)
        raise KeepwarmError(f"{model!r} is unpriced. Give its prices under [models] in keepwarm.toml, or use: {known}")
    if tool_tokens > tokens:
        raise KeepwarmError("--tool-tokens is part of --tokens, so it cannot be larger.")
    minimum = profile.model.min_cacheable_tokens

    def price(read: int, written: int) -> float:
        if read < minimum:
            read, written = 0, read + written
        kind = "input" if read + written < minimum else f"write_{_ttl(settings)}"
        return cost_usd(Usage(read=read, **{kind: written}), profile.model) or 0.0

    hit, rewrite = price(tokens, 0), price(0, tokens)

    def event(name: str, without: float, with_keepwarm: float | None = None, note: str = "") -> PricedEvent:
        return PricedEvent(name, without, without - hit, without if with_keepwarm is None else with_keepwarm, note)

    events = [event("normal turn", hit), event("tool search load", price(tokens, _NEW_TOKENS))]
    for name, change in _CHANGES.items():
        without = rewrite if "tools" in change else price(tool_tokens, tokens - tool_tokens)
        plan = _reconciled(settings, profile, change, tokens)
        if plan.action != "rebased" and not obstacles(plan.changes):
            note = "with the tools in another order, while the cache is warm" if name == "resume" else ""
            events.append(event(name, without, price(tokens, _NEW_TOKENS if plan.overhead_tokens else 0), note))
        else:
            events.append(event(name, without, note=str(plan.reason) if plan.action == "rebased" else "not carried"))
    summary = round((tokens - tool_tokens) * _SUMMARY_SHARE)
    events += [
        event("model switch", rewrite, note="to a model of the same price"),
        event("idle expiry", rewrite, note="--keep-alive avoids it, for one normal turn per lifetime"),
        event("compaction", hit + price(tool_tokens, summary), note="one more turn, and then a tenth is rewritten"),
    ]
    return WhatIf(profile.model_id, tokens, tool_tokens, _ttl(settings), events)


def _reconciled(settings: Settings, profile: Profile, change: dict[str, Any], tokens: int) -> Plan:
    options = Options(settings.instructions, compile_patterns(settings.volatile), settings.ttl)
    turns = [{"role": role, "content": "Go on."} for role in ("user", "assistant", "user")]
    control = {"type": "ephemeral", "ttl": _ttl(settings)}
    body = {"model": profile.model_id, "cache_control": control, "tools": _TOOLS, "system": _system()}
    first = reconcile(Inputs(Reader().read(encode(body | {"messages": turns[:1]})), None, profile, options))
    second = Reader().read(encode(body | {"messages": turns} | change))
    # Whether a rebase would be cheaper depends on the size, which this small conversation does not have.
    surveyed = survey(Inputs(second, Parent(first.turn, echo=1, usage=Usage(read=tokens)), profile, options))
    surveyed = surveyed._replace(rebased=None)
    return plan_of(surveyed, decide(surveyed, Snapshot()))


def _ttl(settings: Settings) -> Literal["5m", "1h"]:
    """With no pauses to learn from, "auto" means 5 minutes."""
    return "1h" if settings.ttl == "1h" else "5m"
