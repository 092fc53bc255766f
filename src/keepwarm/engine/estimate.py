"""The stage that works out what a request saved, and the entries that it leaves in the cache map."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import structs

from keepwarm.api.bill import read_passes
from keepwarm.api.layout import INSERTED, At, Layout, as_sent
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import MESSAGES, Marker, lifetime
from keepwarm.api.usage import STANDARD, Terms, Usage
from keepwarm.cost import server_passes
from keepwarm.cost.cache_map import Entry, View, Warm, World, claim_on, entry_keys, served_key
from keepwarm.cost.decision import Decision
from keepwarm.cost.forecast import Rates
from keepwarm.cost.saving import Bill, saved_usd
from keepwarm.cost.server_passes import NO_PASSES, LaterPasses
from keepwarm.engine import fan_out
from keepwarm.engine.plan import digests_of
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.defer import search_bill
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.state import Cleared
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent
from keepwarm.store.ledger import Row
from keepwarm.store.prefixes import Prefixes

_HIT_SHARE = 0.5  # of what the map expects to be read; a route that fails loses nearly all of it


class _Side(NamedTuple):
    """The request in one world of the map: with keepwarm, or without."""

    view: View
    read: Warm
    bill: Bill

    @classmethod
    def of(cls, view: View, markers: list[Marker], read: Warm | None = None, cleared: int = 0) -> "_Side":
        layout, read = view.layout, read or view.read_by(markers)
        tokens, warm = (layout.less(layout.tokens_at(each.at), cleared) for each in (read, view.deepest()))
        return cls(view, read, Bill.of(layout, markers, tokens, warm, cleared))

    def after(self, cleared: Cleared) -> "_Side":
        view = self.view.without_messages() if cleared.moves else self.view
        return _Side.of(view, self.bill.markers, cleared=cleared.tokens)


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
    if not (row and intent and intent.prefixes and intent.decision and (real := row.first_pass)):
        return exchange
    try:
        return _estimated(services, exchange, intent, intent.decision, real)
    except StoreBusy:
        raise
    except StoreError:
        return exchange  # The next stage meets the same fault, and reports it.


def _estimated(services: Services, exchange: Exchange, intent: Intent, decision: Decision, real: Usage) -> Exchange:
    row, plan, inputs, is_live = exchange.row, intent.plan, intent.inputs, intent.arm == "keepwarm"
    assert row and plan
    wire = _with_keepwarm(exchange, intent, decision, services.settings.fan_out_wait_seconds)
    direct = _without_keepwarm(services, exchange, intent, plan, wire)
    cleared = (inputs.parent.turn.trace.cleared if inputs.parent else Cleared()).then(exchange.reply.cleared_tokens)
    if cleared.tokens:
        wire, direct = wire.after(cleared), direct.after(cleared)
    sent = (wire if is_live else direct).bill
    paid = _paid(row, real, sent)
    scale = max(paid.first.prompt, 1) / max(sent.usage.prompt, 1)

    row = structs.replace(
        row,
        saved_usd=_saved(exchange, intent, plan, wire.bill, direct.bill, paid),
        verified=None if cleared.moves or not is_live else _verified(inputs, plan, wire, paid),
        reread_tokens=_reread(inputs, direct),
        tried_read_tokens=None if is_live else round(wire.bill.usage.read * scale),
    )
    exchange = structs.replace(
        exchange,
        row=row,
        cleared=cleared,
        later_passes_gained=paid.later.gain_from_a_marker(paid.first.prompt, Rates.of(inputs.profile.model)),
    )
    caches_nothing = sent.usage.cached and not paid.first.cached
    return exchange if caches_nothing else _with_entries(exchange, intent, wire, direct, paid, scale)


def _saved(exchange: Exchange, intent: Intent, plan: Plan, wire: Bill, direct: Bill, paid: _Paid) -> float | None:
    inputs, model = intent.inputs, intent.inputs.profile.model
    if inputs.preface.deferral and exchange.row:
        # The server caches up to each search result by itself, so only a cold cache says anything of the other world.
        first, searches_usd = search_bill.of_row(exchange.row, inputs, paid.first)
        alike = not (first.read or plan.carried)
        saved = saved_usd(wire, direct, first, model, paid.terms, alike=alike, as_billed=True)
        return None if saved is None else saved - searches_usd
    if intent.arm == "keepwarm":
        alike = not (plan.carried or exchange.waited)
        return saved_usd(wire, direct, paid.first, model, paid.terms, alike=alike, later=paid.later)
    lost = saved_usd(direct, wire, paid.first, model, paid.terms, alike=True, later=paid.later)
    return lost and -lost


def _verified(inputs: Inputs, plan: Plan, wire: _Side, paid: _Paid) -> Literal["hit", "miss"] | None:
    """Whether `usage` bears out a carried change, where it can say."""
    parent = inputs.parent
    parent_was_cached = parent and not parent.bypassed and parent.usage and parent.usage.cached
    if not (plan.carried and parent_was_cached and wire.read.lifetime) or paid.is_guessed:
        return None
    is_hit = paid.first.read * wire.bill.usage.prompt >= _HIT_SHARE * wire.bill.read * paid.first.prompt
    return "hit" if is_hit else "miss"


def _with_entries(
    exchange: Exchange, intent: Intent, wire: _Side, direct: _Side, paid: _Paid, scale: float
) -> Exchange:
    is_live, real = intent.arm == "keepwarm", paid.first
    started, began = intent.inputs.now, exchange.reply.began
    expected = (wire if is_live else direct).bill.usage
    honours_1h = bool(real.write_1h or not real.written or not expected.write_1h)
    kept = wire.view.kept_by(wire.bill.markers, wire.read, scale, honours_1h=honours_1h)
    kept_directly = direct.view.kept_by(direct.bill.markers, direct.read, scale, honours_1h=honours_1h)
    # A request that was only observed would have waited for what it reads, and so have begun that much later.
    awaited = None if is_live else wire.view.warm.get(wire.read.at)
    delay = max(0, awaited.since - started) if awaited else 0
    entries = wire.view.renewed(kept, started, began + delay)
    entries |= direct.view.renewed(kept_directly, started, began)
    for side in (wire, direct):
        if paid.later.passes and side.bill.markers:
            layout = side.view.layout
            entries[served_key(layout, side.view.world, layout.end)] = Entry(started + SHORT, began, SHORT)
    renewable = {wire.view.key(at): seconds for at, seconds in sorted(kept.items())}
    # A head that asked for an hour may have been read instead, which says nothing.
    had_to_write_one = not real.read or lifetime(wire.bill.markers) == LONG
    was_refused = is_live and had_to_write_one and not (honours_1h or paid.later.passes)
    return structs.replace(exchange, entries=entries, renewable=renewable, hour_was_refused=was_refused)


def _with_keepwarm(exchange: Exchange, intent: Intent, decision: Decision, wait_seconds: float) -> _Side:
    if len(exchange.claims) >= len(fan_out.worth_waiting_for(intent)):
        return _Side.of(decision.view, decision.markers, decision.read)
    # Another request may have written its prefixes since it was planned. Those that it claimed are its own.
    view = _look_up(intent, intent.prefixes, decision.layout, decision.view.world, decision.markers)
    view = view.ready_by(intent.inputs.now + wait_seconds)
    by_others = {at: entry for at, entry in view.warm.items() if claim_on(view.key(at)) not in exchange.claims}
    return _Side.of(view._replace(warm=by_others), decision.markers)


def _without_keepwarm(services: Services, exchange: Exchange, intent: Intent, plan: Plan, wire: _Side) -> _Side:
    inputs, markers = intent.inputs, intent.sent_markers
    # The client would have had to leave out the same thinking.
    layout = as_sent(intent.as_sent, inputs.profile, plan.turn.state.stripped)
    # A request that waited for another would not have waited without keepwarm, so it would have come too early.
    ready_by = inputs.now - 1e-6 if exchange.waited else inputs.now
    view = _look_up(intent, intent.prefixes, layout, "direct", markers).ready_by(ready_by)
    if intent.match and (earlier := intent.match.candidate.credential) != intent.owner.credential:
        # A token that was renewed is another account to keepwarm, and most likely the same to the API's cache.
        prefixes = Prefixes(services.ledger.database, digests_of(intent, earlier))
        view = view._replace(warm=_look_up(intent, prefixes, layout, "direct", markers).warm | view.warm)
    side = _Side.of(view, markers)
    if wire.read.at[0] == MESSAGES or not _follows_an_unseen_request(inputs):
        return side
    # Without keepwarm, that one's entry may well be there, so reading the head is no saving.
    cached = side.bill.reading(0).usage.cached
    return side._replace(bill=side.bill.reading(max(side.bill.read, min(wire.bill.read, cached))))


def _look_up(intent: Intent, prefixes: Prefixes | None, layout: Layout, world: World, markers: list[Marker]) -> View:
    """What those markers can reach. Nearly always that is the end of the parent, which is tried first."""
    assert prefixes
    marked, parent = [*map(layout.place_of, markers)], intent.inputs.parent
    ends = [(MESSAGES, spot.message, spot.block) for spot in parent.turn.trace.tail[:1]] if parent else []
    likely = [at for at in ends if marked and layout.has(at) and layout.reaches(max(marked), at)]

    def view_of(places: Iterable[At]) -> View:
        keys = entry_keys(layout, world, [*marked, *places])
        return View.of(layout, world, keys, prefixes.find(keys.values()), intent.inputs.now, intent.run)

    if likely and (view := view_of(likely)).deepest().at >= likely[0]:
        return view
    return view_of(at for marker in marked for at in layout.in_reach(marker))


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


def _reread(inputs: Inputs, direct: _Side) -> int | None:
    if all(marker.section != MESSAGES for marker in direct.bill.markers):
        return None
    layout, read = direct.bill.layout, direct.read.at
    new_from = (MESSAGES, min(inputs.parent.echo, layout.end[1]) if inputs.parent else 0, INSERTED)
    return round(layout.tokens_at(read) - layout.tokens_at(new_from)) if read > new_from else 0
