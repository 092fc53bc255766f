"""Listing the faithful forms of a request, each laid against the cache map, and taking the cheapest."""

from typing import NamedTuple

from msgspec import structs

from keepwarm.api.layout import INSERTED, NOWHERE, At, Head, Layout
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import MESSAGES, SYSTEM, Marker, lifetime, message_markers, sent_markers
from keepwarm.api.system import BOUNDARY, split_at
from keepwarm.api.tools import Tool
from keepwarm.cost import clearing, edits, heads, markers, prices, sharing
from keepwarm.cost.cache_map import Entry, View, Warm
from keepwarm.cost.lost_cuts import next_guess
from keepwarm.rewrite import wire
from keepwarm.rewrite.forms import Form, adopt, begin, extend, repeat
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.limits import check_limits
from keepwarm.rewrite.offering import Offering
from keepwarm.rewrite.state import Parent

_NEGLIGIBLE_TOKENS = 1000  # Less dead weight than this is never worth a miss.


class Run(NamedTuple):
    """A conversation's unbroken run of reads: when it began, and how much of this request the last read covered."""

    began: float | None = None
    through: At = NOWHERE


class Laid(NamedTuple):
    """A form, with what it puts on the wire and what is warm of that."""

    form: Form
    tools: tuple[Tool, ...]
    betas: tuple[str, ...]
    theirs: list[Marker]  # the client's markers
    layout: Layout
    view: View


class Choice(NamedTuple):
    laid: Laid
    edited_at: int | None
    run: Run
    overhead: int = 0  # how many more tokens it has than the client's request
    carrying_cost: float = 0
    sightings: dict[int, Entry] = {}  # noqa: RUF012


def choose(inputs: Inputs, wanted: Offering) -> Choice:
    parent = inputs.parent
    edited_at = edits.first_edit(inputs.request, parent) if parent else None
    run = _run(inputs, parent, edited_at) if parent else Run()

    def with_new_head(form: Form) -> Choice:
        sightings = _cut(inputs, form)
        return Choice(_lay(inputs, form, edited_at, run), edited_at, run, sightings=sightings)

    form = _only_form(inputs, wanted)
    if form or parent is None:
        return with_new_head(form or begin(inputs, wanted, "new", "first request"))
    try:
        form = repeat(inputs, parent) or extend(inputs, parent, wanted)
        if _is_free_to_prepare(inputs, parent, form):
            return with_new_head(begin(inputs, wanted, form.action, ""))
        if inputs.purpose == "count" and form.absent_servers:
            raise Rebase("count_tokens refuses the stand-in for a removed MCP server")
        laid = _lay(inputs, form, edited_at, run)
        plain = inputs.layout_as_sent(form.state.stripped) if form.state.insertions else laid.layout
        overhead = max(0, round(laid.layout.tokens - plain.tokens))
        if overhead and form.markers != "as before":
            check_limits(inputs, parent, form.state, overhead)
    except Rebase as rebase:
        return with_new_head(begin(inputs, wanted, "rebased", str(rebase), rebase.quote))

    carried = Choice(laid, edited_at, run, overhead, parent.turn.trace.carrying_cost)
    # Valid thinking outranks price, and a request that the API compares with an earlier one has no choice.
    is_free_to_rebase = not form.keeps_thinking and form.markers != "as before" and inputs.purpose == "messages"
    is_unmapped = parent.warm and not parent.turn.trace.run_began  # It was stored before there was a cache map.
    if is_unmapped or not is_free_to_rebase or not _is_worth_pricing(parent, laid, overhead):
        return carried
    caches_messages = bool(message_markers(inputs.request)) or parent.turn.trace.self_marked
    warm = _as_if_warm(inputs, parent, laid) if overhead < _NEGLIGIBLE_TOKENS else laid.view.deepest()
    priced, paid = prices.Priced(laid.layout, warm), carried.carrying_cost
    if edited_at is None and not inputs.as_before:
        # This history has been sent without insertions no further than to the first of them.
        at_best = prices.Priced(plain, Warm((MESSAGES, form.state.insertions[0].at, INSERTED)))
        if ruled_out := prices.rule_out(inputs, priced, at_best, paid=paid, caches_messages=caches_messages):
            return carried._replace(carrying_cost=ruled_out.carrying_cost)
    rebased = with_new_head(begin(inputs, wanted, "rebased", ""))
    other = prices.Priced(rebased.laid.layout, rebased.laid.view.deepest())
    fronts = {other.layout.end_of_tools, *markers.cuts_of(rebased.laid.form.state), other.layout.end_of_head}
    verdict = prices.compare(inputs, priced, other, fronts, paid=paid, caches_messages=caches_messages)
    if inputs.as_before:
        verdict = prices.Verdict(inputs.as_before.rebase)
    if verdict.rebase:
        rebased.laid.form.reason, rebased.laid.form.is_by_price = verdict.rebase, True
        return rebased._replace(sightings=rebased.sightings | verdict.sightings)
    # The next conversation to make this change must find this one's text, to see where the two stop agreeing.
    openings = {key: entry for key, entry in rebased.sightings.items() if entry.note == sharing.THIS_REQUEST}
    return carried._replace(carrying_cost=verdict.carrying_cost, sightings=verdict.sightings | openings)


def _is_free_to_prepare(inputs: Inputs, parent: Parent, form: Form) -> bool:
    """A conversation that moves to a model which takes tool changes has nothing cached there yet."""
    request, state = inputs.request, form.state
    if not (parent.turn.trace.could_not_change_tools and inputs.profile.can.tool_changes_by_reference):
        return False
    has_the_clients_head = (state.in_prompt.tools, state.system.form) == (request.tools.loaded, request.system.form)
    has_the_clients_head &= state.split is not None or BOUNDARY not in request.system.text
    has_something_to_keep = state.prepared or state.insertions or form.keeps_thinking or form.markers == "as before"
    return has_the_clients_head and not has_something_to_keep


def _is_worth_pricing(parent: Parent, laid: Laid, overhead: int) -> bool:
    """Carried text may be dead weight. It may also be about to be written, though it is warm in others' heads."""
    if overhead >= (prices.LEAST_GAIN if laid.form.carried else _NEGLIGIBLE_TOKENS):
        return True
    unread = [each for each in laid.form.state.insertions if each.at > parent.echo or not parent.warm]
    return sum([each.message.tokens for each in unread]) >= prices.LEAST_GAIN


def _as_if_warm(inputs: Inputs, parent: Parent, laid: Laid) -> Warm:
    """What carrying reads. A cold head that other conversations share counts, since one of them has to write it."""
    warm = laid.view.deepest()
    if warm.lifetime or heads.head_of(inputs, parent.turn).digest not in inputs.outlook.shared_heads:
        return warm
    return Warm(next(iter(markers.cuts_of(laid.form.state)), laid.layout.end_of_head), SHORT)


def _only_form(inputs: Inputs, wanted: Offering) -> Form | None:
    """For a request that cannot extend a parent. None if it can, or if it begins a conversation."""
    request, parent = inputs.request, inputs.parent
    if request.thread:
        return adopt(inputs, "passed", "a thread, which the server holds")
    if inputs.purpose == "count" and not inputs.profile.platform.counts_deferred_tools and request.tools.loaded:
        return adopt(inputs, "passed", "as sent: this platform cannot count a request with deferred tools")
    if inputs.state_was_lost:
        return begin(inputs, wanted, "rebased", "its state was lost, so it is sent as keepwarm would have begun it")
    if parent is None and inputs.purpose == "batch":
        return adopt(inputs, "new", "as sent: no later request could find a batch item's state")
    if parent is None and _may_have_begun_without_keepwarm(inputs):
        return adopt(inputs, "new", "adopted as sent: the conversation began without keepwarm")
    if parent and (parent.bypassed or parent.turn.trace.head_unknown):
        return adopt(inputs, "rebased", "adopted as sent: the conversation went on without keepwarm")
    return begin(inputs, wanted, "rebased", inputs.force_rebase) if inputs.force_rebase else None


def _may_have_begun_without_keepwarm(inputs: Inputs) -> bool:
    """Whether a history that this store has never seen may have entries or thinking that were made as it is sent.

    Once an application has come through keepwarm for longer than an entry lives, such a history is cold, or comes
    from a worker with a store of its own, which began it as this one would. A fleeting store is always new.
    """
    request = inputs.request
    if not any(m.role == "assistant" and (m.clues or i < request.end) for i, m in enumerate(request.messages)):
        return False
    has_bound_thinking = inputs.profile.model.binds_thinking and request.replays_thinking()
    is_newly_deployed = inputs.now - inputs.outlook.known_since <= max(lifetime(sent_markers(request)), SHORT)
    is_first_to_see_it = is_newly_deployed and not inputs.options.store_is_fleeting
    return has_bound_thinking or is_first_to_see_it or bool(request.repeat_token)


def _cut(inputs: Inputs, form: Form) -> dict[int, Entry]:
    """Cut a new head's system prompt where other conversations stop agreeing with it. Gives its sightings."""
    request, parent, state = inputs.request, inputs.parent, form.state
    if state.split or form.action == "passed" or not inputs.may_use("markers", state.avoided):
        return {}
    # Thinking is signed over the blocks of the system prompt, so a prompt that it was made under must stay as it was.
    same_prompt = parent is not None and parent.turn.state.system.form == request.system.form
    if inputs.as_before:
        cuts = sharing.Cuts(inputs.as_before.cuts)
    elif inputs.cuts_refused and not inputs.strip_thinking:
        cuts = sharing.Cuts(next_guess(inputs, inputs.cuts_refused) or ())
    elif parent and same_prompt and not parent.bypassed:
        cuts = sharing.Cuts(parent.turn.state.cuts)
    elif inputs.purpose != "messages" or (form.markers == "on evidence" and request.replays_thinking()):
        cuts = sharing.Cuts()
    else:
        # One edit of one conversation's prompt says nothing of where the next will be.
        habit = parent.turn.trace.habit if parent else None
        cuts = sharing.find_cuts(inputs, anew=parent is None or bool(habit and habit.kind == edits.HEAD))
        if parent and not same_prompt and parent.kinship == "conversation":
            cuts = cuts._replace(sightings=cuts.sightings | sharing.note_ending(inputs, parent.turn.state.system.text))
    if cuts.offsets and (split := split_at(request.system, cuts.offsets)):
        form.state = structs.replace(state, split=split, cuts=cuts.offsets)
    return cuts.sightings


def _run(inputs: Inputs, parent: Parent, edited_at: int | None) -> Run:
    """It must hold in both worlds, so it ends at any pause or change that would break it without keepwarm."""
    request, trace = inputs.request, parent.turn.trace
    same_head = (trace.tools_form, trace.system_form) == (request.tools.form, request.system.form)
    is_unbroken = inputs.now - trace.started < max(lifetime(message_markers(request)), SHORT) and trace.lifetime
    if not (same_head and is_unbroken and trace.run_began):
        return Run()
    return Run(trace.run_began, (MESSAGES, trace.end if edited_at is None else edited_at, INSERTED))


def _lay(inputs: Inputs, form: Form, edited_at: int | None, run: Run) -> Laid:
    request, state, parent = inputs.request, form.state, inputs.parent
    if inputs.strip_thinking:
        replayed = {clue for message in request.messages for clue in message.thinking}
        state = form.state = structs.replace(state, stripped=state.stripped | replayed)
    tools = wire.declared_tools(inputs, state)
    betas = request.betas if form.action == "passed" else wire.betas(inputs, state)
    head = Head(tools, state.in_prompt, (state.split or state.system).pieces, betas, state.effort)
    inserted = [(insertion.at, insertion.message) for insertion in state.insertions]
    layout = Layout(request, inputs.profile, head, inserted, state.stripped)
    theirs = markers.client_markers(request, state, tools)

    view = View(inputs.cache, inputs.world, layout, inputs.now, *run)
    likely = [layout.end_of_tools, *((SYSTEM, index, 0) for index in range(len(head.system))[-6:])]
    likely += map(layout.place_of, theirs)
    if parent:
        trace = parent.turn.trace
        if trace.lifetime != LONG:  # The server's entries last five minutes, and an hour cannot be built on them.
            view.look_up_what_was_served()
        view.has_lost_its_messages = clearing.keeps_moving(inputs)
        likely += [(MESSAGES, spot.message, spot.block) for spot in trace.entries if edits.holds(request, spot)]
        if edited_at is None and any(at == trace.end for at, _ in inserted[-4:]) and trace.end <= len(request.messages):
            likely.append((MESSAGES, trace.end, INSERTED))
    view.look_up(likely)
    if edited_at is not None or view.deepest().at[0] != MESSAGES:
        last_shared = len(request.messages) if edited_at is None else min(edited_at, len(request.messages))
        view.look_up({*layout.in_reach(layout.end), *layout.in_reach((MESSAGES, last_shared, INSERTED))})
    return Laid(form, tools, betas, theirs, layout, view)
