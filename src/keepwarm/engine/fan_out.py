"""Requests that start together on one large cold prefix would each pay to write it, so all but the first wait.

An entry can be read only once its writer's response has begun. The first request claims its prefixes in the cache
map, where every worker sees that, and gives them up when its response begins or it fails.
"""

import logging
from collections.abc import Mapping

from keepwarm.api.limits import SHORT
from keepwarm.cost.cache_map import WORTH_WAITING_TOKENS, Entry, claim_on
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange

log = logging.getLogger("keepwarm")
POLL_SECONDS = 0.025


def cold_prefixes(services: Services, exchange: Exchange) -> Mapping[int, float]:
    intent = exchange.intent
    may_wait = intent and intent.prefixes and intent.arm == "keepwarm" and services.settings.fan_out_wait_seconds
    return intent.plan.forecast.claims if may_wait and intent and intent.plan and intent.plan.forecast else {}


def take_turn(services: Services, exchange: Exchange, sizes: Mapping[int, float]) -> tuple[int, ...] | None:
    """The claims that it now holds, or None if it should wait. Once a front is warm, only what lies behind counts."""
    assert exchange.intent and exchange.intent.prefixes
    prefixes, now = exchange.intent.prefixes, services.clock()
    every_claim = {claim_on(key): size for key, size in sizes.items()}
    try:
        live = {key for key, entry in prefixes.find([*sizes, *every_claim]).items() if entry.expires > now}
        warm = max([size for key, size in sizes.items() if key in live], default=0)
        claims = tuple(claim for claim, size in every_claim.items() if size >= warm + WORTH_WAITING_TOKENS)
        if not claims:
            return ()
        is_first = live.isdisjoint(claims) and prefixes.claim(claims, now, services.settings.fan_out_wait_seconds)
        return claims if is_first else None
    except StoreBusy:
        raise
    except StoreError:
        return ()


def let_others_go(services: Services, exchange: Exchange) -> None:
    """For a stream that has begun. A whole reply or a failure lets them go as it is saved."""
    assert exchange.intent and exchange.intent.prefixes
    prefixes, started = exchange.intent.prefixes, exchange.intent.inputs.now
    written = dict.fromkeys(cold_prefixes(services, exchange), Entry(started + SHORT, services.clock(), SHORT))
    try:
        with services.ledger.database.transaction(checked=False) as connection:
            prefixes.renew(connection, written)
            prefixes.release(connection, exchange.claims)
    except StoreBusy:
        raise
    except StoreError as error:
        log.error("%s", error)
