"""One refresh: what to hold for it, what it is worth, and sending it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from email.utils import parsedate_to_datetime
from math import inf, isfinite
from typing import Literal, NamedTuple, Protocol

from msgspec import structs

from keepwarm.api.bill import read_passes
from keepwarm.api.lifetimes import head_alone
from keepwarm.api.limits import DAY_SECONDS, SHORT
from keepwarm.api.markers import control_for
from keepwarm.api.usage import STANDARD, Usage, cost_usd
from keepwarm.api.writing import as_refresh
from keepwarm.cost.classes import PrefixClass, Stretch, between
from keepwarm.cost.forecast import MOST_REFRESHES, REFRESH_LEAD_SECONDS, Forecast, Rates, best_watch
from keepwarm.cost.tuning import SMALLEST_REFRESHED_TOKENS
from keepwarm.features.keep_alive.held import Idle
from keepwarm.features.keep_alive.pacing import Pace
from keepwarm.settings import Settings
from keepwarm.stage.call import Call
from keepwarm.stage.services import Services
from keepwarm.stage.transport import Response, Send, Whole
from keepwarm.stage.values import Exchange, Wire
from keepwarm.store import refreshes

_TRY_LATER = (429, 503, 529)
_USUAL_WAIT_SECONDS = 5  # where a refusal does not say
_LONGEST_WAIT_SECONDS = 3600
_APPRAISE_EVERY_SECONDS = 60


class Outcome(NamedTuple):
    kind: Literal["renewed", "refused", "ended", "late", "capped"]
    was_taken: bool = False  # by the upstream
    wait: float = 0  # seconds, after a refusal


class Finished(Protocol):
    exchange: Exchange
    response: Response


Run = Callable[[Call, Send], tuple[Finished, bytes]]  # takes one request through the engine


class _Stake(NamedTuple):
    """What a refresh would send, and what it would keep."""

    body: bytes
    usage: Usage
    lifetime: int
    kind: PrefixClass
    tokens_at_risk: int
    head_tokens: int = 0


class _Late(Exception):
    pass


def counts(exchange: Exchange) -> bool:
    """Whether this request's entry is the one that its conversation will want next."""
    row = exchange.row
    return bool(row and exchange.intent and row.usage and row.arm == "keepwarm" and not exchange.call.is_side_request)


def conversation_of(exchange: Exchange, send: Send, settings: Settings) -> Idle | None:
    row, decision = exchange.row, exchange.intent and exchange.intent.decision
    if not (row and decision and row.lifetime and (usage := row.first_pass)):
        return None
    # A shared head is refreshed by itself, so only the rest is this conversation's to lose.
    layout, stretches = decision.layout, decision.recall.sighting.stretches
    scale, cached = usage.prompt / layout.tokens, max(map(layout.place_of, decision.markers))
    own = [each for each in between(stretches, 0, round(layout.tokens_at(cached))) if not _is_shared_head(each)]
    at_risk = min(round(scale * sum(stretch.tokens for stretch in own)), usage.cached)
    if at_risk < SMALLEST_REFRESHED_TOKENS:
        return None
    # The last entry holds the whole prompt, so it does not matter if one at the head expires sooner.
    lifetime = SHORT if usage.write_5m else [row.lifetime, *exchange.renewable.values()][-1]
    kind = max(own, key=lambda stretch: stretch.tokens).kind
    in_head = min(at_risk, round(scale * sum(stretch.tokens for stretch in own if stretch.kind.in_head)))
    stake = _Stake(exchange.wire.body, usage, lifetime, kind, at_risk, in_head)
    return _idle(exchange, send, settings, stake, is_head=False)


def head_of(exchange: Exchange, send: Send, settings: Settings, held: Idle | None) -> Idle | None:
    """None unless other conversations have the same head, and it is cached. `held` is what is held of it so far."""
    row, decision = exchange.row, exchange.intent and exchange.intent.decision
    if not (row and decision and (usage := row.first_pass)):
        return None
    shared = [*filter(_is_shared_head, decision.recall.sighting.stretches)]
    layout, at = decision.layout, decision.shared_head()
    if not (shared and (lifetime := exchange.renewable.get(key := decision.view.key(at)))):
        return None
    tokens = min(round(layout.tokens_at(at) * usage.prompt / layout.tokens), usage.cached)
    if tokens < SMALLEST_REFRESHED_TOKENS:
        return None
    control = control_for(lifetime)
    is_held = held is not None and held.lifetime == lifetime
    body = held.body if held and is_held else head_alone(exchange.wire.body, layout.system_blocks_through(at), control)
    idle = _idle(
        exchange, send, settings, _Stake(body, Usage(read=tokens), lifetime, shared[-1].kind, tokens), is_head=True
    )
    return idle and replace(idle, entries={key: lifetime}, is_packed=bool(held and is_held and held.is_packed))


def _is_shared_head(stretch: Stretch) -> bool:
    return stretch.kind.in_head and stretch.kind.is_shared


def _idle(exchange: Exchange, send: Send, settings: Settings, stake: _Stake, *, is_head: bool) -> Idle | None:
    row, intent = exchange.row, exchange.intent
    if not (
        row and intent and intent.inputs.request.can_be_refreshed and intent.inputs.profile.platform.takes_refreshes
    ):
        return None
    row = structs.replace(row, trace=None)
    renews = structs.replace(row, lifetime=stake.lifetime, id=0 if is_head else row.id)
    renews.user_id = 0 if is_head else row.user_id
    headers = {"anthropic-beta": ",".join(exchange.wire.betas)}
    return Idle(
        row=row,
        is_head=is_head,
        call=replace(exchange.call, body=b"", headers=headers, refreshes=renews),
        send=send,
        model=intent.inputs.profile.model,
        expires=row.started + stake.lifetime,
        allowance=settings.keep_alive_cap_usd,
        prefixes=intent.prefixes,
        entries=exchange.renewable,
        **stake._asdict(),
    )


def appraise(services: Services, idles: Sequence[Idle], now: float) -> None:
    """Set the gain of each, by what is known now, unless that was done a moment ago."""
    for idle in idles:
        if abs(now - idle.appraised_at) >= _APPRAISE_EVERY_SECONDS:
            forecast = services.learning.forecast(idle.row.credential, idle.row.app, now)
            idle.appraised_at, idle.gain = now, _gain(idle, forecast)


def _gain(idle: Idle, forecast: Forecast) -> float:
    """Of going on refreshing a prompt that has not come back yet. It looks past intervals in which few return."""
    refresh_usd, rates = _refresh_usd(idle), Rates.of(idle.model)
    if not (refresh_usd and rates.read):
        return 0
    usd_per_token = refresh_usd / (idle.usage.input + idle.usage.cached * rates.read)
    miss_usd = idle.tokens_at_risk * rates.miss(idle.lifetime) * usd_per_token
    chances, expiry = forecast.chances(idle.kind, idle.tokens_at_risk, inf), idle.expires - idle.row.started
    done = round((expiry - idle.lifetime) / (idle.lifetime - REFRESH_LEAD_SECONDS))
    most = min(int(idle.allowance / refresh_usd), MOST_REFRESHES - done)
    watch, away = best_watch(chances, idle.lifetime, expiry, miss_usd, refresh_usd, most), chances.still_away(expiry)
    return ((watch.chance - (1 - away)) * miss_usd - watch.cost) / away if watch.refreshes else 0


def _refresh_usd(idle: Idle) -> float | None:
    """On the terms that its request had. None if it is unpriced."""
    terms = read_passes(idle.row.passes)[0].terms if idle.row.passes else STANDARD
    return cost_usd(Usage(idle.usage.input, idle.usage.cached), idle.model, terms)


def send(services: Services, run: Run, idle: Idle, body: bytes, pace: Pace) -> Outcome:
    """Renew the entry if that is still of use, and safe. It moves `expires` and takes from `allowance`."""
    database, row = services.ledger.database, idle.row
    if not (refreshes.head_is_idle if idle.is_head else refreshes.is_idle)(database, row):
        return Outcome("ended")
    if idle.is_head and (renewed := refreshes.head_refreshed_at(database, row, idle.expires - idle.lifetime + 1)):
        idle.expires = renewed + idle.lifetime
        return Outcome("renewed")
    began, price = services.clock(), _refresh_usd(idle)
    if price is None or idle.expires - began < pace.margin:
        return Outcome("late")
    if not refreshes.reserve(database, began, price, services.settings.keep_alive_daily_cap_usd):
        services.daily_cap.resumes_at = (began // DAY_SECONDS + 1) * DAY_SECONDS
        return Outcome("capped")

    def in_time(wire: Wire) -> Whole:
        if idle.expires - services.clock() < pace.margin:
            raise _Late  # The store kept it waiting.
        return idle.send(wire._replace(is_for_all_users=idle.is_head))

    try:
        driver, _ = run(replace(idle.call, body=as_refresh(body)), in_time)
    except _Late:
        refreshes.settle(database, began, -price)
        return Outcome("late")
    done, response = driver.exchange.row, driver.response
    paid = (done and done.cost_usd) or (price if response.status < 400 else 0)
    if abs(paid - price) > 1e-9:
        refreshes.settle(database, began, paid - price)
    idle.allowance -= paid
    if response.status in _TRY_LATER and isinstance(response, Whole):
        return Outcome("refused", wait=_seconds_to_wait(response.retry_after, services.clock()))
    if not (done and done.usage and done.usage.read and not done.usage.written):
        return Outcome("ended", was_taken=response.status < 400)
    idle.expires = done.started + idle.lifetime
    if idle.prefixes:
        idle.prefixes.refresh(idle.entries, done.started)
    return Outcome("renewed", was_taken=True)


def _seconds_to_wait(retry_after: str | None, now: float) -> float:
    """The header holds either seconds or a date."""
    for read in (float, lambda date: parsedate_to_datetime(date).timestamp() - now):
        try:
            if isfinite(seconds := read(retry_after or "")):
                return min(max(seconds, 1), _LONGEST_WAIT_SECONDS)
        except ValueError:
            continue
    return _USUAL_WAIT_SECONDS
