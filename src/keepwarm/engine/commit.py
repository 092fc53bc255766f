"""The last step before sending: a request is stored before the upstream can sign anything over it."""

import logging
from functools import partial

from keepwarm.api.codec import encode
from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.engine.holdout import wire_as_sent
from keepwarm.engine.identify import new_tool_clues
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.labels import write_labels
from keepwarm.lineage.parents import request_clues, user_hash
from keepwarm.rewrite.inputs import Plan
from keepwarm.stage.call import Call
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent, Wire
from keepwarm.store.base import Connection
from keepwarm.store.ledger import Row
from keepwarm.text import printable, shorten

log = logging.getLogger("keepwarm")


def commit(services: Services, intent: Intent, replaces: Row | None = None) -> Exchange:
    """A retry `replaces` the row of the attempt before it. A token count is not stored."""
    plan, request, match = intent.plan, intent.inputs.request, intent.match
    assert plan, "the stages must include `plan`"
    notes = [*(change for change in plan.changes if change.kind == "markers"), *intent.notes]
    reason = "; ".join(dict.fromkeys([str(plan.reason), *(note.detail for note in notes)]))
    row = None
    if intent.call.endpoint == "messages":
        row = _row(intent, plan, reason, *((replaces.id, replaces.started) if replaces else (0, services.clock())))
        if intent.decision and services.settings.keep_alive:
            row.head = intent.decision.view.key(intent.decision.shared_head()) ^ intent.inputs.app
        clues = request_clues(intent.unprefaced or request, intent.owner, proven=bool(match and match.proof))
        if match is None and request.tools.loaded:
            clues.append((intent.owner.head(request), 0))
        tool_clues = new_tool_clues(services, intent)
        note = partial(_note, intent)
        services.ledger.begin(row, plan.turn, clues + tool_clues, match.candidate if match else None, note)
        for clue in tool_clues:
            services.tools_noted.put(clue, intent.inputs.now, 1)
    if intent.arm == "keepwarm":
        return Exchange(intent.call, Wire(plan.pieces, plan.betas), plan.action, reason, row, intent)
    reason = f"{intent.arm}: would be {plan.action}: {reason}"
    return Exchange(intent.call, wire_as_sent(intent), "passed", reason, row, intent)


def as_it_came(services: Services, call: Call, reason: str, *, stored: bool) -> Exchange:
    row = Row(conversation=call.new_conversation, started=services.clock(), reason=reason) if stored else None
    try:
        if row:
            row.labels = write_labels(call.labels(services.settings.default_labels))
            if user := call.user or call.customer:
                services.note_upstream(secret := services.secret_for(call.upstream))
                row.user_id = user_hash(secret, user)
            services.ledger.begin(row, None, ())
    except StoreBusy:
        raise
    except StoreError as error:
        log.error("%s", error)
        row = None
    return Exchange(call, Wire(call.body, call.betas), "passed", reason, row)


def as_refresh(services: Services, call: Call, of: Row) -> Exchange:
    row = Row(conversation=of.conversation, started=services.clock(), kind="refresh", model=of.model, head=of.head)
    row.parent = of.id or None  # The refresh of a head alone renews no request's entry.
    row.action, row.reason, row.lifetime = "unchanged", "keep-alive refresh", of.lifetime
    row.labels, row.app, row.credential, row.user_id = of.labels, of.app, of.credential, of.user_id
    services.ledger.begin(row, None, ())
    return Exchange(call, Wire(call.body, call.betas), "unchanged", row.reason, row)


def _note(intent: Intent, connection: Connection) -> None:
    """Sightings are stored at once, so that requests which start together see each other."""
    if intent.sightings and intent.decision and intent.snapshot:
        intent.sightings.note(connection, intent.decision.sightings_to_store(intent.snapshot.sightings))


def _row(intent: Intent, plan: Plan, reason: str, row_id: int, started: float) -> Row:
    request, match = intent.inputs.request, intent.match
    new_input, results = _last_turn(request)
    return Row(
        id=row_id,
        conversation=intent.conversation,
        parent=match.candidate.id if match and match.kinship != "stranger" else None,
        started=started,
        kind="thread" if request.thread else "message",
        arm=intent.arm,
        model=shorten(printable(request.model), 200),
        action=plan.action,
        reason=printable(reason),
        reason_code=plan.reason.code,
        changes=encode([*plan.changes, *intent.notes]).decode(),
        altered=int(intent.arm == "keepwarm" and plan.turn.trace.altered),
        new_input=new_input,
        results=results,
        lifetime=plan.turn.trace.lifetime,
        overhead_tokens=plan.overhead_tokens,
        credential=intent.owner.credential,
        user_id=intent.owner.user,
        warm_at=started,
        labels=write_labels(intent.labels),
        app=intent.inputs.app,
        depth=0 if intent.inputs.side_request else intent.inputs.depth,
        deferred_tools=_deferred_tools(request) if intent.inputs.preface.deferral else 0,
    )


def _deferred_tools(request: Request) -> int:
    return len(request.tools.deferred) - (PLACEHOLDER.name in request.tools.by_name)


def _last_turn(request: Request) -> tuple[int, str]:
    """Whether the user said something new, and how the tool calls of the last reply went."""
    new_input, results = False, list[tuple[str, bool]]()
    for message in reversed(request.messages):
        if message.role == "assistant":
            names = dict(message.calls)
            return int(new_input), encode([(names.get(call, ""), failed) for call, failed in results]).decode()
        new_input |= message.new_input and not message.results
        results += message.results
    return int(new_input), "[]"
