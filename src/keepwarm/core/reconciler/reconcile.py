"""The one entry point: (parent, request, profile, settings) to (wire request, next state, changes)."""

from msgspec import structs

from keepwarm.core.profiles import EFFORT_BETA
from keepwarm.core.reconciler import changes, markers, wire
from keepwarm.core.reconciler.draft import Draft, adopt, begin, extend, repeat, withdrawn_from
from keepwarm.core.reconciler.job import Job, Plan, Rebase
from keepwarm.core.reconciler.offering import Offering, last_definitions, replay, wanted_by
from keepwarm.core.state import Marker, Parent, Route, State, Trace, Turn
from keepwarm.core.tools import PLACEHOLDER, Tool


def reconcile(job: Job) -> Plan:
    request, parent = job.request, job.parent
    if parent and request.option("thread", "type") == "continue":
        return _continue_thread(job, parent)
    wanted = wanted_by(request, parent.turn.state.touched if parent else {}, job.withdrawn)
    draft = _decide(job, wanted)
    tools = wire.declared_tools(job, draft.state)
    theirs = markers.client_markers(request, draft.state, tools)
    state = _completed(job, draft.state, theirs)
    threaded = draft.action == "passed"
    betas = request.betas if threaded else wire.betas(job, state)

    offered, declared = tuple(wanted.offered.values()), last_definitions(request)
    if parent and (offered, declared) == (parent.turn.offered, parent.turn.declared):
        offered, declared = parent.turn.offered, parent.turn.declared
    changed = changes.since(job, parent, draft, state, offered, betas) if parent else []
    obstacles = changes.obstacles(changed)
    extends = draft.action in ("unchanged", "carried") and obstacles <= {"history_changed", "marker_changed"}

    if draft.markers == "as sent":
        marking = markers.Marking(theirs)
    elif draft.markers == "as before" and parent:
        marking = markers.repeated(parent, theirs)
    else:
        marking = markers.place(job, state, list(theirs), extends=extends)
    moved = marking.markers != theirs

    plan = Plan(
        body=request.body if threaded else wire.body(job, state, tools, marking.markers, draft.absent_servers),
        betas=betas,
        turn=Turn(state, offered, declared, _trace(job, draft, state, tools, marking, moved)),
        action=draft.action,
        reason=draft.reason or changes.summary(changed) or "no change",
        changes=changed,
        quote=draft.quote,
        carried=frozenset(draft.carried),
        overhead_tokens=draft.overhead,
        expects_hit=bool(parent and parent.warm and extends and not obstacles and not job.strip_thinking),
    )
    if plan.body is not request.body or betas is not request.betas:
        _describe_additions(job, plan, moved)
    return plan


def _decide(job: Job, wanted: Offering) -> Draft:
    request, parent = job.request, job.parent
    if request.fields.get("thread"):
        return adopt(job, "passed", "a thread, which the server holds")
    if job.purpose == "count" and not job.profile.platform.counts_deferred_tools and request.tools.loaded:
        return adopt(job, "passed", "as sent: this platform cannot count a request with deferred tools")
    if job.state_was_lost:
        return begin(job, wanted, "rebased", "its state was lost, so it is sent as keepwarm would have begun it")
    if parent is None:
        if job.purpose == "batch":
            return adopt(job, "new", "as sent: no later request could find a batch item's state")
        if any(m.role == "assistant" and (m.marks or i < request.end) for i, m in enumerate(request.messages)):
            return adopt(job, "new", "adopted as sent: the conversation began without keepwarm")
        return begin(job, wanted, "rebased" if job.force_rebase else "new", job.force_rebase or "first request")
    if parent.bypassed or parent.turn.trace.head_unknown:
        return adopt(job, "rebased", "adopted as sent: the conversation went on without keepwarm")
    try:
        if job.force_rebase:
            raise Rebase(job.force_rebase)
        draft = repeat(job, parent) or extend(job, parent, wanted)
        if job.purpose == "count" and draft.absent_servers:
            raise Rebase("count_tokens refuses the stand-in for a removed MCP server")
        return draft
    except Rebase as rebase:
        return begin(job, wanted, "rebased", str(rebase), rebase.quote)


def _continue_thread(job: Job, parent: Parent) -> Plan:
    """Only the new messages are here. Absent tools are no removal."""
    request, before = job.request, parent.turn
    now = replay({tool.name: tool for tool in before.declared}, (event for _, event in request.events), before.offered)
    trace = structs.replace(before.trace, end=0, tail=(), entries=())
    turn = Turn(before.state, tuple(now.offered.values()), tuple(now.known.values()), trace)
    changed = [*changes.tool_changes(before.offered, turn.offered, {}, "forwarded")]
    return Plan(request.body, request.betas, turn, "passed", "a thread, which the server holds", changed)


def _completed(job: Job, state: State, theirs: list[Marker]) -> State:
    if job.strip_thinking:
        replayed = {mark for message in job.request.messages for mark in message.thinking}
        state = structs.replace(state, stripped=state.stripped | replayed)
    parameters = changes.parameters(job.request, theirs)
    return state if parameters == state.parameters else structs.replace(state, parameters=parameters)


def _trace(
    job: Job, draft: Draft, state: State, tools: tuple[Tool, ...], marking: markers.Marking, moved: bool
) -> Trace:
    request, threaded = job.request, draft.action == "passed"
    entries = request.tools.entries
    pinned = tools[: len(entries)] != entries or any(t.name != PLACEHOLDER.name for t in tools[len(entries) :])
    pinned = pinned or state.split is not None or state.system.form != request.system.form
    rewritten = not threaded and (pinned or bool(state.insertions) or job.governed)
    altered = rewritten or (not threaded and (state.armed or bool(state.stripped)))
    return Trace(
        end=request.end,
        tail=markers.tail_spots(request),
        entries=markers.entry_spots(request, marking.markers),
        markers=tuple(marking.markers) if moved else (),
        lifetime=markers.lifetime(marking.markers),
        tools_form=request.tools.form,
        system_form=request.system.form,
        altered=altered,
        rewritten_from=_rewritten_from(job, state, rewritten, altered),
        rent=draft.rent,
        self_marked=marking.self_marked,
        credit=marking.credit,
        compacted_at=request.compacted_at,
        started=job.now,
        head_unknown=request.option("thread", "type") == "continue",
    )


def _rewritten_from(job: Job, state: State, rewritten: bool, altered: bool) -> int | None:
    request, parent = job.request, job.parent
    if job.state_was_lost:
        return 0
    if parent:
        before = parent.turn.trace
        earlier = before.rewritten_from
        if job.governed or (job.withdrawn and withdrawn_from(job, parent.turn.state)):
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


def _describe_additions(job: Job, plan: Plan, markers_moved: bool) -> None:
    request, state = job.request, plan.turn.state
    used: dict[Route, object] = {
        "tools": state.armed,
        "effort": EFFORT_BETA in state.betas,
        "text": any(insertion.patch for insertion in state.insertions),
        "markers": markers_moved or state.split,
    }
    plan.added = frozenset(route for route, in_use in used.items() if in_use)
    plan.inserted_at = tuple(insertion.at + count for count, insertion in enumerate(state.insertions))
    if plan.changes and not any("tool" in change.kind or change.kind == "betas_changed" for change in plan.changes):
        kept = sum(len(tool.definition) for tool in request.tools.loaded)
        plan.unaffected_tokens = job.profile.tokens(kept + (0 if "text" in plan.carried else request.system.size))
