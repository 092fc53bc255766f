"""What pauses cost, and what the same requests would have cost under each way of bridging them."""

from collections.abc import Iterable, Sequence
from math import inf

from msgspec import Struct

from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest, PauseCosts
from keepwarm.api.profiles import Prices, Profiles
from keepwarm.api.usage import Usage, prices_for
from keepwarm.planner.pauses import LEAD_SECONDS, LONG, MOST_REFRESHES, SHORT, SMALLEST_STAKE_TOKENS

_INTERVAL = SHORT - LEAD_SECONDS
_HARMLESS = ("carried", "waiting", "applied")  # outcomes of a change that leave the cache as it is


class _Priced(Struct, gc=False):
    started: float
    step: ExplainedRequest
    usage: Usage
    cost_usd: float
    prices: Prices
    usd_per_unit: float  # turns tokens times a list price into dollars, on the request's own terms


def price_pauses(conversations: Iterable[ExplainedConversation], profiles: Profiles) -> PauseCosts | None:
    """The whole bill of these conversations under each rule. None if no request has both a time and a price."""
    costs, timed = PauseCosts(), False
    by_refreshes = [0.0] * (MOST_REFRESHES + 1)  # what each further refresh of every pause would have added
    for conversation in conversations:
        requests = _priced(conversation.steps, profiles)
        refreshes_usd = sum(step.cost_usd or 0 for step in conversation.refreshes)
        untimed_usd = sum(step.cost_usd or 0 for step in conversation.steps) - sum(r.cost_usd for r in requests)
        costs.actual_usd += conversation.cost_usd or 0
        costs.lost_usd += refreshes_usd
        costs.five_minutes_usd += untimed_usd
        costs.one_hour_usd += untimed_usd
        if requests:
            timed = True
            _rebill(requests, costs, by_refreshes)
    added = 0.0
    costs.keep_alive_usd = costs.five_minutes_usd
    for count, step_usd in enumerate(by_refreshes[1:], 1):
        added += step_usd
        if costs.five_minutes_usd + added < costs.keep_alive_usd:
            costs.keep_alive_usd, costs.refreshes = costs.five_minutes_usd + added, count
    return costs if timed else None


def _priced(steps: Sequence[ExplainedRequest], profiles: Profiles) -> list[_Priced]:
    priced = []
    for step in steps:
        if step.started is not None and step.usage and step.cost_usd:
            prices = prices_for(profiles.get(step.model).model, step.usage.prompt)
            if prices and (listed := step.usage.usd(prices)):
                scale = step.cost_usd / listed / 1e6
                priced.append(_Priced(step.started, step, step.usage, step.cost_usd, prices, scale))
    return priced


def _rebill(requests: list[_Priced], costs: PauseCosts, by_refreshes: list[float]) -> None:
    shared = requests[0].usage.read  # What a conversation finds warm at its start, others keep warm.
    before = None
    for request in requests:
        usage, prices, scale = request.usage, request.prices, request.usd_per_unit
        idle = request.started - before.started if before else 0
        if_warm = if_cold = usage.read
        if idle >= SHORT:
            costs.pauses += 1
            costs.over_an_hour += idle >= LONG
            miss = request.step.miss
            if miss and miss.cause == "expired":
                costs.lost_usd += miss.cost_usd or 0
                changed_too = any(change.outcome not in _HARMLESS for change in request.step.changes)
                if_warm += 0 if changed_too else min(miss.lost_tokens, usage.written)
            else:
                if_cold = min(shared, usage.read)
        cache_part = usage.read * prices.cache_read
        cache_part += usage.write_5m * prices.cache_write_5m + usage.write_1h * prices.cache_write_1h
        rest_usd, cached = request.cost_usd - cache_part * scale, usage.cached
        costs.five_minutes_usd += rest_usd + scale * _cache_price(cached, if_cold, prices, prices.cache_write_5m)
        read_in_an_hour = if_warm if idle < LONG else if_cold
        costs.one_hour_usd += rest_usd + scale * _cache_price(cached, read_in_an_hour, prices, prices.cache_write_1h)
        if before and idle > _INTERVAL:
            kept_usd = scale * (if_warm - if_cold) * (prices.cache_write_5m - prices.cache_read)
            _add_refreshes(before, shared, idle, kept_usd, by_refreshes)
        before = request
    _add_refreshes(requests[-1], shared, inf, 0, by_refreshes)


def _cache_price(cached: int, read: int, prices: Prices, write_price: float) -> float:
    return read * prices.cache_read + (cached - read) * write_price


def _add_refreshes(last: _Priced, shared: int, idle: float, kept_usd: float, by_refreshes: list[float]) -> None:
    usage, prices = last.usage, last.prices
    if usage.cached - shared < SMALLEST_STAKE_TOKENS:
        return
    refresh_usd = last.usd_per_unit * (usage.cached * prices.cache_read + usage.input * prices.input)
    for count in range(1, len(by_refreshes)):
        if count * _INTERVAL >= idle:
            return
        by_refreshes[count] += refresh_usd
        if idle < count * _INTERVAL + SHORT:
            by_refreshes[count] -= kept_usd
            kept_usd = 0
