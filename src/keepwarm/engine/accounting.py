"""What the ledger keeps of a reply: its usage, its price and, under `record`, its bytes."""

import re

from msgspec import structs

from keepwarm.api.bill import BillTap, Pass, price_reply, read_passes
from keepwarm.api.codec import encode
from keepwarm.api.profiles import Model
from keepwarm.api.usage import Usage, price_factor, read_usage
from keepwarm.engine.call import Call
from keepwarm.planner.inputs import Inputs
from keepwarm.settings import Settings
from keepwarm.store.ledger import Recording, Row

_MCP_TOKEN = re.compile(rb'("authorization_token"\s*:\s*)"(?:[^"\\]|\\.)*"')  # a credential, so never recorded
# A replay needs the settings that shape a wire request. They are listed, since others hold secrets.
_SHAPING_SETTINGS = ("instructions", "volatile", "ttl", "policy", "models", "platforms")
# It also needs what the upstream's refusals had taught keepwarm, which no request shows.
_SETBACKS = ("rejected", "missing", "force_rebase", "state_was_lost")


def bill(row: Row, tap: BillTap, call: Call, settings: Settings) -> None:
    if not tap.usage:
        return
    model, url = row.model or tap.model, call.upstream + call.path
    try:
        counts = [int(count) % 2**53 for count in structs.astuple(read_usage(tap.usage))]
        paid = price_reply(tap.usage, model, settings.profiles, call.platform, url, tap.course)
        is_plain = paid.passes == [Pass(model, paid.total)] and not tap.usage.get("iterations")
        listed = None if is_plain else encode(paid.passes).decode()
        if listed:
            read_passes(listed)  # the next request reads this, so it must be readable
    except (TypeError, ValueError, AttributeError, OverflowError):
        return  # a look-alike API's `usage` of another shape
    row.input_tokens, row.read_tokens, row.write_5m_tokens, row.write_1h_tokens, row.output_tokens = counts
    row.cost_usd, row.passes = paid.cost_usd, listed


def first_pass(row: Row) -> Usage | None:
    """What the request itself held, without what server tools added to it."""
    return read_passes(row.passes)[0].average if row.passes else row.usage


def on_its_terms(list_usd: float | None, row: Row, model: Model) -> float | None:
    """A sum at list prices, as that request would be charged it."""
    if list_usd is None or not row.passes:
        return list_usd
    return list_usd * price_factor(model, read_passes(row.passes)[0].terms)


def recording(
    call: Call, inputs: Inputs | None, wire: bytes, wire_betas: tuple[str, ...], reply: bytes, settings: Settings
) -> Recording:
    headers: dict[str, object] = {
        "path": call.path,
        "platform": call.platform,
        "version": call.headers.get("anthropic-version"),
        "side_request": call.is_side_request,
        "betas": call.betas,
        "wire_betas": wire_betas,
        "late_betas": call.late_betas,
        "fallbacks": call.fallbacks,
        "names_user": call.user is not None,
        "settings": {name: getattr(settings, name) for name in _SHAPING_SETTINGS},
    }
    if inputs:
        headers["setbacks"] = {name: getattr(inputs, name) for name in _SETBACKS}
    request, wire = (_MCP_TOKEN.sub(rb'\1""', body) for body in (call.body, wire))
    return Recording(encode(headers), request, wire, reply)
