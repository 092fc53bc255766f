"""The stages that connect a request to the cache map: they give the planner the map, and keep it up to date."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import structs

from keepwarm.api.bill import Pass, read_passes
from keepwarm.api.layout import INSERTED, Layout, as_sent
from keepwarm.api.markers import MESSAGES, sent_markers
from keepwarm.api.usage import STANDARD, Usage
from keepwarm.engine.account import first_pass
from keepwarm.engine.services import Services
from keepwarm.engine.values import Exchange, Intent
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.planner import search_bill
from keepwarm.planner.cache_map import Entry, View, Warm, World, claim_on
from keepwarm.planner.direct_bill import Bill, saved_usd
from keepwarm.planner.inputs import Forecast, Inputs
from keepwarm.planner.pauses import SHORT
from keepwarm.planner.state import State
from keepwarm.planner.visits import UNMARKED_TOKENS
from keepwarm.store import searches
from keepwarm.store.ledger import Ledger, Row
from keepwarm.store.prefixes import Prefixes

_HIT_SHARE = 0.5  # of what the map expects to be read; a route that fails loses nearly all of it


class _Map:
    def __init__(self, prefixes: Prefixes, ledger: Ledger) -> None:
        self._prefixes, self._ledger = prefixes, ledger

    def find(self, keys: Iterable[int], /) -> Mapping[int, Entry]:
        return self._prefixes.find(keys)

    def state_of(self, request: int, /) -> State | None:
        return self._ledger.state_of(request)


def open_map(services: Services, intent: Intent) -> Intent:
    inputs = intent.inputs
    if inputs.purpose != "messages" or inputs.request.thread:
        return intent
    account = b"%d %b" % (intent.owner.credential, inputs.profile.model_id.encode(errors="replace"))
    prefixes = Prefixes(services.ledger.database, intent.owner.secret, account)
    world: World = "wire" if intent.arm == "keepwarm" else "tried"
    direct = as_sent(intent.as_sent, inputs.profile)
    inputs = structs.replace(inputs, cache=_Map(prefixes, services.ledger), world=world, direct=direct)
    return structs.replace(intent, inputs=inputs, prefixes=prefixes, sent_markers=sent_markers(intent.as_sent))


def estimate(services: Services, exchange: Exchange) -> Exchange:
    """What the request saved, and the entries that it leaves in both worlds."""
    row, intent = exchange.row, exchange.intent
    if row and row.kind == "refresh":
        return structs.replace(exchange, row=structs.replace(row, saved_usd=row.cost_usd and -row.cost_usd))
    if not (row and intent and intent.prefixes and intent.plan and intent.plan.forecast and (real := first_pass(row))):
        return exchange
    try:
        return _estimated(services, exchange, intent, intent.plan.forecast, real)
    except StoreBusy:
        raise
    except StoreError:
        return exchange  # The next stage meets the same fault, and reports it.


def _before_the_searches(row: Row, inputs: Inputs, first: Usage) -> search_bill.Searched:
    if not row.hidden:
        return search_bill.Searched(first, 0)
    passes = read_passes(row.passes) if row.passes else [Pass(row.model, first)]
    return search_bill.split(passes, searches.unpack(row.hidden), inputs.request.tools, inputs.profile)


def _follows_an_unseen_request(inputs: Inputs) -> bool:
    """A reply with thinking or a tool call shows that there was one, in a lost store or before keepwarm came."""
    later = inputs.request.messages[inputs.parent.echo + 1 if inputs.parent else 0 :]
    return any(message.clues for message in later)


def _reread(inputs: Inputs, layout: Layout, warm: Warm) -> int:
    new_from = (MESSAGES, min(inputs.parent.echo, layout.end[1]) if inputs.parent else 0, INSERTED)
    return round(layout.tokens_at(warm.at) - layout.tokens_at(new_from)) if warm.at > new_from else 0


def _as_tried(row: Row, tried: Usage, scale: float) -> Row:
    """`scale` is the number of real tokens for each estimated one."""
    seconds = 0 if tried.input * scale > UNMARKED_TOKENS else SHORT if tried.write_5m else row.lifetime
    tokens, read = round(tried.prompt * scale), round(tried.read * scale)
    return structs.replace(row, tried_tokens=tokens, tried_read_tokens=read, tried_lifetime=seconds)


def _estimated(services: Services, exchange: Exchange, intent: Intent, forecast: Forecast, real: Usage) -> Exchange:
    row, plan, inputs, began = exchange.row, intent.plan, intent.inputs, exchange.reply.began
    assert row and plan and inputs.direct
    is_live, layout, markers = intent.arm == "keepwarm", inputs.direct, intent.sent_markers
    if stripped := plan.turn.state.stripped:  # The client would have had to leave that thinking out too.
        layout = as_sent(intent.as_sent, inputs.profile, stripped)
    # A request that waited for another would not have waited without keepwarm, so it would have come too early.
    ready_by = inputs.now - 1e-6 if exchange.waited else inputs.now
    direct_view = View(inputs.cache, "direct", layout, inputs.now, *forecast.run, ready_by)
    wire_view, wire_warm = forecast.view, forecast.warm
    # Another request may have written its prefixes since it was planned. Those that it claimed are its own.
    if len(exchange.claims) < len(forecast.claims):
        waits = services.settings.fan_out_wait_seconds
        wire_view = View(inputs.cache, inputs.world, forecast.layout, inputs.now, *forecast.run, inputs.now + waits)
        marked = map(forecast.layout.place_of, forecast.markers)
        wire_view.take_as_cold([at for at in marked if claim_on(wire_view.key(at)) in exchange.claims])
        wire_warm = wire_view.read_by(forecast.markers)
    direct_warm = direct_view.read_by(markers)
    wire = Bill.of(forecast.layout, forecast.markers, forecast.layout.tokens_at(wire_warm.at))
    direct = Bill.of(layout, markers, layout.tokens_at(direct_warm.at))
    if wire_warm.at[0] != MESSAGES and _follows_an_unseen_request(inputs):
        # Without keepwarm, that one's entry may well be there, so reading the head is no saving.
        cached = layout.bill(markers, 0).cached
        direct = direct.reading(max(direct.read, min(wire.read, cached)))

    model, terms = inputs.profile.model, read_passes(row.passes)[0].terms if row.passes else STANDARD
    if inputs.deferral:
        # The server caches up to each search result by itself, so only a cold cache says anything of the other world.
        real, searches_usd = _before_the_searches(row, inputs, real)
        saved = saved_usd(wire, direct, real, model, terms, alike=not (real.read or plan.carried), as_billed=True)
        saved = None if saved is None else saved - searches_usd
    elif is_live:
        saved = saved_usd(wire, direct, real, model, terms, alike=not (plan.carried or exchange.waited))
    else:
        lost = saved_usd(direct, wire, real, model, terms, alike=True)
        saved = lost and -lost
        row = _as_tried(row, wire.usage, real.prompt / (layout.tokens or 1))
    verified: Literal["hit", "miss"] | None = None
    if is_live and plan.carried and forecast.reads_its_parent:
        verified = "hit" if real.read * wire.layout.tokens >= _HIT_SHARE * wire.read * real.prompt else "miss"

    honours_1h = bool(real.write_1h or not real.written or not (wire if is_live else direct).usage.write_1h)
    caches_nothing = (wire if is_live else direct).usage.cached and not real.cached
    marks_messages = any(marker.section == MESSAGES for marker in markers)
    reread = _reread(inputs, layout, direct_warm) if marks_messages else None
    row = structs.replace(row, saved_usd=saved, verified=verified, reread_tokens=reread)
    if caches_nothing:
        return structs.replace(exchange, row=row)
    kept = wire_view.kept_by(wire.markers, wire_warm, honours_1h=honours_1h)
    # A request that was only observed would have waited for what it reads, and so have begun that much later.
    awaited = None if is_live else wire_view.entry(wire_warm.at)
    entries = wire_view.renewed(kept, began + (max(0, awaited.since - inputs.now) if awaited else 0))
    entries |= direct_view.renewed(direct_view.kept_by(markers, direct_warm, honours_1h=honours_1h), began)
    renewable = {wire_view.key(at): seconds for at, seconds in sorted(kept.items())}
    return structs.replace(exchange, row=row, entries=entries, renewable=renewable)
