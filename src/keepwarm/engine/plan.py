"""The stage that asks the planner what to send, and asks again if the upstream refuses that."""

from msgspec import structs

from keepwarm.api.errors import read_complaint
from keepwarm.engine.services import Services
from keepwarm.engine.values import Intent
from keepwarm.planner.reconcile import reconcile
from keepwarm.planner.recovery import remedy


def plan(services: Services, intent: Intent) -> Intent:
    return structs.replace(intent, plan=reconcile(intent.inputs))


def plan_again(services: Services, intent: Intent, status: int, error: bytes) -> Intent | None:
    """A different request to send in place of a refused one. None if the error is the client's to see."""
    refused, complaint = intent.plan, read_complaint(status, error)
    while refused and intent.plan and (cure := remedy(intent.inputs, intent.plan, complaint)):
        lasting = cure if cure.without else intent.remedy
        amended = structs.replace(intent, inputs=cure.inputs, notes=(*intent.notes, cure.note), remedy=lasting)
        intent = plan(services, amended)
        if intent.plan and (intent.plan.body, intent.plan.betas) != (refused.body, refused.betas):
            return intent
    return None
