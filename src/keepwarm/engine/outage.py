"""A request while the store is down. Nothing of it can be remembered, so nothing that is signed may change."""

import logging

from msgspec import structs

from keepwarm.api.binding import drops_stale_thinking, refusing_stale_thinking
from keepwarm.api.errors import Complaint
from keepwarm.cost.reconcile import reconcile
from keepwarm.engine.arms import is_only_observed
from keepwarm.rewrite.inputs import Inputs
from keepwarm.settings import Settings
from keepwarm.stage.call import Call, Refusal
from keepwarm.stage.values import Exchange, Wire

log = logging.getLogger("keepwarm")
_REASON = "the store is unavailable"


def needs_the_store() -> Refusal:
    return Refusal(503, f"{_REASON}, and this request needs it. Try again.")


def without_the_store(settings: Settings, call: Call, inputs: Inputs | None) -> Exchange:
    """`inputs` are as the request was read, with no parent. None if it was not read."""
    plain = Wire(call.body, call.betas)
    if inputs is None or is_only_observed(settings, call):
        return Exchange(call, plain, "passed", _REASON, plain_wire=plain)
    prepared = _prepared(inputs) or plain
    reason = (
        _REASON if prepared.is_same_as(plain) else f"{_REASON}, so only markers, betas and the placeholder were added"
    )
    if drops_stale_thinking(inputs.request) and inputs.profile.model.binds_thinking:
        # If its conversation was altered, the API would otherwise answer without the thinking.
        prepared, plain = (Wire(refusing_stale_thinking(wire.body), wire.betas) for wire in (prepared, plain))
    return Exchange(call, prepared, "passed", reason, plain_wire=plain)


def retry_without_the_store(exchange: Exchange, plain: Wire, complaint: Complaint) -> Exchange | None:
    """Thinking that is refused may be signed over a form that only the store knows, so the client has to wait."""
    if complaint.stale_thinking:
        raise needs_the_store()
    if complaint.has_another_cause or exchange.wire.is_same_as(plain):
        return None
    return Exchange(exchange.call, plain, "passed", _REASON, plain_wire=plain)


def _prepared(inputs: Inputs) -> Wire | None:
    """None if even a new head would change what is signed."""
    try:
        plan = reconcile(structs.replace(inputs, is_stateless=True))
    except Exception:
        log.exception("A fault in keepwarm. Please report it with this traceback.")
        return None
    return None if plan.turn.trace.altered else Wire(plan.pieces, plan.betas)
