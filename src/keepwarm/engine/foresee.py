"""The stages that learn what an application usually does, for the planner. Replicas share it through the ledger."""

import logging
from math import inf
from typing import NamedTuple

from msgspec import structs

from keepwarm.api.limits import LONG, SHORT
from keepwarm.cost import lifetimes
from keepwarm.cost.outlook import Outlook, outlook_of, with_pauses
from keepwarm.cost.peers import ENOUGH_REQUESTS, Group, by_group, groups_of
from keepwarm.cost.visits import as_returned_to
from keepwarm.stage.services import Learnt, Services
from keepwarm.stage.values import Exchange, Intent
from keepwarm.store import visits

log = logging.getLogger("keepwarm")
_BORROWED = ("first", "second", "later", "heads", "marked", "depths", "has_lost_its_bets")
_STALE_AFTER_SHARE = 8  # A sample is read again once an eighth as many requests have passed as it holds.
_BUSY_SIZE, _BUSY_SECONDS = 300, 5  # A sample so large is kept so long, however many requests pass.


class Application(NamedTuple):
    app: int
    credential: int
    is_named: bool  # by a label


def foresee(services: Services, intent: Intent) -> Intent:
    inputs, settings = intent.inputs, services.settings
    if inputs.purpose != "messages":
        return intent
    whose = Application(inputs.app, intent.owner.credential, "app" in intent.labels)
    outlook = outlook_for(services, whose, inputs.now, intent.conversation)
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


def outlook_for(services: Services, whose: Application, now: float, returning: str | None = None) -> Outlook:
    """`returning` is the conversation that is going on right now, which the ledger does not show yet."""

    def learnt(by: visits.Whose, key: int, like: Outlook | None) -> Learnt:
        known = services.learnt.get((by, key))
        if known is None or _is_stale(known, now, has_stand_in=like is not None):
            sample = visits.sample(services.ledger.database, by, key, now)
            known = Learnt(_learn(services, sample, now, returning, like), len(sample.visits), now)
            if by == "credential":
                known.peers = _learn_of_peers(services, sample, now, returning, known.outlook)
            services.learnt.put((by, key), known, 1 + known.size // ENOUGH_REQUESTS)
        known.uses += 1
        return known

    if whose.is_named:
        return learnt("app", whose.app, None).outlook
    account = learnt("credential", whose.credential, None)
    like = next((account.peers[group] for group in groups_of(whose.app) if group in account.peers), account.outlook)
    own = learnt("app", whose.app, like)
    if own.size >= ENOUGH_REQUESTS:
        return own.outlook
    return structs.replace(own.outlook, **{name: getattr(like, name) for name in _BORROWED})


def _learn(
    services: Services, sample: visits.Sample, now: float, returning: str | None, like: Outlook | None
) -> Outlook:
    outlook = outlook_of(sample.visits, now)
    if services.settings.ttl == "auto" or services.settings.keep_alive:
        outlook = with_pauses(outlook, as_returned_to(sample.visits, returning, now), sample.unbroken, now, like)
    return outlook


def _learn_of_peers(
    services: Services, sample: visits.Sample, now: float, returning: str | None, account: Outlook
) -> dict[Group, Outlook]:
    # Groups lie within each other, so two with the same first request and the same size are the same.
    known, peers = {(each, len(sample.visits)): account for each in sample.visits[:1]}, {}
    for group, some in by_group(sample.visits).items():
        if (same := (some[0], len(some))) not in known:
            outlook = _learn(services, visits.Sample(some, 0), now, returning, None)
            known[same] = structs.replace(outlook, short_only=account.short_only)
        peers[group] = known[same]
    return peers


def _is_stale(learnt: Learnt, now: float, *, has_stand_in: bool) -> bool:
    age = abs(now - learnt.at)
    # While its peers stand in for an application, that is read again only as its requests double.
    share = 1 if has_stand_in and learnt.size < ENOUGH_REQUESTS else _STALE_AFTER_SHARE
    is_used_up = learnt.uses * share >= learnt.size
    # A small sample is quick to read, and other replicas may have added much to it.
    is_old = age > min(SHORT, _BUSY_SECONDS + learnt.size)
    return is_old or (is_used_up and (learnt.size < _BUSY_SIZE or age >= _BUSY_SECONDS))
