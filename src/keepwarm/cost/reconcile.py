"""From a decision to the plan: the wire, the next state, and what the ledger says of it."""

from itertools import islice

from msgspec import msgpack, structs

from keepwarm.api.codec import Pieces
from keepwarm.api.layout import NOWHERE
from keepwarm.api.markers import MESSAGES, lifetime, places_backwards
from keepwarm.api.profiles import EFFORT_BETA, TURN_SCOPED_BETA
from keepwarm.api.request import Request
from keepwarm.api.sketch import sketch_of
from keepwarm.api.trims import has_a_note
from keepwarm.cost.decision import Decision, decide
from keepwarm.cost.survey import Snapshot, Survey, survey
from keepwarm.rewrite import changes, signing, wire
from keepwarm.rewrite.delta import outline
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.offering import last_definitions, replay
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Change, Parent, Route, Spot, State, Trace, Turn
from keepwarm.text import counted

_TAIL_BLOCKS = 6
_WORTH_A_SKETCH_TOKENS = 1000


def reconcile(inputs: Inputs) -> Plan:
    """The plan for a request when nothing is known of the cache."""
    surveyed = survey(inputs)
    return plan_of(surveyed, decide(surveyed, Snapshot()))


def plan_of(surveyed: Survey, decision: Decision) -> Plan:
    inputs, parent = surveyed.inputs, surveyed.inputs.parent
    continues_a_thread = inputs.request.thread == "continue"
    plan = _continue_thread(inputs, parent) if parent and continues_a_thread else _plan(surveyed, decision)
    if parent is None or parent.kinship == "conversation":
        return plan
    # The parent may be another person's, so nothing of it may reach a header, a log or this conversation's rows.
    changed = changes.without_particulars(plan.changes) if parent.kinship == "owner" else []
    is_retry = inputs.force_rebase or inputs.state_was_lost
    reason = plan.reason
    if plan.action == "rebased" and not is_retry:
        reason = Why.unproven()
    elif plan.changes and not is_retry:
        reason = changes.summary(changed) or Why.no_change()
    return structs.replace(plan, changes=changed, quote="", reason=reason)


def _plan(surveyed: Survey, decision: Decision) -> Plan:
    inputs, candidate = surveyed.inputs, decision.candidate
    request, parent, form = inputs.request, inputs.parent, candidate.form
    state = _next_state(surveyed, decision)
    offered, declared = tuple(surveyed.wanted.offered.values()), last_definitions(request)
    if parent and (offered, declared) == (parent.turn.offered, parent.turn.declared):
        offered, declared = parent.turn.offered, parent.turn.declared  # The store knows its own by their identity.
    changed = changes.since(inputs, surveyed.delta, parent, form, state, offered, candidate.betas) if parent else []
    if moved := set(decision.markers) != set(candidate.theirs):
        changed.append(_markers_note(decision))

    body: Pieces = request.body
    if form.action != "passed":
        body = wire.body(inputs, state, candidate.tools, decision.markers, form.absent_servers)
    goes_as_sent = body is request.body and candidate.betas is request.betas
    reason = decision.rebase or form.reason or changes.summary(changed)
    return Plan(
        pieces=body,
        betas=candidate.betas,
        turn=Turn(state, offered, declared, _trace(surveyed, decision, state, moved)),
        action="marked" if moved and form.action == "unchanged" else form.action,
        reason=reason or (Why.no_change() if goes_as_sent else changes.standing(state)),
        changes=changed,
        quote=form.quote,
        added=frozenset() if goes_as_sent else _routes_in_use(state, moved),
        carried=form.carried,
        inserted_at=tuple(insertion.at + count for count, insertion in enumerate(state.insertions)),
        overhead_tokens=0 if decision.rebase else surveyed.overhead,
    )


def _next_state(surveyed: Survey, decision: Decision) -> State:
    """The form's own object if nothing differs, which tells the store that it has it already."""
    state = decision.candidate.form.state
    fields = {
        "parameters": surveyed.delta.parameters,
        "deferral": surveyed.inputs.preface.deferral,
        "announcement": surveyed.inputs.preface.announcement,
        "split_sections": decision.layout.split_sections,
    }
    differing = {name: value for name, value in fields.items() if getattr(state, name) != value}
    return structs.replace(state, **differing) if differing else state


def _markers_note(decision: Decision) -> Change:
    layout = decision.layout
    theirs, ours = ({*map(layout.place_of, markers)} for markers in (decision.candidate.theirs, decision.markers))
    notes = []
    for at in sorted(ours - theirs):
        if at[0] == MESSAGES and at[1] >= layout.request.end - 1 and at == max(decision.recall.points):
            notes.append("marked the newest turn")
        elif at == decision.read.at:
            notes.append("marked what is already cached")
        else:
            notes.append("marked the earlier messages" if at[0] == MESSAGES else "marked the tools and system prompt")
    if dropped := len(theirs - ours):
        notes.append(f"dropped {counted(dropped, 'marker')} that would not pay")
    detail = ", ".join(dict.fromkeys(notes)) or "asked for one-hour entries"
    lost_the_last = max(theirs, default=NOWHERE) > max(ours, default=NOWHERE)
    return Change("markers", "applied", changes.LAST_MARKER_DROPPED if lost_the_last else "", detail)


def _routes_in_use(state: State, markers_moved: bool) -> frozenset[Route]:
    used: dict[Route, object] = {
        "tools": state.prepared,
        "effort": EFFORT_BETA in state.betas,
        "text": any(insertion.patch for insertion in state.insertions),
        "turn-scoped": TURN_SCOPED_BETA in state.betas,
        "markers": markers_moved,
    }
    return frozenset(route for route, in_use in used.items() if in_use)


def _continue_thread(inputs: Inputs, parent: Parent) -> Plan:
    """Only the new messages are here. Absent tools are no removal."""
    request, before = inputs.request, parent.turn
    now = replay({tool.name: tool for tool in before.declared}, (event for _, event in request.events), before.offered)
    trace = structs.replace(before.trace, end=0, tail=(), entries=(), outline=b"", proof=parent.proof)
    turn = Turn(before.state, tuple(now.offered.values()), tuple(now.known.values()), trace)
    changed = [*changes.tool_changes(before.offered, turn.offered, {}, "forwarded")]
    return Plan(request.body, request.betas, turn, "passed", Why.thread(), changed)


def _spots(request: Request, places: list[tuple[int, int]]) -> tuple[Spot, ...]:
    return tuple([Spot(index, block, request.prefix_through(index, block)) for index, block in places])


def _trace(surveyed: Survey, decision: Decision, state: State, markers_moved: bool) -> Trace:
    inputs, form = surveyed.inputs, decision.candidate.form
    request, parent = inputs.request, inputs.parent
    marked = sorted({(marker.entry, marker.block) for marker in decision.markers if marker.section == MESSAGES})
    rewritten_from = None if form.action == "passed" else signing.rewritten_from(inputs, state)
    return Trace(
        end=request.end,
        tail=_spots(request, [*islice(places_backwards(request, request.end), _TAIL_BLOCKS)]),
        entries=_spots(request, marked),
        markers=tuple(decision.markers) if markers_moved else (),
        lifetime=lifetime(decision.markers),
        tools_form=request.tools.form,
        system_form=request.system.form,
        altered=rewritten_from is not None or signing.leaves_thinking_out(request, state),
        rewritten_from=rewritten_from,
        compacted_at=request.compacted_at,
        started=inputs.now,
        spelling=inputs.spelling,
        kept=inputs.kept,
        app=inputs.app,
        customer=inputs.customer,
        depth=inputs.depth,
        ends_in_a_prefill=any(message.role == "assistant" for message in request.messages[request.end :]),
        sent_forms=inputs.preface.sent_forms,
        lines_added=inputs.preface.lines_added,
        is_by_price=bool(decision.rebase),
        head_is_unmarked=all(marker.section == MESSAGES for marker in decision.candidate.theirs),
        sketch=sketch_of(request) if _is_worth_a_sketch(surveyed, decision) else b"",
        edit_left_a_note=_edit_left_a_note(surveyed),
        could_not_change_tools=not inputs.profile.can.tool_changes_by_reference,
        outline=outline(request),
        run_began=surveyed.run.began or inputs.now,
        text_stated=parent.turn.trace.text_stated if parent and not form.text_is_in_force else inputs.now,
        parts=form.parts,
        part_changes=form.part_changes,
        proof=parent.proof if parent else 0,
        head_unknown=request.thread == "continue",
        sighting=msgpack.encode(decision.recall.sighting),
        landmarks=decision.landmarks(),
        estimated_tokens=round(decision.layout.tokens),
        platform=inputs.profile.platform_name,
    )


def _is_worth_a_sketch(surveyed: Survey, decision: Decision) -> bool:
    """A first request with large, cold messages. What is warm in an observed one's plan may be cold for it."""
    if surveyed.inputs.parent or surveyed.inputs.purpose != "messages":
        return False
    layout, warm = decision.layout, decision.read.at if surveyed.world == "wire" else NOWHERE
    return layout.tokens - layout.tokens_at(max(warm, layout.end_of_head)) >= _WORTH_A_SKETCH_TOKENS


def _edit_left_a_note(surveyed: Survey) -> bool:
    """The ledger holds no text, so this is all that `advise` has to tell a trim from a summary."""
    parent, edited_at = surveyed.inputs.parent, surveyed.delta.edited_at
    if parent is None or edited_at is None or not edited_at < parent.turn.trace.end == parent.echo:
        return False
    return has_a_note(surveyed.inputs.request.history[edited_at])
