"""What pauses cost, and what the same requests would have cost under each way of bridging them."""

from collections.abc import Iterable, Sequence
from math import inf

from msgspec import Struct

from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest, PauseCosts
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.profiles import Prices, Profiles
from keepwarm.api.usage import Usage, prices_for
from keepwarm.cost.forecast import MOST_REFRESHES, REFRESH_LEAD_SECONDS
from keepwarm.cost.tuning import SMALLEST_REFRESHED_TOKENS

_INTERVAL = SHORT - REFRESH_LEAD_SECONDS
_HARMLESS = ("carried", "waiting", "applied")  # outcomes of a change that leave the cache as it is


class _Priced(Struct, gc=False):
    started: float
    step: ExplainedRequest
    usage: Usage
    prices: Prices
    usd_per_unit: float  # turns tokens times a list price into dollars, on the request's own terms


def price_pauses(conversations: Iterable[ExplainedConversation], profiles: Profiles) -> PauseCosts | None:
    """The whole bill of these conversations under each rule. None if no request has both a time and a price."""
    costs, timed = PauseCosts(), False
    by_refreshes = [0.0] * (MOST_REFRESHES + 1)  # what each further refresh of every pause would have added
    for conversation in conversations:
        refreshes_usd = sum(step.cost_usd or 0 for step in conversation.refreshes)
        cost_usd = conversation.cost_usd or 0
        costs.actual_usd += cost_usd
        costs.lost_usd += refreshes_usd
        costs.five_minutes_usd += cost_usd - refreshes_usd
        costs.one_hour_usd += cost_usd - refreshes_usd
        timed |= _rebill(conversation.steps, profiles, costs, by_refreshes)
    added = 0.0
    costs.keep_alive_usd = costs.five_minutes_usd
    for count, step_usd in enumerate(by_refreshes[1:], 1):
        added += step_usd
        if costs.five_minutes_usd + added < costs.keep_alive_usd:
            costs.keep_alive_usd, costs.refreshes = costs.five_minutes_usd + added, count
    return costs if timed else None


def _rebill(
    steps: Sequence[ExplainedRequest], profiles: Profiles, costs: PauseCosts, by_refreshes: list[float]
) -> bool:
    """Adds what each rule would have changed in one conversation's bill. False if no request has a time and a price."""
    before: _Priced | None = None
    shared, premium_paid, premium_due = 0, 0.0, 0.0
    for step in steps:
        usage, started = step.usage, step.started
        if started is None or usage is None or not step.cost_usd:
            continue
        prices = prices_for(profiles.get(step.model).model, usage.prompt)
        if prices is None or not (listed := usage.usd(prices)):
            continue
        request = _Priced(started, step, usage, prices, step.cost_usd / listed / 1e6)
        premium = request.usd_per_unit * (prices.cache_write_1h - prices.cache_write_5m)
        premium_paid += premium * usage.write_1h
        premium_due += premium * usage.write_5m
        if before is None:
            shared = usage.read  # What a conversation finds warm at its start, others keep warm.
        elif started - before.started > _INTERVAL:
            _rebill_a_pause(before, request, shared, costs, by_refreshes)
        before = request
    costs.five_minutes_usd -= premium_paid
    costs.one_hour_usd += premium_due
    if before:
        _add_refreshes(before, shared, inf, 0, by_refreshes)
    return before is not None


def _rebill_a_pause(before: _Priced, after: _Priced, shared: int, costs: PauseCosts, by_refreshes: list[float]) -> None:
    usage, prices, idle = after.usage, after.prices, after.started - before.started
    if_warm = if_cold = usage.read
    if idle >= SHORT:
        costs.pauses += 1
        costs.over_an_hour += idle >= LONG
        miss = after.step.miss
        if miss and miss.cause == "expired":
            costs.lost_usd += miss.cost_usd or 0
            changed_too = any(change.outcome not in _HARMLESS for change in after.step.changes)
            if_warm += 0 if changed_too else min(miss.lost_tokens, usage.written)
        else:
            if_cold = min(shared, usage.read)
    # What a token costs more if it is written instead of read.
    short_usd = after.usd_per_unit * (prices.cache_write_5m - prices.cache_read)
    long_usd = after.usd_per_unit * (prices.cache_write_1h - prices.cache_read)
    costs.five_minutes_usd += short_usd * (usage.read - if_cold)
    costs.one_hour_usd += long_usd * (usage.read - (if_warm if idle < LONG else if_cold))
    _add_refreshes(before, shared, idle, short_usd * (if_warm - if_cold), by_refreshes)


def _add_refreshes(last: _Priced, shared: int, idle: float, kept_usd: float, by_refreshes: list[float]) -> None:
    usage, prices = last.usage, last.prices
    if usage.cached - shared < SMALLEST_REFRESHED_TOKENS:
        return
    refresh_usd = last.usd_per_unit * (usage.cached * prices.cache_read + usage.input * prices.input)
    for count in range(1, len(by_refreshes)):
        if count * _INTERVAL >= idle:
            return
        by_refreshes[count] += refresh_usd
        if idle < count * _INTERVAL + SHORT:
            by_refreshes[count] -= kept_usd
            kept_usd = 0
