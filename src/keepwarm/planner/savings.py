"""Checking a carried change against the `usage` that came back, and estimating what it saved."""

from typing import Literal

from keepwarm.api.usage import Usage, prices_for
from keepwarm.planner.inputs import Inputs, Plan

_HIT_SHARE = 0.5  # of the parent's cached prompt; a route that fails loses nearly all of it


def verdict(inputs: Inputs, plan: Plan, usage: Usage | None) -> Literal["hit", "miss"] | None:
    """None where something else could explain a miss, or nothing was cached."""
    before = inputs.parent.usage if inputs.parent else None
    if not (usage and plan.carried and plan.expects_hit and before and before.cached and plan.turn.trace.lifetime):
        return None
    return "hit" if usage.read >= _HIT_SHARE * before.cached else "miss"


def saved_usd(inputs: Inputs, plan: Plan, usage: Usage) -> float | None:
    """Tokens that were read and would have been written, less the price of the longer prompt."""
    prices = prices_for(inputs.profile.model, usage.prompt)
    if prices is None:
        return None
    trace = plan.turn.trace
    write = prices.cache_write_1h if trace.lifetime > 300 else prices.cache_write_5m
    overhead_read = min(plan.overhead_tokens, usage.read)
    read = usage.read - overhead_read
    saved = -overhead_read * prices.cache_read - (plan.overhead_tokens - overhead_read) * write
    if trace.self_marked:
        saved += read * (prices.input - prices.cache_read) - usage.written * (write - prices.input)
    elif _kept_the_cache(plan):
        saved += max(0, read - plan.unaffected_tokens) * (write - prices.cache_read)
    return saved / 1e6


def would_have_saved_usd(inputs: Inputs, plan: Plan, usage: Usage) -> float | None:
    """For a request that went as sent: what it rewrote of the prompt that its parent had cached."""
    prices = prices_for(inputs.profile.model, usage.prompt)
    if prices is None:
        return None
    before = inputs.parent.usage if inputs.parent else None
    lost = min(usage.written, before.cached - usage.read) if before and plan.expects_hit else 0
    write = prices.cache_write_1h if usage.write_1h else prices.cache_write_5m
    saved = max(0, lost) * (write - prices.cache_read) if _kept_the_cache(plan) else 0
    return (saved - plan.overhead_tokens * prices.cache_read) / 1e6


def _kept_the_cache(plan: Plan) -> bool:
    return any(change.outcome == "carried" for change in plan.changes)
