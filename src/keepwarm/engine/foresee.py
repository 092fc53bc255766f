"""The stages that learn what an application usually does, for the planner. Replicas share it through the ledger."""

import logging
from math import inf

from msgspec import structs

from keepwarm.engine.services import Learnt, Services
from keepwarm.engine.values import Exchange, Intent
from keepwarm.planner import lifetimes
from keepwarm.planner.outlook import Outlook, outlook_of, with_pauses
from keepwarm.planner.pauses import LONG, SHORT
from keepwarm.store import visits

log = logging.getLogger("keepwarm")
_OWN_EVIDENCE = 20  # requests. An application that is known only by its head has its account's habits until then.
_STALE_AFTER_SHARE = 8  # A sample is read again once an eighth as many requests have passed as it holds.
_BUSY_SIZE, _BUSY_SECONDS = 300, 5  # A sample so large is kept so long, however many requests pass.


def foresee(services: Services, intent: Intent) -> Intent:
    inputs, settings = intent.inputs, services.settings
    if inputs.purpose != "messages":
        return intent
    outlook = outlook_for(services, inputs.app, intent.owner.credential, "app" in intent.labels, inputs.now)
    may_refresh = settings.keep_alive and inputs.now >= services.refreshes_resume_at
    inputs = structs.replace(inputs, outlook=outlook, refresh_cap_usd=settings.keep_alive_cap_usd * may_refresh)
    if (seconds := lifetimes.reach(inputs)) > SHORT:
        inputs = structs.replace(inputs, outlook=outlook.within(seconds))
    return structs.replace(intent, inputs=inputs)


def check_lifetime(services: Services, exchange: Exchange) -> Exchange:
    """Some upstreams take a request for an hour, and write five minutes. The next sample will show it."""
    row, intent = exchange.row, exchange.intent
    if not (row and intent and row.write_5m_tokens) or row.write_1h_tokens or row.passes or row.arm != "keepwarm":
        return exchange
    asked = row.lifetime == LONG or (row.head_lifetime == LONG and not row.read_tokens)
    if asked and row.model not in intent.inputs.outlook.short_only:
        log.warning("The upstream does not honour 1-hour entries on %s, so keepwarm plans with 5 minutes.", row.model)
        for key in (("app", row.app), ("credential", row.credential)):
            if learnt := services.learnt.get(key):
                learnt.at = -inf
    return exchange


def outlook_for(services: Services, app: int, credential: int, is_named: bool, now: float) -> Outlook:
    if is_named:
        return _learnt(services, "app", app, now, None).outlook
    account = _learnt(services, "credential", credential, now, None).outlook
    own = _learnt(services, "app", app, now, account)
    if own.size >= _OWN_EVIDENCE:
        return own.outlook
    tallies = {name: getattr(account, name) for name in ("first", "second", "later", "waits")}
    return structs.replace(own.outlook, **tallies)


def _learnt(services: Services, by: visits.Whose, whose: int, now: float, like: Outlook | None) -> Learnt:
    learnt, settings = services.learnt.get((by, whose)), services.settings
    if learnt is None or _is_stale(learnt, now):
        sample, unbroken = visits.sample(services.ledger.database, by, whose, now)
        outlook = outlook_of(sample, now)
        if settings.ttl == "auto" or settings.keep_alive:
            outlook = with_pauses(outlook, sample, unbroken, now, like)
        learnt = services.learnt.put((by, whose), Learnt(outlook, len(sample), now), 1 + len(sample) // _OWN_EVIDENCE)
    learnt.uses += 1
    return learnt


def _is_stale(learnt: Learnt, now: float) -> bool:
    age = abs(now - learnt.at)
    is_used_up = learnt.uses * _STALE_AFTER_SHARE >= learnt.size
    return age > SHORT or (is_used_up and (learnt.size < _BUSY_SIZE or age >= _BUSY_SECONDS))
