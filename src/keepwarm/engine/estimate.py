"""The stage that works out what a request saved, and the entries that it leaves in the cache map."""

from typing import Literal, NamedTuple

from msgspec import structs

from keepwarm.api.bill import Pass, read_passes
from keepwarm.api.layout import INSERTED, Layout, as_sent
from keepwarm.api.limits import SHORT
from keepwarm.api.markers import MESSAGES, Marker
from keepwarm.api.usage import STANDARD, Terms, Usage
from keepwarm.cost import clearing, server_passes
from keepwarm.cost.cache_map import Entry, View, Warm, claim_on
from keepwarm.cost.saving import Bill, saved_usd
from keepwarm.cost.server_passes import NO_PASSES, LaterPasses
from keepwarm.cost.visits import UNMARKED_TOKENS
from keepwarm.engine.account import first_pass
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.defer import search_bill
from keepwarm.rewrite.inputs import Forecast, Inputs, Plan
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent
from keepwarm.store import searches
from keepwarm.store.ledger import Row

_HIT_SHARE = 0.5  # of what the map expects to be read; a route that fails loses nearly all of it


class _Side(NamedTuple):
    """The request in one world of the map: with keepwarm, or without."""

    view: View
    read: Warm
    bill: Bill

    @classmethod
    def of(cls, view: View, layout: Layout, markers: list[Marker], read: Warm, cleared: int = 0) -> "_Side":
        tokens, warm = (layout.less(layout.tokens_at(each.at), cleared) for each in (read, view.deepest()))
        return cls(view, read, Bill.of(layout, markers, tokens, warm, cleared))

    def after(self, cleared: clearing.Cleared) -> "_Side":
        view, markers = self.view, self.bill.markers
        view.has_lost_its_messages = cleared.moves > 0
        return _Side.of(view, self.bill.layout, markers, view.read_by(markers), cleared.tokens)


class _Paid(NamedTuple):
    """What the reply says that it was billed."""

    first: Usage  # the pass over the request itself
    later: LaterPasses = NO_PASSES
    terms: Terms = STANDARD
    is_guessed: bool = False  # It gave only the sum of its passes.


def estimate(services: Services, exchange: Exchange) -> Exchange:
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


def _estimated(services: Services, exchange: Exchange, intent: Intent, forecast: Forecast, real: Usage) -> Exchange:
    row, plan, inputs, is_live = exchange.row, intent.plan, intent.inputs, intent.arm == "keepwarm"
    assert row and plan
    wire = _with_keepwarm(exchange, inputs, forecast, services.settings.fan_out_wait_seconds)
    direct = _without_keepwarm(exchange, intent, plan, forecast, wire)
    cleared = clearing.after_the_reply(inputs, exchange.reply.cleared_tokens)
    if cleared.tokens:
        wire, direct = wire.after(cleared), direct.after(cleared)
    sent = (wire if is_live else direct).bill
    paid, model = _paid(row, real, sent), inputs.profile.model
    real, later, terms = paid.first, paid.later, paid.terms
    if inputs.deferral:
        # The server caches up to each search result by itself, so only a cold cache says anything of the other world.
        real, searches_usd = _before_the_searches(row, inputs, real)
        alike = not (real.read or plan.carried)
        saved = saved_usd(wire.bill, direct.bill, real, model, terms, alike=alike, as_billed=True)
        saved = None if saved is None else saved - searches_usd
    elif is_live:
        alike = not (plan.carried or exchange.waited)
        saved = saved_usd(wire.bill, direct.bill, real, model, terms, alike=alike, later=later)
        row = _as_tried(row, real, 1) if later.passes else row  # Habits cannot be learnt from the sum of its passes.
    else:
        lost = saved_usd(direct.bill, wire.bill, real, model, terms, alike=True, later=later)
        saved = lost and -lost
        row = _as_tried(row, wire.bill.usage, real.prompt / (sent.usage.prompt or 1))

    verified: Literal["hit", "miss"] | None = None
    if is_live and plan.carried and forecast.reads_its_parent and not (paid.is_guessed or cleared.moves):
        verified = "hit" if real.read * sent.usage.prompt >= _HIT_SHARE * sent.read * real.prompt else "miss"
    row = structs.replace(row, saved_usd=saved, verified=verified, reread_tokens=_reread(inputs, direct))
    caches_nothing = sent.usage.cached and not real.cached
    if caches_nothing:
        return structs.replace(exchange, row=row)

    honours_1h, began = bool(real.write_1h or not real.written or not sent.usage.write_1h), exchange.reply.began
    kept, kept_directly = (s.view.kept_by(s.bill.markers, s.read, honours_1h=honours_1h) for s in (wire, direct))
    # A request that was only observed would have waited for what it reads, and so have begun that much later.
    awaited = None if is_live else wire.view.entry(wire.read.at)
    entries = wire.view.renewed(kept, began + (max(0, awaited.since - inputs.now) if awaited else 0))
    entries |= direct.view.renewed(kept_directly, began) | cleared.sighting(inputs)
    if later.passes:
        served = (side.view.served_key(side.bill.layout.end) for side in (wire, direct) if side.bill.markers)
        entries |= dict.fromkeys(served, Entry(inputs.now + SHORT, began, SHORT))
    if server_passes.may_come(inputs):
        entries |= server_passes.lesson(inputs, real.prompt, later)
    renewable = {wire.view.key(at): seconds for at, seconds in sorted(kept.items())}
    return structs.replace(exchange, row=row, entries=entries, renewable=renewable)


def _with_keepwarm(exchange: Exchange, inputs: Inputs, forecast: Forecast, wait_seconds: float) -> _Side:
    layout, markers = forecast.layout, forecast.markers
    if len(exchange.claims) >= len(forecast.claims):
        return _Side.of(forecast.view, layout, markers, forecast.warm)
    # Another request may have written its prefixes since it was planned. Those that it claimed are its own.
    view = View(inputs.cache, inputs.world, layout, inputs.now, *forecast.run, inputs.now + wait_seconds)
    view.take_as_cold([at for at in map(layout.place_of, markers) if claim_on(view.key(at)) in exchange.claims])
    return _looked_up(view, layout, markers)


def _without_keepwarm(exchange: Exchange, intent: Intent, plan: Plan, forecast: Forecast, wire: _Side) -> _Side:
    inputs, markers, stripped = intent.inputs, intent.sent_markers, plan.turn.state.stripped
    # The client would have had to leave out the same thinking.
    layout = inputs.direct if inputs.direct and not stripped else as_sent(intent.as_sent, inputs.profile, stripped)
    # A request that waited for another would not have waited without keepwarm, so it would have come too early.
    ready_by = inputs.now - 1e-6 if exchange.waited else inputs.now
    view = View(inputs.cache, "direct", layout, inputs.now, *forecast.run, ready_by)
    side = _looked_up(view, layout, markers)
    if wire.read.at[0] == MESSAGES or not _follows_an_unseen_request(inputs):
        return side
    # Without keepwarm, that one's entry may well be there, so reading the head is no saving.
    cached = side.bill.reading(0).usage.cached
    return side._replace(bill=side.bill.reading(max(side.bill.read, min(wire.bill.read, cached))))


def _looked_up(view: View, layout: Layout, markers: list[Marker]) -> _Side:
    view.look_up_what_was_served()
    return _Side.of(view, layout, markers, view.read_by(markers))


def _follows_an_unseen_request(inputs: Inputs) -> bool:
    """A reply with thinking or a tool call shows that there was one, in a lost store or before keepwarm came."""
    later = inputs.request.messages[inputs.parent.echo + 1 if inputs.parent else 0 :]
    return any(message.clues for message in later)


def _paid(row: Row, first: Usage, sent: Bill) -> _Paid:
    if not row.passes:
        return _Paid(first)
    passes = read_passes(row.passes)
    if row.hidden:
        return _Paid(first, terms=passes[0].terms)
    return _Paid(*server_passes.split(passes, sent.usage, sent.warm), passes[0].terms, passes[0].count > 1)


def _before_the_searches(row: Row, inputs: Inputs, first: Usage) -> search_bill.Searched:
    if not row.hidden:
        return search_bill.Searched(first, 0)
    passes = read_passes(row.passes) if row.passes else [Pass(row.model, first)]
    return search_bill.split(passes, searches.unpack(row.hidden), inputs.request.tools, inputs.profile)


def _reread(inputs: Inputs, direct: _Side) -> int | None:
    if all(marker.section != MESSAGES for marker in direct.bill.markers):
        return None
    layout, read = direct.bill.layout, direct.read.at
    new_from = (MESSAGES, min(inputs.parent.echo, layout.end[1]) if inputs.parent else 0, INSERTED)
    return round(layout.tokens_at(read) - layout.tokens_at(new_from)) if read > new_from else 0


def _as_tried(row: Row, tried: Usage, scale: float) -> Row:
    """`scale` is the number of real tokens for each estimated one."""
    seconds = 0 if tried.input * scale > UNMARKED_TOKENS else SHORT if tried.write_5m else row.lifetime
    tokens, read = round(tried.prompt * scale), round(tried.read * scale)
    return structs.replace(row, tried_tokens=tokens, tried_read_tokens=read, tried_lifetime=seconds)
