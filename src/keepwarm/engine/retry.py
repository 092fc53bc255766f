"""What to send in place of a request that the upstream has refused."""

from collections.abc import Callable

from msgspec import structs

from keepwarm.api.binding import drops_stale_thinking
from keepwarm.api.errors import Complaint
from keepwarm.engine.plan import plan
from keepwarm.features.defer.stage import defer, without_deferral
from keepwarm.features.patient.stages import second_thoughts
from keepwarm.features.preface import without_prefaces
from keepwarm.features.workarounds.stage import announce
from keepwarm.rewrite.inputs import Plan
from keepwarm.rewrite.recovery import Remedy, for_lost_state, has_thinking_to_lose, remedies, signs_alike
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def after_refusal(
    services: Services, intent: Intent, complaint: Complaint, prepare_unheld: Callable[[Intent], Intent]
) -> Intent | None:
    """None if the error is the client's to see.

    What patient history held back is the first suspect, unless the error names something else.
    """
    unheld = second_thoughts(intent, complaint) if _may_blame_what_was_held(intent, complaint) else None
    names_another = complaint.stale_thinking or complaint.features
    if (names_another or not unheld) and (again := _plan_again(services, intent, complaint)):
        return again
    return prepare_unheld(unheld) if unheld else None


def would_drop_what_a_retry_keeps(services: Services, intent: Intent) -> bool:
    """Whether its thinking may be signed over a form of keepwarm's, and the API would drop it without a 400."""
    inputs, first = intent.inputs, intent.plan
    remedy = for_lost_state(inputs)
    if not (remedy and first and intent.arm == "keepwarm" and inputs.purpose == "messages"):
        return False
    if not (drops_stale_thinking(inputs.request) and has_thinking_to_lose(inputs, first)):
        return False
    as_begun = _plan_of(_amended(services, intent, remedy))
    return not signs_alike(first, as_begun) and as_begun.body != first.body


def _may_blame_what_was_held(intent: Intent, complaint: Complaint) -> bool:
    if complaint.stale_thinking or complaint.about_the_whole or complaint.message is not None:
        return not complaint.has_another_cause
    return not (complaint.has_another_cause or has_thinking_to_lose(intent.inputs, _plan_of(intent)))


def _plan_again(services: Services, intent: Intent, complaint: Complaint) -> Intent | None:
    """The first remedy that changes what the error may be about, and costs no thinking on a mere suspicion."""
    refused = _plan_of(intent)
    thinking_is_at_stake = has_thinking_to_lose(intent.inputs, refused)
    for remedy in _remedies(intent, refused, complaint):
        again = _amended(services, intent, remedy)
        planned = _plan_of(again)
        if complaint.stale_thinking:
            is_worth_sending = not signs_alike(refused, planned) or remedy.inputs.strip_thinking
        else:
            is_worth_sending = signs_alike(refused, planned) or remedy.may_cost_thinking or not thinking_is_at_stake
        if is_worth_sending and (planned.body, planned.betas) != (refused.body, refused.betas):
            return again
    return None


def _remedies(intent: Intent, refused: Plan, complaint: Complaint) -> list[Remedy]:
    """Deferral saves the most, so it is given up last, unless the error names it."""
    others = [*remedies(intent.inputs, refused, complaint)]
    undoing = None if complaint.has_another_cause else without_deferral(intent, complaint)
    if undoing is None:
        return others
    if "defer" in complaint.features:
        return [undoing._replace(may_cost_thinking=True), *others]
    return [*others, undoing._replace(may_cost_thinking=complaint.about_the_whole)]


def _amended(services: Services, intent: Intent, remedy: Remedy) -> Intent:
    lasting = remedy if remedy.without else intent.remedy
    amended = structs.replace(intent, inputs=remedy.inputs, notes=(*intent.notes, remedy.note), remedy=lasting)
    return plan(services, defer(services, announce(services, without_prefaces(amended))))


def _plan_of(intent: Intent) -> Plan:
    assert intent.plan, "the stages must include `plan`"
    return intent.plan
