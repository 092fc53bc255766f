"""The planner's one entry point: from a request, its parent and the cache map to the wire and the next state."""

from itertools import islice

from msgspec import structs

from keepwarm.api.layout import NOWHERE
from keepwarm.api.limits import LONG
from keepwarm.api.markers import MESSAGES, Marker, lifetime, places_backwards
from keepwarm.api.profiles import EFFORT_BETA, TURN_SCOPED_BETA
from keepwarm.api.request import Request
from keepwarm.api.sketch import sketch_of
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.cost import edits, habits, lifetimes, markers
from keepwarm.cost.cache_map import WORTH_WAITING_TOKENS, Entry, FirstSighting
from keepwarm.cost.choosing import Choice, Laid, choose
from keepwarm.cost.prices import price_ratios
from keepwarm.rewrite import changes, wire
from keepwarm.rewrite.inheritance import UNPROVEN, withdrawn_from
from keepwarm.rewrite.inputs import Choices, Forecast, Inputs, Plan
from keepwarm.rewrite.offering import last_definitions, replay, wanted_by
from keepwarm.rewrite.state import Change, Habit, Parent, Route, Spot, State, Trace, Turn

_TAIL_BLOCKS = 6
_WORTH_A_SKETCH_TOKENS = 1000


def reconcile(inputs: Inputs) -> Plan:
    parent = inputs.parent
    plan = _continue_thread(inputs, parent) if parent and inputs.request.thread == "continue" else _plan(inputs)
    if parent is None or parent.kinship == "conversation":
        return plan
    # The parent may be another person's, so nothing of it may reach a header, a log or this conversation's rows.
    changed = changes.without_particulars(plan.changes) if parent.kinship == "owner" else []
    is_retry = inputs.force_rebase or inputs.state_was_lost
    reason = plan.reason if is_retry or not plan.changes else changes.summary(changed) or "no change"
    return structs.replace(
        plan, changes=changed, quote="", reason=UNPROVEN if plan.action == "rebased" and not is_retry else reason
    )


def _plan(inputs: Inputs) -> Plan:
    request, parent = inputs.request, inputs.parent
    wanted = wanted_by(request, parent.turn.state.touched if parent else {}, inputs.withdrawn)
    choice = choose(inputs, wanted)
    form, tools, betas, theirs, _, _ = choice.laid
    parameters = changes.parameters(request, theirs)
    state = form.state if parameters == form.state.parameters else structs.replace(form.state, parameters=parameters)

    if inputs.deferral is not state.deferral or inputs.announcement != state.announcement:
        state = structs.replace(state, deferral=inputs.deferral, announcement=inputs.announcement)

    offered, declared = tuple(wanted.offered.values()), last_definitions(request)
    if parent and (offered, declared) == (parent.turn.offered, parent.turn.declared):
        offered, declared = parent.turn.offered, parent.turn.declared
    changed = changes.since(inputs, parent, form, state, offered, betas) if parent else []
    habit, lesson = _habit(inputs, choice)
    marking = _marking(inputs, choice.laid, habit)
    forecast = _forecast(inputs, choice, marking.markers)
    moved = sorted(marking.markers) != sorted(theirs)
    if moved:
        changed.append(
            Change("markers", "applied", detail=", ".join(dict.fromkeys(marking.notes)) or "set their lifetime")
        )
    trace = _trace(inputs, choice, state, marking, forecast, habit)

    body = (
        request.body
        if form.action == "passed"
        else wire.body(inputs, state, tools, marking.markers, form.absent_servers)
    )
    goes_as_sent = body is request.body and betas is request.betas
    said = changes.summary(changed)
    plan = Plan(
        pieces=body,
        betas=betas,
        turn=Turn(state, offered, declared, trace),
        action="marked" if moved and form.action == "unchanged" else form.action,
        reason="; ".join(filter(None, [form.reason, changed[-1].detail if moved else ""])) if form.reason else said,
        changes=changed,
        quote=form.quote,
        carried=frozenset(form.carried),
        overhead_tokens=choice.overhead,
        forecast=forecast,
        sightings=choice.sightings | marking.sightings | lesson,
        first_seen=tuple([key for key, entry in marking.sightings.items() if isinstance(entry, FirstSighting)]),
        choices=Choices(marking.markers, state.cuts, form.reason if form.is_by_price else "", state.prepared),
    )
    if not plan.reason:
        plan = structs.replace(plan, reason="no change" if goes_as_sent else changes.standing(state))
    return plan if goes_as_sent else _with_additions(plan, moved)


def _habit(inputs: Inputs, choice: Choice) -> tuple[Habit | None, dict[int, Entry]]:
    """How this conversation's client edits its history, and what that teaches the application's other conversations."""
    if (parent := inputs.parent) is None:
        return habits.inherited(inputs), {}
    laid = choice.laid
    # A head that comes back, as when a router alternates between two, finds its entries again.
    head_changed = laid.form.action == "rebased" and laid.view.deepest().at[0] != MESSAGES and not laid.form.is_by_price
    habit = edits.learn(inputs.request, parent, choice.edited_at, head_changed=head_changed)
    return habit, habits.lessons(inputs, parent.turn.trace.habit, habit, has_edited=choice.edited_at is not None)


def _marking(inputs: Inputs, laid: Laid, habit: Habit | None) -> markers.Marking:
    form, _, _, theirs, layout, view = laid
    if inputs.as_before:
        return markers.Marking(inputs.as_before.markers)
    if form.action == "passed":
        return markers.Marking(theirs)
    if form.markers == "as before" and inputs.parent:
        return markers.repeated(inputs.parent, theirs)
    if inputs.purpose != "messages" or not inputs.may_use("markers", form.state.avoided):
        return markers.within_the_limit(inputs, theirs)
    warm = view.deepest()
    readable = lifetimes.Readable(
        warm.lifetime, round(layout.tokens_at(warm.at)), round(layout.tokens), warm.at[0] == MESSAGES
    )
    inputs = lifetimes.building_on(inputs, readable)
    minds_its_own_head = any(marker.section != MESSAGES for marker in theirs)
    speculates = form.markers == "placed" and inputs.profile.known and not (inputs.force_rebase or minds_its_own_head)
    marking = markers.Placer(inputs, form.state, layout, view, theirs, habit).place(speculates=speculates)
    marking.markers = lifetimes.choose(inputs, sorted(marking.markers), readable)
    return marking


def _forecast(inputs: Inputs, choice: Choice, placed: list[Marker]) -> Forecast:
    layout, view, parent = choice.laid.layout, choice.laid.view, inputs.parent
    warm = view.deepest()
    later = [at for at in map(layout.place_of, placed) if at >= warm.at]
    builds_on_a_shorter_life = warm.lifetime < LONG and any(m.is_long and layout.place_of(m) > warm.at for m in placed)
    # The markers that were added may also reach an entry that nobody has looked for, such as that of fewer tools.
    if not warm.lifetime or builds_on_a_shorter_life or not (later and layout.reaches(min(later), warm.at)):
        warm = view.read_by(placed)
    # A request that goes on from its own history has little that others could be writing.
    least = layout.tokens_at(warm.at) + WORTH_WAITING_TOKENS
    cold = [at for at in later if layout.tokens_at(at) >= least] if warm.at[0] != MESSAGES else []
    reads_its_parent = parent is not None and parent.usage is not None and bool(parent.usage.cached and warm.lifetime)
    claims = {view.key(at): layout.tokens_at(at) for at in cold}
    return Forecast(layout, placed, view, warm, choice.run, claims, reads_its_parent)


def _continue_thread(inputs: Inputs, parent: Parent) -> Plan:
    """Only the new messages are here. Absent tools are no removal."""
    request, before = inputs.request, parent.turn
    now = replay({tool.name: tool for tool in before.declared}, (event for _, event in request.events), before.offered)
    trace = structs.replace(before.trace, end=0, tail=(), entries=(), outline=b"", proof=parent.proof)
    turn = Turn(before.state, tuple(now.offered.values()), tuple(now.known.values()), trace)
    changed = [*changes.tool_changes(before.offered, turn.offered, {}, "forwarded")]
    return Plan(request.body, request.betas, turn, "passed", "a thread, which the server holds", changed)


def _spots(request: Request, places: list[tuple[int, int]]) -> tuple[Spot, ...]:
    return tuple([Spot(index, block, request.prefix_through(index, block)) for index, block in places])


def _credit(inputs: Inputs, marking: markers.Marking, forecast: Forecast) -> float:
    credit = inputs.parent.turn.trace.credit if inputs.parent else 0
    if not marking.self_marked:
        return credit
    usage = forecast.layout.bill(marking.markers, forecast.layout.tokens_at(forecast.warm.at))
    read, write = price_ratios(inputs.profile, lifetime(marking.markers))
    return credit + usage.read * (1 - read) - usage.written * (write - 1)


def _trace(
    inputs: Inputs, choice: Choice, state: State, marking: markers.Marking, forecast: Forecast, habit: Habit | None
) -> Trace:
    request, parent, (form, tools, _, theirs, _, _) = inputs.request, inputs.parent, choice.laid
    threaded, moved = form.action == "passed", sorted(marking.markers) != sorted(theirs)
    marked = sorted({(marker.entry, marker.block) for marker in marking.markers if marker.section == MESSAGES})
    entries = request.tools.entries
    pinned = tools[: len(entries)] != entries or any(t.name != PLACEHOLDER.name for t in tools[len(entries) :])
    pinned = pinned or (state.split is not None and not state.cuts) or state.system.form != request.system.form
    rewritten = not threaded and (pinned or bool(state.insertions) or inputs.governed or bool(inputs.sent_forms))
    altered = rewritten or (not threaded and (state.prepared or bool(state.stripped or state.cuts)))
    return Trace(
        end=request.end,
        tail=_spots(request, [*islice(places_backwards(request, request.end), _TAIL_BLOCKS)]),
        entries=_spots(request, marked),
        markers=tuple(marking.markers) if moved else (),
        lifetime=lifetime(marking.markers),
        tools_form=request.tools.form,
        system_form=request.system.form,
        altered=altered,
        rewritten_from=_rewritten_from(inputs, state, rewritten, altered),
        carrying_cost=choice.carrying_cost,
        self_marked=marking.self_marked,
        credit=_credit(inputs, marking, forecast),
        compacted_at=request.compacted_at,
        started=inputs.now,
        spelling=inputs.spelling,
        kept=inputs.kept,
        app=inputs.app,
        depth=inputs.depth,
        sent_forms=inputs.sent_forms,
        lines_added=inputs.lines_added,
        is_by_price=form.is_by_price,
        head_is_unmarked=all(marker.section == MESSAGES for marker in theirs),
        sketch=sketch_of(request) if _is_worth_a_sketch(inputs, forecast) else b"",
        edit_left_a_note=edits.left_a_note(request, parent, choice.edited_at),
        could_not_change_tools=not inputs.profile.can.tool_changes_by_reference,
        outline=edits.outline(request),
        habit=habit,
        run_began=choice.run.began or inputs.now,
        text_stated=parent.turn.trace.text_stated if parent and not form.text_is_in_force else inputs.now,
        parts=form.parts,
        part_changes=form.part_changes,
        proof=inputs.parent.proof if inputs.parent else 0,
        head_unknown=request.thread == "continue",
    )


def _is_worth_a_sketch(inputs: Inputs, forecast: Forecast) -> bool:
    """A first request with large, cold messages. What is warm in an observed one's plan may be cold for it."""
    if inputs.parent or inputs.purpose != "messages":
        return False
    layout, warm = forecast.layout, forecast.warm.at if inputs.world == "wire" else NOWHERE
    return layout.tokens - layout.tokens_at(max(warm, layout.end_of_head)) >= _WORTH_A_SKETCH_TOKENS


def _rewritten_from(inputs: Inputs, state: State, rewritten: bool, altered: bool) -> int | None:
    request, parent = inputs.request, inputs.parent
    if inputs.state_was_lost:
        return 0
    if parent:
        before = parent.turn.trace
        earlier = before.rewritten_from
        if inputs.governed or (inputs.withdrawn and withdrawn_from(inputs, parent.turn.state)):
            earlier = 0
        elif earlier is None and before.altered:
            # The placeholder or a cut is to blame only if it goes while the client's own head stays as it was.
            same_head = (before.tools_form, before.system_form) == (request.tools.form, request.system.form)
            old = parent.turn.state
            has_gone = not altered or old.cuts != state.cuts or (old.prepared and not state.prepared)
            earlier = 0 if same_head and has_gone else before.end if parent.bypassed else None
        if earlier is not None:
            earlier = max(0, earlier + min(0, parent.echo - before.end))  # the client may have cut the front
            if request.replays_thinking(state.stripped, start=earlier):
                return earlier
    return request.end if rewritten else None


def _with_additions(plan: Plan, markers_moved: bool) -> Plan:
    state = plan.turn.state
    used: dict[Route, object] = {
        "tools": state.prepared,
        "effort": EFFORT_BETA in state.betas,
        "text": any(insertion.patch for insertion in state.insertions),
        "turn-scoped": TURN_SCOPED_BETA in state.betas,
        "markers": markers_moved or state.split,
    }
    return structs.replace(
        plan,
        added=frozenset(route for route, in_use in used.items() if in_use),
        inserted_at=tuple(insertion.at + count for count, insertion in enumerate(state.insertions)),
    )
