"""The stages that price a reply and store it."""

import logging
import re
from functools import partial

from msgspec import structs

from keepwarm.api.bill import Pass, price_reply, read_passes
from keepwarm.api.codec import encode
from keepwarm.api.usage import read_usage
from keepwarm.engine.foresee import events_of
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.settings import Settings
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange
from keepwarm.store.base import Connection
from keepwarm.store.ledger import Recording, Row

log = logging.getLogger("keepwarm")
_MCP_TOKEN = re.compile(rb'("authorization_token"\s*:\s*)"(?:[^"\\]|\\.)*"')  # a credential, so never recorded
# A replay needs the settings that shape a wire request. They are listed, since others hold secrets.
_SHAPING_SETTINGS = (
    "history",
    "stale_thinking",
    "instructions",
    "volatile",
    "ttl",
    "defer",
    "workarounds",
    "markers",
    "reversible",
    "policy",
    "models",
    "platforms",
)
# It also needs what the upstream's refusals had taught keepwarm, which no request shows.
_SETBACKS = ("rejected", "missing", "force_rebase", "state_was_lost")


def account(services: Services, exchange: Exchange) -> Exchange:
    row = exchange.row
    if row is None or not exchange.reply.usage:
        return exchange
    try:
        row = _billed(row, exchange, services.settings)
    except (TypeError, ValueError, AttributeError, OverflowError):
        return exchange  # A look-alike API's `usage` has another shape.
    return structs.replace(exchange, row=row)


def save(services: Services, exchange: Exchange) -> Exchange:
    try:
        if exchange.row:
            recording = _recording(exchange, services.settings)
            services.ledger.finish(exchange.row, exchange.reply.clues, recording, partial(_learn, services, exchange))
    except StoreBusy:
        raise
    except StoreError as error:
        # The row stays unfinished, and the next request can still find it by its weak clue.
        log.error("%s", error)
    return exchange


def _learn(services: Services, exchange: Exchange, connection: Connection) -> None:
    """Every transaction takes these tables in this order, so that no two can each wait for the other."""
    intent, row = exchange.intent, exchange.row
    if not (row and intent and intent.plan and intent.decision and intent.prefixes and intent.sightings):
        return
    if exchange.cleared.tokens:
        services.ledger.amend(connection, row, structs.replace(intent.plan.turn.trace, cleared=exchange.cleared))
    intent.prefixes.renew(connection, exchange.entries, released=exchange.claims)
    if exchange.reply.status >= 400:  # Its retry would otherwise be taken for a second request with the same prefix.
        intent.sightings.forget(connection, intent.decision.new_keys())
    services.learning.learn(connection, events_of(exchange), services.clock())


def _billed(row: Row, exchange: Exchange, settings: Settings) -> Row:
    reply, call = exchange.reply, exchange.call
    model, url = row.model or reply.model, call.upstream + call.path
    uncached, read, write_5m, write_1h, output = (int(n) % 2**53 for n in structs.astuple(read_usage(reply.usage)))
    paid = price_reply(reply.usage, model, settings.profiles, call.platform, url, reply.course)
    is_plain = paid.passes == [Pass(model, paid.total)]
    passes = None if is_plain else encode(paid.passes).decode()
    if passes:
        read_passes(passes)  # The next request reads this, so it must be readable.
    return structs.replace(
        row,
        input_tokens=uncached,
        read_tokens=read,
        write_5m_tokens=write_5m,
        write_1h_tokens=write_1h,
        output_tokens=output,
        cost_usd=paid.cost_usd,
        passes=passes,
    )


def _recording(exchange: Exchange, settings: Settings) -> Recording | None:
    call, reply = exchange.call, exchange.reply.recorded
    if reply is None:
        return None
    headers: dict[str, object] = {
        "path": call.path,
        "platform": call.platform,
        "version": call.headers.get("anthropic-version"),
        "side_request": call.is_side_request,
        "flushes": call.flushes,
        "betas": call.betas,
        "wire_betas": exchange.wire.betas,
        "late_betas": call.late_betas,
        "fallbacks": call.fallbacks,
        "names_user": bool(call.user or call.customer),
        "settings": {name: getattr(settings, name) for name in _SHAPING_SETTINGS},
    }
    if exchange.intent:
        headers["setbacks"] = {name: getattr(exchange.intent.inputs, name) for name in _SETBACKS}
        headers["leaves_thinking_behind"] = exchange.intent.inputs.leaves_thinking_behind
        headers["choices"] = exchange.intent.decision and exchange.intent.decision.choices
    bodies = [call.dialect.as_messages(body) if call.dialect else body for body in (call.body, exchange.wire.body)]
    request, wire = (_MCP_TOKEN.sub(rb'\1""', body) for body in bodies)
    return Recording(encode(headers), request, wire, reply)
