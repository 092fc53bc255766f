"""The stage that asks the planner what to send, and asks again if the upstream refuses that."""

from msgspec import structs

from keepwarm.api.errors import Complaint, read_complaint
from keepwarm.api.markers import sent_markers
from keepwarm.cost.decision import decide
from keepwarm.cost.reconcile import plan_of
from keepwarm.cost.survey import Snapshot, Survey, survey
from keepwarm.features.defer.stage import defer, without_deferral
from keepwarm.features.preface import without_prefaces
from keepwarm.features.workarounds.stage import announce
from keepwarm.rewrite.inputs import Plan
from keepwarm.rewrite.recovery import Remedy, remedy
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.store.prefixes import Digests, Prefixes
from keepwarm.store.sightings import Sightings


def plan(services: Services, intent: Intent) -> Intent:
    inputs = intent.inputs
    surveyed = survey(inputs, "wire" if intent.arm == "keepwarm" else "tried")
    if inputs.purpose == "messages" and not inputs.request.thread:
        intent = _with_a_snapshot(services, intent, surveyed)
    decision = decide(surveyed, intent.snapshot or Snapshot(), intent.recorded_choices)
    return structs.replace(intent, decision=decision, run=surveyed.run, plan=plan_of(surveyed, decision))


def digests_of(intent: Intent, credential: int) -> Digests:
    """Each account has a cache of its own for each model."""
    model = intent.inputs.profile.model_id.encode(errors="replace")
    return Digests(intent.owner.secret, b"%d %b" % (credential, model))


def _with_a_snapshot(services: Services, intent: Intent, surveyed: Survey) -> Intent:
    """All of the planner's reading from the store."""
    inputs, database, settings = intent.inputs, services.ledger.database, services.settings
    digests = digests_of(intent, intent.owner.credential)
    prefixes, sightings = Prefixes(database, digests), Sightings(database, digests)
    # A second attempt would take the first for an earlier request.
    sighted = intent.snapshot.sightings if intent.snapshot else sightings.find(surveyed.sighting_keys())
    may_refresh = settings.keep_alive and inputs.now >= services.refreshes_resume_at
    snapshot = Snapshot(
        prefixes.find(surveyed.entry_keys(sighted)),
        sighted,
        services.learning.forecast(intent.owner.credential, inputs.app, inputs.now),
        settings.keep_alive_cap_usd * may_refresh,
    )
    return structs.replace(
        intent, snapshot=snapshot, prefixes=prefixes, sightings=sightings, sent_markers=sent_markers(intent.as_sent)
    )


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
