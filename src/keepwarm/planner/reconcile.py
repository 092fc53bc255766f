"""The one entry point: (parent, request, profile, settings) to (wire request, next state, changes)."""

from msgspec import structs

from keepwarm.api.markers import Marker, lifetime
from keepwarm.api.profiles import EFFORT_BETA
from keepwarm.api.tools import PLACEHOLDER, Tool
from keepwarm.planner import changes, lifetimes, markers, wire
from keepwarm.planner.forms import UNPROVEN, Form, adopt, begin, extend, repeat, withdrawn_from
from keepwarm.planner.inputs import Inputs, Plan, Rebase
from keepwarm.planner.offering import Offering, last_definitions, replay, wanted_by
from keepwarm.planner.state import Parent, Route, State, Trace, Turn


def reconcile(inputs: Inputs) -> Plan:
    parent = inputs.parent
    plan = _continue_thread(inputs, parent) if parent and inputs.request.thread == "continue" else _plan(inputs)
    if parent is None or parent.kinship == "conversation":
        return plan
    # The parent may be another person's, so nothing of it may reach a header, a log or this conversation's rows.
    changed = changes.without_particulars(plan.changes) if parent.kinship == "owner" else []
    reason = UNPROVEN if plan.action == "rebased" else changes.summary(changed) or "no change"
    is_retry = inputs.force_rebase or inputs.state_was_lost
    return structs.replace(plan, changes=changed, quote="", reason=plan.reason if is_retry else reason)


def _plan(inputs: Inputs) -> Plan:
    request, parent = inputs.request, inputs.parent
    wanted = wanted_by(request, parent.turn.state.touched if parent else {}, inputs.withdrawn)
    form = _decide(inputs, wanted)
    tools = wire.declared_tools(inputs, form.state)
    theirs = markers.client_markers(request, form.state, tools)
    state = _completed(inputs, form.state, theirs)
    threaded = form.action == "passed"
    betas = request.betas if threaded else wire.betas(inputs, state)

    offered, declared = tuple(wanted.offered.values()), last_definitions(request)
    if parent and (offered, declared) == (parent.turn.offered, parent.turn.declared):
        offered, declared = parent.turn.offered, parent.turn.declared
    changed = changes.since(inputs, parent, form, state, offered, betas) if parent else []
    obstacles = changes.obstacles(changed)
    extends = form.action in ("unchanged", "carried") and obstacles <= {"history_changed", "marker_changed"}

    if form.markers == "as sent":
        marking = markers.Marking(theirs)
    elif form.markers == "as before" and parent:
        marking = markers.repeated(parent, theirs)
    else:
        marking = markers.place(inputs, state, list(theirs), extends=extends)
        marking.markers = lifetimes.after_placing(inputs, marking.markers, extends=extends)
    moved = marking.markers != theirs

    plan = Plan(
        body=request.body if threaded else wire.body(inputs, state, tools, marking.markers, form.absent_servers),
        betas=betas,
        turn=Turn(state, offered, declared, _trace(inputs, form, state, tools, marking, moved)),
        action=form.action,
        reason=form.reason or changes.summary(changed) or "no change",
        changes=changed,
        quote=form.quote,
        carried=frozenset(form.carried),
        overhead_tokens=form.overhead,
        expects_hit=bool(parent and parent.warm and extends and not obstacles and not inputs.strip_thinking),
    )
    goes_as_sent = plan.body is request.body and betas is request.betas
    return plan if goes_as_sent else _with_additions(inputs, plan, moved)


def _decide(inputs: Inputs, wanted: Offering) -> Form:
    request, parent = inputs.request, inputs.parent
    if request.thread:
        return adopt(inputs, "passed", "a thread, which the server holds")
    if inputs.purpose == "count" and not inputs.profile.platform.counts_deferred_tools and request.tools.loaded:
        return adopt(inputs, "passed", "as sent: this platform cannot count a request with deferred tools")
    if inputs.state_was_lost:
        return begin(inputs, wanted, "rebased", "its state was lost, so it is sent as keepwarm would have begun it")
    if parent is None:
        if inputs.purpose == "batch":
            return adopt(inputs, "new", "as sent: no later request could find a batch item's state")
        if any(m.role == "assistant" and (m.clues or i < request.end) for i, m in enumerate(request.messages)):
            return adopt(inputs, "new", "adopted as sent: the conversation began without keepwarm")
        return begin(
            inputs, wanted, "rebased" if inputs.force_rebase else "new", inputs.force_rebase or "first request"
        )
    if parent.bypassed or parent.turn.trace.head_unknown:
        return adopt(inputs, "rebased", "adopted as sent: the conversation went on without keepwarm")
    try:
        if inputs.force_rebase:
            raise Rebase(inputs.force_rebase)
        form = repeat(inputs, parent) or extend(inputs, parent, wanted)
        if inputs.purpose == "count" and form.absent_servers:
            raise Rebase("count_tokens refuses the stand-in for a removed MCP server")
        return form
    except Rebase as rebase:
        return begin(inputs, wanted, "rebased", str(rebase), rebase.quote)


def _continue_thread(inputs: Inputs, parent: Parent) -> Plan:
    """Only the new messages are here. Absent tools are no removal."""
    request, before = inputs.request, parent.turn
    now = replay({tool.name: tool for tool in before.declared}, (event for _, event in request.events), before.offered)
    trace = structs.replace(before.trace, end=0, tail=(), entries=(), proof=parent.proof)
    turn = Turn(before.state, tuple(now.offered.values()), tuple(now.known.values()), trace)
    changed = [*changes.tool_changes(before.offered, turn.offered, {}, "forwarded")]
    return Plan(request.body, request.betas, turn, "passed", "a thread, which the server holds", changed)


def _completed(inputs: Inputs, state: State, theirs: list[Marker]) -> State:
    if inputs.strip_thinking:
        replayed = {clue for message in inputs.request.messages for clue in message.thinking}
        state = structs.replace(state, stripped=state.stripped | replayed)
    if inputs.deferral is not state.deferral:
        state = structs.replace(state, deferral=inputs.deferral)
    parameters = changes.parameters(inputs.request, theirs)
    return state if parameters == state.parameters else structs.replace(state, parameters=parameters)


def _trace(
    inputs: Inputs, form: Form, state: State, tools: tuple[Tool, ...], marking: markers.Marking, moved: bool
) -> Trace:
    request, threaded = inputs.request, form.action == "passed"
    entries = request.tools.entries
    pinned = tools[: len(entries)] != entries or any(t.name != PLACEHOLDER.name for t in tools[len(entries) :])
    pinned = pinned or state.split is not None or state.system.form != request.system.form
    rewritten = not threaded and (pinned or bool(state.insertions) or inputs.governed or bool(inputs.sent_forms))
    altered = rewritten or (not threaded and (state.prepared or bool(state.stripped)))
    return Trace(
        end=request.end,
        tail=markers.tail_spots(request),
        entries=markers.entry_spots(request, marking.markers),
        markers=tuple(marking.markers) if moved else (),
        lifetime=lifetime(marking.markers),
        tools_form=request.tools.form,
        system_form=request.system.form,
        altered=altered,
        rewritten_from=_rewritten_from(inputs, state, rewritten, altered),
        carrying_cost=form.carrying_cost,
        self_marked=marking.self_marked,
        credit=marking.credit,
        compacted_at=request.compacted_at,
        started=inputs.now,
        spelling=inputs.spelling,
        kept=inputs.kept,
        app=inputs.app,
        depth=inputs.depth,
        sent_forms=inputs.sent_forms,
        lines_added=inputs.lines_added,
        proof=inputs.parent.proof if inputs.parent else 0,
        head_unknown=request.thread == "continue",
    )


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
            # The placeholder alone is to blame only if it goes while the client's own head stays as it was.
            same_head = (before.tools_form, before.system_form) == (request.tools.form, request.system.form)
            earlier = 0 if same_head and not altered else before.end if parent.bypassed else None
        if earlier is not None:
            earlier = max(0, earlier + min(0, parent.echo - before.end))  # the client may have cut the front
            if request.replays_thinking(state.stripped, start=earlier):
                return earlier
    return request.end if rewritten else None


def _with_additions(inputs: Inputs, plan: Plan, markers_moved: bool) -> Plan:
    request, state = inputs.request, plan.turn.state
    used: dict[Route, object] = {
        "tools": state.prepared,
        "effort": EFFORT_BETA in state.betas,
        "text": any(insertion.patch for insertion in state.insertions),
        "markers": markers_moved or state.split,
    }
    unaffected = 0
    if plan.changes and not any("tool" in change.kind or change.kind == "betas_changed" for change in plan.changes):
        kept = sum(len(tool.definition) for tool in request.tools.loaded)
        unaffected = inputs.profile.tokens(kept + (0 if "text" in plan.carried else request.system.size))
    return structs.replace(
        plan,
        added=frozenset(route for route, in_use in used.items() if in_use),
        inserted_at=tuple(insertion.at + count for count, insertion in enumerate(state.insertions)),
        unaffected_tokens=unaffected,
    )
