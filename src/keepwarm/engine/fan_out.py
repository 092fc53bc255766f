"""Requests that start together on one large cold prefix would each pay to write it, so all but the first wait.

An entry can be read only once its writer's response has begun. The first request claims its prefixes in the cache
map, where every worker sees that, and gives them up when its response begins or it fails.
"""

import logging
from collections.abc import Mapping

from keepwarm.api.limits import SHORT
from keepwarm.api.markers import MESSAGES
from keepwarm.cost.cache_map import Entry, claim_on
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent

log = logging.getLogger("keepwarm")
POLL_SECONDS = 0.025
# The least that is worth waiting for. An unstreamed response begins only when the whole reply is ready, which can
# double the time that the others take, so they wait only for a large saving.
_STREAMED_TOKENS, _UNSTREAMED_TOKENS = 2000, 8000


def _least_tokens(intent: Intent) -> int:
    is_streamed = intent.inputs.request.is_streamed or intent.call.is_streamed
    return _STREAMED_TOKENS if is_streamed else _UNSTREAMED_TOKENS


def worth_waiting_for(intent: Intent) -> dict[int, float]:
    """The keys and sizes of the large cold prefixes that it marks, which others may be about to write too."""
    decision = intent.decision
    if decision is None or decision.read.at[0] == MESSAGES:
        return {}  # A request that goes on from its own history has little that others could be writing.
    layout = decision.layout
    least = layout.tokens_at(decision.read.at) + _least_tokens(intent)
    sizes = {at: layout.tokens_at(at) for at in map(layout.place_of, decision.markers)}
    return {decision.view.key(at): size for at, size in sizes.items() if size >= least}


def cold_prefixes(services: Services, exchange: Exchange) -> Mapping[int, float]:
    intent = exchange.intent
    may_wait = intent and intent.prefixes and intent.arm == "keepwarm" and services.settings.fan_out_wait_seconds
    return worth_waiting_for(intent) if may_wait and intent else {}


def take_turn(services: Services, exchange: Exchange, sizes: Mapping[int, float]) -> tuple[int, ...] | None:
    """The claims that it now holds, or None if it should wait. Once a front is warm, only what lies behind counts."""
    assert exchange.intent and exchange.intent.prefixes
    prefixes, now = exchange.intent.prefixes, services.clock()
    every_claim = {claim_on(key): size for key, size in sizes.items()}
    try:
        live = {key for key, entry in prefixes.find([*sizes, *every_claim]).items() if entry.expires > now}
        warm = max([size for key, size in sizes.items() if key in live], default=0)
        claims = tuple(claim for claim, size in every_claim.items() if size >= warm + _least_tokens(exchange.intent))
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
            prefixes.renew(connection, written, released=exchange.claims)
    except StoreBusy:
        raise
    except StoreError as error:
        log.error("%s", error)
