"""The stage that asks the planner what to send."""

from msgspec import structs

from keepwarm.api.markers import sent_markers
from keepwarm.cost.decision import decide
from keepwarm.cost.reconcile import plan_of
from keepwarm.cost.survey import Snapshot, Survey, survey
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
    may_refresh = (
        settings.keep_alive and inputs.profile.platform.takes_refreshes and inputs.now >= services.daily_cap.resumes_at
    )
    snapshot = Snapshot(
        prefixes.find(surveyed.entry_keys(sighted)),
        sighted,
        services.learning.forecast(intent.owner.credential, inputs.app, inputs.now),
        settings.keep_alive_cap_usd * may_refresh,
    )
    return structs.replace(
        intent, snapshot=snapshot, prefixes=prefixes, sightings=sightings, sent_markers=sent_markers(intent.as_sent)
    )
