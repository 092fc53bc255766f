"""The one entry point: (parent, request, profile, settings) to (wire request, next state, changes)."""

from msgspec import structs

from keepwarm.core.limits import MAX_MARKERS
from keepwarm.core.reconciler import changes as ledger
from keepwarm.core.reconciler.carry_text import text_in_force
from keepwarm.core.reconciler.draft import Draft, adopt, begin, extend, repeat
from keepwarm.core.reconciler.job import Action, Job, Plan, Rebase
from keepwarm.core.reconciler.markers import (
    MESSAGES,
    Marking,
    client_markers,
    lifetime,
    place_markers,
    rebuilt_blocks,
    spots,
    tail_spots,
)
from keepwarm.core.reconciler.offering import Offering, replay, wanted_by
from keepwarm.core.reconciler.wire import wire_betas, wire_tools, write_body
from keepwarm.core.state import Change, Marker, Parent, Route, State, Trace, Turn
from keepwarm.core.tools import PLACEHOLDER, Tool


def reconcile(job: Job) -> Plan:
    request, parent = job.request, job.parent
    wanted = wanted_by(request, parent.turn.state.touched if parent else {})
    draft, action, why, quote = _decide(job, wanted)
    state = draft.state
    if job.strip_thinking:
        replayed = {mark for message in request.messages for mark in message.thinking}
        state = structs.replace(state, stripped=state.stripped | replayed)

    tools = wire_tools(job, state)
    theirs = client_markers(request, state, tools)
    if (parameters := ledger.parameters(request, theirs)) != state.parameters:
        state = structs.replace(state, parameters=parameters)
    offered, declared = tuple(wanted.offered.values()), tuple(wanted.known.values())
    if parent and (offered, declared) == (parent.turn.offered, parent.turn.declared):
        offered, declared = parent.turn.offered, parent.turn.declared
    changes = _changes(job, parent, draft, state, offered, action) if parent else []
    obstacles = {change.kind for change in changes if change.outcome == "forwarded"} & _BREAKS_THE_CACHE
    extends = action in ("unchanged", "carried") and not obstacles - {"history_changed", "marker_changed"}

    if why in (_ADOPTED, _BYPASSED, _THREAD):
        marking = Marking(theirs)
    elif why == _REPEATED and parent:
        marking = Marking(_repeated_markers(parent, theirs), parent.turn.trace.self_marked, parent.turn.trace.credit)
    else:
        marking = place_markers(job, state, list(theirs), extends=extends)
    threaded = why == _THREAD
    body = request.body if threaded else write_body(job, state, tools, marking.markers, draft.absent_servers)
    betas = request.betas if threaded else wire_betas(job, state)

    if threaded and parent and request.option("thread", "type") == "continue":
        state = parent.turn.state
        offered = tuple(
            replay({t.name: t for t in parent.turn.offered}, (e for _, e in request.events)).offered.values()
        )
        declared = tuple({tool.name: tool for tool in (*parent.turn.declared, *offered)}.values())
        changes = list(ledger.tool_changes(parent.turn.offered, offered, {}, "forwarded"))
    trace = _trace(job, state, tools, marking, draft, threaded)
    plan = Plan(
        body,
        betas,
        Turn(state, offered, declared, trace),
        action,
        why or ledger.summary(changes) or "no change",
        changes,
    )
    plan.quote, plan.carried, plan.overhead_tokens = quote, frozenset(draft.carried), draft.overhead
    plan.expects_hit = bool(parent and parent.warm and extends and not obstacles and not job.strip_thinking)
    if body is not request.body or betas is not request.betas:
        _describe_additions(job, plan, tools, marking.markers != theirs)
    return plan


_ADOPTED = "adopted as sent: the conversation began without keepwarm"
_BYPASSED = "adopted as sent: the conversation went on without keepwarm"
_REPEATED = "repeats the earlier request"
_THREAD = "a thread, which the server holds"
_BREAKS_THE_CACHE = {
    "compaction",
    "history_changed",
    "model_changed",
    "parameter_changed",
    "betas_changed",
    "marker_changed",
}


def _decide(job: Job, wanted: Offering) -> tuple[Draft, Action, str, str]:
    request, parent = job.request, job.parent
    if request.fields.get("thread"):
        return adopt(job), "passed", _THREAD, ""
    if parent is None:
        if job.transient and "max_tokens" in request.fields:
            return adopt(job), "new", _ADOPTED, ""  # a batch item: no later request could find what we changed
        if any(m.role == "assistant" and (m.marks or i < request.end) for i, m in enumerate(request.messages)):
            return adopt(job), "new", _ADOPTED, ""
        return begin(job, wanted), "rebased" if job.force_rebase else "new", job.force_rebase or "first request", ""
    if parent.bypassed:
        return adopt(job), "rebased", _BYPASSED, ""
    try:
        if job.force_rebase:
            raise Rebase(job.force_rebase)
        if request.repeat_token and parent.trusted and not job.withdrawn and _declares_the_same(job, parent):
            return repeat(job, parent), "unchanged", _REPEATED, ""
        draft = extend(job, parent, wanted)
    except Rebase as rebase:
        return begin(job, wanted), "rebased", str(rebase), rebase.quote
    return draft, "carried" if draft.carried else "unchanged", "", ""


def _declares_the_same(job: Job, parent: Parent) -> bool:
    request, turn = job.request, parent.turn
    can_take_it = job.profile.can.system_messages or not turn.state.insertions
    return can_take_it and (turn.trace.tools_form, turn.trace.system_form) == (request.tools.form, request.system.form)


def _repeated_markers(parent: Parent, theirs: list[Marker]) -> list[Marker]:
    before = list(parent.turn.trace.markers)
    fresh = [marker for marker in theirs if marker.section == MESSAGES and marker.entry >= parent.turn.trace.end]
    return before if before and len(before) <= MAX_MARKERS and not any(m.origin != "top" for m in fresh) else theirs


def _changes(
    job: Job, parent: Parent, draft: Draft, state: State, offered: tuple[Tool, ...], action: Action
) -> list[Change]:
    request, before = job.request, parent.turn
    rebased = action == "rebased"
    changes: list[Change] = []
    outcomes: dict[str, ledger.Outcome] = dict.fromkeys(draft.tools.names, "rebased" if rebased else "carried")
    outcomes |= dict.fromkeys(draft.tools.waiting, "waiting")
    if offered is not before.offered or outcomes:
        changes += ledger.tool_changes(before.offered, offered, outcomes, "rebased" if rebased else "forwarded")
    if before.trace.tools_form != request.tools.form and not changes:
        changes.append(Change("tool_order", "rebased" if rebased else "carried"))
    if request.tools.deferred and not (before.state.deferred or any(tool.deferred for tool in before.state.tools)):
        changes.append(Change("first_deferred_tool", "forwarded", request.tools.deferred[0].name))
    if before.trace.system_form != request.system.form or "text" in draft.carried:
        outcome: ledger.Outcome = "rebased" if rebased else "waiting" if draft.text_waits else "carried"
        old = text_in_force(before.state, before.state.insertions, before.trace.compacted_at) if parent.trusted else ""
        changes.append(
            ledger.system_change(old, request.system.text, outcome) if old else Change("system_changed", outcome)
        )
    changes += ledger.history_change(request, parent, rebuilt_blocks(request, parent))
    effort: ledger.Outcome = "carried" if "effort" in draft.carried else "forwarded"
    changes += ledger.parameter_changes(before.state.parameters, state.parameters, effort)
    return changes


def _trace(job: Job, state: State, tools: tuple[Tool, ...], marking: Marking, draft: Draft, threaded: bool) -> Trace:
    request, markers = job.request, marking.markers
    in_messages = sorted({(marker.entry, marker.block) for marker in markers if marker.section == MESSAGES})
    spoken = [place for place in in_messages if request.messages[place[0]].role != "system"]
    pinned = state.split is not None or state.system.form != request.system.form
    pinned = pinned or tools[: len(request.tools.entries)] != request.tools.entries
    rewritten = not threaded and (pinned or bool(state.insertions) or job.governed)
    return Trace(
        end=request.end,
        tail=() if threaded else tail_spots(request),
        entries=spots(request, iter(spoken or in_messages)),
        markers=tuple(markers) if any(marker.origin == "own" for marker in markers) or marking.self_marked else (),
        lifetime=lifetime(markers),
        tools_form=request.tools.form,
        system_form=request.system.form,
        altered=not threaded and (rewritten or state.armed or bool(state.stripped)),
        rewritten_from=_rewritten_from(job, state, rewritten),
        rent=draft.rent,
        self_marked=marking.self_marked,
        credit=marking.credit,
        compacted_at=request.compacted_at,
    )


def _rewritten_from(job: Job, state: State, rewritten: bool) -> int | None:
    request, parent = job.request, job.parent
    earlier = parent.turn.trace.rewritten_from if parent else None
    if parent and earlier is None and parent.bypassed and parent.turn.trace.altered:
        earlier = parent.turn.trace.end
    if parent and earlier is not None:
        earlier = max(0, earlier + min(0, parent.echo - parent.turn.trace.end))  # the client may have cut the front
        if request.replays_thinking(state.stripped, start=earlier):
            return earlier
    return request.end if rewritten else None


def _describe_additions(job: Job, plan: Plan, tools: tuple[Tool, ...], markers_moved: bool) -> None:
    request, state = job.request, plan.turn.state
    added: set[Route] = set()
    if state.armed or PLACEHOLDER in tools[-1:]:
        added.add("tools")
    if state.betas or any(insertion.message.effort for insertion in state.insertions):
        added.add("effort")
    if any(insertion.patch for insertion in state.insertions):
        added.add("text")
    if markers_moved or state.split:
        added.add("markers")
    plan.added = frozenset(added)
    plan.inserted_at = tuple(insertion.at + count for count, insertion in enumerate(state.insertions))
    if plan.changes and not any(change.kind.startswith("tool_") for change in plan.changes):
        kept = sum(len(tool.definition) for tool in request.tools.loaded)
        plan.unaffected_tokens = job.profile.tokens(kept + (0 if "text" in plan.carried else request.system.size))
