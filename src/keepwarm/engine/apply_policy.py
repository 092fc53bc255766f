"""The stage that takes out or replaces the tools that a policy or an operator has refused."""

from msgspec import structs

from keepwarm.api.errors import THREADS_ARE_OFF
from keepwarm.api.tools import Tool
from keepwarm.policy.enforcing import definitions, enforce
from keepwarm.policy.governor import Review
from keepwarm.rewrite.state import Change
from keepwarm.stage.call import Refusal
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def apply_policy(services: Services, intent: Intent) -> Intent:
    request, parent = intent.inputs.request, intent.inputs.parent
    if request.thread:
        _check_thread(services, intent)
    if request.thread == "continue":
        return intent
    declared = {tool.name: tool for tool in parent.turn.own_tools} if parent else {}
    kinship = parent.kinship if parent else "stranger"
    notes: tuple[str, ...] = ()
    if kinship == "owner" and services.enforcing:
        # It may be the same conversation, so its changes are judged, but it gets nothing of the other's.
        notes = _review(services, intent, {n: tool for n, tool in declared.items() if n in request.tools.by_name}).notes
    review = _review(services, intent, declared if kinship == "conversation" else None)
    if said := notes + review.notes:
        intent = structs.replace(intent, notes=(*intent.notes, *(Change("policy", "applied", detail=s) for s in said)))
    return as_reviewed(services, intent, review, services.enforcing) if services.applies_rulings else intent


def as_reviewed(services: Services, intent: Intent, review: Review, enforcing: bool) -> Intent:
    if review.replaced or enforcing:
        intent = with_body(services, intent, enforce(intent.inputs.request, review.replaced))
        intent = structs.replace(intent, original=None)  # What a policy refuses is no saving of keepwarm's.
    if not (review.replaced or review.withdrawn):
        return intent
    inputs = structs.replace(intent.inputs, withdrawn=review.withdrawn, governed=bool(review.replaced))
    return structs.replace(intent, inputs=inputs)


def _check_thread(services: Services, intent: Intent) -> None:
    """The server holds a thread's history, where keepwarm can neither check tools nor repeat its insertions."""
    parent = intent.inputs.parent
    is_rewritten = (
        parent and parent.kinship == "conversation" and (parent.turn.trace.altered or parent.turn.state.prepared)
    )
    is_live = intent.match and intent.match.candidate.arm == intent.arm == "keepwarm"
    if services.enforcing or (is_rewritten and is_live and intent.inputs.request.thread == "create"):
        why = "a tool policy is set" if services.enforcing else "this conversation is being kept warm"
        raise Refusal(400, f"threads are off because {why}. Send the full history.", THREADS_ARE_OFF)


def _review(services: Services, intent: Intent, before: dict[str, Tool] | None) -> Review:
    wanted, inline = definitions(intent.inputs.request)
    return services.governor.review(
        wanted,
        before=before,
        owner=intent.owner.name,
        conversation=intent.conversation,
        record=intent.call.endpoint == "messages",
        record_refusals=intent.call.endpoint == "batch",
        inline=inline,
        app=intent.labels.get("app", ""),
        proven=bool(intent.match and intent.match.kinship == "conversation"),
    )
