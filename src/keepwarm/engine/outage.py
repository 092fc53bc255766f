"""A request while the store is down. Only this process can remember it, so nothing that is signed may change."""

import logging
from contextvars import Context
from dataclasses import replace

from msgspec import structs

from keepwarm.api.binding import drops_stale_thinking, refusing_stale_thinking
from keepwarm.api.errors import Complaint
from keepwarm.cost.reconcile import reconcile
from keepwarm.engine.account import account
from keepwarm.engine.apply_policy import apply_policy
from keepwarm.engine.arms import is_only_observed
from keepwarm.engine.backlog import Answered, Backlog
from keepwarm.engine.commit import commit
from keepwarm.engine.identify import identify
from keepwarm.engine.label import label
from keepwarm.errors import StoreError
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.reasons import Why
from keepwarm.settings import Settings
from keepwarm.stage.call import Call, Refusal
from keepwarm.stage.read import read
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent, Unstored, Wire
from keepwarm.store.ledger import Row

log = logging.getLogger("keepwarm")
_REASON = "the store is unavailable"


def needs_the_store(*, for_a_policy: bool = False) -> Refusal:
    purpose = "apply the tool policy" if for_a_policy else "keep this conversation's thinking"
    return Refusal(503, f"{_REASON}, and keepwarm needs it to {purpose}. Try again.")


def without_the_store(settings: Settings, backlog: Backlog, call: Call, intent: Intent | None) -> Exchange:
    """`intent` is as the request was read, with no parent. None if it was not read."""
    plain = Wire(call.body, call.betas)
    if intent is None or is_only_observed(settings, call):
        return Exchange(call, plain, "passed", _REASON, plain_wire=plain)
    inputs = intent.inputs
    prepared = _prepared(inputs) or plain
    reason = (
        _REASON if prepared.is_same_as(plain) else f"{_REASON}, so only markers, betas and the placeholder were added"
    )
    if drops_stale_thinking(inputs.request) and inputs.profile.model.binds_thinking:
        # If its conversation was altered, the API would otherwise answer without the thinking.
        prepared, plain = (Wire(refusing_stale_thinking(wire.body), wire.betas) for wire in (prepared, plain))
    return Exchange(call, prepared, "passed", reason, plain_wire=plain, unstored=_to_store_later(backlog, intent))


def retry_without_the_store(exchange: Exchange, plain: Wire, complaint: Complaint) -> Exchange | None:
    """Thinking that is refused may be signed over a form that only the store knows, so the client has to wait."""
    if complaint.stale_thinking:
        raise needs_the_store()
    if complaint.has_another_cause or exchange.wire.is_same_as(plain):
        return None
    return structs.replace(exchange, wire=plain, reason=_REASON)


def store_late(services: Services, backlog: Backlog, entry: Answered) -> None:
    """Raises StoreError, and then the entry stays in the backlog."""
    with backlog.writing(entry) as is_ours:
        try:
            if is_ours:
                _store(services, entry)
        except StoreError:
            raise
        except Refusal:
            pass  # With the store it would have been refused, as its next request will be.
        except Exception:
            log.exception("keepwarm failed to record a request from an outage. Please report this bug.")


def _store(services: Services, entry: Answered) -> None:
    """It finds its parent and its owner like any request, and its state is the head that it was sent with."""
    call, started = entry.request.call, entry.request.started
    intent = read(services, call, call.body)
    intent = structs.replace(intent, inputs=structs.replace(intent.inputs, now=started))
    for stage in (identify, label, apply_policy):
        intent = stage(services, intent)
    reason = Why.stored_late()
    inputs = structs.replace(intent.inputs, is_stateless=True, force_rebase=reason, recent_head=())
    plan = structs.replace(reconcile(inputs), action="passed", reason=reason, changes=[])
    if plan.turn.trace.altered:
        return  # That is not how it was sent.
    intent = structs.replace(intent, inputs=inputs, plan=plan)
    exchange = commit(services, intent, replaces=Row(conversation=intent.conversation, started=started))
    exchange = account(services, entry.with_its_reply(exchange))
    assert exchange.row
    services.ledger.finish(exchange.row, exchange.reply.clues)


def _to_store_later(backlog: Backlog, intent: Intent) -> Unstored | None:
    inputs = intent.inputs
    if inputs.purpose != "messages" or inputs.request.thread or not inputs.thinking_is_at_stake:
        return None
    earlier = backlog.continued_by(inputs.request)
    continues = earlier.clues[0] if earlier and earlier.request.owner == intent.owner else None
    # The driver empties the call that it was given, and the caller's context may hold anything.
    return Unstored(replace(intent.call, context=Context()), inputs.now, intent.owner, continues)


def _prepared(inputs: Inputs) -> Wire | None:
    """None if even a new head would change what is signed."""
    try:
        plan = reconcile(structs.replace(inputs, is_stateless=True))
    except Exception:
        log.exception("keepwarm failed while it planned a request. Please report this bug, with the traceback.")
        return None
    return None if plan.turn.trace.altered else Wire(plan.pieces, plan.betas)
