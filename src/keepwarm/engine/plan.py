"""The stage that asks the planner what to send, and asks again if the upstream refuses that."""

from msgspec import structs

from keepwarm.api.errors import Complaint, read_complaint
from keepwarm.cost.reconcile import reconcile
from keepwarm.features.defer.stage import defer, without_deferral
from keepwarm.features.preface import without_prefaces
from keepwarm.features.workarounds.stage import announce
from keepwarm.rewrite.inputs import Plan
from keepwarm.rewrite.recovery import Remedy, remedy
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def plan(services: Services, intent: Intent) -> Intent:
    return structs.replace(intent, plan=reconcile(intent.inputs))


def plan_again(services: Services, intent: Intent, status: int, error: bytes) -> Intent | None:
    """A different request to send in place of a refused one. None if the error is the client's to see."""
    refused, complaint = intent.plan, read_complaint(status, error)
    while refused and intent.plan and (cure := _cure(intent, intent.plan, complaint)):
        lasting = cure if cure.without else intent.remedy
        amended = structs.replace(intent, inputs=cure.inputs, notes=(*intent.notes, cure.note), remedy=lasting)
        intent = plan(services, defer(services, announce(services, without_prefaces(amended))))
        if intent.plan and (intent.plan.body, intent.plan.betas) != (refused.body, refused.betas):
            return intent
    return None


def _cure(intent: Intent, refused: Plan, complaint: Complaint) -> Remedy | None:
    """Deferral saves the most, so it is given up last, unless the error names it."""
    undoing = without_deferral(intent, complaint)
    if undoing and "defer" in complaint.features:
        return undoing
    return remedy(intent.inputs, refused, complaint) or undoing
