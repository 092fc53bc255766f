"""One refresh: what to hold for it, what it is worth, and sending it."""

from collections.abc import Sequence
from dataclasses import replace
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import structs

from keepwarm.api.lifetimes import head_alone
from keepwarm.api.limits import DAY_SECONDS, SHORT
from keepwarm.api.usage import Usage
from keepwarm.api.writing import as_refresh
from keepwarm.cost.heads import count_in_head
from keepwarm.cost.markers import cuts_of
from keepwarm.cost.outlook import Outlook
from keepwarm.cost.pauses import SMALLEST_STAKE_TOKENS
from keepwarm.cost.refreshes import Stake, expected_gain, stake_usd
from keepwarm.engine.account import first_pass, on_its_terms
from keepwarm.engine.driver import run_blocking
from keepwarm.engine.foresee import Application, outlook_for
from keepwarm.features.keep_alive.held import Idle
from keepwarm.features.keep_alive.pacing import Pace
from keepwarm.settings import Settings
from keepwarm.stage.transport import Send, Whole
from keepwarm.stage.values import Exchange, Wire
from keepwarm.store import refreshes

if TYPE_CHECKING:
    from keepwarm.engine.engine import Engine

_TRY_LATER = (429, 503, 529)
_USUAL_WAIT_SECONDS = 5  # where a refusal does not say
_LONGEST_WAIT_SECONDS = 3600
_APPRAISE_EVERY_SECONDS = 60
_ROOM_FOR_ERROR = 1.5  # of an estimate of tokens


class Outcome(NamedTuple):
    kind: Literal["renewed", "refused", "ended", "late", "capped"]
    was_taken: bool = False  # by the upstream
    wait: float = 0  # seconds, after a refusal


class _Late(Exception):
    pass


def counts(exchange: Exchange) -> bool:
    """Whether this request's entry is the one that its conversation will want next."""
    row = exchange.row
    return bool(row and exchange.intent and row.usage and row.arm == "keepwarm" and not exchange.call.is_side_request)


def conversation_of(exchange: Exchange, send: Send, settings: Settings) -> Idle | None:
    row = exchange.row
    if not (row and row.lifetime and (usage := first_pass(row))) or usage.cached < SMALLEST_STAKE_TOKENS:
        return None
    # The last entry holds the whole prompt, so it does not matter if one at the head expires sooner.
    lifetime = SHORT if usage.write_5m else [row.lifetime, *exchange.renewable.values()][-1]
    return _idle(exchange, send, settings, exchange.wire.body, usage, lifetime, is_head=False)


def head_of(exchange: Exchange, send: Send, settings: Settings, held: Idle | None) -> Idle | None:
    """None unless other conversations have the same head. `held` is what is held of it so far."""
    row, intent = exchange.row, exchange.intent
    if not (row and intent and intent.plan and (forecast := intent.plan.forecast) and (usage := first_pass(row))):
        return None
    is_shared = held or (row.depth == 1 and usage.read) or row.head in intent.inputs.outlook.shared_heads
    if not is_shared or min(row.head_tokens, usage.cached) < SMALLEST_STAKE_TOKENS:
        return None
    # A conversation that is under way may have left its head unmarked, and renews it all the same.
    markers = sorted(forecast.markers)
    places = [forecast.layout.place_of(marker) for marker in markers[: count_in_head(markers)]]
    marks_its_own_part = any(place > cut for place in places for cut in cuts_of(intent.plan.turn.state))
    keys = [] if marks_its_own_part else [*map(forecast.view.key, places)]
    entries = {key: exchange.renewable[key] for key in keys if key in exchange.renewable}
    if not (entries := entries or (dict(held.entries) if held else {})):
        return None
    body, is_packed = (held.body, held.is_packed) if held else (head_alone(exchange.wire.body), False)
    size, lifetime = Usage(read=min(row.head_tokens, usage.cached)), [*entries.values()][-1]
    idle = _idle(exchange, send, settings, body, size, lifetime, is_head=True) if body else None
    return replace(idle, entries=entries, is_packed=is_packed) if idle else None


def _idle(
    exchange: Exchange, send: Send, settings: Settings, body: bytes, usage: Usage, lifetime: int, *, is_head: bool
) -> Idle | None:
    row, intent = exchange.row, exchange.intent
    if not (row and intent and intent.inputs.request.can_be_refreshed):
        return None
    row = structs.replace(row, trace=None)
    renews = structs.replace(row, lifetime=lifetime, id=0 if is_head else row.id)
    headers = {"anthropic-beta": ",".join(exchange.wire.betas)}
    return Idle(
        row=row,
        is_head=is_head,
        is_named="app" in intent.labels,
        call=replace(exchange.call, body=b"", headers=headers, refreshes=renews),
        send=send,
        body=body,
        model=intent.inputs.profile.model,
        usage=usage,
        lifetime=lifetime,
        expires=row.started + lifetime,
        allowance=settings.keep_alive_cap_usd,
        prefixes=intent.prefixes,
        entries=exchange.renewable,
    )


def appraise(engine: "Engine", idles: Sequence[Idle], now: float) -> None:
    """Set the gain of each, by what is known now, unless that was done a moment ago."""
    outlooks: dict[int, Outlook] = {}
    for idle in idles:
        if abs(now - idle.appraised_at) < _APPRAISE_EVERY_SECONDS:
            continue
        row, idle.appraised_at = idle.row, now
        if (outlook := outlooks.get(row.app)) is None:
            outlook = outlooks[row.app] = outlook_for(engine, Application(row.app, row.credential, idle.is_named), now)
        pauses = outlook.head_pauses if idle.is_head else outlook.pauses_at(row.depth)
        at_risk = idle.usage.cached if idle.is_head else idle.usage.cached - _safe_tokens(idle, outlook)
        stake = stake_of(idle, at_risk * (1 if idle.is_head else outlook.kept))
        if stake is None or at_risk < SMALLEST_STAKE_TOKENS:
            idle.gain = 0
        else:
            idle.gain = expected_gain(pauses, idle.lifetime, stake, idle.allowance, idle.expires - row.started)


def _safe_tokens(idle: Idle, outlook: Outlook) -> int:
    """The front of a conversation's prompt that stays warm without it."""
    row = idle.row
    if row.head_lifetime > idle.lifetime and row.model not in outlook.short_only:
        return max(row.head_tokens, outlook.shared_tokens)
    # What new conversations find warm is safe only as far as it is the head, which is refreshed by itself.
    is_head_alone = outlook.shared_tokens <= _ROOM_FOR_ERROR * row.head_tokens
    return outlook.shared_tokens if is_head_alone else row.head_tokens


def stake_of(idle: Idle, at_risk: float) -> Stake | None:
    listed = stake_usd(idle.usage, idle.model, idle.lifetime, max(at_risk, 0))
    return listed and Stake(*(on_its_terms(usd, idle.row, idle.model) or 0 for usd in listed))


def send(engine: "Engine", idle: Idle, body: bytes, pace: Pace) -> Outcome:
    """Renew the entry if that is still of use, and safe. It moves `expires` and takes from `allowance`."""
    database, row = engine.ledger.database, idle.row
    if not (refreshes.head_is_idle if idle.is_head else refreshes.is_idle)(database, row):
        return Outcome("ended")
    if idle.is_head and (renewed := refreshes.head_refreshed_at(database, row, idle.expires - idle.lifetime + 1)):
        idle.expires = renewed + idle.lifetime
        return Outcome("renewed")
    began, stake = engine.clock(), stake_of(idle, 0)
    if stake is None or idle.expires - began < pace.margin:
        return Outcome("late")
    if not refreshes.reserve(database, began, stake.refresh, engine.settings.keep_alive_daily_cap_usd):
        engine.refreshes_resume_at = (began // DAY_SECONDS + 1) * DAY_SECONDS
        return Outcome("capped")

    def in_time(wire: Wire) -> Whole:
        if idle.expires - engine.clock() < pace.margin:
            raise _Late  # The store kept it waiting.
        return idle.send(wire)

    try:
        driver, _ = run_blocking(engine, replace(idle.call, body=as_refresh(body)), in_time)
    except _Late:
        refreshes.settle(database, began, -stake.refresh)
        return Outcome("late")
    done, response = driver.exchange.row, driver.response
    paid = (done and done.cost_usd) or (stake.refresh if response.status < 400 else 0)
    if abs(paid - stake.refresh) > 1e-9:
        refreshes.settle(database, began, paid - stake.refresh)
    idle.allowance -= paid
    if response.status in _TRY_LATER and isinstance(response, Whole):
        return Outcome("refused", wait=_seconds_to_wait(response.retry_after, engine.clock()))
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
